"""Running a serialised engine."""

import time
from dataclasses import replace
from typing import Any

from bisect_trt.backends.protocol import Job, Run
from bisect_trt.backends.tensorrt.bindings import Binding, feed_for
from bisect_trt.backends.tensorrt.caches import Caches
from bisect_trt.backends.tensorrt.cuda import CudaError, Gpu
from bisect_trt.backends.tensorrt.inspector import engine_layers, listen_for_debug_tensors
from bisect_trt.backends.tensorrt.library import Library
from bisect_trt.backends.tensorrt.memory import UNWRITTEN, Memory
from bisect_trt.races import PROBE_EXECUTIONS, VERDICT_EXECUTIONS
from bisect_trt.tensors.spec import Tensors

# Executions of a race may all differ, and each one that is returned has to be judged.
_MOST_VARIANTS = 3
# The latency is that of the quickest execution. A few more are spread out in time, so that some fall after
# those of another worker, which would share the GPU.
_TIMED, _PAUSE_SECONDS = 8, 0.008
# Larger outputs take longer to copy back than the engine takes to run.
_SMALL_OUTPUT_BYTES = 4 << 20
# A kernel cache is kept only for an engine this small, since it may hold the weights on the GPU.
_SMALL_ENGINE_BYTES = 32 << 20


class ExecutionError(Exception):
    """The engine was built and did not run."""


def run_plan(library: Library, gpu: Gpu, plan: Any, job: Job, caches: Caches | None) -> Run:
    engine = library.log.require(library.runtime.deserialize_cuda_engine(plan), "deserialise the engine")
    if library.is_rtx:
        return _run_with_runtime_config(library, gpu, engine, job, caches, plan.nbytes <= _SMALL_ENGINE_BYTES)
    return _run_in_new_context(library, gpu, engine, job)


def _run_with_runtime_config(
    library: Library, gpu: Gpu, engine: Any, job: Job, caches: Caches | None, is_small: bool
) -> Run:
    config = engine.create_runtime_config()
    # By default a dynamic shape runs a fallback kernel first, and another one later.
    eager = library.trt.DynamicShapesKernelSpecializationStrategy.EAGER
    config.dynamic_shapes_kernel_specialization_strategy = eager
    if caches is None:
        return _run_in_new_context(library, gpu, engine, job, config)
    config.set_execution_context_allocation_strategy(
        library.trt.ExecutionContextAllocationStrategy.USER_MANAGED
    )
    with caches.open(
        job, config.create_runtime_cache, lambda cache, more: cache.deserialize(more), keep=is_small
    ) as kernels:
        config.set_runtime_cache(kernels)
        return _run_in_new_context(library, gpu, engine, job, config)


def _run_in_new_context(library: Library, gpu: Gpu, engine: Any, job: Job, *runtime_config: Any) -> Run:
    """The context ends with this call, so the engine, the config and the cache all outlive it."""
    context = library.log.require(engine.create_execution_context(*runtime_config), "create a context")
    with Memory(gpu) as memory:
        listener = listen_for_debug_tensors(library, context, memory) if job.inspect else None
        execution = _Execution(library, engine, context, memory)
        if library.is_rtx and job.reuse_caches:
            execution.supply_scratch()
        outputs, *others = execution.run(job)
        more = [execution.run(replace(job, feeds=feeds, reuse_caches=False))[0] for feeds in job.more_feeds]
        layers = engine_layers(library, engine, context) if job.inspect else ()
    return Run(
        outputs,
        layers=layers,
        debug_tensors=listener.tensors if listener else {},
        other_outputs=tuple(others),
        more_outputs=tuple(more),
        latency=min(execution.latencies) if job.timed else None,
    )


