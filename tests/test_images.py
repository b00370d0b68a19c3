import copy
import math
import pickle

import numpy as np
import pytest

from gearline import Image, InvalidOption
from gearline.images import from_records, to_records


def test_equal_settings_are_equal_however_they_are_given():
    image = Image(size=[np.int64(4), "w"], matrix=np.eye(3, dtype=int), std=[1, 2, math.inf], per_run={"pad", "crop"})
    same = Image(size=(4, "w"), matrix=[[1, 0, 0], [0, 1, 0], [0, 0, 1]], std=image.std, per_run=["crop", "pad"])
    assert {image, copy.copy(image), pickle.loads(pickle.dumps(image))} == {same}
    assert from_records(to_records({"x": image})) == {"x": image}


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("format", "nv12"), ("size", (0, 4)), ("size", "hw"), ("size", 224), ("crop", (-1, 0, 4, 4)),
        ("crop", (0, 0, 0, 4)), ("crop", (0, 0, 1.5, 4)), ("matrix", [[1 << 15] * 3] * 3), ("bias", (1, 2)),
        ("resize", 224), ("swap", "yes"), ("scale", 0), ("mean", math.nan), ("mean", None), ("std", (1, 0, 1)),
        ("std", math.nan), ("pad", (0, 0, 0, -1)), ("per_run", "crop"), ("per_run", ["size"]), ("max_bytes", 0),
    ],
)  # fmt: skip
def test_a_bad_value_names_its_field(field, value):
    with pytest.raises(InvalidOption, match=f"Image: {field} must be"):
        Image(**{field: value})


def test_a_misspelt_field_gets_a_suggestion():
    with pytest.raises(InvalidOption, match="no field 'antialiased': did you mean 'antialias'"):
        Image(antialiased=True)
