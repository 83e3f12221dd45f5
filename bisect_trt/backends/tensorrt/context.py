"""An execution context with its buffers, used as a user's program would use it: again and again."""

import time
from dataclasses import replace
from typing import Any

from bisect_trt.backends.tensorrt.bindings import Binding, feed_for, io_names
from bisect_trt.backends.tensorrt.cuda import CudaError
from bisect_trt.backends.tensorrt.library import Library
from bisect_trt.backends.tensorrt.memory import UNWRITTEN, Memory
from bisect_trt.backends.tensorrt.saved import fitting_profile
from bisect_trt.tensors.spec import Tensors


class ExecutionError(Exception):
    """The engine was built and did not run."""


class Context:
    def __init__(self, library: Library, engine: Any, native: Any, memory: Memory) -> None:
        self._trt, self._log = library.trt, library.log
        self._engine, self._native, self._memory = engine, native, memory
        # The address and the size of each tensor's buffer.
        self._buffers: dict[str, tuple[int, int]] = {}
        self._allocator = _output_allocator(library.trt, memory)
        self._outputs: list[Binding] = []
        self._scratch = (0, 0)
        self.latencies: list[float] = []

    def supply_scratch(self) -> None:
        """Left to the engine, it may still hold an earlier result, which hides a read that comes early."""
        size = self._engine.device_memory_size_v2
        self._scratch = (self._memory.allocate([size])[0], size)
        self._native.set_device_memory(*self._scratch)

    def clear_scratch(self) -> None:
        """Zeros are what a fresh process would find there."""
        self._memory.fill(self._scratch[0], 0, self._scratch[1])

    def feed(self, feeds: Tensors) -> None:
        if self._engine.num_optimization_profiles > 1:
            index, stream = fitting_profile(self._trt, self._engine, feeds), self._memory.gpu.stream
            self._require(self._native.set_optimization_profile_async(index, stream), "select a profile")
        # Inputs come first, because output shapes can depend on the values of shape tensors.
        self._bind_inputs(feeds)
        names = io_names(self._engine, self._trt.TensorIOMode.OUTPUT)
        self._outputs = [self._binding(name, self._native) for name in names]
        self._bind([output for output in self._outputs if -1 not in output.shape])
        for name in (output.name for output in self._outputs if -1 in output.shape):
            self._require(self._native.set_output_allocator(name, self._allocator), "set an allocator")

    def execute(self) -> None:
        gpu = self._memory.gpu
        gpu.synchronize()
        began = time.perf_counter()
        started = self._native.execute_async_v3(gpu.stream)
        if self._allocator.error:
            raise CudaError(self._allocator.error)
        self._require(started, "run the engine")
        gpu.synchronize()
        self.latencies.append(time.perf_counter() - began)

    def results(self) -> Tensors:
        """Executes. What the engine does not write stands out, even if an earlier execution wrote it."""
        for output in self._outputs if self.latencies else ():
            address, size = self._buffer_of(output)
            self._memory.fill(address, UNWRITTEN, size, on_host=output.on_host)
        self.execute()
        return {output.name: self._read(output) for output in self._outputs}

    def results_for(self, feeds: Tensors) -> Tensors:
        self.feed(feeds)
        return self.results()

    def _buffer_of(self, output: Binding) -> tuple[int, int]:
        buffers = self._allocator.buffers if -1 in output.shape else self._buffers
        return buffers.get(output.name, (0, 0))

    def _read(self, output: Binding) -> Any:
        address, _ = self._buffer_of(output)
        if -1 in output.shape:
            output = replace(output, shape=self._allocator.shapes.get(output.name, output.shape))
        self._require(-1 not in output.shape and (address or not output.nbytes), f"write '{output.name}'")
        return output.decode(self._memory.read(address, output.nbytes, on_host=output.on_host))

    def _bind_inputs(self, feeds: Tensors) -> None:
        data = {}
        for name in io_names(self._engine, self._trt.TensorIOMode.INPUT):
            declared = self._binding(name, self._engine)
            feed = feed_for(name, declared.shape, feeds)
            on_host = declared.on_host or self._engine.is_shape_inference_io(name)
            if -1 in declared.shape:
                self._require(self._native.set_input_shape(name, feed.shape), f"set the shape of '{name}'")
            data[replace(declared, shape=feed.shape, on_host=on_host)] = declared.encode(feed)
        self._bind(list(data))
        for binding, encoded in data.items():
            self._memory.write(self._buffers[binding.name][0], encoded, on_host=binding.on_host)

    def _bind(self, bindings: list[Binding]) -> None:
        """Each keeps its buffer for as long as that is large enough."""
        too_large = [each for each in bindings if each.nbytes > self._buffers.get(each.name, (0, -1))[1]]
        for on_host in (False, True):
            group = [binding for binding in too_large if binding.on_host == on_host]
            addresses = self._memory.allocate([binding.nbytes for binding in group], on_host=on_host)
            for binding, address in zip(group, addresses, strict=True):
                self._buffers[binding.name] = (address, binding.nbytes)
                self._require(self._native.set_tensor_address(binding.name, address), "bind a tensor")

    def _binding(self, name: str, shape_source: Any) -> Binding:
        dims = shape_source.get_tensor_shape(name)
        # A failed shape calculation gives a rank of -1, which len() refuses.
        self._require(dims.__len__() >= 0, f"work out the shape of '{name}'")
        on_host = self._engine.get_tensor_location(name) == self._trt.TensorLocation.HOST
        return Binding(name, self._engine.get_tensor_dtype(name).name, tuple(dims), on_host)

    def _require(self, succeeded: object, action: str) -> None:
        if not succeeded:
            raise ExecutionError(self._log.errors() or f"TensorRT could not {action}")


def _output_allocator(trt: Any, memory: Memory) -> Any:
    """Serves the outputs whose shapes depend on the data."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.buffers: dict[str, tuple[int, int]] = {}
            self.shapes: dict[str, tuple[int, ...]] = {}
            self.error = ""

        def reallocate_output(self, name: str, current: int, size: int, alignment: int) -> int:
            try:
                if size > self.buffers.get(name, (0, -1))[1]:
                    self.buffers[name] = (memory.allocate([size], alignment=alignment)[0], size)
            except CudaError as error:  # TensorRT swallows what is raised here.
                self.error = str(error)
                return 0
            return self.buffers[name][0]

        def reallocate_output_async(
            self, name: str, current: int, size: int, alignment: int, stream: int
        ) -> int:
            return self.reallocate_output(name, current, size, alignment)

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = tuple(shape)

    return Allocator()
