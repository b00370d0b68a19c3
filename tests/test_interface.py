"""The public interface, which every release keeps: interface.txt lists it, and only ever gains lines.

After adding something, run `python -m tests.test_interface` and review the difference.
"""

import dataclasses
import enum
import inspect
from pathlib import Path

import typer

import gearline
import gearline.server
import gearline.text
from gearline.api import create
from gearline.api.check import Report
from gearline.cli import app
from gearline.compiler.options import Options
from gearline.diagnostics.comparison import Comparison, Difference
from gearline.diagnostics.fusions import MissedFusion
from gearline.observe.dumps import DumpedTensor
from gearline.observe.profile import Peaks, Profile, Row
from gearline.onnx_io.placement import Placement
from tests.support import parse

LISTING = Path(__file__).with_name("interface.txt")
MODULES = [gearline, gearline.compat, gearline.diagnostics, gearline.layouts, gearline.train]
MODULES += [gearline.server, gearline.text]
# Users get these from calls, and never make them.
RETURNED = [Report, Placement, Profile, Row, Peaks, DumpedTensor, Comparison, Difference, MissedFusion]
NEVER_MADE = {gearline.Model, gearline.ModelInfo, gearline.ValueInfo, gearline.backend, *RETURNED}
# For Gearline's own packages.
NOT_PROMISED = {"Model.program", "Profile.cells"}
NOT_PROMISED |= {"Session.program", "Embedder.rows", "Embedder.rows_of_ids", "Reranker.rows"}
NOT_PROMISED |= {f"{kind}.{key}" for kind in ("SGD", "Adam", "AdamW") for key in ("factors", "slots", "update")}


def signature(function):
    """Names, order and defaults. Annotations may be reworded."""
    parameters = [x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([x for x in parameters if x.name != "self"]))


def class_lines(name, kind):
    if issubclass(kind, gearline.Error):
        yield f"{name}({kind.__base__.__name__}) code={kind.code}"
        if kind is gearline.Error:
            yield from (f"{name}.{key}" for key in (*vars(kind()), "stage", "to_dict()"))
        return
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in kind)
        return
    yield name if kind in NEVER_MADE else name + signature(kind.__init__)
    members = {key for base in kind.__mro__ if base.__module__.startswith("gearline") for key in vars(base)}
    members |= {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for key in sorted(members):
        if not key.startswith("_") and f"{kind.__name__}.{key}" not in NOT_PROMISED:
            member = getattr(kind, key, None)
            yield f"{name}.{key}{signature(member) if inspect.isroutine(member) else ''}"


def commands(group):
    """Each command with its whole name, such as "cache info"."""
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from ((f"{name} {inner}", each) for inner, each in commands(command))
        else:
            yield name, command


def lines():
    for module in MODULES:
        for key in sorted(module.__all__):
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            if inspect.isclass(value):
                yield from class_lines(name, value)
            else:
                yield name + (signature(value) if callable(value) else "")
    for kind in RETURNED:
        yield from class_lines(kind.__name__, kind)
    for name, command in commands(typer.main.get_command(app)):
        for parameter in command.params:
            flags = [*parameter.opts, *parameter.secondary_opts]
            yield f"gearline {name} {'/'.join(flags) if flags[0].startswith('-') else parameter.metavar}"


def test_the_interface_is_as_listed():
    listed, present = set(LISTING.read_text().splitlines()), set(lines())
    assert sorted(listed - present) == [], "these were promised"
    assert sorted(present - listed) == [], "list these, or make them private"


def test_a_model_has_these_attributes():
    model = gearline.compile(parse("g (float[2] x) => (y) { y = Neg(x) }"), threads=1)
    assert {name for name in vars(model) if not name.startswith("_")} == {"inputs", "outputs", "metadata", "info"}


def test_compile_check_and_the_compiler_agree_on_options_and_their_defaults():
    defaults = gearline.compile.__kwdefaults__
    passed_on = {name: value for name, value in defaults.items() if name not in create._HANDLED_HERE}
    assert passed_on.items() <= {field.name: field.default for field in dataclasses.fields(Options)}.items()
    assert gearline.check.__kwdefaults__.items() <= defaults.items()


def test_every_command_has_an_example_and_json():
    for name, command in commands(typer.main.get_command(app)):
        assert f"Example: gearline {name} " in command.help
        assert any("--json" in parameter.opts for parameter in command.params)


if __name__ == "__main__":
    LISTING.write_text("".join(f"{line}\n" for line in lines()))
