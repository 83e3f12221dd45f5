"""The GPU, through the CUDA driver."""

import ctypes
import importlib
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from bisect_trt.backends.tensorrt.installing import bindings_command, driver_cuda
from bisect_trt.errors import GpuMemoryError, MachineError, NoGpuError


class CudaError(Exception):
    """A driver call failed. The message names the status."""


def checked(result: tuple[Any, ...]) -> Any:
    """Each driver call returns its status, then its value if it has one."""
    status, *values = result
    if int(status):
        raise CudaError(status.name)
    return values[0] if values else None


def import_driver() -> Any:
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        kind = MachineError if driver_cuda() else NoGpuError
        raise kind(f"cuda-bindings is needed to reach a GPU ({error}): {bindings_command()}") from error


class Gpu:
    """One device, with the primary context that TensorRT uses too."""

    def __init__(self, driver: Any, index: int) -> None:
        self.driver = driver
        try:
            self._open(index)
        except MachineError:
            raise
        except (RuntimeError, OSError) as error:  # The driver's library and its functions load on first use.
            if not driver_cuda():
                raise NoGpuError("No GPU is visible: there is no NVIDIA driver") from error
            reason = f"cuda-bindings does not fit the driver ({error})"
            raise MachineError(f"{reason}: {bindings_command()}") from error
        except CudaError as error:
            if str(error) in ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY"):
                raise NoGpuError(f"No GPU is visible ({error})") from None
            kind = GpuMemoryError if str(error) == "CUDA_ERROR_OUT_OF_MEMORY" else MachineError
            raise kind(f"CUDA does not start on GPU {index}: {error}") from None

    def _open(self, index: int) -> None:
        driver = self.driver
        checked(driver.cuInit(0))
        count = checked(driver.cuDeviceGetCount())
        if not count:
            raise NoGpuError("No GPU is visible")
        if not 0 <= index < count:
            raise MachineError(f"There is no GPU {index}: --device takes 0 to {count - 1} here")
        device = checked(driver.cuDeviceGet(index))
        self.name: str = checked(driver.cuDeviceGetName(256, device)).split(b"\0")[0].decode().strip()
        self.compute_capability: tuple[int, ...] = tuple(
            checked(driver.cuDeviceGetAttribute(attribute, device))
            for attribute in (
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        version = checked(driver.cuDriverGetVersion())
        self.cuda_version = f"{version // 1000}.{version % 1000 // 10}"
        self._context = checked(driver.cuDevicePrimaryCtxRetain(device))
        self.make_current()
        self.stream = int(checked(driver.cuStreamCreate(0)))

    def make_current(self) -> None:
        """Each thread has a current context of its own."""
        checked(self.driver.cuCtxSetCurrent(self._context))

    def synchronize(self) -> None:
        checked(self.driver.cuCtxSynchronize())

    def lasting_error(self) -> str | None:
        """After an illegal address and its like, every call fails until the process ends."""
        try:
            self.synchronize()
        except CudaError as error:
            return str(error)
        return None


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
