import numpy as np
import pytest

from gearline import InvalidOption
from gearline.validation import checked_count, optional_count, unknown_in_option, unknown_name


def test_a_count_is_any_integer_from_its_least():
    assert (checked_count("n", np.int8(3)), checked_count("n", 0, 0), optional_count("n", None)) == (3, 0, None)


@pytest.mark.parametrize("value", [0, -1, True, 1.0, "1", None])
def test_anything_else_is_refused_by_name(value):
    with pytest.raises(InvalidOption, match="threads must be a positive integer"):
        checked_count("threads", value)


def test_a_run_is_offered_only_a_close_name_and_an_option_the_nearest_five():
    assert unknown_name("input", "imgae", ["image", "mask"]) == "The model has no input 'imgae': did you mean 'image'?"
    assert unknown_name("input", 7, ["image"]) == "The model has no input 7."
    assert str(unknown_in_option("outputs", "x", "abcdefg")).count("', '") == 4
