import json
import os
import shlex

import pytest

from gearline.cli import main


@pytest.fixture
def cli(capsys):
    """Runs a command line, checks its exit status, and gives its output, parsed if it is JSON, or its complaint."""

    def call(line, status=0):
        with pytest.raises(SystemExit) as stopped:
            main(shlex.split(line.replace(os.sep, "/")))
        out, err = capsys.readouterr()
        assert stopped.value.code == status, err
        return json.loads(out) if "--json" in line else out or err

    return call
