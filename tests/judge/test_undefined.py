"""Where ONNX leaves a result open, an engine may choose. The elements beside it are still judged."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.judge.test_judge import Kernel, blame, case, judged, normal

precisions = pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])


@precisions
@pytest.mark.parametrize("to", [TensorProto.INT64, TensorProto.INT32, TensorProto.UINT8])
def test_a_cast_of_a_value_that_no_integer_holds(to, precision):
    dtype = helper.tensor_dtype_to_np_dtype(to)

    def saturating(x):
        span = np.iinfo(np.int32 if dtype.itemsize > 4 else dtype)
        return np.nan_to_num(x.astype(float)).clip(span.min, span.max).astype(dtype)

    x = np.float32([np.inf, -np.inf, np.nan, 320, -8, 3.5, 40.5])
    model = case(f"y = Cast<to={to}>(x)", f"{dtype.name}[] y", x=x)
    assert judged(model, Kernel("y", saturating), precision).verdict == "healthy"
    wrong = Kernel("y", lambda x: saturating(x) + 20 * (x == 3.5).astype(dtype))
    assert blame(judged(model, wrong, precision)) == [("miscompile", "wrong_values", "y")]


@precisions
@pytest.mark.parametrize("op", ["ScatterElements", "ScatterND"])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_a_scatter_that_writes_one_place_three_times(dtype, op, precision):
    def in_order(*order):
        def scatter(data, indices, updates):
            result = data.copy()
            for at in order:
                result[indices.flat[at]] = updates[at]
            return result

        return scatter

    indices = np.array([2, 2, 2, 4]).reshape((4, 1) if op == "ScatterND" else 4)
    feeds = {"x": (4 * normal(6)).astype(dtype), "u": np.array([1, 90, 2, 30], dtype)}
    output = "float[] y" if dtype is np.float32 else "int64[] y"
    model = case(f"y = {op}(x, at, u)", output, weights={"at": indices}, **feeds)
    assert judged(model, Kernel("y", in_order(0, 2, 1, 3)), precision).verdict == "healthy"
    assert blame(judged(model, Kernel("y", in_order(0, 2, 1)), precision)) == [
        ("miscompile", "wrong_values", "y")
    ]
