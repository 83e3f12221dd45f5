"""Picks the backend and starts its workers. This happens first, so that they load while the model does."""

import inspect
from typing import Any

from bisect_trt.backends.compiled import CompileRunner, compile_function
from bisect_trt.backends.pool import Pool, pool_for
from bisect_trt.backends.protocol import Runner
from bisect_trt.backends.tensorrt import TensorRTRunner, installed
from bisect_trt.backends.worker import BackendRunner
from bisect_trt.errors import InputError
from bisect_trt.options import Options, imported
from bisect_trt.settings import TENSORRTS, Runtime

# The driver makes one CUDA context at a time, so the others wait until the first two engines have theirs.
_FIRST_WORKERS = 2


def start_workers(options: Options) -> Pool | None:
    """None for the emulator, which runs in the main process, and for saved tensors."""
    if options.observed is not None or not (runner := _runner(options)):
        return None
    # TensorRT proper picks tactics by timing them, and any other work on the GPU changes what it picks.
    size = 1 if tensorrt_name(options) == "tensorrt" else options.workers
    # A torch compiler's workers are slow to start, and stay while a reproducer goes through ONNX.
    pool = pool_for(runner, size, "compiler" if options.is_compiled else "backend")
    pool.warm_up(_FIRST_WORKERS)
    return pool


def tensorrt_name(options: Options) -> str | None:
    """Which TensorRT is to be tested, if any is."""
    if options.is_auto:
        return next(iter(installed()), None)
    return options.backend if isinstance(options.backend, str) and options.backend in TENSORRTS else None


def _runner(options: Options) -> Runner | None:
    backend = options.backend
    if options.is_compiled:
        return CompileRunner(compile_function(options), options.device)
    if name := tensorrt_name(options):
        may_lack_gpu = options.is_auto and name == "tensorrt-rtx"
        return TensorRTRunner(name, options.device, options.plugin_paths, may_lack_gpu)
    if options.is_auto or backend == "emulator":
        return None
    if isinstance(backend, str):
        backend = _made(backend)
    if inspect.isclass(backend) or not callable(getattr(backend, "run", None)):
        raise InputError("backend must be a name, or an object with a run(model, feeds) method.")
    return BackendRunner(backend, Runtime(type(backend).__name__, str(getattr(backend, "version", ""))))


def _made(name: str) -> Any:
    if ":" not in name:
        known = f"auto, {', '.join(TENSORRTS)}, torch-tensorrt, emulator or module:Class"
        raise InputError(f"Unknown backend {name!r}. Use {known}.")
    found = imported(name, "backend")
    try:
        return found() if inspect.isclass(found) or inspect.isfunction(found) else found
    except Exception as error:
        raise InputError(f"Cannot load the backend {name!r}: {type(error).__name__}: {error}") from None
