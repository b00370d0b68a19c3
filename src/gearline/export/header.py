"""The C header of an exported model."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Sequence

from gearline.export.interface import Code
from gearline.graph.core import MAX_RANK
from gearline.program.record import Program, Slot
from gearline.program.variables import Variable

_HEADER = """\
// A model compiled by Gearline for {target}. Link {name}.o with -lm -pthread.
#ifndef GEARLINE_{name}_H
#define GEARLINE_{name}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

#ifndef GEARLINE_TYPES
#define GEARLINE_TYPES
enum {{
{codes}
}};

#define GEARLINE_UNKNOWN ((size_t)-1)

// A dense, row-major array in the caller's memory.
typedef struct {{
    void *data;        // aligned to an element
    size_t capacity;   // the bytes at data
    int64_t shape[{rank}]; // the caller sets an input's, and the model an output's
    size_t bytes;      // set by the model: what an output of that shape takes
}} gearline_tensor;
#endif

{inputs}
{outputs}
#define {upper}_WEIGHT_BYTES ((size_t){weight_bytes})

// Good for one run at a time. Any number may share the weights.
typedef struct {name}_model {name}_model;

// weights: the contents of {name}.weights, aligned to 64 bytes, which must stay until the model is closed.
// threads: how many work on a run, the caller's included.
int {name}_open({name}_model **model, const void *weights, size_t weight_bytes, int threads);

// From the inputs' shapes alone, sets each output's shape and bytes, and the size of a workspace unless that is NULL.
// An output whose size depends on values gets GEARLINE_UNKNOWN bytes.
int {name}_plan({name}_model *model, const gearline_tensor *inputs, gearline_tensor *outputs, size_t *workspace_bytes);

// workspace: aligned to 64 bytes, or NULL for the model to allocate work memory and keep it.
// After GEARLINE_SMALL_OUTPUT, some output's bytes exceed its capacity. Give it more, and run again.
int {name}_run({name}_model *model, const gearline_tensor *inputs, gearline_tensor *outputs,
    void *workspace, size_t workspace_bytes);

{variables}// Why the last call failed. The text lasts until the next one.
const char *{name}_error(const {name}_model *model);

// Ends the model's threads and frees its memory. No run may be in progress. NULL is allowed.
void {name}_close({name}_model *model);

#ifdef __cplusplus
}}
#endif
#endif
"""

_VARIABLES = """\
// The variables belong to the open model. Each run gives them their next values, unless it fails.
{positions}
// Gives all variables their first values, and frees their memory.
int {name}_reset({name}_model *model);

// Cuts every growing axis to this length.
int {name}_truncate({name}_model *model, int64_t length);

// Sets the tensor's shape and bytes, and copies the value to its data. If that lacks room: GEARLINE_SMALL_OUTPUT.
int {name}_get_variable({name}_model *model, int variable, gearline_tensor *tensor);

// Copies a value in.
int {name}_set_variable({name}_model *model, int variable, const gearline_tensor *tensor);

"""


def header(program: Program, name: str, weight_bytes: int) -> str:
    gears, state = program.gears, program.state
    inputs = [f"// Gears: {_quoted(str(gears))}"] if gears.bindings else []
    inputs += _positions(f"{name.upper()}_INPUT", state.fed(program.inputs), program.defaults)
    variables = "\n".join(_positions(f"{name.upper()}_VARIABLE", state.variables))
    return _HEADER.format(
        name=name,
        upper=name.upper(),
        target=_quoted(program.target),
        rank=MAX_RANK,
        codes=",\n".join(f"    GEARLINE_{code.name} = {code}" for code in Code),
        inputs="\n".join(inputs),
        outputs="\n".join(_positions(f"{name.upper()}_OUTPUT", state.returned(program.outputs))),
        variables=_VARIABLES.format(name=name, positions=variables) if state.variables else "",
        weight_bytes=weight_bytes,
    )


def identifier(text: str) -> str:
    return re.sub("[^A-Za-z0-9]+", "_", text)


def _quoted(text: object) -> str:
    """For the end of a // comment: ASCII on one line, with no trigraph and no backslash at its end."""
    return json.dumps(text).replace("??", "?\\u003f")


def _positions(prefix: str, slots: Sequence[Slot | Variable], defaults: Collection[str] = ()) -> Iterator[str]:
    """Constants for the place of each tensor in its array, and for its rank."""
    yield "enum {"
    taken: set[str] = set()
    for number, slot in enumerate(slots):
        constant = f"{prefix}_{identifier(slot.name).strip('_').upper()}"
        while constant in taken:
            constant += f"_{number}"
        taken.add(constant)
        default = ", with a default if data is NULL" * (slot.name in defaults)
        yield f"    {constant} = {number}, // {_quoted(slot.name)}: {slot.dtype} {_quoted(slot.shape)}{default}"
    yield f"    {prefix}S = {len(slots)}"
    yield "};"
    ranks = ", ".join(str(len(slot.shape or ())) for slot in slots)
    yield f"#define {prefix}S_RANKS {{{ranks or 0}}}\n"
