"""Fills every field of a random model with a marker, and looks for the markers in its zip."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper, numpy_helper

from tests.planted import Planted
from tests.reduce.in_process import Builder, arrays_of, needing_all, reduced
from tests.reduce.test_privacy import numbers_in, unpacked

TEXT = "zq7secret"
# They fit as bounds on an axis of 1,000, and neither they nor their neighbours are round.
NUMBERS = (417, 733, 619, 283, 48213, 31337)
FRACTION = np.float32(0.61371)
# What docs/filing-upstream.md says stays, and what a model cannot run without.
MEANINGFUL = {
    "NodeProto": {"name", "input", "output", "op_type", "domain", "overload"},
    "AttributeProto": {"name", "ref_attr_name"},
    "TensorProto": {"name", "raw_data", "string_data"},
    "ValueInfoProto": {"name"},
    "OperatorSetIdProto": {"domain"},
    "Dimension": {"dim_param"},
}
BODY = """g () => (float[4] out) { [inner] out = Neg(OUTER) }"""


def fill(message):
    """By the schema, so that a field which a later ONNX adds is filled too."""
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type:
            if field.message_type.name == "StringStringEntryProto" and field.name != "external_data":
                value.add()
            for inner in value if field.is_repeated else [value] * message.HasField(field.name):
                fill(inner)
        elif field.type in (field.TYPE_STRING, field.TYPE_BYTES):
            is_attribute_value = isinstance(message, onnx.AttributeProto) and field.name != "doc_string"
            if field.name not in MEANINGFUL.get(message.DESCRIPTOR.name, ()) and not is_attribute_value:
                setattr(message, field.name, TEXT)


def fed_bounds(b, x):
    start, end = b.input("start", np.int64([417])), b.input("end", np.int64([421]))
    return b.op("Add", x, b.op("Slice", b.x(1000), start, end))


def computed_bounds(b, x):
    start = b.op("Abs", b.input("offset", np.int64([-619])))
    return b.op("Add", x, b.op("Slice", b.x(1000), start, b.op("Add", start, b.ints(4))))


def token_ids(b, x):
    grams = {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0, "ngram_counts": [0]}
    pool = {"pool_int64s": NUMBERS[2:], "ngram_indexes": range(4), "weights": [float(FRACTION)] * 4}
    ids = b.input("ids", np.int64(NUMBERS))
    return b.op("Add", x, b.op("TfIdfVectorizer", ids, mode="TFIDF", **grams, **pool))


def labels(b, x):
    table = {
        "keys_int64s": NUMBERS,
        "values_floats": b.random.random(6).tolist(),
        "default_float": float(FRACTION),
    }
    found = b.op("LabelEncoder", b.input("keys", np.int64(NUMBERS[:4])), **table)
    b.nodes[-1].domain = "ai.onnx.ml"
    return b.op("Add", x, found)


def unchecked_attributes(b, x):
    extra = {f"{TEXT}_size": 733, f"__{TEXT}": TEXT, "note": TEXT}
    return b.op("LayerNormalization", x, b.weight(4), epsilon=float(FRACTION), **extra)


def filled_constant(b, x):
    value = numpy_helper.from_array(FRACTION.reshape(1), TEXT)
    return b.op("Add", x, b.op("ConstantOfShape", b.ints(4), value=value))


def seeded_dropout(b, x):
    return b.op("Dropout", x, seed=48213)


def branches(b, x):
    body = onnx.parser.parse_graph(BODY.replace("OUTER", f'"{x}"'))
    body.output[0].type.tensor_type.shape.dim[0].dim_param = TEXT
    return b.op("If", b.input("flag", np.array(True)), then_branch=body, else_branch=body)


PIECES = [
    *(fed_bounds, computed_bounds, token_ids, labels),
    *(unchecked_attributes, filled_constant, seeded_dropout, branches),
]


@pytest.mark.parametrize("seed", range(2 * len(PIECES)))
def test_no_marker_is_in_the_default_zip(tmp_path, seed):
    build = Builder(seed)
    own = PIECES[seed % len(PIECES)]
    x = build.input("x", FRACTION * np.float32([1, 2, 3, 4]))
    x = build.random.choice([piece for piece in PIECES if piece is not own])(build, x)
    before = len(build.nodes)
    model, feeds = build.model(build.op("Neg", own(build, x)))
    model.opset_import.extend([helper.make_opsetid("ai.onnx.ml", 3), helper.make_opsetid(TEXT, 733)])
    model.model_version = 733
    fill(model)
    # What computes the bounds is cut off, so that they become constants.
    needs = [node.name for node in build.nodes[before:] if node.op_type not in ("Abs", "Add")]
    result = reduced((model, feeds), Planted(build.nodes[-1].name, needs))
    assert result.findings[0].verified and result.findings[0].reproducer.synthetic
    files = unpacked(result, tmp_path)
    assert TEXT.encode() not in b"".join(files.values())
    assert numbers_in(files).isdisjoint([*NUMBERS, 421, 623, float(FRACTION)])


@pytest.mark.parametrize("step", [1, 3, -2])
def test_fed_bounds_are_moved_and_keep_the_shape(step):
    build = Builder()
    start, end = (
        build.input(name, np.int64([at])) for name, at in zip("ab", [417, 733][:: np.sign(step)], strict=True)
    )
    case = build.model(
        build.add("slice", "Slice", build.x(2, 1000), start, end, build.ints(-1), build.ints(step))
    )
    reproducer = reduced(case, Planted("slice")).findings[0].reproducer
    assert reproducer.synthetic
    assert {417, 733}.isdisjoint(value for array in arrays_of(reproducer).values() for value in array.flat)


def test_a_fed_size_that_cannot_be_made_up_leaves_no_zip(tmp_path):
    build = Builder()
    case = build.model(build.add("last", "Trilu", build.x(2, 1000), build.input("k", np.array(417))))
    reduced(case, Planted("last")).save(tmp_path)
    assert not list(tmp_path.rglob("*.zip"))


def test_the_usual_constants_and_attributes_stay_synthetic():
    build = Builder()
    x = build.op("Slice", build.x(1, 2, 100), build.op("Abs", build.ints(37)), build.ints(83), build.ints(2))
    x = build.op("Conv", x, build.weight(2, 2, 3), pads=[19, 21], strides=[17], auto_pad="NOTSET")
    x = build.op("ConvTranspose", x, build.weight(2, 2, 3), strides=[2], output_padding=[1])
    case = build.model(
        build.op("Einsum", build.op("Pad", x, build.ints(0, 0, 1, 0, 0, 1), mode="edge"), equation="bcl->bl")
    )
    reproducer = reduced(case, needing_all(case[0])).findings[0].reproducer
    assert reproducer.synthetic
