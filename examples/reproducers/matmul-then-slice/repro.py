"""Builds minimal.onnx with TensorRT and runs it on inputs.json, and looks for wrong outputs.

Exit status: 1 the fault showed, 0 it did not, 2 something else went wrong.
Needs TensorRT, numpy and cuda-bindings.
"""

import base64
import io
import json
import signal
import subprocess
import sys
from pathlib import Path

try:
    import numpy as np
    import tensorrt_rtx as trt
    from cuda.bindings import driver as cuda
except Exception as error:
    print(f"Cannot start: {error}")
    sys.exit(2)

HERE = Path(__file__).resolve().parent
ATTEMPTS = 1  # Each in a fresh process.
TIMEOUT = 600  # Seconds.
# (atol, rtol) by output. An element is right within atol + rtol * |expected|.
TOLERANCES = {"slice_13:0": (0.079, 0.02)}
OTHER_TOLERANCE = (0.1, 0.1)
DTYPES = {"FLOAT": "float32", "HALF": "float16"}  # The rest go by their own names.
# How an attempt ends, other than well or with a Python error.
WRONG_OUTPUT, BUILD_FAILED, RUN_FAILED = 10, 11, 12
LOGGER = trt.Logger(trt.Logger.WARNING)


def need(value, status, problem):
    if value is None or value is False:
        print(problem)
        sys.exit(status)
    return value


def configure(builder, network, config):
    """Also fits Polygraphy's --trt-config-postprocess-script."""
    config.set_flag(trt.BuilderFlag.TF32)


def build(feeds):
    trt.init_libnvinfer_plugins(LOGGER, "")
    builder = trt.Builder(LOGGER)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, LOGGER)
    parsed = parser.parse_from_file(str((HERE / "minimal.onnx").resolve(strict=True)))
    need(parsed, BUILD_FAILED, "\n".join(str(parser.get_error(i)) for i in range(parser.num_errors)))
    config = builder.create_builder_config()
    configure(builder, network, config)
    inputs = map(network.get_input, range(network.num_inputs))
    if unfixed := [tensor for tensor in inputs if tensor.is_shape_tensor or -1 in tuple(tensor.shape)]:
        profile = builder.create_optimization_profile()
        for tensor in unfixed:
            if -1 in tuple(tensor.shape):
                profile.set_shape(tensor.name, *[feeds[tensor.name].shape] * 3)
            if tensor.is_shape_tensor:
                profile.set_shape_input(tensor.name, *[feeds[tensor.name].ravel().tolist()] * 3)
        config.add_optimization_profile(profile)
    return need(builder.build_serialized_network(network, config), BUILD_FAILED, "No engine was built.")


def load(name):
    """The first sample in one of Polygraphy's JSON files."""

    def decode(fields):
        kind = fields.get("polygraphy_class")
        if kind == "ndarray":
            return np.load(io.BytesIO(base64.b64decode(fields["array"])))
        if kind == "RunResults":
            return [iteration["outputs"] for iteration in fields["lst"][0][1]]
        return fields["values"] if kind in ("LazyArray", "LazyNumpyArray") else fields

    return json.loads((HERE / name).read_bytes(), object_hook=decode)[0]


def call(function, *arguments):
    status, *results = function(*arguments)
    if int(status):
        raise RuntimeError(f"{function.__name__}: {status.name}")
    return results[0] if results else None


def upload(array):
    pointer = call(cuda.cuMemAlloc, max(array.nbytes, 1))
    if array.nbytes:
        call(cuda.cuMemcpyHtoD, pointer, array.ctypes.data, array.nbytes)
    call(cuda.cuCtxSynchronize)
    return int(pointer)


def unwritten(shape, dtype):
    """Filled with 0xFF, so that an element which the engine never writes is NaN or -1."""
    return np.full(int(np.prod(shape)) * np.dtype(dtype).itemsize, 0xFF, np.uint8).view(dtype).reshape(shape)


class Allocator(trt.IOutputAllocator):
    """For an output whose shape depends on the data."""

    pointer = 0

    def reallocate_output_async(self, name, memory, size, alignment, stream):
        self.pointer = upload(unwritten([size], np.uint8))
        return self.pointer

    def notify_shape(self, name, shape):
        self.shape = tuple(shape)


