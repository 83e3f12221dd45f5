"""The types and tolerances by which a right engine's inputs and outputs are known."""

from collections.abc import Iterable

import numpy as np
import onnx

from bisect_trt.result import Reproducer, Result, Tolerance
from bisect_trt.tensors.dtypes import DType
from bisect_trt.tensors.spec import Tensors

# For an output with no tolerance of its own, as when a healthy graph is put in minimal.onnx's place.
# Some engines use TF32 even when told not to.
_SPARE_TOLERANCE = {"fp32": 1e-2, "tf32": 1e-2, "fp16": 2e-2, "bf16": 1e-1}


def binding_types(values: Iterable[onnx.ValueInfoProto]) -> dict[str, DType]:
    """As the graph declares them, except that TensorRT binds a double as a float."""
    declared = {
        value.name: onnx.helper.tensor_dtype_to_np_dtype(element_type)
        for value in values
        if (element_type := value.type.tensor_type.elem_type)
    }
    return {name: np.dtype(np.float32) if dtype == np.float64 else dtype for name, dtype in declared.items()}


def bound_inputs(reproducer: Reproducer) -> Tensors:
    types = binding_types(reproducer.model.graph.input)
    return {name: array.astype(types.get(name, array.dtype)) for name, array in reproducer.inputs.items()}


def output_types(reproducer: Reproducer) -> dict[str, str]:
    types = {name: dtype.name for name, dtype in binding_types(reproducer.model.graph.output).items()}
    mismatch = reproducer.mismatch
    # Otherwise its `dtype` is only that of the reference, which is fp32 for a 16-bit output too.
    if mismatch and not mismatch.elements and mismatch.shape == mismatch.actual_shape:
        types[mismatch.tensor] = mismatch.dtype
    return types


def spare_tolerance(result: Result) -> Tolerance:
    return Tolerance(_SPARE_TOLERANCE[result.precision], _SPARE_TOLERANCE[result.precision])
