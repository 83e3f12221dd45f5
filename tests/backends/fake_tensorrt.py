"""A strict stand-in for TensorRT and the CUDA driver.

Unknown attributes, calls out of order and stray pointers fail. Each class and public member has its real
name, and scripts/check_tensorrt_api.py holds them against NVIDIA's wheels.
"""

import ctypes
import math
import os
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

import numpy as np
import onnx

DataType = Enum("DataType", "FLOAT HALF BF16 INT8 UINT8 INT32 INT64 BOOL INT4")
TensorIOMode = Enum("TensorIOMode", "INPUT OUTPUT")
TensorLocation = Enum("TensorLocation", "DEVICE HOST")
LayerType = Enum("LayerType", "ELEMENTWISE SHAPE")
MemoryPoolType = Enum("MemoryPoolType", "WORKSPACE")
ProfilingVerbosity = Enum("ProfilingVerbosity", "DETAILED")
LayerInformationFormat = Enum("LayerInformationFormat", "JSON")
DynamicShapesKernelSpecializationStrategy = Enum(
    "DynamicShapesKernelSpecializationStrategy", "LAZY EAGER NONE"
)
TensorFormat = Enum("TensorFormat", "LINEAR CHW4 CHW16 HWC")
DeviceType = Enum("DeviceType", "GPU DLA")
ExecutionContextAllocationStrategy = Enum("ExecutionContextAllocationStrategy", "USER_MANAGED")
Status = IntEnum(
    "Status",
    {
        "CUDA_SUCCESS": 0,
        "CUDA_ERROR_OUT_OF_MEMORY": 2,
        "CUDA_ERROR_NO_DEVICE": 100,
        "CUDA_ERROR_ILLEGAL_ADDRESS": 700,
        "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": 803,
    },
)
OK = Status.CUDA_SUCCESS
# Set in every device address, and in no host address.
DEVICE_BIT = 1 << 60
STREAM = 7
PLAN = b"ftrt plan"


@dataclass
class Tensor:
    name: str
    shape: tuple[int, ...] = (2,)
    type: str = "FLOAT"
    is_shape: bool = False
    on_host: bool = False
    format: str = "LINEAR"


@dataclass
class Node:
    metadata: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    type: str = "ELEMENTWISE"
    precision: DataType | None = None
    output_types: dict[int, DataType] = field(default_factory=dict)


@dataclass
class Machine:
    """What the fake does, set by a test, and what it saw."""

    inputs: list[Tensor] = field(default_factory=lambda: [Tensor("x")])
    outputs: list[Tensor] = field(default_factory=lambda: [Tensor("y")])
    nodes: list[Node] = field(default_factory=list)
    # From the bytes of each input to the outputs that get written. By default each copies the first input.
    compute: Callable[[dict[str, bytes]], dict[str, np.ndarray]] | None = None
    # Sees each model and its path before the parser does, and each timing cache as a build fills it.
    on_parse: Callable[[bytes, str], None] = lambda model, path: None
    time_tactics: Callable[[bytes], bytes] = lambda entries: entries + b"+"
    # Output shapes that follow from the inputs', or functions of those. Any other -1 depends on the data.
    inferred_shapes: dict[str, tuple[int, ...] | Callable | None] = field(default_factory=dict)
    debug_tensors: dict[str, np.ndarray] = field(default_factory=dict)
    inspector_text: str = ""
    # By step (start, parse, build, deserialize, context, execute): the error that fails it, and a warning.
    failures: dict[str, str] = field(default_factory=dict)
    warnings: dict[str, str] = field(default_factory=dict)
    # The step after which every CUDA call fails.
    poisoned_by: str = ""
    init_status: Status = OK
    compute_capability: tuple[int, int] = (9, 0)
    capacity: int = 1 << 24

    status: Status = OK
    # Work that is queued on the device until the next synchronisation.
    pending: list[Callable[[], None]] = field(default_factory=list)
    blocks: dict[int, np.ndarray] = field(default_factory=dict)
    allocations: int = 0
    threads_with_context: set[int] = field(default_factory=set)
    engines: weakref.WeakSet = field(default_factory=weakref.WeakSet)
    loaded_caches: list[bytes] = field(default_factory=list)
    # Of the engine that was last built: for each profile, the least, best and greatest of each input.
    profiles: list[dict[str, tuple]] = field(default_factory=list)
    # The context that is executing: its kernels' strategy, its inputs' shapes and its scratch memory.
    strategy: str = ""
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    scratch: np.ndarray | None = None
    tf32_override: str | None = None
    network: object = None
    config: object = None
    model_path: str = ""

    def view(self, address, size, *, on_host=False):
        assert address and bool(address & DEVICE_BIT) != on_host, "a pointer into the wrong memory"
        if on_host:
            return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)
        for start, block in self.blocks.items():
            if start <= address and address + size <= start + block.size:
                return block[address - start : address - start + size]
        raise AssertionError("a pointer outside every allocation")

    def store(self, address, array, *, on_host=False):
        self.view(address, array.nbytes, on_host=on_host)[:] = np.frombuffer(array.tobytes(), np.uint8)


