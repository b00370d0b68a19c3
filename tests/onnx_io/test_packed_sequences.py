import numpy as np
import pytest

import gearline
from gearline.ops.control import Loop
from gearline.passes.loop_appends import loop_appends
from tests.support import assert_same, check, imported, onnxruntime_outputs, parse, run

X = np.arange(30, dtype=np.float32).reshape(5, 6)
CONSTANTS = """
    zero = Constant<value_ints = [0]>()  one = Constant<value_ints = [1]>()  last = Constant<value_int = -1>()
    yes = Constant<value = bool {1}>()  none = SequenceEmpty()
"""
ROW = "item = Gather(x, i)"
HEAD = "end = Add(i, one)  item = Slice(x, zero, end)"  # the first i + 1 rows
APPEND = "new = SequenceInsert(old, item)"


def looping(body, after="y = ConcatFromSequence<axis = 0>(items)", outputs="float[] y", start="none"):
    return parse(f"""g (float[n, 6] x, int64 trips, int64 p) => ({outputs}) {{
        {CONSTANTS}  some = SplitToSequence<keepdims = 0>(x)
        items = Loop(trips, yes, {start}) <body = b (int64 i, bool go, seq(float[]) old) => (on, new) {{
            on = Identity(go)  {body} }}>
        {after}
    }}""")


def feeds(trips=4, p=0):
    return {"x": X, "trips": np.array(trips), "p": np.array(p)}


@pytest.mark.parametrize(
    ("body", "joining"),
    [
        (ROW, "axis = 0, new_axis = 1"),
        (ROW, "axis = -1, new_axis = 1"),
        (ROW, "axis = 0"),
        (HEAD, "axis = 0"),
        ("end = Add(i, one)  item = Slice(x, zero, end, one)", "axis = 1"),
        ("k = Cast<to = 1>(i)  item = Mul(x, k)", "axis = 1"),
        ("item = Cast<to = 1>(i)", "axis = 0, new_axis = 1"),
    ],
)
def test_a_loop_appends_in_machine_code(body, joining):
    check(looping(f"{body} {APPEND}", f"y = ConcatFromSequence<{joining}>(items)"), feeds())


def conditional(then):
    return f"""{HEAD}  keep = Greater(i, p)
        new = If(keep) <then_branch = t () => (seq(float[]) a) {{ {then} }},
                        else_branch = e () => (seq(float[]) c) {{ c = Identity(old) }}>"""


@pytest.mark.parametrize("body", [f"{HEAD} {APPEND}", conditional("a = SequenceInsert(old, item)")])
def test_a_round_writes_only_what_it_appends(body):
    loop_appends(graph := imported(model := looping(body)), None)
    assert next(node.op for node in graph.nodes if isinstance(node.op, Loop)).appended == ((0, 0), (1, 0))
    check(model, feeds(3000, 1))


@pytest.mark.parametrize(
    "body",
    [
        f"before = SequenceAt(old, last)  item = Add(before, before) {APPEND}",
        f"item = SequenceAt(old, i) {APPEND}",
        f"{ROW}  new = SequenceInsert(old, item, i)",
        "new = SequenceErase(old)",
        "new = SequenceErase(old, p)",
        "item = SequenceAt(old, last)  new = SequenceConstruct(item, item)",
        f"""{ROW}  new = Loop(i, yes, old) <body = c (int64 j, bool g, seq(float[]) s) => (bool h, seq(float[]) t) {{
            h = Identity(g)  t = SequenceInsert(s, item) }}>""",
    ],
)
@pytest.mark.parametrize("trips", [0, 4])
def test_a_loop_reads_and_changes_its_sequence(body, trips):
    check(looping(body, start="some"), feeds(trips, 1))


@pytest.mark.parametrize(
    "after",
    [
        "y = SequenceAt(items, p)",
        "more = SequenceInsert(items, x, p)  y = ConcatFromSequence<axis = 0>(more)",
        "fewer = SequenceErase(items, p)  y = SequenceAt(fewer, last)",
    ],
)
def test_positions_count_from_both_ends_and_are_checked(after):
    with gearline.compile(model := looping(f"{HEAD} {APPEND}", after), engines=["native"]) as compiled:
        for p in range(-4, 4):
            assert_same(list(compiled.run(feeds(4, p)).values()), onnxruntime_outputs(model, feeds(4, p)))
        for p in (-5, 5):
            with pytest.raises(gearline.InvalidInput, match=f"position {p} is out of range"):
                compiled.run(feeds(4, p))


@pytest.mark.parametrize(("trips", "problem"), [(0, "empty"), (2, "must be equal")])
def test_items_that_cannot_be_joined_are_refused(trips, problem):
    with pytest.raises(gearline.InvalidInput, match=problem):
        run(looping(f"{HEAD} {APPEND}", "y = ConcatFromSequence<axis = 1>(items)"), feeds(trips))


@pytest.mark.parametrize("trips", [0, 3])
def test_a_packed_sequence_can_be_an_output(trips):
    model = looping(f"{HEAD} {APPEND}", "count = SequenceLength(items)", "seq(float[]) items, int64 count")
    check(model, feeds(trips), engines=["native", "host"])


def test_a_deferred_part_reads_a_packed_sequence():
    after = "a = Unsqueeze(p, zero)  s = ReduceSum(x, a)  more = SequenceInsert(items, s)  y = SequenceAt(more, p)"
    check(looping(f"{HEAD} {APPEND}", after), feeds(3, 1))


def test_items_of_several_ranks_stay_on_the_host_and_are_not_copied():
    model = looping(f"{HEAD} {APPEND}", "", "seq(float[]) items", start="some")
    assert not gearline.check(model, engines=["native"]).ok
    check(model, feeds(), engines=["native", "host"])


@pytest.mark.parametrize(("declared", "split"), [("int64", 2), ("int64", 9), ("int64[k]", [1, 0, 5])])
def test_a_split_whose_parts_only_a_run_knows(declared, split):
    model = parse(f"""g (float[n, m] x, {declared} split) => (seq(float[]) parts, float[] y) {{
        parts = SplitToSequence<axis = 1>(x, split)  y = ConcatFromSequence<axis = 1>(parts) }}""")
    check(model, {"x": X, "split": np.array(split)}, engines=["native", "host"])
    with pytest.raises(gearline.InvalidInput, match=r"positive|negative"):
        run(model, {"x": X, "split": -np.array(split)}, outputs=["y"])


@pytest.mark.parametrize("axis", [0, 1])
def test_a_tensor_that_a_loop_concatenates_to(axis):
    model = parse(f"""g (float[1, 2] x, int64 trips) => (float[] y, float[] z) {{
        y, z = Loop(trips, , x, x) <body = b (int64 i, bool go, float[] old, float[] _) => (bool on, new, before) {{
            on = Identity(go)  before = Identity(old)  more = Neg(old)  new = Concat<axis = {axis}>(old, more, old) }}>
    }}""")
    y = X[:1, 1:3]
    for _ in range(9):
        y, z = np.concatenate([y, -y, y], axis), y
    check(model, {"x": X[:1, 1:3], "trips": np.array(9)}, [y, z])
