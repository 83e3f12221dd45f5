"""The models that users really have, and the files that are no model."""

import numpy as np
import onnx
import onnx_graphsurgeon
import pytest

from bisect_trt import InputError
from bisect_trt.graph.export import to_model
from bisect_trt.graph.load import load_model
from tests.graph.models import (
    LOW,
    PRECISIONS,
    X,
    case_of,
    cast_model,
    emulated,
    nodes_of,
    operand_types,
    parse,
)

CHAIN = "(float[4] x) => (float[4] y) { a = Abs(x)  b = Sqrt(a)  y = Neg(b) }"
WEIGHT = np.arange(400, dtype=np.float32).reshape(4, 100) / 400
# A graph, its feeds, and the value of `y`.
SHAPES = {
    "dynamic": ("(float[n] x) => (float[n] y) { y = Neg(x) }", {"x": X}, -X),
    "shape tensor": (
        "(float[4] x, int64[2] s) => (float[a,b] y) { y = Reshape(x, s) }",
        {"x": X, "s": np.int64([2, 2])},
        X.reshape(2, 2),
    ),
    "empty": (
        "(float[n] e, float[4] x) => (float[m] y) { a = Exp(e)  y = Concat<axis=0>(a, x) }",
        {"e": X[:0], "x": X},
        X,
    ),
    "empty output": ("(float[n] x) => (float[n] y) { y = Exp(x) }", {"x": X[:0]}, X[:0]),
    "data-dependent": (
        "(float[4] x) => (float[1,n] y) { a = Relu(x)  at = NonZero(a)  y = Gather(x, at) }",
        {"x": X},
        X[X > 0][None],
    ),
    "omitted operand": (
        '(float[4] x, float top) => (float[4] y) { y = Clip(x, "", top) }',
        {"x": X, "top": np.array(1, np.float32)},
        X.clip(None, 1),
    ),
    "input as output": ("(float[4] x) => (float[4] x, float[4] y) { y = Neg(x) }", {"x": X}, -X),
    "constant output": (
        "(float[4] x) => (float[1] y, float[4] z) { y = Constant<value_floats=[2.0]>()  z = Mul(x, y) }",
        {"x": X},
        np.float32([2]),
    ),
    "sequence inside": (
        """(float[4] x) => (float[8] y) {
            a = Neg(x)  s = SequenceConstruct(a, x)  y = ConcatFromSequence<axis=0>(s) }""",
        {"x": X},
        np.concatenate([-X, X]),
    ),
    "unsorted": ("(float[4] x) => (float[4] y) { y = Neg(a)  a = Abs(x) }", {"x": X}, -abs(X)),
    "local functions": (
        """(float[4] x) => (float[4] y) { a = local.Twice(x)  y = local.Twice(a) }
        <domain: "local", opset_import: ["": 17, "local": 1]> Twice(p) => (q) { q = local.Plus(p, p) }
        <domain: "local", opset_import: ["": 17]> Plus(p, r) => (q) { q = Add(p, r) }""",
        {"x": X},
        4 * X,
    ),
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("kind", SHAPES)
def test_each_kind_of_graph_is_cast_and_run(kind, precision):
    text, feeds, expected = SHAPES[kind]
    model = parse(text)
    np.testing.assert_array_equal(case_of(model, feeds, precision).expected["y"], expected, strict=True)
    cast = cast_model(model, feeds, precision)
    assert [end.name for end in cast.graph.output] == [end.name for end in model.graph.output]
    assert emulated(model, feeds, precision).verdict == "healthy"


def test_an_initializer_listed_as_an_input_may_be_fed_or_not():
    model = parse("(float[4] x, float[4] w) => (float[4] y) { y = Add(x, w) }", w=X)
    for feeds, expected in ({"x": X}, 2 * X), ({"x": X, "w": -X}, 0 * X):
        np.testing.assert_array_equal(case_of(model, feeds, "fp16").expected["y"], expected)
        assert [end.name for end in cast_model(model, feeds, "fp16").graph.input] == list(feeds)


@pytest.mark.parametrize(
    ("given", "used"),
    [
        (["", "", ""], ["Abs_0", "Sqrt_1", "Neg_2"]),
        (["same", "same", "same_1"], ["same", "same_1_", "same_1"]),
        (["", "Abs_0", "cast_y"], ["Abs_0_", "Abs_0", "cast_y"]),
        (["层/一", "größe 2", "🙂"], ["层/一", "größe 2", "🙂"]),
    ],
)
def test_results_use_the_users_names_where_they_are_unique(given, used):
    model = parse(CHAIN, 11)
    for node, name in zip(model.graph.node, given, strict=True):
        node.name = name
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = "范围/é:0"
    rows = emulated(model, {"x": X}, "bf16").tensors
    assert [(row.node, row.name) for row in rows] == list(zip(used, ["范围/é:0", "b", "y"], strict=True))
    assert all(operand_types(cast_model(model, {"x": X}, "bf16"))[name] == [LOW["bf16"]] for name in used)


def test_the_callers_model_is_not_changed():
    model = parse(CHAIN, 11)
    before = model.SerializeToString()
    emulated(model, {"x": X}, "bf16")
    assert model.SerializeToString() == before


def test_no_doc_string_or_metadata_reaches_the_cast_graph():
    text = """(float[4] x, bool c) => (float[4] y) {
        s = Shape(x)  a = ConstantOfShape<value=float[1]{1}>(s)
        y = If(c) <then_branch = SECRET () => (float[4] t) { t = Add(x, w) },
                   else_branch = SECRET () => (float[4] e) { e = LeakyRelu<alpha=0.5>(a) }> }"""
    model = parse(text, w=X)
    model.producer_name = model.domain = model.graph.name = "SECRET"
    graph, nodes = model.graph, list(nodes_of(model.graph))
    attributes = [attribute for node in nodes for attribute in node.attribute]
    tensors = [*graph.initializer, *(attribute.t for attribute in attributes if attribute.HasField("t"))]
    for piece in (model, graph, *graph.input, *graph.output, *nodes, *tensors, *attributes):
        piece.doc_string = "SECRET"
        if hasattr(piece, "metadata_props"):
            piece.metadata_props.add(key="SECRET", value="SECRET")
    for precision in PRECISIONS:
        assert b"SECRET" not in cast_model(model, None, precision).SerializeToString()


def save_external(folder, **entries):
    """A model beside its weights. `entries` replace what it says about them."""
    model = parse("(float[4] x) => (float[100] y) { y = MatMul(x, w) }", w=WEIGHT)
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="w.bin")
    for entry in model.graph.initializer[0].external_data:
        entry.value = str(entries.get(entry.key, entry.value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_is_read_directly_and_through_a_hubs_links(tmp_path):
    path = save_external(tmp_path / "snapshot")
    direct = case_of(path, {"x": X}).expected["y"]
    np.testing.assert_allclose(direct, X @ WEIGHT, rtol=1e-5)
    (tmp_path / "blobs").mkdir()
    for index, file in enumerate(list(path.parent.iterdir())):
        file.rename(tmp_path / f"blobs/{index}")
        file.symlink_to(f"../blobs/{index}")
    np.testing.assert_array_equal(case_of(path, {"x": X}).expected["y"], direct)


def refusal(model) -> str:
    with pytest.raises(InputError) as caught:
        emulated(model)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "gone.bin"}, "'gone.bin' is not in"),
        ({"location": "../w.bin"}, "leaves the model's folder"),
        ({"location": "link.bin"}, "leaves the model's folder"),
        ({"location": "empty.bin"}, "ends before tensor 'w' does"),
        ({"length": 1 << 50}, "ends before tensor 'w' does"),
        ({"offset": -1600}, "ends before tensor 'w' does"),
        ({"length": 8}, "'w' is damaged"),
        ({"offset": "one"}, "'w' is damaged"),
    ],
)
def test_bad_external_data_is_refused(tmp_path, entries, message):
    save_external(tmp_path)
    path = save_external(tmp_path / "inner", **entries)
    (path.parent / "link.bin").symlink_to("../w.bin")
    (path.parent / "empty.bin").touch()
    assert message in refusal(path)


