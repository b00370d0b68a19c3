import json
import zlib
from pathlib import Path

from gearline.program import file
from gearline.program.debug_info import DebugInfo


def test_fields_that_a_later_release_appends_are_ignored():
    packed = file.load(Path(__file__).parents[1] / "fixtures/dynamic.gear").contents
    raw = DebugInfo(*json.loads(zlib.decompress(packed)))
    for record in *raw.layers, *raw.values, *raw.tasks, *raw.ends, *raw.blocks:
        record.append("later")
    assert DebugInfo.unpack(zlib.compress(json.dumps([*raw, "later"]).encode())) == DebugInfo.unpack(packed)
