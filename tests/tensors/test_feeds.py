import subprocess
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16

from bisect_trt.errors import InputError
from bisect_trt.tensors.feeds import load_feeds, load_observed
from bisect_trt.tensors.spec import InputSpec

X = np.arange(6, dtype=np.float32).reshape(2, 3)
IDS = np.array([4, 5], np.int64)
X_SPEC = InputSpec("x", X.dtype, ("n", 3))
IDS_SPEC = InputSpec("input_ids", IDS.dtype, ("n",))
BIAS_SPEC = InputSpec("bias", X.dtype, None, optional=True)


class TorchLike:
    """Refuses numpy() wherever torch does."""

    def __init__(self, array, attached=True, on_gpu=True):
        self.array, self.attached, self.on_gpu = array, attached, on_gpu
        self.dtype = f"torch.{array.dtype.name}"

    def detach(self):
        return TorchLike(self.array, False, self.on_gpu)

    def cpu(self):
        return TorchLike(self.array, self.attached, False)

    def float(self):
        return TorchLike(self.array.astype(np.float32), self.attached, self.on_gpu)

    def numpy(self):
        if self.attached or self.on_gpu or self.array.dtype == bfloat16:
            raise TypeError("cannot convert")
        return self.array


@pytest.mark.parametrize(
    "source",
    [
        {"input_ids": IDS, "x": X, "unused": object()},
        {"x": X.tolist(), "input_ids": IDS.tolist()},
        {"x": np.asfortranarray(X), "input_ids": IDS.astype(">i8")},
        {"x": TorchLike(X.astype(bfloat16)), "input_ids": TorchLike(IDS)},
        [{"x": X, "input_ids": IDS}],
        (X, IDS),
        [X, IDS],
    ],
)
def test_every_kind_of_object_gives_the_same_feeds(source):
    [feeds] = load_feeds(source, [X_SPEC, BIAS_SPEC, IDS_SPEC])
    assert list(feeds) == ["x", "input_ids"]
    np.testing.assert_array_equal(feeds["x"], X, strict=True)
    np.testing.assert_array_equal(feeds["input_ids"], IDS, strict=True)
    assert feeds["x"].flags.c_contiguous


@pytest.mark.parametrize("source", [X, X.tolist(), TorchLike(X)])
def test_a_bare_array_feeds_the_only_required_input(source):
    np.testing.assert_array_equal(load_feeds(source, [BIAS_SPEC, X_SPEC])[0]["x"], X)


def test_an_optional_input_is_kept_when_given():
    assert list(load_feeds((X, X), [X_SPEC, BIAS_SPEC])[0]) == ["x", "bias"]


def test_a_list_mixes_mappings_and_paths(tmp_path):
    np.save(tmp_path / "x.npy", X + 1)
    samples = load_feeds([{"x": X}, tmp_path / "x.npy", str(tmp_path / "x.npy")], [X_SPEC])
    assert [feeds["x"][0, 0] for feeds in samples] == [0, 1, 1]


@pytest.mark.parametrize(
    ("value", "declared", "shape"),
    [
        (np.ones((2, 5)), ("n", "n"), (2, 5)),
        (np.ones((2, 5)), (-1, None), (2, 5)),
        (np.ones((2, 5)), None, (2, 5)),
        (1.5, (), ()),
        (np.float32(1.5), (), ()),
        (np.ones(1), (), ()),
        ([], ("n", 3), (0, 3)),
    ],
)
def test_shapes_that_fit(value, declared, shape):
    fed = load_feeds({"x": value}, [InputSpec("x", X.dtype, declared)])[0]["x"]
    assert isinstance(fed, np.ndarray)
    assert fed.shape == shape


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            {"x": X, "labels": IDS, "inputids": IDS},
            "input 'input_ids' is missing: expected int64 of shape [n]; the closest name is 'inputids'",
        ),
        ({"x": X}, "input 'input_ids' is missing: expected int64 of shape [n]"),
        ((X.T, IDS), "input 'x': expected shape [n, 3], got [3, 2]"),
        (
            [{"x": X, "input_ids": IDS}, {"x": X[0], "input_ids": IDS}],
            "sample 2: input 'x': expected shape [n, 3], got [3]",
        ),
        (X, "the model's inputs are ['x', 'input_ids'], but the number of tensors given by position is 1"),
        ([], "the list of inputs holds no samples"),
    ],
)
def test_a_misfit_is_named(source, message):
    with pytest.raises(InputError) as refusal:
        list(load_feeds(source, [X_SPEC, IDS_SPEC]))
    assert str(refusal.value) == message


def test_observed_tensors_keep_their_types():
    source = {"a": TorchLike(X.astype(bfloat16)), "b": X.astype("f8"), "c": [1], "d": [0.5], "e": [True]}
    [observed] = load_observed(source)
    assert [array.dtype for array in observed.values()] == [bfloat16, "f8", "i8", "f8", bool]


def test_observed_tensors_without_names_take_the_models():
    assert list(load_observed((X, IDS), ["logits", "ids"])[0]) == ["logits", "ids"]
    with pytest.raises(InputError, match="need names"):
        load_observed((X, IDS))


def test_importing_loads_no_heavy_library():
    script = "import sys; from bisect_trt.tensors import feeds, made_up, write; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"polygraphy", "safetensors", "torch"}.isdisjoint(modules)


@pytest.mark.parametrize("name", ["Bias", "biass", "bia", "_BIAS"])
def test_a_misspelt_optional_input_is_refused(name):
    with pytest.raises(InputError, match=f"no input '{name}', and its input 'bias' would keep its default"):
        load_feeds({"x": X, name: X}, [X_SPEC, BIAS_SPEC])


@pytest.mark.parametrize("extra", [["labels"], ["bias2"], ["biased"], ["Bias", "bias"]])
def test_other_extra_tensors_are_ignored(extra):
    [feeds] = load_feeds(dict.fromkeys(["x", *extra], X), [X_SPEC, BIAS_SPEC], inner_tensors={"biased"})
    assert feeds.keys() == {"x"} | {"bias"} & set(extra)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_floats_are_rounded_on_request_but_not_to_infinity_or_to_integers(dtype):
    specs = [InputSpec("x", np.dtype(dtype), None)]
    assert load_feeds(np.float32([0.1]), specs, round_floats=True)[0]["x"] == dtype(0.1)
    for value, spec in (3.4e38, specs[0]), (0.5, IDS_SPEC):
        with pytest.raises(InputError, match="cannot hold"):
            load_feeds(np.float32([value]), [spec], round_floats=True)
