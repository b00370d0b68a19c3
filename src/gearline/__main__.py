"""`python -m gearline`, and the command of gearline-runtime, which may lack the packages of the command line."""

import sys

from gearline.lazy import needs_extra


def main() -> None:
    try:
        with needs_extra("cli"):
            from gearline import cli
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}")
    cli.main()


if __name__ == "__main__":
    main()
