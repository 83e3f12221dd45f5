import numpy as np
import pytest
from ml_dtypes import bfloat16, int4

from bisect_trt.errors import InputError
from bisect_trt.options import parse_shape
from bisect_trt.tensors.made_up import make_up_feeds
from bisect_trt.tensors.spec import InputSpec


def spec(name, shape, dtype=np.int64, **rest):
    return InputSpec(name, np.dtype(dtype), shape, **rest)


ENCODER = [
    spec("input_ids", ("batch", "sequence"), index_limit=50),
    spec("attention_mask", ("batch", "sequence")),
    spec("token_type_ids", ("batch", "sequence"), index_limit=2),
    spec("position_ids", (1, "sequence"), index_limit=10),
    spec("weights", (4,), np.float32, optional=True),
]


def test_an_encoder_gets_valid_inputs():
    feeds = make_up_feeds(ENCODER, {"input_ids": (2, 12)})
    assert [array.shape for array in feeds.values()] == [(2, 12), (2, 12), (2, 12), (1, 12)]
    assert 0 <= feeds["input_ids"].min() < feeds["input_ids"].max() < 50
    assert feeds["attention_mask"].all()
    assert not feeds["token_type_ids"].any()
    assert feeds["position_ids"].tolist() == [[*range(10), 0, 1]]


def test_values_repeat_from_call_to_call_and_differ_between_inputs():
    specs = [spec("a", (8,), np.float32), spec("b", (8,), np.float32)]
    feeds = make_up_feeds(specs, {})
    np.testing.assert_equal(make_up_feeds(specs[1:], {}), {"b": feeds["b"]})
    assert not np.array_equal(feeds["a"], feeds["b"])


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.uint64, int4, np.float16, bfloat16, complex, object])
def test_every_type_is_made_as_an_array(dtype, shape):
    array = make_up_feeds([spec("x", shape, dtype)], {})["x"]
    assert isinstance(array, np.ndarray)
    assert (array.dtype, array.shape) == (dtype, shape)


@pytest.mark.parametrize("dtype", [np.int8, np.float32, bfloat16])
def test_indices_stay_in_range_in_any_type(dtype):
    indices = make_up_feeds([spec("i", (5000,), dtype, index_limit=1024)], {})["i"].astype(float)
    assert 0 <= indices.min() < indices.max() < 1024
    assert (indices % 1 == 0).all()


@pytest.mark.parametrize(
    ("declared", "given", "shapes"),
    [
        ([(None, None, None, None)], {}, [(1, 3, 224, 224)]),
        ([("N", "H", "W", 3)], {}, [(1, 224, 224, 3)]),
        ([(-1, -1, 80)], {}, [(1, 16, 80)]),
        ([("n", 4), (4, "n")], {}, [(1, 4), (4, 1)]),
        ([(None, None), (None, None)], {"1": (2, 7)}, [(2, 7), (2, 7)]),
        ([("n",), ("n",)], {"0": (2,), "1": (3,)}, [(2,), (3,)]),
        ([None], {"0": (5,)}, [(5,)]),
        ([("past + 1",), ("past", 2)], {"1": (7, 2)}, [(8,), (7, 2)]),
        (
            [("total_sequence_length",), (1, "sequence_length"), (1, 2, "past_sequence_length", 4)],
            {"1": (1, 5)},
            [(21,), (1, 5), (1, 2, 16, 4)],
        ),
    ],
)
def test_dynamic_axes(declared, given, shapes):
    feeds = make_up_feeds([spec(str(index), shape) for index, shape in enumerate(declared)], given)
    assert [array.shape for array in feeds.values()] == shapes


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"input_id": (1, 2)}, "no input 'input_id'; the closest name is 'input_ids'"),
        ({"position_ids": (2, 2)}, r"'position_ids': expected shape \[1, sequence\], got \[2, 2\]"),
        ({"input_ids": (2,)}, "expected shape"),
        ({"input_ids": (1, -1)}, "negative"),
        ({"input_ids": (10**6, 10**6)}, "over the limit"),
    ],
)
def test_a_bad_shape_is_refused(shapes, message):
    with pytest.raises(InputError, match=message):
        make_up_feeds(ENCODER, shapes)


def test_an_input_of_unknown_rank_needs_a_shape():
    with pytest.raises(InputError, match="--shape x:"):
        make_up_feeds([spec("x", None)], {})


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("image:1x3x224x224", ("image", (1, 3, 224, 224))),
        ("image:[1,3, 224,224]", ("image", (1, 3, 224, 224))),
        ("in:0:0x5", ("in:0", (0, 5))),
        ("onnx::Gather_0:7", ("onnx::Gather_0", (7,))),
        ("scalar:[]", ("scalar", ())),
    ],
)
def test_parse_shape(text, parsed):
    assert parse_shape(text) == parsed


@pytest.mark.parametrize("text", ["", "x", "x:", ":1", "x:1x", "x:-1x3", "x:1.5", "x:1 2", "x:" + "9" * 30])
def test_parse_shape_refuses(text):
    with pytest.raises(InputError, match="is not like name:1x3x224x224"):
        parse_shape(text)
