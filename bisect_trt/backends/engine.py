"""The backend under test, as one call sees it: graphs go in and runs come out, from any thread."""

import hashlib
import tempfile
import threading
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from bisect_trt.backends.choose import Choice
from bisect_trt.backends.emulator import Emulator, run_emulated
from bisect_trt.backends.pool import Pool, Stopped, pool_for
from bisect_trt.backends.protocol import Failure, Job, Run
from bisect_trt.backends.reference import ReferenceFailure
from bisect_trt.backends.tensorrt import supports_weak_typing
from bisect_trt.backends.worker import BackendRunner
from bisect_trt.errors import MachineError, NoGpuError
from bisect_trt.graph.arrays import derived, stored
from bisect_trt.graph.export import is_weight, to_model
from bisect_trt.graph.model import Graph
from bisect_trt.options import Options
from bisect_trt.parallel import in_background, in_parallel, raise_if_abandoned
from bisect_trt.progress import Tracker
from bisect_trt.settings import Runtime, Settings
from bisect_trt.tensors.spec import Array, Tensors

_EMULATOR = Runtime("emulator", Emulator.version)
# A weight of this size is worth a thread to hash, convert and write.
_LARGE_BYTES = 1 << 20


@dataclass(frozen=True, eq=False)
class Build:
    """Exactly what an engine is given."""

    graph: Graph
    feeds: Tensors
    settings: Settings
    keep_fp32: tuple[str, ...] = ()


class Engine:
    def __init__(self, choice: Choice, options: Options, tracker: Tracker) -> None:
        self._choice, self._options, self.tracker = choice, options, tracker
        self._pool: Pool | None = choice.pool
        self._stop = threading.Event()
        self._scratch = tempfile.TemporaryDirectory(prefix="bisect-trt-", ignore_cleanup_errors=True)
        self._stored: set[str] = set()
        self._storing: dict[str, threading.Lock] = {}
        self._slowest, self._is_probing = 0.0, False
        self.jobs = options.workers
        self.fallback = "no TensorRT is installed" if choice.may_fall_back and not choice.pool else None

    @cached_property
    def runtime(self) -> Runtime:
        """Waits for the first worker to start."""
        if not self._pool:
            return Runtime("observed") if self._choice.name == "observed" else _EMULATOR
        try:
            runtime = self._pool.runtime(self._stop)
        except MachineError as error:
            self._pool.close()
            if not (isinstance(error, NoGpuError) and self._choice.may_fall_back):
                raise
            self._pool, self.fallback = None, "no GPU is visible"
            return _EMULATOR
        if runtime.is_tensorrt:
            in_background(partial(self._pool.warm_up, self.jobs, spares=1))
        return runtime

    @property
    def is_emulator(self) -> bool:
        return self.runtime is _EMULATOR

    @property
    def can_type_weakly(self) -> bool:
        return self._choice.name == "tensorrt" and supports_weak_typing(self.runtime)

    def run(
        self,
        build: Build,
        *,
        fresh: bool = False,
        inspect: bool = False,
        execute: bool = True,
        thorough: bool = False,
    ) -> Run:
        """With `fresh`, the engine is built in a process that has built no other."""
        self.raise_if_stopped()
        raise_if_abandoned()
        if self.is_emulator and not fresh:
            self.tracker.count_probe()
            try:
                return Run(run_emulated(build.graph, build.feeds, build.settings.tf32))
            except ReferenceFailure as error:
                return Run(failure=Failure("crash", str(error)))
        model = self._serialized(build.graph)
        job = Job(
            model,
            self._scratch.name,
            build.feeds,
            build.settings,
            build.keep_fp32,
            inspect,
            not fresh,
            execute,
            thorough,
        )
        run = self._workers(build.settings).run(job, self._timeout(build.graph, fresh), self._stop, fresh)
        self.tracker.count_probe()
        self._slowest = max(self._slowest, run.seconds)
        if run.log:
            self.tracker.log(run.log)
        return run

    def expect_probes(self, settings: Settings, fresh: int = 1) -> None:
        """Start the workers that reducing and verifying will need."""
        self._is_probing = True
        self._workers(settings).warm_up(0 if self.is_emulator else self.jobs, spares=fresh)

    def digest(self, build: Build) -> str:
        """Equal only for equal engines on equal inputs."""
        context = (
            self.runtime,
            self._choice.fingerprint,
            self._options.timeout,
            build.settings,
            build.keep_fp32,
        )
        feeds = [(name, _digest(array, array.dtype)) for name, array in build.feeds.items()]
        model = to_model(build.graph, _digest).SerializeToString()
        return hashlib.sha256(repr((context, feeds)).encode() + model).hexdigest()

    @property
    def is_stopped(self) -> bool:
        return self._stop.is_set()

    def raise_if_stopped(self) -> None:
        if self.is_stopped:
            raise Stopped

    def stop(self) -> None:
        """End every run in progress, and refuse new ones. Idle workers stay warm for the next call."""
        self._stop.set()
        if self._pool:
            self._pool.interrupt()

    def close(self) -> None:
        self.stop()
        # Twice, since a file that was already on its way can spoil the first.
        self._scratch.cleanup()
        self._scratch.cleanup()

    def _workers(self, settings: Settings) -> Pool:
        if not self._pool:
            self._pool = pool_for(BackendRunner(Emulator(settings.tf32), _EMULATOR), self.jobs)
        return self._pool

    def _serialized(self, graph: Graph) -> bytes:
        large = [
            name
            for name, array in graph.constants.items()
            if array.nbytes > _LARGE_BYTES and is_weight(array)
        ]
        in_parallel(
            lambda name: self._store(graph.constants[name], graph.types[name].numpy), large, self.jobs
        )
        return bytes(to_model(graph, self._store).SerializeToString())

    def _store(self, array: Array, dtype: np.dtype[Any]) -> str:
        """Each weight is written once, and every engine that needs it reads that file."""
        name = _digest(array, dtype)
        with self._storing.setdefault(name, threading.Lock()):
            if name not in self._stored:
                content = _raw(stored(array, dtype))
                self.raise_if_stopped()
                try:
                    Path(self._scratch.name, name).write_bytes(content)
                except OSError as error:
                    self.raise_if_stopped()
                    raise MachineError(
                        f"Cannot write weights to {self._scratch.name}: {error.strerror}."
                    ) from None
                self._stored.add(name)
        return name

    def _timeout(self, graph: Graph, fresh: bool) -> float:
        if self._options.timeout:
            return self._options.timeout
        megabytes = sum(array.nbytes for array in graph.constants.values()) / 1e6
        # TensorRT proper times its tactics, which takes far longer than any other backend needs.
        patient = (30 + len(graph.nodes) / 2 + megabytes) * (10 if self.runtime.name == "tensorrt" else 1)
        # A probe need not be sure of a hang, since verification waits the whole time.
        return (
            min(patient, max(patient / 6, 5 * self._slowest)) if self._is_probing and not fresh else patient
        )


def _digest(array: Array, dtype: np.dtype[Any]) -> str:
    def of_content() -> str:
        content = repr(array.tolist()).encode() if array.dtype.hasobject else _raw(array)
        return hashlib.sha256(content).hexdigest()[:32]

    return f"{derived(array, 'digest', of_content)}.{dtype.name}"


def _raw(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
