"""A TensorRT that can only negate. FAKE_ENGINE holds the bindings, and how the engine goes wrong."""

import json
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
from cuda.bindings import driver

__version__ = "0.fake"
SPEC = SimpleNamespace(**json.loads(os.environ["FAKE_ENGINE"]))
NUMPY_TYPES = {"FLOAT": np.float32, "BF16": np.uint16, "INT64": np.int64, "BOOL": np.bool_}

Logger = OnnxParser = init_libnvinfer_plugins = MagicMock(WARNING=2, return_value=MagicMock(num_errors=0))
BuilderFlag = SimpleNamespace(TF32="TF32", FP16="FP16", OBEY_PRECISION_CONSTRAINTS="OBEY")
NetworkDefinitionCreationFlag = SimpleNamespace(STRONGLY_TYPED=1)
MemoryPoolType = SimpleNamespace(WORKSPACE="WORKSPACE")
TensorIOMode = SimpleNamespace(INPUT="input", OUTPUT="output")
TensorLocation = SimpleNamespace(DEVICE="device")
DataType = SimpleNamespace(FLOAT="FLOAT")
LayerType = SimpleNamespace(SHAPE="SHAPE")
IOutputAllocator = object


class Builder:
    def __init__(self, logger):
        tensor = SimpleNamespace(dtype="FLOAT", is_shape_tensor=False)
        self.layer = MagicMock(metadata=f"[ONNX Layer: {SPEC.y}_neg]", num_outputs=1, precision=None)
        self.layer.get_output.return_value = tensor

    def create_network(self, flags):
        print("network flags", flags)
        return MagicMock(num_inputs=0, num_layers=1, get_layer=lambda index: self.layer)

    def create_builder_config(self):
        return MagicMock(builder_optimization_level=3)

    def build_serialized_network(self, network, config):
        print(
            *config.method_calls, f"level {config.builder_optimization_level}", f"pin {self.layer.precision}"
        )
        return None if SPEC.fault == "no_engine" else b"plan"


class Runtime:
    """Also the engine and its context."""

    num_io_tensors = 2

    def __init__(self, logger):
        self.addresses, self.allocator = {}, None

    def deserialize_cuda_engine(self, plan):
        return self

    def create_execution_context(self):
        return self

    def get_tensor_name(self, index):
        return [SPEC.y, SPEC.x][index]

    def get_tensor_mode(self, name):
        return "input" if name == SPEC.x else "output"

    def get_tensor_location(self, name):
        return "device"

    def get_tensor_dtype(self, name):
        return SimpleNamespace(name="INT64" if name == SPEC.y and SPEC.fault == "type" else SPEC.type)

    def get_tensor_shape(self, name):
        odd = {"shape": [1, *SPEC.shape], "data_dependent": [-1]}
        return odd.get(SPEC.fault, SPEC.shape) if name == SPEC.y else SPEC.shape

    def set_tensor_address(self, name, address):
        self.addresses[name] = address

    def set_output_allocator(self, name, allocator):
        self.allocator = allocator

    def execute_async_v3(self, stream):
        if self.allocator:
            self.addresses[SPEC.y] = self.allocator.reallocate_output_async(SPEC.y, 0, 256, 256, stream)
            self.allocator.notify_shape(SPEC.y, SPEC.shape)
        x, y = (
            np.frombuffer(
                driver.blocks[self.addresses[name]], NUMPY_TYPES[SPEC.type], int(np.prod(SPEC.shape))
            )
            for name in (SPEC.x, SPEC.y)
        )
        if SPEC.fault != "unwritten":
            y[:] = x ^ 0x8000 if SPEC.type == "BF16" else ~x if SPEC.type == "BOOL" else -x
        _go_wrong(y)
        return True


def _go_wrong(y):
    match SPEC.fault:
        case float() | int():
            y[0] = SPEC.fault
        case "second_time":
            Path(SPEC.folder, f"ran-{os.getpid()}").touch()
            y[0] *= len(list(Path(SPEC.folder).glob("ran-*"))) == 1
        case "SIGKILL" | "SIGTERM":
            signal.raise_signal(signal.Signals[SPEC.fault])
        case "illegal_address":
            driver.state = driver.Status.CUDA_ERROR_ILLEGAL_ADDRESS
        case "hang":
            time.sleep(30)
