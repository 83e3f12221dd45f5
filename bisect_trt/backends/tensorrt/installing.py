"""What is installed, and the command that adds a missing piece on this machine."""

import ctypes
import sys
from pathlib import Path

from bisect_trt.settings import TENSORRTS

_JETSON_RELEASE = Path("/etc/nv_tegra_release")


def installed() -> list[str]:
    """The backends whose module is there, the preferred one first. Imports nothing."""
    return [name for name, product in TENSORRTS.items() if _is_importable(product.module)]


def _is_importable(module: str) -> bool:
    if module in sys.modules and sys.modules[module] is None:
        return False
    # Torch-TensorRT leaves a proxy with no origin in sys.modules, whichever TensorRT is behind it.
    specs = [getattr(sys.modules.get(module), "__spec__", None)]
    specs += (finder.find_spec(module, None) for finder in sys.meta_path)
    # A mere folder of that name is found too, as a namespace package with no origin.
    return any(spec and spec.origin for spec in specs)


def driver_cuda() -> int | None:
    """The major version of the newest CUDA that the driver serves. None where there is no driver."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000 or None


def bindings_command() -> str:
    """Each major version of cuda-bindings needs a driver for that CUDA."""
    cuda = driver_cuda()
    return f'pip install "cuda-bindings=={max(cuda, 12)}.*"' if cuda else "pip install cuda-bindings"


def tensorrt_command(name: str) -> str:
    if name == "tensorrt" and _JETSON_RELEASE.exists():
        return "sudo apt install python3-libnvinfer, and make your venv with --system-site-packages"
    # The package with the plain name is built for the newest CUDA.
    return f"pip install {name}-cu12" if driver_cuda() == 12 else f"pip install {name}"
