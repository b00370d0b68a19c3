"""What each of two ranks does in test_ranks.py. Its arguments are the name of a scene and a folder."""

import signal
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import gearline
from gearline.train import SGD, Checkpoint, Trainer, buckets, group, register_collectives
from tests.support import parse
from tests.train.support import batches_of, bits, model_of, normal, trainer_of

comm = MPI.COMM_WORLD
rank = comm.rank


def shares(name, count, cut):
    part = slice(cut, None) if rank else slice(cut)
    return [{key: x[part] for key, x in batch.items()} for batch in batches_of(name, count)]


def assert_ranks_agree(trainer):
    first, second = comm.allgather((trainer.global_step, bits(trainer)))
    assert first == second


def equal_batches_match_one_process():
    """With batch statistics, which the backward pass reads while their bucket is being summed."""
    trainer, alone = trainer_of("cnn", comm=comm), trainer_of("cnn")
    for each in trainer, alone:
        each.fit(batches_of("cnn", 5))
    for key, x in alone.variables.items():
        np.testing.assert_allclose(trainer.variables[key], x, rtol=0, atol=1e-5)


def halves_match_the_whole(name, cut, **options):
    trainer, alone = trainer_of(name, comm=comm, **options), trainer_of(name, **options)
    with trainer.profile() as profile:
        losses = trainer.fit(shares(name, 10, cut), iterations_per_loop=3 + rank)["loss"]
    np.testing.assert_allclose(losses, alone.fit(batches_of(name, 10))["loss"], rtol=0, atol=1e-5)
    for key, x in alone.variables.items():
        np.testing.assert_allclose(trainer.variables[key], x, rtol=0, atol=1e-5)
    assert_ranks_agree(trainer)
    assert trainer.bytes_per_step == 8 + sum(x.nbytes for x in trainer.variables.values())
    names = ["".join(row.nodes[:1]) for row in profile.rows]
    sent = next(i for i, row in enumerate(profile.rows) if row.kind == "collective")
    assert any(name.endswith("(backward)") for name in names[sent:]), "a bucket leaves during the backward pass"
    assert profile.phases["all-reduce"] > 0


def ranks_accumulate_and_sum_once_a_step():
    trainer, alone, mine = trainer_of("mlp", comm=comm, accumulate=2), trainer_of("mlp"), shares("mlp", 3, 3)
    parts = [{key: x[part] for key, x in batch.items()} for batch in mine for part in (slice(1), slice(1, None))]
    losses = trainer.fit(parts if rank else [*parts[:4], mine[2]])["loss"]
    np.testing.assert_allclose(losses, alone.fit(batches_of("mlp", 3))["loss"], rtol=0, atol=1e-5)
    assert_ranks_agree(trainer)


def failures_stop_all_ranks(folder):
    trainer, batches = trainer_of("cnn", comm=comm), shares("cnn", 6, 3)
    for spoilt, error, text in (
        ({"labels": [0, 5, 0]}, gearline.InvalidInput, "label 5"),
        ({"x": np.full((3, 2, 8, 8), np.inf, np.float32)}, gearline.Overflow, "loss is not finite"),
        ({"x": "text"}, gearline.InvalidInput, "must be an array"),
    ):
        done = trainer.global_step
        with pytest.raises(error, match=f"In step {done + 2}: .*{text}"):
            trainer.fit([batches[0], batches[1] | (spoilt if rank else {}), batches[2]])
        assert trainer.global_step == done + 1
        assert_ranks_agree(trainer)

    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        history = trainer.fit(batches[: 2 if rank else 6], callbacks=[Checkpoint(folder / "last")])
    assert history["step"].tolist() == [4, 5]
    assert [str(x.message) for x in warned] == ["Rank 1 has run out of batches. All stop at step 5."] * (1 - rank)

    before = bits(trainer)
    trainer.step(batches[0])
    with pytest.raises(gearline.InvalidFile, match="cannot be read"):
        trainer.restore(folder / "absent")
    trainer.restore(folder / ("absent" if rank else "last"))
    assert (trainer.global_step, bits(trainer)) == (5, before)
    assert_ranks_agree(trainer)


def operators():
    register_collectives(comm)
    text = """g (float[n] x) => (float[n] a, float[n] b, float[n] c, float[m] d, float[k] e) {
        a = gearline.mpi.AllReduce(x) b = gearline.mpi.AllReduce<reduction = "max">(x)
        c = gearline.mpi.Broadcast<root = 1>(x) d = gearline.mpi.AllGather(x) e = gearline.mpi.ReduceScatter(a)
    }"""
    model = gearline.compile(parse(text, gearline_mpi=1), threads=1)
    with pytest.raises(gearline.Error, match="must do the same things"):
        model.run({"x": [1.0] * (2 + rank)})
    results = [x.tolist() for x in model.run({"x": [[1.0, 5.0], [2.0, 3.0]][rank]}).values()]
    assert results == [[3, 8], [2, 5], [2, 3], [1, 5, 2, 3], [[6], [16]][rank]]


