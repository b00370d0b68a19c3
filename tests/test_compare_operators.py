import onnx
import onnxruntime
import pytest
from onnxruntime.capi._pybind_state import get_all_operator_schema

from gearline.errors import Unsupported
from gearline.onnx_io.left_out import COMPARED_WITH, LEFT_OUT
from gearline.onnx_io.signatures import check_supported
from scripts.compare_operators import missing, their_operators

pytestmark = pytest.mark.skipif(
    not onnxruntime.__version__.startswith(f"{COMPARED_WITH}."), reason="another release has other operators"
)


def test_few_operators_are_missing_and_each_has_a_reason():
    assert missing() == LEFT_OUT
    assert len(LEFT_OUT) <= 20


def test_converters_know_all_attributes_and_their_defaults():
    keys = their_operators().keys() - LEFT_OUT.keys()
    refused = {}
    for schema in get_all_operator_schema():
        if (schema.domain, schema.name) in keys and not onnx.defs.has(schema.name, schema.domain):
            node = onnx.NodeProto(op_type=schema.name, domain=schema.domain)
            for name, attribute in schema.attributes.items():
                default = onnx.AttributeProto.FromString(attribute._default_value)
                node.attribute.append(default if default.type else onnx.helper.make_attribute(name, unset(attribute)))
            try:
                check_supported(node)
            except Unsupported as error:
                refused[schema.name] = str(error)
    assert not refused


def unset(attribute):
    return "" if "STRING" in str(attribute.type) else 0