def test_an_absolute_external_path_and_unloaded_weights_are_refused(tmp_path):
    outer = save_external(tmp_path)
    assert "leaves" in refusal(save_external(tmp_path / "inner", location=tmp_path / "w.bin"))
    assert "Pass its path" in refusal(onnx.load(outer, load_external_data=False))


@pytest.mark.parametrize("dtype", ["FLOAT", "BFLOAT16", "INT4", "STRING"])
@pytest.mark.parametrize("dims", [[1 << 40], [1 << 33], [1 << 40, 1 << 40], [-1]])
def test_a_header_that_claims_a_huge_array_is_refused(dtype, dims):
    model = parse("(float[4] x) => (float[4] y) { y = Add(x, w) }", w=X)
    weight = model.graph.initializer[0]
    weight.dims[:], weight.data_type = dims, getattr(onnx.TensorProto, dtype)
    assert "'w' is damaged" in refusal(model)


@pytest.mark.parametrize(
    "content", [b"", b"not a model\n", b'{"a": 1}', parse(CHAIN).SerializeToString()[:60]]
)
def test_a_file_that_is_no_model_is_refused(tmp_path, content):
    (tmp_path / "model.onnx").write_bytes(content)
    assert "model.onnx is not an ONNX model" in refusal(tmp_path / "model.onnx")


