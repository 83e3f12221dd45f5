"""Writes and reads a model, with its weights in a second file where protobuf cannot hold them."""

import copy
from contextlib import suppress
from pathlib import Path

import onnx
from google.protobuf.message import EncodeError  # type: ignore[import-untyped, unused-ignore]
from onnx.external_data_helper import set_external_data

from bisect_trt.report.layout import WEIGHTS_SUFFIX

MAX_MODEL_BYTES = (2 << 30) - 1
# TensorRT and onnxruntime want small constants, such as shapes, inside the model.
_MIN_EXTERNAL_BYTES = 1024


def write_model(model: onnx.ModelProto, path: Path) -> list[Path]:
    """Returns the files that it wrote."""
    with suppress(EncodeError, ValueError):  # Protobuf's two ways to say that it is too large.
        if len(data := model.SerializeToString()) <= MAX_MODEL_BYTES:
            path.write_bytes(data)
            return [path]
    # onnx empties the tensors that it moves out.
    outline, weights = copy.deepcopy(model), path.with_name(path.name + WEIGHTS_SUFFIX)
    for tensor in outline.graph.initializer:
        if len(tensor.raw_data) >= _MIN_EXTERNAL_BYTES:
            set_external_data(tensor, weights.name)
    onnx.save_model(outline, path)
    return [file for file in (path, weights) if file.exists()]


def read_model(path: Path) -> onnx.ModelProto:
    model = onnx.load_model(path)
    if not model.HasField("graph"):
        raise ValueError("it holds no graph")
    return model
