"""The option `state`: turns inputs into variables, and outputs into their next values."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Mapping

import onnx

from gearline.compiler.appends import append_in_place
from gearline.errors import InvalidOption
from gearline.graph import dims
from gearline.graph.core import Graph, Type, Value
from gearline.graph.dims import Derived, Dim, Shape, Symbol
from gearline.graph.dtypes import I64
from gearline.graph.layouts import ANY_RANK, plain_form
from gearline.onnx_io.adapters import Boundary
from gearline.onnx_io.importer import Imported, ImportOptions
from gearline.onnx_io.order import unused_name
from gearline.ops.build import GraphBuilder
from gearline.ops.in_place import Overwrite
from gearline.ops.symbols import Require
from gearline.passes.merge_equals import common_subexpressions, equal_constants
from gearline.passes.movements import movements
from gearline.passes.rewrite import Settings, dead_code
from gearline.program.variables import Growth, Layout, Source, StatePlan, Variable, usual_order
from gearline.validation import unknown_in_option


def check_patterns(state: object) -> None:
    if state is None:
        return
    if not isinstance(state, Mapping) or not all(isinstance(x, str) for pair in state.items() for x in pair):
        raise InvalidOption(
            f'state must map inputs to outputs, as in {{"past.*": "present.*"}}, not be {state!r}.', option="state"
        )
    for inputs, outputs in state.items():
        if inputs.count("*") != outputs.count("*"):
            raise InvalidOption(
                f"state maps {inputs!r} to {outputs!r}, but the two must have equally many `*`.", option="state"
            )


def next_values(model: onnx.ModelProto, state: Mapping[str, str]) -> dict[str, str]:
    """Expands the option `state` into the name of each variable's next value. A `*` stands for any text."""
    inputs = [value.name for value in model.graph.input]
    values = {*inputs, *(name for node in model.graph.node for name in node.output if name)}
    pairs: dict[str, str] = {}
    for pattern, template in state.items():
        expression = re.compile("(.*)".join(map(re.escape, pattern.split("*"))), re.DOTALL)
        if not (matches := [match for name in inputs if (match := expression.fullmatch(name))]):
            raise unknown_in_option("state", pattern, inputs)
        for match in matches:
            name = "".join(text + found for text, found in zip(template.split("*"), (*match.groups(), ""), strict=True))
            if name not in values:
                raise unknown_in_option(f"state, for the next value of {match[0]!r},", name, values)
            if pairs.setdefault(match[0], name) != name:
                raise InvalidOption(
                    f"state gives {match[0]!r} two next values, {pairs[match[0]]!r} and {name!r}.", option="state"
                )
    return pairs


def with_next_values(options: ImportOptions, model: onnx.ModelProto, pairs: Mapping[str, str]) -> ImportOptions:
    """Import options that keep the next values as outputs, and guard the lengths of concatenations."""
    options = dataclasses.replace(
        options, strict_concat=bool(pairs), boundary=_for_next_values(options.boundary, pairs)
    )
    outputs = options.outputs or [value.name for value in model.graph.output]
    missing = [name for name in dict.fromkeys(pairs.values()) if name not in outputs]
    return dataclasses.replace(options, outputs=[*outputs, *missing]) if missing else options


def _for_next_values(boundary: Boundary, pairs: Mapping[str, str]) -> Boundary:
    """Gives each next value the type and the layout that the options give its variable, unless they name its own."""
    inputs, outputs, firsts = boundary.inputs, boundary.outputs, dict[str, str]()
    for name, following in pairs.items():
        first = firsts.setdefault(following, name)
        if inputs.layouts_of(first) != inputs.layouts_of(name):
            raise InvalidOption(
                f"Variables {first!r} and {name!r} have one next value, so input_layouts must give them one layout.",
                option="state",
            )
    types = {pairs[name]: dtype for name, dtype in inputs.types.items() if name in pairs}
    layouts = {pairs[name]: layout for name, layout in inputs.layouts.items() if name in pairs}
    outputs = dataclasses.replace(outputs, types={**types, **outputs.types}, layouts={**layouts, **outputs.layouts})
    return dataclasses.replace(boundary, outputs=outputs)