class Driver:
    """cuda.bindings.driver."""

    CUdevice_attribute = IntEnum(
        "CUdevice_attribute",
        "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR",
        start=0,
    )

    def __init__(self, machine):
        self._machine = machine

    def _in_context(self):
        assert threading.get_ident() in self._machine.threads_with_context, "no current context"
        return self._machine

    def cuInit(self, flags):
        return (self._machine.init_status,)

    def cuDeviceGetCount(self):
        return OK, 2

    def cuDeviceGet(self, ordinal):
        return OK, ordinal

    def cuDeviceGetName(self, length, device):
        return OK, f"Fake GPU {device}\0".encode().ljust(length)

    def cuDeviceGetAttribute(self, attribute, device):
        return OK, self._machine.compute_capability[attribute]

    def cuDriverGetVersion(self):
        return OK, 12080

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, "context"

    def cuCtxSetCurrent(self, context):
        assert context == "context"
        self._machine.threads_with_context.add(threading.get_ident())
        return (OK,)

    def cuStreamCreate(self, flags):
        return self._in_context().status, STREAM

    def cuCtxSynchronize(self):
        machine = self._in_context()
        while machine.pending:
            machine.pending.pop(0)()
        return (machine.status,)

    def cuMemAlloc(self, size):
        machine = self._in_context()
        assert size > 0
        if size + sum(block.size for block in machine.blocks.values()) > machine.capacity:
            return Status.CUDA_ERROR_OUT_OF_MEMORY, None
        machine.allocations += 1
        address = DEVICE_BIT + (machine.allocations << 32)
        machine.blocks[address] = np.zeros(size, np.uint8)
        return machine.status, address

    def cuMemFree(self, address):
        self.cuCtxSynchronize()
        del self._machine.blocks[address]
        return (self._machine.status,)

    def cuMemsetD8(self, address, value, size):
        target = self._in_context().view(address, size)
        self._machine.pending.append(lambda: target.fill(value))
        return (self._machine.status,)

    def cuMemcpyHtoD(self, target, source, size):
        machine = self._in_context()
        staged = machine.view(source, size, on_host=True).copy()
        machine.pending.append(lambda: machine.store(target, staged))
        return (machine.status,)

    def cuMemcpyDtoH(self, target, source, size):
        machine = self._in_context()
        assert not machine.pending, "read before synchronising"
        machine.store(target, machine.view(source, size), on_host=True)
        return (machine.status,)


class Strict:
    """Annotations name the attributes that can be read, and `_writable` those that can be set."""

    _writable = ()

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __setattr__(self, name, value):
        if name not in self._writable and not name.startswith("_"):
            raise AttributeError(f"{type(self).__name__}.{name} cannot be set")
        super().__setattr__(name, value)


def check_readable(serialized, version):
    """The parsers of TensorRT 10 and 11 misread these valid nodes, or refuse them."""
    model = onnx.load_from_string(serialized)
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    for node in model.graph.node:
        given = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        match node.op_type:
            case "GridSample" if version < (11, 2):
                assert given.get("mode") not in (b"linear", b"cubic"), "it would sample the nearest pixel"
            case "GroupNormalization" if version < (10, 9):
                assert opsets[""] < 21, "it would take a scale for each channel as one for each group"
            case "ScatterND" if version < (10, 9):
                assert "reduction" not in given, "it refuses even the reduction 'none'"
            case "Split":
                assert len(node.input) == 1 or "num_outputs" not in given, "it takes sizes or their number"


