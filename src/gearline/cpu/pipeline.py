"""The CPU's passes in their order, around the portable ones."""

from __future__ import annotations

from gearline.cpu.passes.block_transposes import block_transposes
from gearline.cpu.passes.coded_weights import quantised_products
from gearline.cpu.passes.expand_depthwise import expand_depthwise
from gearline.cpu.passes.lower_precision import lower_precision
from gearline.cpu.passes.mixed_precision import mixed_precision
from gearline.cpu.passes.planar import planar
from gearline.cpu.passes.pointwise_pairs import pointwise_pairs
from gearline.cpu.passes.pooled_convolutions import pooled_convolutions
from gearline.cpu.passes.round_trips import round_trips
from gearline.cpu.passes.select_kernels import select_kernels
from gearline.cpu.passes.split_keys import split_keys
from gearline.cpu.passes.sums_of_convolutions import sums_of_convolutions
from gearline.cpu.passes.taps_as_outputs import taps_as_outputs
from gearline.cpu.passes.transposed_kernels import transposed_kernels
from gearline.cpu.passes.weight_gradients import weight_gradients
from gearline.cpu.passes.winograd import winograd, winograd_in_training
from gearline.passes.arithmetic import arithmetic
from gearline.passes.attention import attention
from gearline.passes.broadcasts import broadcasts
from gearline.passes.defer_waits import defer_waits
from gearline.passes.float32_intermediates import float32_intermediates
from gearline.passes.fold_constants import fold_constants
from gearline.passes.gather_host_calls import gather_host_calls
from gearline.passes.merge_equals import common_subexpressions, equal_constants
from gearline.passes.merge_products import merge_products
from gearline.passes.movements import movements
from gearline.passes.pack_tokens import pack_tokens
from gearline.passes.pipeline import FINISH, SIMPLIFY
from gearline.passes.recompute import recompute
from gearline.passes.rewrite import Pass, dead_code
from gearline.passes.stored_once import stored_once

_ARRANGE: tuple[Pass, ...] = (
    split_keys,
    merge_products,
    fold_constants,  # joins their weights
    weight_gradients,
)

_SELECT: tuple[Pass, ...] = (
    lower_precision,
    common_subexpressions,  # layers that read one value share its codes
    sums_of_convolutions,
    planar,
    winograd,
    taps_as_outputs,
    select_kernels,
    expand_depthwise,
    pooled_convolutions,
    *FINISH,
    pointwise_pairs,
    round_trips,
    block_transposes,
)

PIPELINE: tuple[Pass, ...] = (
    dead_code,
    defer_waits,
    gather_host_calls,
    quantised_products,
    float32_intermediates,  # before any folding, which would round
    *SIMPLIFY,
    broadcasts,
    attention,
    pack_tokens,
    *_ARRANGE,
    *_SELECT,
)

# Training differentiates between these two; `ops/differentiate.py` says why there. Rounding to codes has no gradient.
BEFORE_GRADIENTS = dead_code, defer_waits, float32_intermediates, *SIMPLIFY, transposed_kernels
AFTER_GRADIENTS: tuple[Pass, ...] = (
    dead_code,
    stored_once,
    equal_constants,
    arithmetic,
    movements,
    common_subexpressions,
    attention,
    *_ARRANGE,
    mixed_precision,
    winograd_in_training,
    *_SELECT,
    recompute,  # last, since merging equal nodes would undo it
)

_ALWAYS = (weight_gradients, lower_precision, select_kernels)
OPTIONAL = (*dict.fromkeys(step.__name__ for step in PIPELINE if step not in _ALWAYS), "narrow_weights")
