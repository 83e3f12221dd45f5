"""The backend under test, as one call sees it: graphs go in and runs come out, from any thread."""

import hashlib
import inspect
import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from bisect_trt.backends.choose import tensorrt_name
from bisect_trt.backends.emulator import Emulator, emulating, run_each_emulated
from bisect_trt.backends.pool import Pool, pool_for
from bisect_trt.backends.protocol import Job, Run
from bisect_trt.backends.store import WeightStore, array_digest
from bisect_trt.backends.tensorrt import supports_weak_typing
from bisect_trt.backends.worker import BackendRunner
from bisect_trt.errors import MachineError, NoGpuError
from bisect_trt.graph.export import to_model
from bisect_trt.graph.model import Graph
from bisect_trt.options import Options
from bisect_trt.parallel import Stopped, checkpoint, in_background
from bisect_trt.progress import Tracker
from bisect_trt.settings import Runtime, Settings
from bisect_trt.tensors.spec import Tensors

_EMULATOR = Runtime("emulator", Emulator.version)
_OBSERVED = Runtime("observed")
# The default timeout. It is several times what any build has been seen to take.
_BASE_SECONDS, _SECONDS_A_NODE, _SECONDS_A_BYTE = 30, 0.5, 1e-6
# TensorRT proper times its tactics, which takes far longer than any other backend needs.
_TACTIC_TIMING = 10
# A probe need not be sure of a hang, since verification waits the whole time.
_PROBE_SHARE, _PAST_THE_SLOWEST = 1 / 6, 5


@dataclass(frozen=True)
class Capabilities:
    # Saved tensors can only be judged.
    build: bool
    # The emulator's results are the judge's own, so they are never wrong and never vary.
    miscompile: bool
    # It lists its fused layers, and returns debug tensors.
    inspect: bool
    # It executes each engine many times by itself, to show a race.
    repeat: bool


@dataclass(frozen=True, eq=False)
class Build:
    """Exactly what an engine is given."""

    graph: Graph
    feeds: Tensors
    settings: Settings
    keep_fp32: tuple[str, ...] = ()


