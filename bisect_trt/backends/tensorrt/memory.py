"""Buffers on the GPU and the host."""

import ctypes
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from bisect_trt.backends.tensorrt.cuda import Gpu, checked
from bisect_trt.tensors.spec import Array

ALIGNMENT = 256
# Reads as NaN, -1 or an invalid bool, so an element that the engine never wrote stands out.
UNWRITTEN = 0xFF


class Memory:
    """The buffers of one job, on the device or the host. Leaving the `with` block frees them."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._device_blocks: list[int] = []
        self._host_blocks: list[Array] = []

    def __enter__(self) -> "Memory":
        return self

    def __exit__(self, *exception: object) -> None:
        # Unchecked: this fails only after an error that is already on its way up.
        while self._device_blocks:
            self.gpu.driver.cuMemFree(self._device_blocks.pop())
        self._host_blocks.clear()

    def allocate(self, sizes: Sequence[int], *, on_host: bool = False, alignment: int = 0) -> list[int]:
        """An address for each size, all in one block filled with UNWRITTEN. Empty tensors need one too."""
        if not sizes:
            return []
        step = max(alignment, ALIGNMENT)
        *offsets, end = accumulate((_round_up(max(size, 1), step) for size in sizes), initial=0)
        total = end + step
        if on_host:
            self._host_blocks.append(np.full(total, UNWRITTEN, np.uint8))
            start = self._host_blocks[-1].ctypes.data
        else:
            start = int(checked(self.gpu.driver.cuMemAlloc(total)))
            self._device_blocks.append(start)
            self.fill(start, UNWRITTEN, total)
            # The fill is asynchronous, and the engine's streams do not wait for it.
            self.gpu.synchronize()
        return [_round_up(start, step) + offset for offset in offsets]

    def fill(self, address: int, byte: int, size: int, *, on_host: bool = False) -> None:
        if on_host:
            ctypes.memset(address, byte, size)
        elif size:
            checked(self.gpu.driver.cuMemsetD8(address, byte, size))

    def write(self, address: int, data: Array, *, on_host: bool) -> None:
        if on_host:
            ctypes.memmove(address, data.ctypes.data, data.nbytes)
        elif data.nbytes:
            checked(self.gpu.driver.cuMemcpyHtoD(address, data.ctypes.data, data.nbytes))

    def read(self, address: int, size: int, *, on_host: bool) -> Array:
        data = np.empty(size, np.uint8)
        if on_host:
            ctypes.memmove(data.ctypes.data, address, size)
        elif size:
            checked(self.gpu.driver.cuMemcpyDtoH(data.ctypes.data, address, size))
        return data


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step
