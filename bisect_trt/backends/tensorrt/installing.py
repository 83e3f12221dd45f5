"""What is installed, and what to add on this machine. hatch_build.py imports this, with no dependencies."""

import ctypes
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from bisect_trt.settings import TENSORRTS

_JETSON_RELEASE = Path("/etc/nv_tegra_release")
# The packages that hold the same module as each of these. Installing one writes over another.
_VARIANTS = {
    "onnxruntime": r"onnxruntime-(gpu|directml|openvino|qnn|training)",
    "tensorrt": r"tensorrt(-cu\d+)?",
    "tensorrt-rtx": r"tensorrt-rtx(-cu\d+)?",
}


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
    if package := _tensorrt_package(name):
        return f"pip install {package}"
    return "sudo apt install python3-libnvinfer, and make your venv with --system-site-packages"


def _tensorrt_package(name: str) -> str | None:
    """None on a Jetson, whose TensorRT comes with the system."""
    if name == "tensorrt" and _JETSON_RELEASE.exists():
        return None
    # The package with the plain name is built for the newest CUDA.
    return f"{name}-cu12" if driver_cuda() == 12 else name


def fitted_requirement(requirement: str, packages: Iterable[str]) -> str | None:
    """What to ask for in its place, so that it suits the driver and replaces no runtime among `packages`."""
    name, least, version = requirement.partition(">=")
    names = sorted(package.lower().replace("_", "-") for package in packages)
    if name in _VARIANTS and (own := [each for each in names if re.fullmatch(_VARIANTS[name], each)]):
        return own[-1]
    if name in TENSORRTS:
        return (package := _tensorrt_package(name)) and f"{package}{least}{version}"
    return f"{requirement},<13" if name == "cuda-bindings" and driver_cuda() == 12 else requirement