class Engine:
    def __init__(self, options: Options, pool: Pool | None, stop: threading.Event, progress: Tracker) -> None:
        self._options, self._pool, self._stop, self._progress = options, pool, stop, progress
        self._weights = WeightStore(options.workers, stop)
        self._slowest = 0.0
        # Why the emulator stands in. `auto` may turn to it, and a named backend may not.
        is_missing = options.is_auto and not pool and options.observed is None
        self.fallback = "no TensorRT is installed" if is_missing else None

    @cached_property
    def runtime(self) -> Runtime:
        """Waits for the first worker to start."""
        if not self._pool:
            return _EMULATOR if self._options.observed is None else _OBSERVED
        try:
            runtime = self._pool.runtime(self._stop)
        except MachineError as error:
            self._pool.close()
            if not (isinstance(error, NoGpuError) and self._options.is_auto):
                raise
            self._pool, self.fallback = None, "no GPU is visible"
            return _EMULATOR
        if runtime.is_tensorrt:
            in_background(partial(self._pool.warm_up, self._options.workers, spares=1))
        return runtime

    @cached_property
    def can(self) -> Capabilities:
        runtime = self.runtime
        return Capabilities(
            build=runtime is not _OBSERVED,
            miscompile=runtime is not _EMULATOR,
            inspect=runtime.is_tensorrt,
            repeat=runtime.is_tensorrt,
        )

    @property
    def can_type_weakly(self) -> bool:
        """Apart from `can`, since most backends answer this before a worker has started."""
        return tensorrt_name(self._options) == "tensorrt" and supports_weak_typing(self.runtime)

    def run(
        self,
        build: Build,
        *,
        fresh: bool = False,
        inspect: bool = False,
        execute: bool = True,
        thorough: bool = False,
        timed: bool = False,
        impatient: bool = False,
    ) -> Run:
        """With `fresh`, the engine is built in a process that has built no other. See Job for the rest."""
        checkpoint()
        if self._stop.is_set():
            raise Stopped
        if self.runtime is _EMULATOR and not fresh:
            self._progress.count_probe()
            return run_each_emulated(emulating(build.graph, build.settings.tf32), [build.feeds])[0]
        job = replace(
            self._job(build),
            inspect=inspect,
            reuse_caches=not fresh,
            execute=execute,
            thorough=thorough,
            timed=timed,
        )
        return self._sent(job, self._timeout(build.graph, impatient), fresh)

    def running_many(self, build: Build) -> Callable[[Sequence[Tensors]], list[Run]]:
        """Builds once, and gives a run for each set of inputs. Those after one that fails may be left out."""
        if self.runtime is _EMULATOR:
            self._progress.count_probe()
            return partial(run_each_emulated, emulating(build.graph, build.settings.tf32))
        series = replace(self._job(build), series=uuid.uuid4().hex)

        def run_all(feeds: Sequence[Tensors]) -> list[Run]:
            job = replace(series, feeds=feeds[0], more_feeds=tuple(feeds[1:]))
            run = self._sent(job, self._timeout(build.graph, False) * len(feeds), False)
            if not run.failure:
                return [replace(run, more_outputs=()), *map(Run, run.more_outputs)]
            if len(feeds) == 1:
                return [run]
            earlier = run_all(feeds[: len(feeds) // 2])
            return earlier if earlier[-1].failure else earlier + run_all(feeds[len(feeds) // 2 :])

        return run_all

    def warm_up(self, settings: Settings, fresh: int = 1) -> None:
        """Start the workers that reducing and verifying will need."""
        self._workers(settings).warm_up(self._options.workers if self.can.miscompile else 0, spares=fresh)

    def digest(self, build: Build) -> str:
        """Equal only for equal engines on equal inputs. Saved probes are known by it: keep it stable."""
        context = (self.runtime, self._fingerprint, self._options.timeout, build.settings, build.keep_fp32)
        feeds = [(name, array_digest(array, array.dtype)) for name, array in build.feeds.items()]
        model = to_model(build.graph, array_digest).SerializeToString()
        return hashlib.sha256(repr((context, feeds)).encode() + model).hexdigest()

    def interrupt(self) -> None:
        """Once the stop flag is set, this kills the workers that are busy."""
        if self._pool:
            self._pool.interrupt()

    def close(self) -> None:
        self._weights.close()

    @cached_property
    def _fingerprint(self) -> str:
        """Of the user's own code in the backend."""
        if tensorrt_name(self._options):
            plugins = (Path(plugin).read_bytes() for plugin in self._options.plugin_paths)
            return hashlib.sha256(b"".join(plugins)).hexdigest()
        if self.runtime is _EMULATOR or not self._pool:
            return ""
        digest = hashlib.sha256(self._pool.pickled_runner)
        # An importable class is pickled by name, which stays the same when its code is edited.
        if isinstance(runner := self._pool.runner, BackendRunner):
            with suppress(OSError, TypeError):
                digest.update(Path(inspect.getfile(runner.backend_class)).read_bytes())
        return digest.hexdigest()

    def _job(self, build: Build) -> Job:
        model = self._weights.serialized(build.graph)
        return Job(model, self._weights.folder, build.feeds, build.settings, build.keep_fp32)

    def _sent(self, job: Job, timeout: float, fresh: bool) -> Run:
        run = self._workers(job.settings).run(job, timeout, self._stop, fresh)
        self._progress.count_probe()
        self._slowest = max(self._slowest, run.seconds / (1 + len(job.more_feeds)))
        if run.log:
            self._progress.log(run.log)
        return run

    def _workers(self, settings: Settings) -> Pool:
        if not self._pool:
            self._pool = pool_for(BackendRunner(Emulator(settings.tf32), _EMULATOR), self._options.workers)
        return self._pool

    def _timeout(self, graph: Graph, impatient: bool) -> float:
        if self._options.timeout:
            return self._options.timeout
        size = sum(array.nbytes for array in graph.constants.values())
        patient = _BASE_SECONDS + len(graph.nodes) * _SECONDS_A_NODE + size * _SECONDS_A_BYTE
        patient *= _TACTIC_TIMING if self.runtime.name == "tensorrt" else 1
        # Until some build has ended, nothing says how slow this machine is.
        if impatient and self._slowest:
            return min(patient, max(patient * _PROBE_SHARE, _PAST_THE_SLOWEST * self._slowest))
        return patient