def test_a_name_that_is_not_utf8_is_refused():
    assert "not UTF-8" in refusal(parse(CHAIN).SerializeToString().replace(b"Sqrt", b"Sq\xff\xfe"))


def test_what_is_no_file_is_refused(tmp_path):
    assert "Is a directory" in refusal(tmp_path)
    assert "No such file" in refusal(tmp_path / "absent.onnx")
    assert "not int" in refusal(3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[4] x) => (float[4] y) { y = Neg(a)  a = Add(x, b)  b = Neg(a) }", "cycle through node 'A'"),
        ("(float[4] x) => (float[4] y) { y = Add(x, y) }", "cycle through node 'Y'"),
        ("(float[4] x) => (float[4] y) { y = Add(x, b) }", "reads 'b', which nothing"),
        ("(float[4] x) => (float[4] y) { y = Neg(x)  y = Abs(x) }", "'y' a value twice"),
        ("(float[4] x) => (float[4] y) { a = Neg(x) }", "No node writes the output 'y'"),
        ("(float[4] x) => (float[4] x) { a = Neg(x) }", "no node that an output depends on"),
        ("(float[4] x) => (seq(float[4]) y) { y = SequenceConstruct(x) }", "'y' is not a tensor"),
        ("(float[4] x) => (string[4] y) { y = Cast<to=8>(x) }", "'y' holds strings"),
        ("(float[4] x) => (float[4] y) { a = Cast<to=8>(x)  y = Cast<to=1>(a) }", "'a' holds strings"),
        (
            """(float[4] x) => (float[4] y) { y = local.F(x) }
            <domain: "local", opset_import: ["": 17, "local": 1]> F(p) => (q) { q = local.F(p) }""",
            "Cannot inline",
        ),
    ],
)
def test_a_broken_graph_is_refused(text, message):
    assert message in refusal(parse(text))


@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
@pytest.mark.parametrize("suffix", [".onnxtxt", ".textproto", ".json"])
def test_a_model_may_be_text(tmp_path, suffix):
    path = tmp_path / f"model{suffix}"
    onnx.save(parse(CHAIN), path)
    assert to_model(load_model(path).graph) == to_model(load_model(parse(CHAIN)).graph)
    for damaged in path.read_bytes()[:-9], b"\xff":
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"^[^\n]* is not an ONNX model in \w+ form[^\n]*\Z"):
            load_model(path)


def test_a_model_may_be_a_graphsurgeon_graph():
    graph = onnx_graphsurgeon.import_onnx(parse(CHAIN))
    graph.nodes[-1].op = "Exp"
    assert [node.op for node in load_model(graph).graph.nodes] == ["Abs", "Sqrt", "Exp"]


def test_the_header_restores_what_the_author_said_of_the_model():
    model = parse(CHAIN)
    model.model_version, model.doc_string, model.domain, model.graph.name = 7, "about", "com.me", "net"
    onnx.helper.set_model_props(model, {"labels": "cat"})
    loaded = load_model(model)
    fixed = to_model(loaded.graph)
    fixed.MergeFrom(loaded.header)
    assert (fixed.model_version, fixed.doc_string, fixed.domain) == (7, "about", "com.me")
    assert (fixed.graph.name, len(fixed.graph.node), fixed.metadata_props) == ("net", 3, model.metadata_props)
    assert load_model(model.SerializeToString().replace(b"about", b"\xffbout")).header.model_version == 7
