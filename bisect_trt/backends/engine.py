"""The backend under test, as one call sees it: graphs go in and runs come out, from any thread."""

import hashlib
import inspect
import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from bisect_trt.backends.choose import tensorrt_name
from bisect_trt.backends.emulator import Emulator, emulating, run_each_emulated
from bisect_trt.backends.pool import Pool, pool_for
from bisect_trt.backends.protocol import Job, Run
from bisect_trt.backends.store import WeightStore, array_digest
from bisect_trt.backends.tensorrt import TensorRTRunner, caches, supports_weak_typing
from bisect_trt.backends.worker import BackendRunner
from bisect_trt.errors import InputError, MachineError, NoGpuError
from bisect_trt.graph.bodies import with_their_bodies
from bisect_trt.graph.export import to_model
from bisect_trt.graph.model import Graph
from bisect_trt.graph.other_inputs import inputs_to_vary
from bisect_trt.options import Options
from bisect_trt.parallel import Stopped, checkpoint, in_background
from bisect_trt.progress import Tracker
from bisect_trt.settings import Profile, Runtime, Settings
from bisect_trt.tensors.spec import Tensors

_EMULATOR = Runtime("emulator", Emulator.version)
_OBSERVED = Runtime("observed")
# The default timeout. It is several times what any build has been seen to take.
_BASE_SECONDS, _SECONDS_A_NODE, _SECONDS_A_BYTE = 30, 0.5, 1e-6
# A saved engine's nodes are not known, and its kernels may have to be compiled.
_LOADING_SECONDS = 300
# TensorRT proper times its tactics, which takes far longer than other backends need. So do torch's compilers.
_TACTIC_TIMING = 10
# A probe need not be sure of a hang, since verification waits the whole time.
_PROBE_SHARE, _PAST_THE_SLOWEST = 1 / 6, 5


@dataclass(frozen=True)
class Capabilities:
    # Saved tensors can only be judged.
    build: bool
    # The emulator's results are the judge's own, so they are never wrong and never vary.
    miscompile: bool
    # It may refuse a model that is valid, as TensorRT's builder does even with no GPU.
    refuse: bool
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
    # See Job.
    retimed: bool = False


@dataclass
class _BuilderAlone:
    """TensorRT for RTX with no GPU. Once it has refused the user's model, it gets every build first."""

    pool: Pool
    runtime: Runtime
    has_refused: bool = False
    # Digests of what it has built.
    accepted: set[str] = field(default_factory=set)