def run(plan, feeds):
    runtime = trt.Runtime(LOGGER)
    engine = need(runtime.deserialize_cuda_engine(plan), BUILD_FAILED, "The engine did not load.")
    context = need(engine.create_execution_context(), BUILD_FAILED, "No execution context was made.")
    names = [engine.get_tensor_name(i) for i in range(engine.num_io_tensors)]
    outputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT]
    kinds = {name: engine.get_tensor_dtype(name).name for name in names}
    dtypes = {name: DTYPES.get(kind, kind.lower()) for name, kind in kinds.items()}
    arrays, on_device, allocators = {}, {}, {}

    def bind(name, array):
        arrays[name] = array
        if engine.get_tensor_location(name) == trt.TensorLocation.DEVICE:
            on_device[name] = upload(array)
        context.set_tensor_address(name, on_device.get(name, array.ctypes.data))

    for name in (name for name in names if name not in outputs):
        # The parser renames an input that is also an output.
        array = feeds[name if name in feeds else name.removeprefix("__")]
        if -1 in tuple(engine.get_tensor_shape(name)):
            context.set_input_shape(name, array.shape)
        bind(name, array.astype(dtypes[name], order="C"))
    for name in outputs:
        if -1 in (shape := tuple(context.get_tensor_shape(name))):
            context.set_output_allocator(name, allocators.setdefault(name, Allocator()))
        else:
            bind(name, unwritten(shape, dtypes[name]))

    started = context.execute_async_v3(int(call(cuda.cuStreamCreate, 0)))
    (status,) = cuda.cuCtxSynchronize()
    need(started and not int(status), RUN_FAILED, f"The engine failed to run: {status.name}")

    for name in outputs:
        if allocator := allocators.get(name):
            arrays[name], on_device[name] = unwritten(allocator.shape, dtypes[name]), allocator.pointer
        if name in on_device and arrays[name].size:
            call(cuda.cuMemcpyDtoH, arrays[name].ctypes.data, on_device[name], arrays[name].nbytes)
    return {name: arrays[name] for name in outputs}


def is_right(name, actual, expected):
    actual_type, expected_type = actual.dtype.name, expected.dtype.name
    if (actual_type, actual.shape) != (expected_type, expected.shape):
        print(f"{name!a}: expected {expected_type} {expected.shape}, actual {actual_type} {actual.shape}")
        return False
    if actual_type == "bool":  # As bytes, or one that was never written would pass for True.
        actual = actual.view(np.uint8)
    atol, rtol = TOLERANCES.get(name, OTHER_TOLERANCE if expected.dtype.kind == "f" else (0, 0))
    close = np.isclose(actual.astype(float), expected.astype(float), rtol, atol) if atol or rtol else False
    wrong = np.argwhere(~(close | (actual == expected) | np.isnan(expected)))
    print(f"{name!a}: {len(wrong)} of {expected.size} elements are wrong (atol {atol:g}, rtol {rtol:g})")
    for index in map(tuple, wrong[:10].tolist()):
        print(f"  at {list(index)}: expected {expected[index]!s}, actual {actual[index]!s}")
    return len(wrong) == 0


def compare(actual, expected):
    """Also fits Polygraphy's --compare-func-script."""
    return {name: is_right(name, actual[name], array) for name, array in expected.items()}


def attempt():
    print(trt.__name__, trt.__version__)
    call(cuda.cuInit, 0)
    call(cuda.cuCtxSetCurrent, call(cuda.cuDevicePrimaryCtxRetain, call(cuda.cuDeviceGet, 0)))
    feeds = load("inputs.json")
    outputs = run(build(feeds), feeds)
    need(all(compare(outputs, load("expected.json")).values()), WRONG_OUTPUT, "The outputs are wrong.")


def attempt_in_child():
    """The child's exit status, None if it hung, and all that it printed."""
    command = [sys.executable, "-u", __file__, "--attempt"]
    try:
        child = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=TIMEOUT)
        status, printed = child.returncode, child.stdout
    except subprocess.TimeoutExpired as late:
        status, printed = None, (late.stdout or b"") + b"No result in %d s.\n" % TIMEOUT
    log = printed.decode("ascii", "backslashreplace")
    if status and -status in list(signal.Signals):
        log += f"Killed by {signal.Signals(-status).name}.\n"
    return status, log


def is_the_fault(status, log):
    return status == WRONG_OUTPUT


def main():
    for number in range(1, ATTEMPTS + 1):
        status, log = attempt_in_child()
        print(log, end="")
        if status != 0:
            same = is_the_fault(status, log)
            print(f"REPRODUCED in attempt {number}." if same else "ERROR: this is not the reported fault.")
            return 1 if same else 2
    print("PASSED: the fault did not show.")
    return 0


if __name__ == "__main__":
    sys.exit(attempt() if "--attempt" in sys.argv else main())
