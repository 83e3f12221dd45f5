"""The runner that gives a graph of torch's operators to Torch-TensorRT, or to the user's own function."""

from __future__ import annotations

import hashlib
import inspect
import logging
import operator
import os
import re
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bisect_trt.backends.protocol import Failure, Job, Run
from bisect_trt.backends.tensorrt.cuda import driver_version
from bisect_trt.backends.tensorrt.library import OUT_OF_MEMORY
from bisect_trt.errors import BisectError, GpuMemoryError, InputError, MachineError
from bisect_trt.options import Options, imported
from bisect_trt.races import PROBE_EXECUTIONS, VERDICT_EXECUTIONS
from bisect_trt.settings import TENSORRTS, TORCH_TENSORRT, Partition, Runtime

if TYPE_CHECKING:
    from bisect_trt.graph.model import Graph
    from bisect_trt.tensors.spec import Tensors

# What torch adds to an error, which differs between graphs that fail for the same reason.
_WHERE = re.compile(r"\n+(While executing|Set TORCH\w+=|Original traceback).*", re.DOTALL)
_MOST_LINES = 4
# After one of these, every later call in the process may fail.
_LASTING = re.compile(r"cuda ?(error|runtime|driver)", re.IGNORECASE)
# Of one engine whose kernels race.
_MOST_RESULTS = 3


def compile_function(options: Options) -> Callable[..., Any] | None:
    """None stands for Torch-TensorRT."""
    given = options.compile
    function: Callable[..., Any] | None = (
        imported(given, "compile function") if isinstance(given, str) else given
    )
    if function is not None and not callable(function):
        raise InputError(f"{given!r} is no function, so it cannot compile a module.")
    return function


def function_name(function: Any) -> str:
    """As `module:name`."""
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}:{named.__qualname__}"


