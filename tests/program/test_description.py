import functools
import operator

import pytest

from gearline import InvalidFile
from gearline.program import file
from tests.program.descriptions import description_of, with_description
from tests.runtime.toy import toy_program


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["target"], 7, "target has 7 in place of a value of type str"),
        (["stages"], True, "stages has True"),
        (["ranges", "n"], [1, 2, 3], "a list of 3 in place of 2"),
        (["ranges", "n"], [2, 1], "'n' has the range 2 to 1"),
        (["image"], {"symbols": {}}, "image lacks code, imports"),
        (["image", "imports"], {"exp": 1 << 30}, "an import's offset is 1073741824"),
        (["host_calls", 0, "mode"], "magic", "unknown 'magic'"),
        (["host_calls", 0, "model"], 1, "an attachment is 1"),
        (["inputs", 0, "address"], -1, "a register is -1"),
        (["inputs", 0, "dtype"], "f4,f4", "element type 'f4,f4'"),
        (["inputs", 0, "extents"], [], "an extent for each axis"),
        (["defaults", "mode", "offset"], 57, "default of 'mode' is 57, and must be from 0 to 56"),
        (["state", "growths"], [{"extent": "a", "result": "y"}], "growth 0 is incomplete"),
    ],
)
def test_a_wrong_description_is_refused_with_the_reason(path, value, message):
    data = b"".join(file.parts(toy_program()))
    description = description_of(data)
    functools.reduce(operator.getitem, path[:-1], description)[path[-1]] = value
    with pytest.raises(InvalidFile, match=message):
        file.load(with_description(data, description))
