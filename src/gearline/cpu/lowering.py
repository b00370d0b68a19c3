"""The CPU's lowering table: which kernel computes each anchor operator."""

from __future__ import annotations

from collections.abc import Sequence

from gearline.codegen.builder import Builder
from gearline.codegen.tensors import Source, Stored
from gearline.cpu.kernels import loops, rows
from gearline.cpu.kernels.attention import attention
from gearline.cpu.kernels.attention_gradient import attention_gradient
from gearline.cpu.kernels.block_transpose import block_transpose
from gearline.cpu.kernels.compact import compact
from gearline.cpu.kernels.couple import couple
from gearline.cpu.kernels.cumulate import cumulate
from gearline.cpu.kernels.forest import forest
from gearline.cpu.kernels.ngrams import count_ngrams, tokenise
from gearline.cpu.kernels.non_max_suppression import non_max_suppression
from gearline.cpu.kernels.packed_tokens import number_tokens, packed_attention, packed_attention_gradient
from gearline.cpu.kernels.paged import paged_attention, store_pages
from gearline.cpu.kernels.preprocess import preprocess
from gearline.cpu.kernels.scatter import scatter
from gearline.cpu.kernels.sort import argsort
from gearline.cpu.kernels.top_k import top_k
from gearline.cpu.kernels.visible_keys import visible_keys
from gearline.cpu.ops.packed import KernelForm
from gearline.ops.attention import Attention, AttentionGradient, VisibleKeys
from gearline.ops.block_transpose import BlockTranspose
from gearline.ops.compact import Compact
from gearline.ops.couple import Couple
from gearline.ops.cross_entropy import CrossEntropy
from gearline.ops.cumulate import Cumulate
from gearline.ops.custom import Custom
from gearline.ops.elementwise import FUNCTIONS
from gearline.ops.forest import Forest
from gearline.ops.multi_output import MultiOutput
from gearline.ops.ngrams import CountNgrams, Tokenise
from gearline.ops.non_max_suppression import NonMaxSuppression
from gearline.ops.packed_tokens import NumberTokens, PackedAttention, PackedAttentionGradient
from gearline.ops.paged import PagedAttention, StorePages
from gearline.ops.preprocess import Preprocess
from gearline.ops.quantise import QuantiseRows
from gearline.ops.reduce import Norm, NormGradient, Reduce, Softmax, SoftmaxGradient, neutral
from gearline.ops.scatter import Scatter
from gearline.ops.sort import Argsort, TopK
from gearline.plan.backend import Lowerings

_OUTPUT_COST = 12  # instructions for one vector of one result of a `MultiOutput`


def _reduce(op: Reduce, k: Builder, x: Sequence[Source], y: Sequence[Stored]) -> None:
    start, combine = neutral(op.function, x[0].dtype), FUNCTIONS[op.function].kernel
    loops.reduce(k, x[0], y[0], op.axes, start, combine, sums=op.function == "add")


def _multi_output(op: MultiOutput, k: Builder, inputs: Sequence[Source], outputs: Sequence[Stored]) -> None:
    for index in loops.elements(k, inputs[0].shape, [*inputs, *outputs], _OUTPUT_COST * len(inputs)):
        for y, value in zip(outputs, [x.load(index) for x in inputs], strict=True):
            y.store(index, value)


LOWERINGS: Lowerings = {
    Argsort: argsort,
    Attention: attention,
    AttentionGradient: attention_gradient,
    BlockTranspose: block_transpose,
    Compact: compact,
    Couple: couple,
    CountNgrams: count_ngrams,
    CrossEntropy: lambda op, k, x, y: rows.cross_entropy(k, x[0], x[1], y[0]),
    Cumulate: cumulate,
    Custom: Custom.write_kernel,
    Forest: forest,
    KernelForm: lambda op, k, x, y: op.lower(k, x, y),
    MultiOutput: _multi_output,
    NonMaxSuppression: non_max_suppression,
    Norm: lambda op, k, x, y: rows.normalise(k, x[0], y[0], op.epsilon, centred=op.centred),
    NormGradient: lambda op, k, x, y: rows.norm_gradient(k, x[0], x[1], y[0], op.norm.epsilon, centred=op.norm.centred),
    NumberTokens: number_tokens,
    PackedAttention: packed_attention,
    PackedAttentionGradient: packed_attention_gradient,
    PagedAttention: paged_attention,
    Preprocess: lambda op, k, x, y: preprocess(k, op.form, x[0], op.settings(k, x[1:]), y[0]),
    QuantiseRows: lambda op, k, x, y: rows.quantise(k, x[0], *y),
    Reduce: _reduce,
    Scatter: scatter,
    Softmax: lambda op, k, x, y: rows.softmax(k, x[0], y[0], log=op.log),
    SoftmaxGradient: lambda op, k, x, y: rows.softmax_gradient(k, x[0], x[1], y[0], log=op.log),
    Tokenise: tokenise,
    StorePages: store_pages,
    TopK: top_k,
    VisibleKeys: visible_keys,
}
