"""The GPU and its memory, through the CUDA driver."""

import ctypes
import importlib
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from bisect_trt.errors import GpuMemoryError, MachineError, NoGpuError
from bisect_trt.tensors.spec import Array

ALIGNMENT = 256
# Reads as NaN, -1 or an invalid bool, so an element that the engine never wrote stands out.
UNWRITTEN = 0xFF


class CudaError(Exception):
    """A driver call failed. The message names the status."""


def _checked(result: tuple[Any, ...]) -> Any:
    """Each driver call returns its status, then its value if it has one."""
    status, *values = result
    if int(status):
        raise CudaError(status.name)
    return values[0] if values else None


class Gpu:
    """One device, with the primary context that TensorRT uses too."""

    def __init__(self, index: int) -> None:
        try:
            self.driver: Any = importlib.import_module("cuda.bindings.driver")
        except ImportError as error:
            raise MachineError(f"cuda-bindings is needed ({error}): pip install cuda-bindings") from error
        try:
            self._open(index)
        except CudaError as error:
            if str(error) in ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY"):
                raise NoGpuError(f"No GPU is visible ({error})") from None
            kind = GpuMemoryError if str(error) == "CUDA_ERROR_OUT_OF_MEMORY" else MachineError
            raise kind(f"CUDA does not start on GPU {index}: {error}") from None

    def _open(self, index: int) -> None:
        driver = self.driver
        try:
            _checked(driver.cuInit(0))
        except (RuntimeError, OSError) as error:  # The driver's library is loaded by the first call.
            raise NoGpuError("No GPU is visible: there is no NVIDIA driver") from error
        count = _checked(driver.cuDeviceGetCount())
        if not count:
            raise NoGpuError("No GPU is visible")
        if not 0 <= index < count:
            raise MachineError(f"There is no GPU {index}: --device takes 0 to {count - 1} here")
        device = _checked(driver.cuDeviceGet(index))
        self.name: str = _checked(driver.cuDeviceGetName(256, device)).split(b"\0")[0].decode().strip()
        self.compute_capability: tuple[int, ...] = tuple(
            _checked(driver.cuDeviceGetAttribute(attribute, device))
            for attribute in (
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        version = _checked(driver.cuDriverGetVersion())
        self.cuda_version = f"{version // 1000}.{version % 1000 // 10}"
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(device))
        self.make_current()
        self.stream = int(_checked(driver.cuStreamCreate(0)))

    def make_current(self) -> None:
        """Each thread has a current context of its own."""
        _checked(self.driver.cuCtxSetCurrent(self._context))

    def synchronize(self) -> None:
        _checked(self.driver.cuCtxSynchronize())

    def lasting_error(self) -> str | None:
        """After an illegal address and its like, every call fails until the process ends."""
        try:
            self.synchronize()
        except CudaError as error:
            return str(error)
        return None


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
            start = int(_checked(self.gpu.driver.cuMemAlloc(total)))
            self._device_blocks.append(start)
            self.fill(start, UNWRITTEN, total)
            # The fill is asynchronous, and the engine's streams do not wait for it.
            self.gpu.synchronize()
        return [_round_up(start, step) + offset for offset in offsets]

    def fill(self, address: int, byte: int, size: int) -> None:
        if size:
            _checked(self.gpu.driver.cuMemsetD8(address, byte, size))

    def write(self, address: int, data: Array, *, on_host: bool) -> None:
        if on_host:
            ctypes.memmove(address, data.ctypes.data, data.nbytes)
        elif data.nbytes:
            _checked(self.gpu.driver.cuMemcpyHtoD(address, data.ctypes.data, data.nbytes))

    def read(self, address: int, size: int, *, on_host: bool) -> Array:
        data = np.empty(size, np.uint8)
        if on_host:
            ctypes.memmove(data.ctypes.data, address, size)
        elif size:
            _checked(self.gpu.driver.cuMemcpyDtoH(data.ctypes.data, address, size))
        return data


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def driver_version() -> str:
    """As nvidia-smi shows it, or nothing. On Linux the loaded library's name has it, which spares NVML."""
    with suppress(OSError):
        if match := re.search(rb"libcuda\.so\.(\d{3,}[\d.]*)", Path("/proc/self/maps").read_bytes()):
            return match[1].decode()
    version = ctypes.create_string_buffer(80)
    with suppress(OSError):
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlSystemGetDriverVersion(version, len(version))
            nvml.nvmlShutdown()
    return version.value.decode()
