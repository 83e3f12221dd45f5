"""Reads a model's stored tensors. External ones are mapped from their files, not copied."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper

from bisect_trt.errors import InputError
from bisect_trt.tensors.spec import Array


class WeightReader:
    def __init__(self, model_path: Path | None) -> None:
        self._model_path = model_path
        self._files: dict[str, Array] = {}

    def read(self, tensor: onnx.TensorProto) -> Array:
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError("an axis has a negative length")
            if not external_data_helper.uses_external_data(tensor):
                return numpy_helper.to_array(tensor)
            return self._read_external(tensor)
        except InputError:
            raise
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"The model's tensor {tensor.name!r} is damaged: {error}") from None

    def _read_external(self, tensor: onnx.TensorProto) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries["location"]
        if location not in self._files:
            self._files[location] = self._map(location)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        whole_size = math.prod(tensor.dims) * dtype.itemsize
        start, size = int(entries.get("offset", 0)), int(entries.get("length", whole_size))
        data = self._files[location][start : start + size]
        if start < 0 or data.size != size:
            raise InputError(f"The external data file {location!r} ends before tensor {tensor.name!r} does.")
        if size == whole_size:
            return data.view(dtype).reshape(tuple(tensor.dims))
        # Types under a byte wide are packed.
        packed = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data.tobytes())
        return numpy_helper.to_array(packed)

    def _map(self, location: str) -> Array:
        if self._model_path is None:
            raise InputError(f"The model keeps weights in {location!r}. Pass its path, or load them first.")
        path = (self._model_path.parent / location).resolve()
        # A model hub's cache links both files into another folder, so that one counts too.
        folders = (self._model_path.parent.resolve(), self._model_path.resolve().parent)
        if not any(path.is_relative_to(folder) for folder in folders):
            raise InputError(f"The model's external data path {location!r} leaves the model's folder.")
        if not path.is_file():
            raise InputError(f"The model's external data file {location!r} is not in {folders[0]}.")
        try:
            return np.asarray(np.memmap(path, np.uint8, "r") if path.stat().st_size else (), np.uint8)
        except OSError as error:
            raise InputError(f"Cannot read the external data file {path}: {error.strerror}.") from None
