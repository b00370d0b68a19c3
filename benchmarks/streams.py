"""What streams gain, what a weight pool saves, and how tight the arena is.

python -m benchmarks.streams
"""

import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import gearline
from benchmarks.catalogue import CASES, select
from benchmarks.harness import in_new_process, in_turns, parser_for, show, table
from benchmarks.worker import memory_mb

POOL_MB = 64


def chain_model(chains: int, length: int) -> Any:
    """Independent chains of products of 16 x 64 by 64 x 64."""
    from onnx import TensorProto, helper, numpy_helper

    rng, nodes, weights = np.random.default_rng(0), [], []
    for c in range(chains):
        for i in range(length):
            weights.append(numpy_helper.from_array(rng.standard_normal((64, 64), np.float32) / 8, f"w{c}_{i}"))
            nodes.append(helper.make_node("MatMul", [f"x{c}_{i}", f"w{c}_{i}"], [f"x{c}_{i + 1}"]))
    inputs, outputs = (
        [helper.make_tensor_value_info(f"x{c}_{i}", TensorProto.FLOAT, [16, 64]) for c in range(chains)]
        for i in (0, length)
    )
    return helper.make_model(helper.make_graph(nodes, "chains", inputs, outputs, weights))


def chains() -> str:
    """With two threads both times."""
    source = chain_model(8, 50)
    models = [gearline.compile(source, threads=2, streams=streams) for streams in (1, 2)]
    feeds = {x.name: np.random.default_rng(1).standard_normal((16, 64), np.float32) for x in models[0].inputs}
    np.testing.assert_equal(*(model.run(feeds) for model in models))
    one, two = in_turns([lambda _, model=model: model.run(feeds) for model in models], 40, 50)
    return f"{two * 1e3:.0f} µs on two streams, **{one / two:.2f}** times as fast as on one"


def pool(folder: Path) -> str:
    """Each file is loaded and run in a fresh process, whose peak resident memory counts."""
    found = []
    with tempfile.TemporaryDirectory() as scratch:
        for weight_pool in None, POOL_MB << 20:
            with gearline.compile(folder / "model.onnx", weight_pool=weight_pool) as model:
                model.save(path := Path(scratch) / f"{weight_pool}.gear")
            found.append(in_new_process(resident, path, folder / "inputs.npz"))
    (want, mapped_mb, mapped_ms), (got, mb, ms) = found
    np.testing.assert_equal(got, want)
    return f"The same bits, with a peak of {mb:.0f} MB against {mapped_mb:.0f}, in {ms:.0f} ms against {mapped_ms:.0f}"


def resident(path: Path, inputs: Path) -> tuple[dict[str, np.ndarray], float, float]:
    model, feeds = gearline.load(path), dict(np.load(inputs))
    (ms,) = in_turns([lambda _: model.run(feeds)], 15)
    return model.run(feeds), memory_mb(), ms


def arena(folder: Path) -> float:
    """With fixed dims and one stream. Only plans the model: it makes no code, and times nothing."""
    from gearline.cpu.backend import CpuBackend
    from gearline.cpu.pipeline import PIPELINE
    from gearline.graph import dims
    from gearline.onnx_io.importer import ImportOptions, import_model
    from gearline.onnx_io.source import read_model
    from gearline.passes.pipeline import optimise
    from gearline.passes.rewrite import Settings
    from gearline.plan import emitter
    from gearline.target import find_target

    shapes = {name: array.shape for name, array in np.load(folder / "inputs.npz").items()}
    imported, target = import_model(read_model(folder / "model.onnx"), ImportOptions(shapes)), find_target("host")
    optimise(imported.graph, Settings(target), PIPELINE)
    lay_out, sizes, peaks = emitter.lay_out, [0], [0]

    def measured(uses: Any, buffers: Any, order: Any) -> Any:
        layout = lay_out(uses, buffers, order)
        sizes.append(layout.offsets(dims.typical, int.__add__, lambda ends: max(ends, default=0))[1])
        times: dict[Any, list[int]] = {}
        for time_, use in enumerate(uses):
            for buffer in {*use.reads, *use.writes} & buffers:  # a result that overwrites its input counts once
                times.setdefault(layout.in_place.get(buffer, buffer), []).append(time_)
        live = np.zeros(len(uses), np.int64)
        for buffer, each in times.items():
            live[each[0] : each[-1] + 1] += dims.typical(buffer.size)
        peaks.append(int(live.max()))
        return layout

    with mock.patch.object(emitter, "lay_out", measured):
        emitter.Emitter(imported.graph, imported.output_names, CpuBackend(target), (), emitter.Overlap(streams=1))
    return max(sizes) / max(*peaks, 1)


def main() -> None:
    given = parser_for(__doc__).parse_args()
    rows = [
        ["Eight chains of 50 products of 16 x 64 by 64 x 64", chains()],
        [f"bert-base through a pool of {POOL_MB} MB", pool(CASES["bert-base"].folder(given.root))],
    ]
    # piper's sizes depend on its values.
    ratios = {case.name: arena(case.folder(given.root)) for case in select(["zoo"]) if case.name != "piper"}
    worst = max(ratios, key=ratios.__getitem__)
    tightness = f"At most {ratios[worst]:.3f} ({worst}), over the zoo but for piper"
    rows.append(["The arena over the largest sum of live buffers, with fixed dims", tightness])
    show(given, "streams", table(["Case", "Result"], rows, words=2))


if __name__ == "__main__":
    main()