def operators_overlap_other_work():
    """Rank 1 starts only once rank 0 has passed its collectives, and has reached a node that needs neither."""

    def signal_(x):
        if not rank:
            comm.send(None, 1)
        return x

    gearline.register_op("Signal", domain="ranks", shapes=lambda x: (x.dtype, x.shape), function=signal_)
    first, second = "[first] a = gearline.mpi.AllReduce(x)", "[second] b = gearline.mpi.AllReduce(minus)"
    text = "g (float[n] x) => (float[n] y) {{ minus = Neg(x) {} {} c = ranks.Signal(x) d = Mul(b, c) y = Sub(d, a) }}"
    marks = {"first": {"group": "g"}, "second": {"group": "g"}}
    model = gearline.compile(parse(text.format(first, second), gearline_mpi=1, ranks=1), threads=1, marks=marks)
    for _ in range(2):
        if rank:
            comm.recv(source=0)
        assert model.run({"x": [1.0 + rank]})["y"] == [-6, -9][rank]

    order = (second, first) if rank else (first, second)
    model = gearline.compile(parse(text.format(*order), gearline_mpi=1, ranks=1), threads=1)
    with pytest.raises(gearline.Error, match=r"rank 0 runs 'first'.* rank 1 runs 'second'"):
        model.run({"x": [1.0]})
    if rank:
        comm.recv(source=0)


def groups_overlap_each_other():
    """Rank 1 starts group "a" only once it has the results of "b", which rank 0 starts after "a"."""
    a = "[a1] a = gearline.mpi.AllReduce(x) [a2] c = gearline.mpi.AllGather(x)"
    b = "[b1] b = gearline.mpi.AllReduce(x) [b2] d = gearline.mpi.Broadcast(x)"
    late = "zero = Sub(b, b) none = Mul(zero, d) late = Add(x, none) " + a.replace("(x)", "(late)")
    text = f"g (float[n] x) => (b, d, a, c) {{ {f'{b} {late}' if rank else f'{a} {b}'} }}"
    marks = {name: {"group": name[0]} for name in ("a1", "a2", "b1", "b2")}
    model = gearline.compile(parse(text, gearline_mpi=1), threads=1, marks=marks)
    for x in 1.0, 2.0:
        results = model.run({"x": [x + 10 * rank]})
        assert [y.tolist() for y in results.values()] == [[2 * x + 10], [x], [2 * x + 10], [x, x + 10]]
        with pytest.raises(gearline.Error, match="must do the same things"):  # when only rank 0 has started "a"
            model.run({"x": [100.0] * (1 + rank)})

    members = ["[b1] b = gearline.mpi.AllReduce(x)", "[b2] d = gearline.mpi.AllReduce(minus)"][:: -1 if rank else 1]
    text = f"g (float[n] x) => (b, d) {{ minus = Neg(x) {' '.join(members)} }}"
    model = gearline.compile(parse(text, gearline_mpi=1), threads=1, marks={x: marks[x] for x in ("b1", "b2")})
    with pytest.raises(gearline.Error, match=r"rank 0 runs 'b1'.* rank 1 runs 'b2'"):
        model.run({"x": [1.0]})


def summaries_have_the_gradient_of_all_ranks():
    trainer, alone = trainer_of("mlp", comm=comm, summaries=["*.grad"]), trainer_of("mlp", summaries=["*.grad"])
    trainer.fit(shares("mlp", 3, 1))
    alone.fit(batches_of("mlp", 3))
    assert len(alone.summaries) == len(alone.trainable)
    for name, x in alone.summaries.items():
        np.testing.assert_allclose(trainer.summaries[name], x, rtol=0, atol=1e-5)


def work(folder):
    buckets.BUCKET_BYTES = 500
    halves_match_the_whole("cnn", 3, batch_statistics=False)
    halves_match_the_whole("transformer", 1)  # unequal shares, and labels that are ignored
    equal_batches_match_one_process()
    ranks_accumulate_and_sum_once_a_step()
    failures_stop_all_ranks(folder)
    operators()
    operators_overlap_other_work()
    groups_overlap_each_other()
    summaries_have_the_gradient_of_all_ranks()

    model = model_of("g (float[n, 3] x) => (float[n, 2] y) { y = MatMul(x, w) }", w=normal(3, 2, seed=rank))
    trainer = Trainer(model, loss="y", optimizer=SGD(0.1), comm=comm)
    assert np.array_equal(trainer.variables["w"], normal(3, 2))
    if rank == 0:  # while the other one exits
        with pytest.raises(gearline.Error, match="Rank 1 has exited"):
            trainer.step({"x": normal(2, 3)})


def finalise(folder):
    """With trainers that are closed, dropped and still open, and with communicators to spare."""
    for _ in range(2100):  # MPICH has 2,048 communicators
        group.Group(comm, 30).close()
    assert len(group._links) < 100

    closed, dropped, kept = (trainer_of("mlp", comm=comm) for _ in range(3))
    register_collectives(comm)
    batch = batches_of("mlp")[0]
    for trainer in closed, dropped, kept:
        trainer.step(batch)
    closed.close()
    del dropped
    if rank == 0:  # while the other one finalises
        with pytest.raises(gearline.Error, match="Rank 1 has exited"):
            kept.step(batch)
    MPI.Finalize()
    assert not group._links
    with pytest.raises(gearline.Error, match=["Rank 1 has exited", "MPI has been finalised"][rank]):
        kept.step(batch)
    with pytest.raises(gearline.InvalidOption, match="Finalize"):
        trainer_of("mlp", comm=comm)
    kept.save(folder / f"checkpoint {rank}")
    kept.close()


def stall(folder):
    trainer = trainer_of("mlp", comm=comm, timeout=30)
    trainer._group._link._timeout = 0.2  # only now, since one rank may take longer to compile
    if rank:
        time.sleep(600)
    with pytest.raises(gearline.Timeout, match=r"have not answered for 0\.2 s"):
        trainer.step(batches_of("mlp")[0])


def die(folder):
    trainer = trainer_of("mlp", comm=comm)
    if rank:
        signal.raise_signal(signal.SIGKILL)
    trainer.step(batches_of("mlp")[0])


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
    Path(sys.argv[2], f"done {rank}").touch()
