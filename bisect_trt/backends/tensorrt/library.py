"""Loading TensorRT, its plugins and its logger."""

import ctypes
import importlib
import re
from pathlib import Path
from typing import Any

from bisect_trt.errors import BuildError, MachineError
from bisect_trt.settings import TENSORRTS, Runtime

OUT_OF_MEMORY = re.compile(
    r"out[ _]?of[ _]?memory|cuda ?error:? 2\b|cudaErrorMemoryAllocation|bytes\) could not be allocated"
    r"|insufficient memory|memory is insufficient|std::bad_alloc",
    re.IGNORECASE,
)
# Healthy builds say these too, and go on with another tactic.
_TACTIC_TOO_LARGE = re.compile(
    r"Skipping tactic.*insuff?icient (memory|workspace)|insufficient to use tactic"
)


def supports_weak_typing(runtime: Runtime) -> bool:
    return runtime.name == "tensorrt" and runtime.version.split(".")[0] == "10"


def import_tensorrt(name: str) -> Any:
    try:
        trt = importlib.import_module(TENSORRTS[name].module)
    except Exception as error:
        raise MachineError(f"{name} is installed but does not load: {error}") from error
    if name == "tensorrt" and int(trt.__version__.split(".")[0]) < 10:
        raise MachineError(f"TensorRT {trt.__version__} is too old: version 10 or later is needed")
    return trt


class Log:
    """Warnings and errors. TensorRT says why a call failed here and nowhere else."""

    def __init__(self, has_gpu: bool = True) -> None:
        self._has_gpu = has_gpu
        self._lines: list[str] = []
        self._errors: list[str] = []
        # The allocations that failed, whether or not the step then did.
        self.denied_memory: list[str] = []

    def add(self, message: str, *, is_error: bool = False) -> None:
        if not (message := self.relevant(message)):
            return
        self._lines.append(f"[{'E' if is_error else 'W'}] {message.strip()}")
        if _TACTIC_TOO_LARGE.search(message):
            self._errors = [error for error in self._errors if not OUT_OF_MEMORY.search(error)]
            return
        if OUT_OF_MEMORY.search(message):
            self.denied_memory.append(message.strip())
        if is_error:
            self._errors.append(message.strip())

    def relevant(self, text: str) -> str:
        """With no driver, TensorRT follows each error with a complaint about that."""
        return "\n".join(line for line in text.splitlines() if self._has_gpu or "catchCudaError" not in line)

    def clear(self) -> None:
        self._lines.clear()
        self.denied_memory.clear()
        self._errors.clear()

    def errors(self) -> str:
        return "\n".join(dict.fromkeys(self._errors))

    def require(self, result: Any, action: str) -> Any:
        """Pass on what a step of the build made, or raise BuildError with that step's errors."""
        if result is None:
            raise BuildError(self.errors() or f"TensorRT could not {action}")
        # A step can log errors and succeed. They do not explain a later failure.
        self._errors.clear()
        return result

    def __str__(self) -> str:
        return "\n".join(dict.fromkeys(self._lines))


class Library:
    """The module and the objects that a process needs only one of."""

    def __init__(self, name: str, trt: Any, plugins: tuple[str, ...] = (), *, has_gpu: bool = True) -> None:
        self.name, self.trt = name, trt
        self.is_rtx = name == "tensorrt-rtx"
        self.log = Log(has_gpu)
        self.logger = _logger(trt, self.log)
        try:
            trt.init_libnvinfer_plugins(self.logger, "")
            self.builder = trt.Builder(self.logger)
            self.runtime = trt.Runtime(self.logger)
        except (TypeError, RuntimeError) as error:  # A constructor that fails raises TypeError.
            reason = self.log.errors() or error
            raise MachineError(f"{name} {trt.__version__} does not start: {reason}") from error
        for path in plugins:
            self._load_plugin(path)

    def _load_plugin(self, path: str) -> None:
        registry = self.trt.get_plugin_registry()
        creators = len(registry.all_creators)
        # The loader searches the system's folders for a bare name, and not the working one.
        location = str(Path(path).resolve()) if Path(path).exists() else path
        try:
            plugin = ctypes.CDLL(location)
        except OSError as error:
            raise MachineError(f"The plugin {path} does not load: {error}") from error
        registered_itself = len(registry.all_creators) > creators
        waits_to_be_asked = hasattr(plugin, "getCreators") or hasattr(plugin, "getPluginCreators")
        if waits_to_be_asked and not registered_itself and registry.load_library(location) is None:
            reason = self.log.errors() or "TensorRT's plugin registry refused it"
            raise MachineError(f"The plugin {path} does not load: {reason}")


def _logger(trt: Any, log: Log) -> Any:
    warning = int(trt.ILogger.Severity.WARNING)

    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= warning:
                log.add(message, is_error=int(severity) < warning)

    return Logger()
