import json

import pytest

from bisect_trt.backends.protocol import Layer
from bisect_trt.backends.tensorrt.inspector import onnx_nodes, parse_layers


@pytest.mark.parametrize("separator", ["\x1f", "\x1e", "", ", "])
def test_fused_nodes_are_found_whatever_separates_them(separator):
    groups = ["[ONNX Layer: /a/Add]", "[ONNX Layer: b[0]]", "[ONNX Layer: é | f]", "[ONNX Layer: /a/Add]"]
    assert onnx_nodes(separator.join(groups)) == ("/a/Add", "b[0]", "é")


def test_detailed_layers_with_a_raw_separator():
    row = {"Name": "k", "Outputs": [{"Name": "t"}], "Metadata": "[ONNX Layer: a]@[ONNX Layer: b]"}
    text = json.dumps({"Layers": [row, {"Name": "copy", "Metadata": None}], "Bindings": ["x"]})
    assert parse_layers(text.replace("@", "\x1f")) == (Layer("k", ("a", "b"), ("t",)), Layer("copy", (), ()))


def test_bare_names():
    assert parse_layers('{"Layers": ["k"]}') == (Layer("k", (), ()),)


def test_one_broken_layer_spares_the_rest():
    text = '{"Layers": [{"Name": "a"b", "Outputs": [{"Name": "s"}]}, {"Name": "k", "Outputs": ["t"]}]}'
    assert parse_layers(text) == (Layer("k", (), ("t",)),)


@pytest.mark.parametrize("text", ["", "null", "{}", '{"Layers": 3}', "not JSON"])
def test_anything_else_gives_no_layers(text):
    assert parse_layers(text) == ()