class InvalidDims:
    def __len__(self):
        return -1


def make_tensorrt(machine, name, version):
    """The module `tensorrt` or `tensorrt_rtx` as that version has it."""
    rtx = name == "tensorrt_rtx"
    number = tuple(map(int, version.split(".")[:2]))
    weak = not rtx and number[0] == 10
    unfused = rtx or number >= (10, 12)
    strongly_typed = 1 if weak or number == (1, 4) else 0
    NetworkDefinitionCreationFlag = IntEnum(
        "NetworkDefinitionCreationFlag", {"STRONGLY_TYPED": strongly_typed}
    )
    BuilderFlag = Enum(
        "BuilderFlag",
        "TF32" + " DISABLE_COMPILATION_CACHE" * (not rtx) + " FP16 BF16 OBEY_PRECISION_CONSTRAINTS" * weak,
    )
    loggers = []

    def succeeds(step):
        assert threading.get_ident() in machine.threads_with_context, "no current context"
        (logger,) = loggers
        logger.log(ILogger.Severity.INFO, f"chatter about {step}")
        if step in machine.warnings:
            logger.log(ILogger.Severity.WARNING, machine.warnings[step])
        if step in machine.failures:
            logger.log(ILogger.Severity.ERROR, machine.failures[step])
        if step == machine.poisoned_by:
            machine.status = Status.CUDA_ERROR_ILLEGAL_ADDRESS
        return step not in machine.failures

    def find(name):
        (tensor,) = (tensor for tensor in machine.inputs + machine.outputs if tensor.name == name)
        return tensor

    def wrap(tensor):
        return ITensor(
            name=tensor.name, shape=tensor.shape, dtype=DataType[tensor.type], is_shape_tensor=tensor.is_shape
        )

    class ILogger:
        Severity = IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)

    class Logger(ILogger):
        INTERNAL_ERROR, ERROR, WARNING, INFO, VERBOSE = ILogger.Severity

        def __init__(self, min_severity):
            self._least = min_severity

        def log(self, severity, msg):
            if severity <= self._least:
                print(msg, file=sys.stderr)

    class IOutputAllocator:
        def __init__(self):
            self._initialised = True

    class IDebugListener(IOutputAllocator):
        pass

    def init_libnvinfer_plugins(logger, namespace):
        loggers[:] = [logger]
        return True

    class IPluginRegistry(Strict):
        all_creators: list

        def load_library(self, plugin_path):
            return None

    def get_plugin_registry():
        return IPluginRegistry(all_creators=[])

    class IHostMemory(bytes):
        nbytes = property(len)

    class ITensor(Strict):
        name: str
        shape: tuple
        dtype: DataType
        is_shape_tensor: bool

    class ILayer(Strict):
        metadata: str
        type: LayerType
        num_inputs: int
        num_outputs: int
        name: str

        def get_input(self, index):
            return wrap(self._node.inputs[index])

        def get_output(self, index):
            return wrap(self._node.outputs[index])

        if weak:
            _writable = ("precision",)

            def _set_precision(self, dtype):
                assert not machine.network._strong
                self._node.precision = dtype

            precision = property(lambda self: self._node.precision, _set_precision)
            precision_is_set = property(lambda self: self._node.precision is not None)

            def set_output_type(self, index, dtype):
                assert not machine.network._strong
                self._node.output_types[index] = dtype

    class INetworkDefinition(Strict):
        num_inputs: int
        num_layers: int
        _unfused = False

        def get_flag(self, flag):
            assert flag is NetworkDefinitionCreationFlag.STRONGLY_TYPED
            return self._strong

        def get_input(self, index):
            return wrap(machine.inputs[index])

        def get_layer(self, index):
            node = machine.nodes[index]
            counts = {"num_inputs": len(node.inputs), "num_outputs": len(node.outputs)}
            names = {"name": f"layer {index}", "metadata": node.metadata}
            return ILayer(_node=node, type=LayerType[node.type], **names, **counts)

        __getitem__ = get_layer

        if unfused:

            def mark_unfused_tensors_as_debug_tensors(self):
                self._unfused = True
                return True

    class OnnxParser(Strict):
        num_errors: int

        def __init__(self, network, logger):
            super().__init__(_network=network, num_errors=int("parse" in machine.failures))

        def parse_from_file(self, model):
            return self.parse(Path(model).read_bytes(), model)

        def parse(self, model, path=None):
            assert isinstance(model, bytes)
            if not rtx:
                check_readable(model, number)
            machine.model_path = path
            machine.on_parse(model, path)
            vars(self._network).update(num_inputs=len(machine.inputs), num_layers=len(machine.nodes))
            return succeeds("parse")

        def get_error(self, index):
            return machine.failures["parse"]

    class IOptimizationProfile(Strict):
        def set_shape(self, input, min, opt, max):
            for axis, least, best, most in zip(find(input).shape, min, opt, max, strict=True):
                assert least <= best <= most and (axis == -1 or least == most == axis)
            self._shapes[input] = (tuple(min), tuple(opt), tuple(max))

        def set_shape_input(self, input, min, opt, max):
            assert min == opt == max and find(input).is_shape and all(type(value) is int for value in min)
            self._values[input] = (min, opt, max)

    class ITimingCache(Strict):
        def serialize(self):
            return IHostMemory(self._entries)

        def combine(self, input_cache, ignore_mismatch):
            self._entries += input_cache._entries
            return True

    class IBuilderConfig(Strict):
        _writable = ("builder_optimization_level", "profiling_verbosity")
        builder_optimization_level = 3
        profiling_verbosity = _workspace = _profile = _tactics = None
        num_optimization_profiles = property(lambda self: int(self._profile is not None))

        def get_flag(self, flag):
            return flag.name in self._flags

        def set_flag(self, flag):
            assert flag.name in ("TF32", "DISABLE_COMPILATION_CACHE") or not machine.network._strong
            self._flags.add(flag.name)

        def clear_flag(self, flag):
            self._flags.discard(flag.name)

        def set_memory_pool_limit(self, pool, pool_size):
            self._workspace = pool_size

        def add_optimization_profile(self, profile):
            self._profile = IOptimizationProfile(_shapes={**profile._shapes}, _values={**profile._values})
            return 0

        if not rtx:
            DLA_core, default_device_type = -1, DeviceType.GPU

            def create_timing_cache(self, serialized_timing_cache):
                return ITimingCache(_entries=serialized_timing_cache)

            def set_timing_cache(self, cache, ignore_mismatch):
                machine.loaded_caches.append(cache._entries)
                self._tactics = cache
                return True

    class Builder(Strict):
        def __init__(self, logger):
            loggers[:] = loggers or [logger]
            if not succeeds("start"):
                raise TypeError("pybind11::init(): factory function returned nullptr")

        def create_network(self, flags):
            assert flags in (0, 1 << strongly_typed)
            machine.network = INetworkDefinition(_strong=bool(flags) or not weak)
            return machine.network

        def create_builder_config(self):
            machine.config = IBuilderConfig(_flags={"TF32"})
            return machine.config

        def create_optimization_profile(self):
            return IOptimizationProfile(_shapes={}, _values={})

        def build_serialized_network(self, network, config):
            for tensor in machine.inputs[: network.num_inputs]:
                assert -1 not in tensor.shape or tensor.name in config._profile._shapes
                assert not tensor.is_shape or tensor.name in config._profile._values
            machine.profiles = [config._profile._shapes | config._profile._values] if config._profile else []
            tactics = config._tactics or ITimingCache(_entries=b"")
            tactics._entries = machine.time_tactics(tactics._entries)
            machine.tf32_override = os.environ.get("NVIDIA_TF32_OVERRIDE")
            return IHostMemory(PLAN) if succeeds("build") else None

    class Runtime(Strict):
        def __init__(self, logger):
            assert logger in loggers

        def deserialize_cuda_engine(self, serialized_engine):
            if not succeeds("deserialize") or bytes(serialized_engine) != PLAN:
                return None
            counts = len(machine.inputs + machine.outputs), len(machine.profiles) or 1
            engine = ICudaEngine(num_io_tensors=counts[0], num_optimization_profiles=counts[1])
            machine.engines.add(engine)
            return engine

    class IRuntimeCache(Strict):
        _entries = b""

        def deserialize(self, blob):
            self._entries += blob
            return True

        serialize = ITimingCache.serialize

    class IRuntimeConfig(Strict):
        _writable = ("dynamic_shapes_kernel_specialization_strategy",)
        dynamic_shapes_kernel_specialization_strategy = DynamicShapesKernelSpecializationStrategy.LAZY

        def set_execution_context_allocation_strategy(self, strategy):
            assert strategy is ExecutionContextAllocationStrategy.USER_MANAGED

        def create_runtime_cache(self):
            return IRuntimeCache()

        def set_runtime_cache(self, cache):
            machine.loaded_caches.append(cache._entries)
            cache._entries += b"+"
            return True

    class EngineInspector(Strict):
        _writable = ("execution_context",)

        def get_engine_information(self, format):
            assert machine.config.profiling_verbosity is ProfilingVerbosity.DETAILED
            return machine.inspector_text

    class ICudaEngine(Strict):
        num_io_tensors: int
        num_optimization_profiles: int

        def get_tensor_format(self, name):
            return TensorFormat[find(name).format]

        def get_tensor_profile_shape(self, name, profile_index):
            return list(machine.profiles[profile_index].get(name, [find(name).shape] * 3))

        def get_tensor_profile_values(self, name, profile_index):
            # The bindings name these two the wrong way round.
            return list(machine.profiles[name][profile_index])

        def get_tensor_name(self, index):
            return (machine.outputs + machine.inputs)[index].name

        def get_tensor_mode(self, name):
            return TensorIOMode.INPUT if find(name) in machine.inputs else TensorIOMode.OUTPUT

        def get_tensor_shape(self, name):
            return find(name).shape

        def get_tensor_dtype(self, name):
            return DataType[find(name).type]

        def get_tensor_location(self, name):
            return TensorLocation.HOST if find(name).on_host else TensorLocation.DEVICE

        def is_shape_inference_io(self, name):
            return find(name).is_shape

        def create_engine_inspector(self):
            return EngineInspector()

        def _create_context(self, strategy=""):
            context = IExecutionContext(_engine=self, _shapes={}, _addresses={}, _allocators={})
            context._strategy = strategy
            return context if succeeds("context") else None

        if rtx:
            device_memory_size_v2 = 100

            def create_runtime_config(self):
                return IRuntimeConfig()

            def create_execution_context(self, runtime_config=None):
                config = runtime_config or IRuntimeConfig()
                return self._create_context(config.dynamic_shapes_kernel_specialization_strategy.name)

        else:

            def create_execution_context(self):
                return self._create_context()

    class IExecutionContext(Strict):
        _profile, _scratch = 0, None
        active_optimization_profile = property(lambda self: self._profile)

        def get_tensor_address(self, name):
            return self._addresses.get(name, 0)

        def set_optimization_profile_async(self, profile_index, stream_handle):
            assert 0 <= profile_index < len(machine.profiles) and stream_handle == STREAM
            self._profile = profile_index
            return True

        def set_input_shape(self, name, shape):
            least, _, most = machine.profiles[self._profile][name]
            assert all(low <= size <= high for low, size, high in zip(least, shape, most, strict=True))
            self._shapes[name] = tuple(shape)
            return True

        def get_tensor_shape(self, name):
            for tensor in machine.inputs if find(name) in machine.outputs else ():
                assert -1 not in self._shapes.get(tensor.name, tensor.shape), "an input has no shape yet"
                if tensor.is_shape:
                    values = np.frombuffer(self._read(tensor), np.int64).tolist()
                    assert values == machine.profiles[self._profile][tensor.name][1]
            shape = machine.inferred_shapes.get(name, self._shapes.get(name, find(name).shape))
            shape = shape(self._shapes) if callable(shape) else shape
            return InvalidDims() if shape is None else shape

        def set_tensor_address(self, name, memory):
            self._addresses.pop(name, None)
            assert memory and memory % 256 == 0 and memory not in self._addresses.values()
            self._addresses[name] = memory
            return True

        if rtx:

            def set_device_memory(self, memory, size):
                assert memory % 256 == 0 and size == 100
                self._scratch = machine.view(memory, size)

        def set_output_allocator(self, name, output_allocator):
            assert output_allocator._initialised
            self._allocators[name] = output_allocator
            return True

        if unfused:
            _writable = ("unfused_tensors_debug_state",)
            unfused_tensors_debug_state = False

            def set_debug_listener(self, listener):
                assert listener._initialised
                self._listener = weakref.ref(listener)
                return True

        def _read(self, tensor):
            size = {"FLOAT": 4, "INT32": 4, "INT64": 8, "HALF": 2, "BF16": 2, "INT4": 0.5}.get(tensor.type, 1)
            size = math.ceil(size * math.prod(self._shapes.get(tensor.name, tensor.shape)))
            return machine.view(self._addresses[tensor.name], size, on_host=tensor.on_host).tobytes()

        def _report_debug_tensors(self):
            for name, array in machine.debug_tensors.items():
                machine.blocks[DEVICE_BIT] = np.zeros(array.nbytes, np.uint8)
                machine.pending.append(partial(machine.store, DEVICE_BIT, array))
                self._listener().process_debug_tensor(
                    DEVICE_BIT, TensorLocation.DEVICE, DataType.FLOAT, array.shape, name, STREAM
                )
                machine.pending.clear()
                del machine.blocks[DEVICE_BIT]

        def execute_async_v3(self, stream_handle):
            assert stream_handle == STREAM and not machine.pending
            assert {*self._addresses, *self._allocators} == {t.name for t in machine.inputs + machine.outputs}
            if not succeeds("execute"):
                return False
            if self._scratch is None:
                self._scratch = np.zeros(100, np.uint8)
            machine.strategy, machine.shapes, machine.scratch = self._strategy, self._shapes, self._scratch
            if machine.network and machine.network._unfused and self.unfused_tensors_debug_state:
                self._report_debug_tensors()
            data = {tensor.name: self._read(tensor) for tensor in machine.inputs}
            copy = np.frombuffer(next(iter(data.values())), np.uint8)
            results = machine.compute(data) if machine.compute else {t.name: copy for t in machine.outputs}
            for name, array in results.items():
                address = self._addresses.get(name)
                if allocator := self._allocators.get(name):
                    address = allocator.reallocate_output_async(name, 0, array.nbytes, 512, STREAM)
                    if not address:
                        return False
                    assert address % 512 == 0
                    allocator.notify_shape(name, array.shape)
                machine.pending.append(partial(machine.store, address, array, on_host=find(name).on_host))
            return True

    members = [
        *(DataType, TensorIOMode, TensorLocation, LayerType, MemoryPoolType, ProfilingVerbosity),
        *(TensorFormat, Logger),
        *(LayerInformationFormat, NetworkDefinitionCreationFlag, BuilderFlag, ILogger, IOutputAllocator),
        *(IDebugListener, init_libnvinfer_plugins, get_plugin_registry, IPluginRegistry, IHostMemory),
        *(ITensor, ILayer, INetworkDefinition, OnnxParser, IOptimizationProfile, IBuilderConfig, Builder),
        *(Runtime, EngineInspector, ICudaEngine, IExecutionContext),
        *((IRuntimeConfig, IRuntimeCache, DynamicShapesKernelSpecializationStrategy) if rtx else ()),
        *((ExecutionContextAllocationStrategy,) if rtx else ()),
        *(() if rtx else (ITimingCache, DeviceType)),
    ]
    module = ModuleType(name)
    vars(module).update({member.__name__: member for member in members})
    module.float32, module.float16 = DataType.FLOAT, DataType.HALF
    module.int32, module.int8 = DataType.INT32, DataType.INT8
    module.__version__ = version
    module.__spec__ = ModuleSpec(name, None, origin="fake")
    return module
