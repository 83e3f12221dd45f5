"""Small results built by hand, for the tests of what is saved."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest

from bisect_trt.result import (
    Cure,
    Element,
    Finding,
    Mismatch,
    OutputRow,
    Reproducer,
    Result,
    Shrink,
    TensorRow,
    Tolerance,
)
from bisect_trt.settings import Runtime, Settings

CASES = Path(__file__).parents[2] / "fixtures" / "cases"
# What TensorRT for RTX says of the case or_cast_build.
MYELIN_ERROR = (
    "IBuilder::buildSerializedNetwork: Error Code 1: Myelin ([myelin_graph.h:1259: "
    "attachExceptionMsgToGraph] MyelinCheckException: host_instr.cpp:2952: CHECK(0) failed.  "
    "In compileGraph at /_src/optimizer/myelin/codeGenerator.cpp:1962)"
)
needs_rtx = pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="needs tensorrt-rtx")

RTX = Runtime("tensorrt-rtx", "1.6.1.120", "NVIDIA H100", "9.0", "580.65", "13.0")
TENSORRT_10 = replace(RTX, name="tensorrt", version="10.16.0.72")
TENSORRT_11 = replace(RTX, name="tensorrt", version="11.1.0.106")
WEAK = Settings("weak", "fp16", True, 5, 64)
AWKWARD = "a'b\"c```\n$(touch pwned), d:0 [red] {{ 7 * 7 }} é\\"
# In everything that upstream must not see.
SECRET = "TopSecret"


def negation(x="x", y="y", values=(1, 2, 3, 4), dtype=np.float32, **changes):
    """The reproducer of a Neg whose first element comes out as 0."""
    array = np.array(values, dtype)
    element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    ends = [[onnx.helper.make_tensor_value_info(name, element_type, array.shape)] for name in (x, y)]
    graph = onnx.helper.make_graph([onnx.helper.make_node("Neg", [x], [y], name=f"{y}_neg")], "g", *ends)
    first = Element((0,) * array.ndim, -float(array.flat[0]), 0.0)
    described = (array.shape, array.dtype.name)
    reproducer = Reproducer(
        model=onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8),
        inputs={x: array},
        expected={y: np.asarray(-array)},
        tolerances={y: Tolerance(0.01, 0.02)},
        node=f"{y}_neg",
        mismatch=Mismatch(y, *described, *described, 1, (first,), ((1.0, 0.0),)),
        message=None,
        synthetic=True,
        anonymized=False,
        runs=3,
        failures=3,
        minimal=True,
        vanishes_with=("building in fp32",),
        references_agree=True,
        history=(Shrink("drop nodes", 5, 1, 4),),
    )
    return replace(reproducer, **changes)


def failure(message, **changes):
    return negation(mismatch=None, message=message, **changes)


def finding(reproducer, verdict="miscompile", **changes):
    cause = {"miscompile": "wrong_values", "precision": "overflow"}.get(verdict, verdict)
    elements = (Element((0,), 31337.0, float("nan")), Element((1,), 31337.0, float("-inf")))
    mismatch = Mismatch(SECRET, (2,), "float32", (2,), "float32", 2, elements, ((1.0, 1.0),))
    whole = Finding(verdict, cause, SECRET, "Neg", SECRET, SECRET, SECRET, (SECRET,), True, mismatch=mismatch)
    return replace(whole, reproducer=reproducer, **changes)


def result_of(*findings, **changes):
    result = Result(
        verdict=findings[0].verdict if findings else "healthy",
        name=SECRET,
        precision="bf16",
        runtime=RTX,
        settings=Settings(),
        node_count=7,
        findings=findings,
        outputs=(OutputRow(SECRET, float("inf"), 0.01, float("nan"), None),),
        tensors=(TensorRow(SECRET, SECRET, "Neg", "bfloat16", (2,), 0.5, 4.0, 0.003, float("inf")),),
        notes=(SECRET,),
        fp32_file=f"{SECRET}.onnx",
        probes=12,
        seconds={"total": 1.5},
    )
    return replace(result, **changes)


def cure(*keep_fp32):
    return Cure(keep_fp32, (), 0.004, negation(SECRET).model)


def whole_result():
    """One of each kind of place that a result writes to."""
    real = finding(negation(values=(5, 6), synthetic=False))
    return result_of(finding(negation()), real, finding(None, "hang"), cure=cure(SECRET))
