"""Writes docs/operators.md from the registry. Run it after adding a converter."""

from __future__ import annotations

import textwrap
from pathlib import Path

import onnx

from gearline.fallback.specialise import MOST_VERSIONS
from gearline.graph.core import MAX_RANK
from gearline.onnx_io import converters
from gearline.onnx_io.containers import CONTAINER_CONVERTERS, UNPACK
from gearline.onnx_io.control import CONTROL_CONVERTERS
from gearline.onnx_io.converters import conditions
from gearline.onnx_io.host_operators import OPERATORS
from gearline.onnx_io.host_operators.table import OWN
from gearline.onnx_io.left_out import COMPARED_WITH, LEFT_OUT
from gearline.onnx_io.order import MAX_NESTING
from gearline.onnx_io.placement import lacks_native_form
from gearline.onnx_io.registry import CONVERTERS
from gearline.onnx_io.schemas import OLDEST_OPSET, rules_for

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"


def _left_out() -> str:
    groups: dict[tuple[str, str], list[str]] = {}
    for (domain, op_type), reason in LEFT_OUT.items():
        groups.setdefault((domain, reason), []).append(op_type)
    return "\n".join(
        f"| `{domain}`: {', '.join(names)} | {reason[0].upper()}{reason[1:]} |"
        for (domain, reason), names in groups.items()
    )


_INTRODUCTION = f"""\
# Operators

`scripts/operators_page.py` writes this page from the registry, for onnx {onnx.__version__}. `gearline.check(model)`
gives the engine of each node in a model. [Adding an operator](extending.md) covers those that are not here.

## Where a node runs

| Case | What happens |
|---|---|
| Numeric tensors of known rank | Machine code. Lengths may be symbolic or depend on values |
| An axis or a rank depends on a value, or an input's rank is unknown | The node and those that depend on it are compiled on first use, for the values and ranks at hand. The last {MOST_VERSIONS} versions are kept. A Squeeze without axes is such a node if a length may be 1: it is compiled for each choice of lengths that are 1. This counts as `native`, but needs the compiler at run time |
| Sequences and optionals whose contents are known at compile time | They dissolve into their tensors. Only one that is a model's output is built on the host engine |
| Other sequences of numeric tensors of one rank | Machine code, unless the sequence is a model's input. In a loop an append costs only the new item, also under an If. An inner loop copies the sequence that it starts from, and so does any other change |
| Strings, complex numbers, maps, other sequences and optionals | The host engine runs the node in Python. Its numeric results return to machine code. [Classical models](#classical-models) need little of that |
| If, Loop and Scan on numeric tensors, If and Loop on such sequences | Branches and loops in machine code. A branch or a body that cannot work at the known shapes is an error only when it runs |
| An If whose branches differ in rank, or pass other values | The branch is compiled when it is first taken |
| A Loop or Scan that passes other values, or changes a rank | The host engine drives the rounds, and the body is compiled |

A Loop without a condition input ignores the condition that its body gives, as the specification says.
NonMaxSuppression drops a box whose score equals `score_threshold`, as `onnx.reference` and ONNX Runtime do.
As in ONNX Runtime, Resize multiplies a length by its scale in float32, and a pool gives one window to an image that
falls short of it by less than a stride. Div and Mod of integers by 0 raise `InvalidInput`. So does a Reshape without
`allowzero` that is given a 0 computed from the empty tensor's own lengths, at an axis whose old length is not 0.

## What is accepted beyond the specification

ONNX Runtime accepts these, and real files rely on them.

| Case | Meaning |
|---|---|
| `ai.onnx`, `ai.onnx.ml` or `com.microsoft` is used but not imported | Its newest version |
| A subgraph lists its initializers among its inputs | They are constants |
| The shape [1] where a scalar is due, in a feed or in the graph | The scalar |
| A part of a Concat is empty along the axis, and its other lengths differ | It adds nothing. Lengths that are numbers above 1, or that belong to a computed part, must still be the result's. With `state=`, all must fit |
| LayerNormalization, MeanVarianceNormalization and ThresholdedRelu before their opsets | As in ONNX Runtime, whose optimiser writes the first |
| Squeeze with an empty list of axes | All axes of length 1 |
| A slope of PRelu that is larger than the input | They broadcast |
| None or NaN among strings, or anything in an array of objects | Its text, such as "nan" |

## ONNX Runtime's operators

Gearline has all operators that ONNX Runtime {COMPARED_WITH} has for CPUs, except for these {len(LEFT_OUT)}.
`python scripts/compare_operators.py` compares the two lists.

| Left out | Why, and what to use |
|---|---|
{_left_out()}

A `.ort` file is refused too: use the `.onnx` file that it was made from. Inputs and attributes that ONNX Runtime has only
for GPUs, such as `do_rotary` of Attention, are not supported. One `Unsupported` error at compile time names all
operators, inputs and attributes that a model has and Gearline lacks.

Where the operators' documents are silent, the results are those of ONNX Runtime on CPUs. These differ:

| Case | ONNX Runtime | Gearline |
|---|---|---|
| CDist of close points | Subtracts large squares, and loses the distance | Sums the squared differences |
| Attention with `cache_indirection` and a bias for each sequence | Sequence i gets the bias of sequence i / beams | Each gets its own |
| SparseAttention, decoding sequences of different lengths | Is right only for the longest | Each gets the result that it would alone |

SparseAttention masks the blocks that it leaves out, so it is no faster than dense attention. A quantised cache of
GroupQueryAttention is widened to floats in each step. ConvTransposeWithDynamicPads is compiled for the pads at hand.

## Strings

Results are ONNX Runtime's. Patterns have [RE2's syntax](https://github.com/google/re2/wiki/Syntax), and Tokenizer takes
the longest match. Cast writes 8 significant digits, so 1.0 becomes "1", and reads a number up to the first character
that is no part of it. StringSplit without a delimiter splits at spaces only. StringNormalizer changes case one
character at a time, and needs no locale installed: "C" and "POSIX" change only ASCII, and Turkish and Azeri keep the
dot of an i.

## Classical models

Exports of scikit-learn, XGBoost and LightGBM use `ai.onnx.ml`. Its operators are native on numbers. Of a pipeline's work
on strings, the host engine does only the first and the last step:

| Part of a pipeline | On the host engine | In machine code |
|---|---|---|
| Columns of strings | One look-up for each string, which gives an integer code. Reports name the first node that needs it | Picking and joining columns, imputing, comparing with a constant, and the one-hot, ordinal and label encoders |
| Texts: Tokenizer, Flatten and TfIdfVectorizer | Changing their case, and encoding them as UTF-8 | Cutting and counting, if each character is a token, or a token is a run of one class (`[a-z0-9]+`, `\\b\\w\\w+\\b`), or each separator is one character or class. Other tokenizers run on the host |
| Strings for labels | A node `NAME::labels` looks them up | The classifier |
| ZipMap | A dict for each row, which costs more than a linear model does. Export with `zipmap=False`, or name the tensor before it in `outputs` | |

This holds in the model's own graph. Inside a subgraph, whole nodes on strings run on the host engine.

Where the specification is silent, as on the scores of two classes, the results are ONNX Runtime's. These differ:

| Case | ONNX Runtime | Gearline |
|---|---|---|
| Trees for two classes, with weights for both | The label is 1 if the second score is positive, else 0 | The label of the higher score |
| Trees for two classes, with two base values, or with one and weights for the second class only | Drops base values or votes | Each class gets its votes and its base value |
| Trees for two classes with LOGISTIC and no negative weight | The label is 1 if the score before LOGISTIC exceeds 0.5 | The label is 1 if the probability does |
| A regressor's target for which no tree votes | 0 | Its base value |
| PROBIT on the one score of two classes | Leaves part of the result unset | Transforms both classes' scores |

## Quantised operators and experts

The results are those of ONNX Runtime on CPUs, except that a value within rounding of a tie may get the neighbouring
code. Integer products are exact. Weights [stay in their blocks](precision.md#files-that-are-quantised-already),
and an embedding table stays as codes. MatMulBnb4 is the exception: its levels are not evenly spaced, so its weights
become float32 at compile time, and take seven times the memory. MoE and QMoE run only the experts that a token chose,
and like ONNX Runtime ignore `use_sparse_mixer`. These results differ:

| Case | ONNX Runtime 1.32 | Gearline |
|---|---|---|
| Products of uint8 and int8, on x86 without VNNI | Sums of two products saturate at 16 bits | Exact sums |
| MatMulNBits with `accuracy_level=4` | Rounds the activations to int8 by the weights' blocks | Rounds them by at most 32 elements |
| QMoE with `accuracy_level=4`, or with blocks of 8 bits | Rounds the activations to int8 | Keeps them as floats |
| MatMulNBits with `g_idx` and packed zero points | Drops the zero points | Uses them |
| MatMulBnb4 with `transB=0` | Transposes the weights anyway | Does not |
| QMoE with constant weights in the older shape `[experts, inputs, outputs]` | Differs from its own result for the same weights as inputs | That result |

These are refused by name: weights that are prepacked for GPUs; `do_rotary` and `past_present_share_buffer` of
QAttention; and the forms of MoE and QMoE that ONNX Runtime has only on GPUs, such as fc3 and float codes.

## Limits

| What | Limit |
|---|---|
| Opset | From {OLDEST_OPSET} to the newest that the installed onnx knows. An earlier one works for operators whose definition was still current in {OLDEST_OPSET} |
| Rank | {MAX_RANK} |
| Nesting of subgraphs and local functions | {MAX_NESTING} |
| A tree ensemble | 2^24 features and targets, and 2^28 leaves times the targets of a leaf |
| Weights of a part that is compiled on first use or runs on the host engine | 2 GB |
"""  # noqa: E501