@dataclass
class CompileRunner:
    function: Callable[..., Any] | None
    device: int
    # An importable function is pickled by name, which stays the same when its code is edited.
    code: str = field(init=False, default="")

    def __post_init__(self) -> None:
        inner: Any = getattr(self.function, "func", self.function)
        with suppress(OSError, TypeError):
            file = inspect.getfile(inner if hasattr(inner, "__qualname__") else type(inner))
            self.code = hashlib.sha256(Path(file).read_bytes()).hexdigest()

    def start(self) -> Runtime:
        torch = _loaded("torch")
        # Now, so that they do not count towards the first job's time.
        for module in "torch._dynamo", "bisect_trt.graph.keywords":
            import_module(module)
        # torch makes progress bars. Their own lock is a semaphore, which a worker that is killed would leak.
        with suppress(ImportError):
            import_module("tqdm").tqdm.set_lock(threading.RLock())
        self._names, self._errors = {"torch": torch, "operator": operator}, _Errors()
        self._built: dict[str, tuple[Graph, Any]] = {}
        libraries = (f"torch {torch.__version__}",)
        if self.function:
            return Runtime(function_name(self.function).rpartition(":")[2], libraries=libraries)
        self._names["torch_tensorrt"] = compiler = _loaded("torch_tensorrt")
        if self.device >= torch.cuda.device_count():
            raise MachineError(f"Torch-TensorRT needs a GPU, and torch sees none with index {self.device}.")
        torch.cuda.set_device(self.device)
        logging.getLogger().addHandler(self._errors)
        product = "tensorrt-rtx" if getattr(compiler.ENABLED_FEATURES, "tensorrt_rtx", False) else "tensorrt"
        return Runtime(
            TORCH_TENSORRT,
            compiler.__version__,
            torch.cuda.get_device_name(),
            ".".join(map(str, torch.cuda.get_device_capability())),
            driver_version(),
            torch.version.cuda,
            (*libraries, f"{product} {import_module(TENSORRTS[product].module).__version__}"),
        )

    def run(self, job: Job) -> Run:
        torch, is_built = self._names["torch"], False
        self._errors.lines.clear()
        try:
            with torch.no_grad():
                graph, compiled = self._built.get(job.series) or self._build(job)
                self._built, is_built = {job.series: (graph, compiled)} if job.series else {}, True
                run = self._execute(job, graph, compiled) if job.execute else Run()
        except (BisectError, MemoryError):
            raise
        except Exception as error:  # The compiler's own code, which may raise anything.
            lines = _WHERE.sub("", str(error)).strip().splitlines()[:_MOST_LINES]
            message = f"{type(error).__name__}: {' '.join([*lines, *self._errors.lines[:1]])}"
            if OUT_OF_MEMORY.search(message):
                raise GpuMemoryError(message) from None
            failure = Failure("crash" if is_built else "build_failure", message, is_from_builder=not is_built)
            return Run(
                failure=failure, log=traceback.format_exc(), ends_process=bool(_LASTING.search(message))
            )
        return run if self.function else replace(run, partition=_partition(compiled))

    def _build(self, job: Job) -> tuple[Graph, Any]:
        import onnx

        from bisect_trt.graph.aten import count_calls
        from bisect_trt.graph.convert import to_graph
        from bisect_trt.graph.keywords import keywords_for
        from bisect_trt.graph.tracing import as_module, explained
        from bisect_trt.graph.weights import WeightReader

        compilation = job.settings.compilation
        assert compilation
        graph = to_graph(onnx.load_from_string(job.model), WeightReader(Path(job.folder, "model")))
        inputs = _inputs(job, graph, job.feeds)
        try:
            with explained("The module's operators cannot be exported again in a worker"):
                exported = self._names["torch"].export.export(as_module(graph, compilation.device), inputs)
        except InputError as error:
            if count_calls(graph) == compilation.calls:
                hint = "Workers know only the custom operators that the compile function's module registers."
                raise InputError(f"{error}. {hint}" if "_OpNamespace" in str(error) else error) from None
            raise RuntimeError(str(error)) from None
        sources = keywords_for(job.settings, graph, job.keep_fp32)
        keywords = {key: eval(source, dict(self._names)) for key, source in sources.items()}
        if self.function:
            compiled = self.function(exported.module(check_guards=False), list(inputs), **keywords)
            if not callable(compiled):
                raise InputError(f"The compile function must return a callable, not {compiled!r}.")
            return graph, compiled
        # By default all processes share these, and a worker could read a file half written.
        for key in "timing_cache_path", "engine_cache_dir":
            keywords[key] = str(Path(job.folder, f"{key}-{os.getpid()}"))
        # A dry run lowers every operator and builds nothing.
        compile_it = partial(self._names["torch_tensorrt"].dynamo.compile, dryrun=job.inspect)
        return graph, compile_it(exported, arg_inputs=list(inputs), **keywords)

    def _execute(self, job: Job, graph: Graph, compiled: Any) -> Run:
        from torch.utils._pytree import tree_leaves

        from bisect_trt.tensors.arrays import typed_array
        from bisect_trt.tensors.dtypes import is_float

        compilation = job.settings.compilation
        assert compilation
        is_on_gpu, seconds = compilation.device.startswith("cuda"), list[float]()

        def execute(feeds: Tensors) -> Tensors:
            inputs, start = _inputs(job, graph, feeds), time.perf_counter()
            results = tree_leaves(compiled(*inputs))
            if is_on_gpu:
                self._names["torch"].cuda.synchronize(compilation.device)
            seconds.append(time.perf_counter() - start)
            if len(results) != len(graph.outputs):
                raise RuntimeError("The compiled module returns another number of tensors than its graph.")
            # Copied, since the next results may be written into the same buffers.
            outputs = {
                name: typed_array(each).copy() for name, each in zip(graph.outputs, results, strict=True)
            }
            # A compiler that picks the types may return its 16-bit results as they are.
            loose = [
                name for name in outputs if job.settings.weak_precision and is_float(outputs[name].dtype)
            ]
            return outputs | {name: outputs[name].astype(graph.types[name].numpy) for name in loose}

        distinct: dict[tuple[bytes, ...], Tensors] = {}
        effort = VERDICT_EXECUTIONS if job.thorough else PROBE_EXECUTIONS
        for _ in effort.turns() if is_on_gpu and job.reuse_caches else range(1):
            outputs = execute(job.feeds)
            distinct.setdefault(tuple(array.tobytes() for array in outputs.values()), outputs)
            if len(distinct) == _MOST_RESULTS:
                break
        first, *others = distinct.values()
        latency = min(seconds) if job.timed and is_on_gpu else None
        more = tuple(Run(execute(feeds)) for feeds in job.more_feeds)
        return Run(first, latency=latency, other_outputs=tuple(others), more=more)


class _Errors(logging.Handler):
    """Torch-TensorRT's exception says only that a build failed, and TensorRT's log says why."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines += record.getMessage().strip().splitlines()[:1]


def _loaded(package: str) -> Any:
    try:
        return import_module(package)
    except Exception as error:
        raise MachineError(f"{package} does not load: {error}") from None


def _inputs(job: Job, graph: Graph, feeds: Tensors) -> tuple[Any, ...]:
    """Copies, which the compiled module may write to."""
    from bisect_trt.graph.examples import as_tensor

    assert job.settings.compilation
    return tuple(
        as_tensor(feeds[name]).to(job.settings.compilation.device, copy=True) for name in graph.inputs
    )


def _partition(compiled: Any) -> Partition:
    """Each engine is a module of its own, and what is left to PyTorch is still a graph."""
    graphs = [module.graph for module in compiled.modules() if hasattr(module, "graph")]
    targets = (node.target for graph in graphs for node in graph.nodes if node.op == "call_function")
    left = Counter(str(target) for target in targets if hasattr(target, "overloadpacket"))
    engines = sum("TensorRTModule" in type(module).__name__ for module in compiled.modules())
    return Partition(engines, dict(left.most_common()))