class Engine:
    def __init__(self, options: Options, pool: Pool | None, stop: threading.Event, progress: Tracker) -> None:
        self._options, self._pool, self._stop, self._progress = options, pool, stop, progress
        self._weights = WeightStore(options.workers, stop)
        self._slowest = 0.0
        # A user's backend builds anew for each call, so only one that has shown state is always tried for it.
        self._keeps_state = False
        # Why the emulator stands in. `auto` may turn to it, and a named backend may not.
        is_missing = options.is_auto and not pool and options.observed is None
        self.fallback = "no TensorRT is installed" if is_missing else None
        self._builder: _BuilderAlone | None = None
        self._starting = threading.Lock()
        self._started: Runtime | MachineError | None = None

    @property
    def runtime(self) -> Runtime:
        """Waits for the first worker to start. With no GPU it is the emulator, until `refusal` finds one."""
        running = self._running
        return self._builder.runtime if self._builder and self._builder.has_refused else running

    @property
    def _running(self) -> Runtime:
        """Every thread gets the answer, or the error, that the first one got."""
        with self._starting:
            try:
                self._started = self._started or self._start()
            except MachineError as error:
                self._started = error
        if isinstance(self._started, MachineError):
            raise self._started
        return self._started

    def _start(self) -> Runtime:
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
        if isinstance(self._pool.runner, TensorRTRunner) and not runtime.gpu:
            self._builder = _BuilderAlone(self._pool, runtime)
            self._pool, self.fallback = None, "no GPU is visible"
            return _EMULATOR
        if runtime.is_tensorrt:
            in_background(partial(self._pool.warm_up, self._options.workers, spares=1))
        return runtime

    @cached_property
    def can(self) -> Capabilities:
        runtime = self._running
        return Capabilities(
            build=runtime is not _OBSERVED,
            miscompile=runtime is not _EMULATOR,
            refuse=runtime is not _EMULATOR or self._builder is not None,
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
        if self._running is _EMULATOR and (builder := self._builder) and builder.has_refused:
            timeout = self._timeout(build.graph, impatient)
            if (built := self._sent(self._job(build), timeout, fresh, builder.pool)).failure or not execute:
                return built
        if self._running is _EMULATOR and not fresh:
            self._progress.count_probe()
            return run_each_emulated(emulating(build.graph, build.settings.tf32), [build.feeds])[0]
        job = replace(
            self._job(build),
            inspect=inspect,
            reuse_caches=not fresh,
            execute=execute,
            thorough=thorough,
            timed=timed,
            varied=inputs_to_vary(build.graph) if self.can.repeat or thorough or self._keeps_state else None,
        )
        run = self._sent(job, self._timeout(build.graph, impatient), fresh)
        self._keeps_state |= bool(run.otherwise)
        return run

    def refusal(self, build: Build) -> Run | None:
        """With no GPU, the run in which TensorRT for RTX fails to build this, if it is there and does."""
        if self._running is not _EMULATOR or not (builder := self._builder):
            return None
        job = replace(self._job(build), thorough=True)
        shapes = [array.shape for array in build.feeds.values()]
        key = hashlib.sha256(
            job.model + repr((job.settings, job.settings.profile, shapes)).encode()
        ).hexdigest()
        if key not in builder.accepted:
            if (run := self._sent(job, self._timeout(build.graph, False), False, builder.pool)).failure:
                builder.has_refused = True
                return run
            builder.accepted.add(key)
        return None

    def running_many(self, build: Build) -> Callable[[Sequence[Tensors]], list[Run]]:
        """Builds once, and gives a run for each set of inputs. Those after one that fails may be left out."""
        if refusal := build.settings.profile and self.refusal(build):
            return lambda _: [refusal]
        if self._running is _EMULATOR:
            self._progress.count_probe()
            return partial(run_each_emulated, emulating(build.graph, build.settings.tf32))
        series = replace(self._job(build), series=uuid.uuid4().hex)
        return partial(self._run_all, series, self._timeout(build.graph, False))

    def run_saved(self, path: Path, samples: Sequence[Tensors]) -> list[Run]:
        """The same for a serialised engine. Inputs are converted to its types, and outputs keep them."""
        return self._run_all(*self._saved_job(path), samples)

    def saved_profile(self, path: Path) -> Profile:
        """The shapes that a serialised engine takes for each input, under its first profile."""
        job, timeout = self._saved_job(path)
        return self._sent(replace(job, execute=False), timeout, False).profile

    def tactics(self, settings: Settings) -> bytes | None:
        """The timing cache by which this call's engines are built, where the backend times tactics."""
        return caches.newest(self._weights.folder, settings) if self.runtime.name == "tensorrt" else None

    def warm_up(self, settings: Settings, fresh: int = 1) -> None:
        """Start the workers that reducing and verifying will need."""
        pool = self._builder.pool if self._builder and self._builder.has_refused else self._workers(settings)
        pool.warm_up(self._options.workers if self.can.miscompile else 0, spares=fresh)

    def digest(self, build: Build) -> str:
        """Equal only for equal engines on equal inputs. Saved probes are known by it: keep it stable."""
        context = (self.runtime, self._fingerprint, self._options.timeout, build.settings, build.keep_fp32)
        feeds = [(name, array_digest(array, array.dtype)) for name, array in build.feeds.items()]
        # The settings' text lacks the profile, and a model with open axes lacks the shapes that are fed.
        if profile := build.settings.profile:
            feeds.append(("", repr((profile, [array.shape for array in build.feeds.values()]))))
        if compilation := build.settings.compilation:
            feeds.append(("", repr((compilation, self.runtime.libraries))))
        model = to_model(build.graph, array_digest).SerializeToString()
        return hashlib.sha256(repr((context, feeds)).encode() + model).hexdigest()

    def interrupt(self) -> None:
        """Once the stop flag is set, this kills the workers that are busy."""
        if self._pool:
            self._pool.interrupt()
        if self._builder:
            self._builder.pool.interrupt()

    def close(self) -> None:
        self._weights.close()

    @cached_property
    def _fingerprint(self) -> str:
        """Of the user's own code in the backend."""
        if tensorrt_name(self._options):
            plugins = (Path(plugin).read_bytes() for plugin in self._options.plugin_paths)
            return hashlib.sha256(b"".join(plugins)).hexdigest()
        if self._running is _EMULATOR or not self._pool:
            return ""
        digest = hashlib.sha256(self._pool.pickled_runner)
        # An importable class is pickled by name, which stays the same when its code is edited.
        if isinstance(runner := self._pool.runner, BackendRunner):
            with suppress(OSError, TypeError):
                digest.update(Path(inspect.getfile(runner.backend_class)).read_bytes())
        return digest.hexdigest()

    def _job(self, build: Build) -> Job:
        model = self._weights.serialized(build.graph)
        kept = tuple(sorted(with_their_bodies(build.graph, build.keep_fp32))) if build.keep_fp32 else ()
        return Job(model, self._weights.folder, build.feeds, build.settings, kept, retimed=build.retimed)

    def _saved_job(self, path: Path) -> tuple[Job, float]:
        """With its timeout."""
        if not self._running.is_tensorrt:
            if self.fallback:
                raise MachineError(f"The engine {path} cannot be run, since {self.fallback}.")
            raise InputError(f"The engine {path} needs TensorRT as the backend.")
        job = Job(
            b"", self._weights.folder, {}, Settings(), thorough=True, varied=(), saved=str(path.absolute())
        )
        size = path.stat().st_size if path.is_file() else 0
        return job, self._options.timeout or _LOADING_SECONDS + size * _SECONDS_A_BYTE

    def _run_all(self, job: Job, timeout: float, feeds: Sequence[Tensors]) -> list[Run]:
        run = self._sent(
            replace(job, feeds=feeds[0], more_feeds=tuple(feeds[1:])), timeout * len(feeds), False
        )
        if not run.failure:
            return [replace(run, more=()), *run.more]
        if len(feeds) == 1:
            return [run]
        earlier = self._run_all(job, timeout, feeds[: len(feeds) // 2])
        return (
            earlier
            if earlier[-1].failure
            else earlier + self._run_all(job, timeout, feeds[len(feeds) // 2 :])
        )

    def _sent(self, job: Job, timeout: float, fresh: bool, pool: Pool | None = None) -> Run:
        run = (pool or self._workers(job.settings)).run(job, timeout, self._stop, fresh)
        self._progress.count_probe()
        self._slowest = max(self._slowest, run.seconds / (1 + len(job.more_feeds)))
        if run.log:
            self._progress.log(run.log)
        return run

    def _workers(self, settings: Settings) -> Pool:
        if not self._pool:
            runner = BackendRunner(Emulator(settings.tf32), _EMULATOR)
            self._pool = pool_for(runner, self._options.workers, "emulator")
        return self._pool

    def _timeout(self, graph: Graph, impatient: bool) -> float:
        if self._options.timeout:
            return self._options.timeout
        size = sum(array.nbytes for array in graph.constants.values())
        patient = _BASE_SECONDS + len(graph.nodes) * _SECONDS_A_NODE + size * _SECONDS_A_BYTE
        patient *= _TACTIC_TIMING if self.runtime.name == "tensorrt" or self.runtime.libraries else 1
        # Until some build has ended, nothing says how slow this machine is.
        if impatient and self._slowest:
            return min(patient, max(patient * _PROBE_SHARE, _PAST_THE_SLOWEST * self._slowest))
        return patient
