import onnx
import pytest

from scripts.operators_page import PAGE, page


def test_the_page_is_current():
    if f"for onnx {onnx.__version__}." not in PAGE.read_text("utf-8"):
        pytest.skip("the page lists the operators of another release of onnx")
    assert PAGE.read_text("utf-8") == page(), "Run python scripts/operators_page.py"
