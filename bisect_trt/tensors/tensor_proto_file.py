"""Reads the .pb files of ONNX's test_data_set folders, one TensorProto each."""

import math

from bisect_trt.errors import InputError
from bisect_trt.tensors.refusal import quoted, refused_as
from bisect_trt.tensors.sample import Sample
from bisect_trt.tensors.spec import Array

_MAX_RANK = 64
_MAX_ELEMENTS_PER_BYTE = 4  # The 2-bit types.


def decode_tensor_proto(data: bytes) -> tuple[str, Array]:
    """The tensor's name, which may be empty, and its values."""
    import onnx

    with refused_as("not a valid ONNX TensorProto"):
        tensor = onnx.load_tensor_from_string(data)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise InputError("keeps its values in another file; save the tensor with its data inside")
        shape = list(tensor.dims)
        if (
            len(shape) > _MAX_RANK
            or min(shape, default=0) < 0
            or math.prod(shape) > _MAX_ELEMENTS_PER_BYTE * len(data)
        ):
            raise InputError(f"truncated or damaged: it claims shape {quoted(shape)} in {len(data):,} bytes")
        # protobuf hands back bytes for a name that is not UTF-8.
        return str(tensor.name), onnx.numpy_helper.to_array(tensor)


def read_tensor_proto(data: bytes) -> list[Sample]:
    name, array = decode_tensor_proto(data)
    return [Sample({name: array}, positional=True) if name else Sample.unnamed([array])]