def _kind(domain: str, op_type: str) -> str:
    if (domain, op_type) in CONVERTERS or (not domain and op_type in {"Identity", *CONTROL_CONVERTERS}):
        return "Native"
    if not domain and op_type in CONTAINER_CONVERTERS:
        return "Native on the sequences and optionals that machine code can hold"
    if lacks_native_form((domain, op_type), rules_for(domain, op_type, onnx.defs.onnx_opset_version())):
        return "Host engine"
    return "Through ONNX's definition, native where all of that is"


def page() -> str:
    built_in = {key for key, converter in CONVERTERS.items() if converter.__module__.startswith(converters.__name__)}
    built_in = {key for key in (*built_in, *OPERATORS) if key[0] not in (UNPACK[0], OWN, conditions.DOMAIN)}
    groups: dict[str, dict[str, list[str]]] = {}
    for domain, op_type in sorted(built_in | {(schema.domain, schema.name) for schema in onnx.defs.get_all_schemas()}):
        groups.setdefault(domain or "ai.onnx", {}).setdefault(_kind(domain, op_type), []).append(op_type)
    parts = [_INTRODUCTION]
    for domain, kinds in groups.items():
        parts.append(f"## {domain}\n")
        for kind, names in sorted(kinds.items(), key=lambda item: -len(item[1])):
            parts.append(textwrap.fill(f"**{kind} ({len(names)}):** {', '.join(names)}.", 120) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8", newline="\n")
