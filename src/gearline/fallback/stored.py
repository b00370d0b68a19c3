"""Turns the ONNX that a `Host` node stores into a Python function."""

from __future__ import annotations

import random
from collections.abc import Collection
from typing import Any

import onnx

from gearline.fallback.interpreter import interpret
from gearline.fallback.reference import Evaluator
from gearline.fallback.specialise import Compiler, Function, Specialiser
from gearline.onnx_io.importer import ImportOptions, import_model
from gearline.onnx_io.source import read_model
from gearline.ops.control import Host
from gearline.passes.float32_intermediates import float32_intermediates


def function_for(mode: str, stored: bytes, constants: Collection[str], compiler: Compiler) -> Function:
    """`compiler` is given whole models: the stored one itself, or its specialised versions, or a loop's body."""
    model = onnx.ModelProto.FromString(stored)
    if mode == "reference":
        return Evaluator(model, compiler)
    return Specialiser(model, constants, compiler) if mode == "specialise" else compiler(model)


def interpreter(seeds: random.Random) -> Compiler:
    """A compiler that makes no machine code and optimises nothing, in nested parts neither."""

    def compiler(model: onnx.ModelProto) -> Function:
        graph = import_model(read_model(model), ImportOptions(rewrites_strings=False)).graph
        float32_intermediates(graph)
        ops = [node.op for part in graph.walk() for node in part.nodes if isinstance(node.op, Host)]
        functions = {id(op): function_for(op.mode, op.model, op.constants, compiler) for op in ops}

        def run(inputs: list[Any]) -> list[Any]:
            return interpret(graph, inputs, seed=seeds.getrandbits(63), host=lambda op, xs: functions[id(op)](xs))

        return run

    return compiler