def declare_variables(
    imported: Imported, pairs: Mapping[str, str], shown: Collection[str], settings: Settings, *, overwrite: bool = False
) -> tuple[Imported, StatePlan]:
    """Turns inputs into variables, in place. Next values stay outputs only if they are among `shown`.

    With `overwrite`, a next value of the variable's very type takes the old one's place in the run's last tasks. Those
    cannot fail, and the plan does not pause among them.
    """
    if not pairs:
        return imported, StatePlan()
    graph, names = imported.graph, imported.output_names
    dead_code(graph)
    for tidy in (equal_constants, movements, common_subexpressions):  # so that there are fewer forms to know
        tidy(graph, settings)

    numbers = {x: names.index(pairs[x.name]) for x in graph.inputs if x.name in pairs}
    fed = [x for x in graph.inputs if x not in numbers and x.name not in imported.defaults and not x.opaque]
    equals = _equal_symbols(graph)
    variables = {x: _variable(x, graph.outputs[n], names[n], fed, equals) for x, n in numbers.items()}
    for x in (x for x in numbers if x.name in imported.layouts):
        variables[x] = dataclasses.replace(variables[x], layout=_layout(*imported.layouts[x.name]))
    changing = [x for x, n in numbers.items() if graph.outputs[n] is not x and pairs[x.name] != x.name]
    candidates = {
        x: (variables[x].growing[0], numbers[x])
        for x in changing
        if len(variables[x].growing) == 1 and not graph.outputs[numbers[x]].opaque
    }
    groups = append_in_place(graph, candidates)

    taken = {*names, *(x.name for x in graph.inputs)}
    outputs = [
        (name, y) for name, y in zip(names, graph.outputs, strict=True) if name in shown or name not in pairs.values()
    ]
    growths: list[Growth] = []
    for x, variable in variables.items():
        if group := groups.get(x):
            if group.number == len(growths):
                growths.append(
                    Growth(unused_name(f"{x.name} (extent)", taken), unused_name(f"{x.name} (length)", taken))
                )
                graph.inputs.append(group.extent(growths[-1].extent))
                outputs.append((growths[-1].result, GraphBuilder(graph).value(group.next_length, I64)))
            variables[x] = dataclasses.replace(variable, growth=group.number)
        elif x in changing and overwrite and graph.outputs[numbers[x]].type == x.type:
            variables[x] = dataclasses.replace(variable, overwritten=True)
            GraphBuilder(graph).emit_all(Overwrite(), x, graph.outputs[numbers[x]])
        elif x in changing:
            # An output of its own, since the caller may change an array that a run returns.
            variables[x] = dataclasses.replace(variable, result=(result := unused_name(f"{x.name} (next)", taken)))
            outputs.append((result, graph.outputs[numbers[x]]))
    graph.outputs = [y for _, y in outputs]
    dead_code(graph)
    plan = StatePlan(tuple(variables.values()), tuple(growths))
    return dataclasses.replace(imported, output_names=tuple(name for name, _ in outputs)), plan


def _layout(outer: str, own: str, shape: Shape) -> Layout | None:
    """A record that is the same for all ways to name one arrangement of the elements."""
    lengths, usual = tuple(n if isinstance(n, int) else str(n) for n in shape), usual_order(own)
    name = own if outer == ANY_RANK else outer
    if name == usual:
        return None
    if plain_form(name) == ANY_RANK:  # it blocks the last two axes, whichever they are
        return Layout(name, ANY_RANK if own == usual else own, lengths)
    return Layout(name, usual, tuple(lengths[own.index(axis)] for axis in usual))


def _equal_symbols(graph: Graph) -> dict[Dim, frozenset[Dim]]:
    """For each length of an input, those that guards demand it to equal, itself included."""
    equals = {n: frozenset([n]) for x in graph.inputs if not x.opaque for n in x.shape}
    for node in graph.nodes:
        if isinstance(node.op, Require) and len(symbols := dims.symbols_of(node.op.test)) == 2:
            a, b = (symbol.dim for symbol in symbols)
            if a in equals and b in equals and node.op.test == dims.equality(a, b):
                joined = equals[a] | equals[b]
                equals.update(dict.fromkeys(joined, joined))
    return equals


def _variable(x: Value, y: Value, result: str, fed: list[Value], equals: Mapping[Dim, frozenset[Dim]]) -> Variable:
    if not isinstance(x.type, Type):
        raise InvalidOption(
            f"state names {x.name!r}, a {x.type}, but a variable must be a numeric tensor of known rank. "
            "The option `shapes` can give it one.",
            option="state",
        )
    # What the host engine gives may show its type only in a run.
    following = y.type.shape if y.type.shape is not None else x.shape
    unequal = (
        isinstance(old, int) and (dims.at_most(old + 1, new) or dims.at_most(new + 1, old))
        for old, new in zip(x.shape, following, strict=False)
    )
    if (y.type.dtype is not None and y.type.dtype != x.dtype) or len(following) != x.rank or any(unequal):
        raise InvalidOption(
            f"state makes {result!r} the next value of {x.name!r}, but it is {y.type}, which does not fit {x.type}.",
            option="state",
        )
    growing, sources = [], []
    for axis, (old, new) in enumerate(zip(x.shape, following, strict=True)):
        if isinstance(old, int):
            continue
        atom = dims.as_atom(new)
        same = equals[old]
        if isinstance(atom, Derived) and atom.kind == "broadcast" and not same.isdisjoint(atom.args):
            same = same.union([new], *(equals.get(arg, ()) for arg in atom.args))
        places = [Source(axis, z.name, i) for z in fed for i, n in enumerate(z.shape) if n in same]
        if new in same and not y.opaque:
            sources += places[:1]
        elif places and (y.opaque or (isinstance(atom, Symbol) and new not in equals)):
            sources += places[:1]  # the run works the next length out, and an input must then agree with it
        else:
            growing.append(axis)
    shape = tuple(n if isinstance(n, int) else str(n) for n in x.shape)
    return Variable(x.name, x.dtype.name, shape, tuple(growing), tuple(sources))
