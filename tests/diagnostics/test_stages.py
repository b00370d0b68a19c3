import gearline
from gearline.diagnostics import compile_times
from tests.api.models import dense


def test_each_stage_is_timed_and_passed_on():
    heard = []
    with compile_times(lambda stage, *_: heard.append(stage)) as seconds:
        gearline.compile(dense())
    assert [*seconds, "done"] == list(dict.fromkeys(heard))
    assert {"read", "import", "fold_constants", "generate code"} <= seconds.keys()
    assert min(seconds.values()) > 0