class _Execution:
    def __init__(self, library: Library, engine: Any, context: Any, memory: Memory) -> None:
        self.trt = library.trt
        self.log = library.log
        self.engine = engine
        self.context = context
        self.memory = memory
        self.addresses: dict[str, int] = {}
        self.scratch = (0, 0)
        self.latencies: list[float] = []

    def supply_scratch(self) -> None:
        """Left to the engine, it may still hold an earlier result, which hides a read that comes early."""
        size = self.engine.device_memory_size_v2
        self.scratch = (self.memory.allocate([size])[0], size)
        self.context.set_device_memory(*self.scratch)

    def run(self, job: Job) -> list[Tensors]:
        """The outputs of the first execution, and of later ones that differ."""
        # Inputs come first, because output shapes can depend on the values of shape tensors.
        self._bind_inputs(job.feeds)
        outputs = [self._binding(name, self.context) for name in self._names(self.trt.TensorIOMode.OUTPUT)]
        self._bind([output for output in outputs if -1 not in output.shape])
        allocator = _output_allocator(self.trt, self.memory, self.addresses)
        for output in outputs:
            if -1 in output.shape:
                self._require(self.context.set_output_allocator(output.name, allocator), "set an allocator")

        variants: dict[int, Tensors] = {}
        repeat = job.reuse_caches and not job.inspect
        repeat = repeat and all(-1 not in output.shape and not output.on_host for output in outputs)
        repeat = repeat and sum(output.nbytes for output in outputs) < _SMALL_OUTPUT_BYTES
        effort = VERDICT_EXECUTIONS if job.thorough else PROBE_EXECUTIONS
        for _ in effort.turns() if repeat else range(1):
            for output in outputs if variants else ():
                self.memory.fill(self.addresses[output.name], UNWRITTEN, output.nbytes)
            self._execute(allocator)
            results = self._results(outputs, allocator)
            variants.setdefault(
                hash(tuple(array.tobytes() for array in results.values())) if repeat else 0, results
            )
            if len(variants) == _MOST_VARIANTS:
                break
        # The first execution loads the kernels, so it says nothing of the engine's speed.
        for _ in range(_TIMED if job.timed else 0):
            time.sleep(0 if job.thorough and repeat else _PAUSE_SECONDS)
            self._execute(allocator)
        return list(variants.values())

    def _execute(self, allocator: Any) -> None:
        # Zeros are what a fresh process would find there.
        self.memory.fill(self.scratch[0], 0, self.scratch[1])
        self.memory.gpu.synchronize()
        began = time.perf_counter()
        started = self.context.execute_async_v3(self.memory.gpu.stream)
        if allocator.error:
            raise CudaError(allocator.error)
        self._require(started, "run the engine")
        self.memory.gpu.synchronize()
        self.latencies.append(time.perf_counter() - began)

    def _results(self, outputs: list[Binding], allocator: Any) -> Tensors:
        results = {}
        for output in outputs:
            final = replace(output, shape=allocator.shapes.get(output.name, output.shape))
            address = self.addresses.get(final.name, 0)
            self._require(-1 not in final.shape and (address or not final.nbytes), f"write '{final.name}'")
            results[final.name] = final.decode(self.memory.read(address, final.nbytes, on_host=final.on_host))
        return results

    def _bind_inputs(self, feeds: Tensors) -> None:
        data = {}
        for name in self._names(self.trt.TensorIOMode.INPUT):
            declared = self._binding(name, self.engine)
            feed = feed_for(name, declared.shape, feeds)
            on_host = declared.on_host or self.engine.is_shape_inference_io(name)
            if -1 in declared.shape:
                self._require(self.context.set_input_shape(name, feed.shape), f"set the shape of '{name}'")
            data[replace(declared, shape=feed.shape, on_host=on_host)] = declared.encode(feed)
        self._bind(list(data))
        for binding, encoded in data.items():
            self.memory.write(self.addresses[binding.name], encoded, on_host=binding.on_host)

    def _bind(self, bindings: list[Binding]) -> None:
        for on_host in (False, True):
            group = [binding for binding in bindings if binding.on_host == on_host]
            addresses = self.memory.allocate([binding.nbytes for binding in group], on_host=on_host)
            for binding, address in zip(group, addresses, strict=True):
                self.addresses[binding.name] = address
                self._require(self.context.set_tensor_address(binding.name, address), "bind a tensor")

    def _names(self, mode: Any) -> list[str]:
        names = (self.engine.get_tensor_name(index) for index in range(self.engine.num_io_tensors))
        return [name for name in names if self.engine.get_tensor_mode(name) == mode]

    def _binding(self, name: str, shape_source: Any) -> Binding:
        dims = shape_source.get_tensor_shape(name)
        # A failed shape calculation gives a rank of -1, which len() refuses.
        self._require(dims.__len__() >= 0, f"work out the shape of '{name}'")
        on_host = self.engine.get_tensor_location(name) == self.trt.TensorLocation.HOST
        return Binding(name, self.engine.get_tensor_dtype(name).name, tuple(dims), on_host)

    def _require(self, succeeded: object, action: str) -> None:
        if not succeeded:
            raise ExecutionError(self.log.errors() or f"TensorRT could not {action}")


def _output_allocator(trt: Any, memory: Memory, addresses: dict[str, int]) -> Any:
    """Serves the outputs whose shapes depend on the data."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.shapes: dict[str, tuple[int, ...]] = {}
            self.error = ""

        def reallocate_output(self, name: str, current: int, size: int, alignment: int) -> int:
            try:
                addresses[name] = memory.allocate([size], alignment=alignment)[0]
            except CudaError as error:  # TensorRT swallows what is raised here.
                self.error = str(error)
                return 0
            return addresses[name]

        def reallocate_output_async(
            self, name: str, current: int, size: int, alignment: int, stream: int
        ) -> int:
            return self.reallocate_output(name, current, size, alignment)

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = tuple(shape)

    return Allocator()
