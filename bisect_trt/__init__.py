"""Finds where and why a TensorRT engine departs from its ONNX model."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from bisect_trt.errors import BisectError, BuildError, InputError, MachineError

if TYPE_CHECKING:
    from bisect_trt.api import assert_healthy, bisect, bisect_each
    from bisect_trt.backends.emulator import Emulator
    from bisect_trt.backends.pool import close_workers
    from bisect_trt.backends.protocol import Backend
    from bisect_trt.result import Finding, Result

# Otherwise recent onnxruntime reports its use to Microsoft, and leaves a file in the temporary folder.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "Backend",
    "BisectError",
    "BuildError",
    "Emulator",
    "Finding",
    "InputError",
    "MachineError",
    "Result",
    "assert_healthy",
    "bisect",
    "bisect_each",
    "close_workers",
]

# Imported on first use, so that `--help` and each worker start at once.
_HOMES = {
    "assert_healthy": "api",
    "bisect": "api",
    "bisect_each": "api",
    "Emulator": "backends.emulator",
    "close_workers": "backends.pool",
    "Backend": "backends.protocol",
    "Finding": "result",
    "Result": "result",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
