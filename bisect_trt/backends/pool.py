"""Warm worker processes. Any of them can be killed and replaced without troubling the others."""

import atexit
import itertools
import math
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any, cast

import cloudpickle
from loky.backend import get_context

from bisect_trt.backends.protocol import Failure, Job, Run, Runner
from bisect_trt.backends.scratch import ScratchFolder
from bisect_trt.backends.worker import serve
from bisect_trt.errors import BisectError, GpuMemoryError, InputError, MachineError
from bisect_trt.parallel import Stopped, checkpoint, is_abandoned, priority
from bisect_trt.settings import Runtime

_WORKER_NAME = "bisect-trt-worker"
# Loading TensorRT from a cold network drive can take minutes.
_START_SECONDS = 300
# Of what a worker printed before it died.
_LAST_LINES = 3
# Nothing tells the pool that a worker has started.
_POLL_SECONDS = 0.02
# Page faults can be half of a build's time, so glibc keeps the 64 MiB that each build takes, in large pages.
_TUNABLES = (
    f"glibc.malloc.mmap_threshold={96 << 20}",
    f"glibc.malloc.trim_threshold={128 << 20}",
    "glibc.malloc.hugetlb=1",
)
_ENVIRONMENT = {
    # Workers are many and their own arithmetic is light, so each keeps to one thread of it.
    "OPENBLAS_NUM_THREADS": "1",
    # The user's own come last, and so they win. One empty entry makes glibc 2.39 warn and ignore them all.
    "GLIBC_TUNABLES": ":".join(filter(None, (*_TUNABLES, os.environ.get("GLIBC_TUNABLES")))),
}


def _hold_terminal_signals() -> None:
    """A new process inherits this, so Ctrl-C cannot end it with a traceback before it ignores the signal."""
    if hasattr(signal, "pthread_sigmask"):
        # A worker that died with the terminal would look like a crash. It ends with its parent anyway.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
        # The first launch would start this, which lets Ctrl-C through again.
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])


@contextmanager
def _allowed_children() -> Iterator[None]:
    """A daemon, such as a pool's worker, may have none, lest it orphan them. Ours end with their parent."""
    caller = multiprocessing.current_process()
    was_daemon, caller.daemon = caller.daemon, False
    try:
        yield
    finally:
        caller.daemon = was_daemon


class _Worker:
    def __init__(self, pickled_runner: bytes, log: Path) -> None:
        # Unlike multiprocessing's, loky's processes start without importing the caller's __main__.
        context = get_context("loky")
        self._connection, theirs = context.Pipe()
        self._log = log
        log.touch()
        arguments = (theirs, pickled_runner, str(log), os.getpid())
        self._process = context.Process(
            name=_WORKER_NAME, target=serve, args=arguments, env=_ENVIRONMENT, daemon=True
        )
        with _allowed_children():
            self._process.start()
        theirs.close()
        self._runtime: Runtime | None = None
        self.jobs_run = 0
        self.alive = True

    def is_ready(self) -> bool:
        return self._runtime is not None or bool(self._connection.poll())

    def runtime(self) -> Runtime:
        if self._runtime is None:
            answer = self._answer(_START_SECONDS)
            if isinstance(answer, Failure):
                raise MachineError(f"A worker could not start: {answer.message}")
            self._runtime = cast(Runtime, answer)
        return self._runtime

    def run(self, job: Job, timeout: float) -> Run:
        self.runtime()
        self.jobs_run += 1
        os.truncate(self._log, 0)
        try:
            self._connection.send(job)
        except OSError:
            self.kill()
            raise MachineError("A worker died while it was idle.") from None
        started = time.perf_counter()
        answer = self._answer(timeout)
        run = (
            Run(failure=answer)
            if isinstance(answer, Failure)
            else replace(answer, seconds=time.perf_counter() - started)
        )
        if run.ends_process or (run.failure and run.failure.verdict != "build_failure"):
            self.kill()
        return run

    def kill(self) -> None:
        was_alive, self.alive = self.alive, False
        # Any thread may collect the exit status at any moment.
        with suppress(ProcessLookupError):
            if was_alive and self._process.exitcode is None:
                os.kill(self._process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))

    def _answer(self, timeout: float) -> Any:
        try:
            if not self._connection.poll(timeout):
                self.kill()
                seconds = math.ceil(timeout)
                return Failure("hang", f"The engine gave no result within {seconds} s.", timeout=seconds)
            answer = self._connection.recv()
        except (EOFError, OSError):
            was_ended_by_us, self.alive = not self.alive, False
            while (code := self._process.exitcode) is None:
                self._process.join()
            name = signal.Signals(-code).name if code < 0 else None
            ending = f"was ended by {name}" if name else f"exited with status {code}"
            last_words = self._log.read_text(errors="replace").strip().splitlines()[-_LAST_LINES:]
            # No engine sends SIGKILL. The system does, when memory runs out.
            if not was_ended_by_us and (name == "SIGKILL" or "std::bad_alloc" in "".join(last_words)):
                raise GpuMemoryError(f"A worker {ending}, as happens when memory runs out.") from None
            return Failure("crash", "\n".join([f"The process {ending}.", *last_words]), code=name)
        if isinstance(answer, BisectError):
            self.alive = False
            raise answer
        return answer


class Pool:
    """Runs up to `size` jobs at once, for callers in any number of threads."""

    def __init__(self, runner: Runner, pickled_runner: bytes, size: int) -> None:
        self.runner, self.pickled_runner, self.size = runner, pickled_runner, size
        self._idle: list[_Worker] = []
        # Each with the event that stops its caller.
        self._busy: dict[_Worker, threading.Event] = {}
        self._spares: list[_Worker] = []
        # The priority of each caller that waits for a worker.
        self._waiting: list[int] = []
        self._changed = threading.Condition()
        self._logs = ScratchFolder()
        self._numbers = itertools.count()
        # Ctrl-C strikes only the main thread, and a worker that is half launched ends in a traceback.
        self._launcher = ThreadPoolExecutor(1, initializer=_hold_terminal_signals)
        self.closed = False

    def interrupt(self) -> None:
        """Callers whose `stop` is set get Stopped, and their workers are killed."""
        with self._changed:
            for worker, stop in self._busy.items():
                if stop.is_set():
                    worker.kill()
            self._changed.notify_all()

    def warm_up(self, workers: int, spares: int = 0) -> None:
        """Start workers ahead of need. A spare waits, unused, for a job that must have a fresh process."""
        while True:
            with self._changed:
                is_short = len(self._idle) + len(self._busy) < min(workers, self.size)
                if self.closed or not (is_short or len(self._spares) < min(spares, self.size)):
                    return
                (self._idle if is_short else self._spares).append(self._new_worker())
            # So that jobs need not wait for all of them to be launched.
            time.sleep(0.001)

    def runtime(self, stop: threading.Event) -> Runtime:
        with self._lease(stop, fresh=False) as worker:
            return worker.runtime()

    def run(self, job: Job, timeout: float, stop: threading.Event, fresh: bool) -> Run:
        while True:
            size = self.size
            try:
                with self._lease(stop, fresh) as worker:
                    return worker.run(job, timeout)
            except GpuMemoryError:
                if size == 1:
                    raise
                self._shrink(size // 2)

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._launcher.shutdown()
            for worker in (*self._idle, *self._busy, *self._spares):
                worker.kill()
            self._logs.remove()
            self._changed.notify_all()

    def _new_worker(self) -> _Worker:
        log = self._logs.path / f"{next(self._numbers)}.log"
        return self._launcher.submit(_Worker, self.pickled_runner, log).result()

    def _shrink(self, size: int) -> None:
        with self._changed:
            self.size = min(self.size, size)
            for worker in (*self._idle, *self._spares):
                worker.kill()
            self._idle, self._spares = [], []

    def _wait_for_turn(self, stop: threading.Event, fresh: bool) -> None:
        """Work that is sure to be needed goes before guesses."""

        def may_go() -> bool:
            # A busy worker may well be free before a new one has started.
            is_pointless = self._busy and self._idle and not any(worker.is_ready() for worker in self._idle)
            has_turn = len(self._busy) < self.size and priority() == max(self._waiting)
            return (
                (has_turn and (fresh or not is_pointless)) or stop.is_set() or self.closed or is_abandoned()
            )

        self._waiting.append(priority())
        try:
            while not self._changed.wait_for(may_go, _POLL_SECONDS):
                pass
        finally:
            self._waiting.remove(priority())
            self._changed.notify_all()
        if stop.is_set() or self.closed:
            raise Stopped
        checkpoint()

    @contextmanager
    def _lease(self, stop: threading.Event, fresh: bool) -> Iterator[_Worker]:
        with self._changed:
            self._wait_for_turn(stop, fresh)
            if fresh:
                fit = self._spares or [worker for worker in self._idle if not worker.jobs_run]
            else:
                fit = self._idle
            worker = max(fit, key=lambda w: (w.is_ready(), w.jobs_run)) if fit else self._new_worker()
            for waiting in (self._idle, self._spares):
                if worker in waiting:
                    waiting.remove(worker)
            self._busy[worker] = stop
        try:
            yield worker
        except KeyboardInterrupt:
            worker.kill()
            raise
        finally:
            with self._changed:
                del self._busy[worker]
                if worker.alive and len(self._idle) + len(self._busy) < self.size:
                    self._idle.append(worker)
                else:
                    worker.kill()
                self._changed.notify_all()
                # What a killed worker returns looks like a crash, and is none.
                if stop.is_set() or self.closed:
                    raise Stopped


_kept: dict[str, Pool] = {}


def pool_for(runner: Runner, size: int, role: str = "backend") -> Pool:
    """The last pool in this role, if it served the same runner, so that a second call starts warm."""
    try:
        pickled = cloudpickle.dumps(runner)
    except Exception as error:
        raise InputError(f"The backend cannot be sent to a worker process: {error}") from None
    if (last := _kept.get(role)) and not last.closed and (last.pickled_runner, last.size) == (pickled, size):
        return last
    if last:
        last.close()
    _kept[role] = Pool(runner, pickled, size)
    return _kept[role]


@atexit.register
def close_workers() -> None:
    while _kept:
        _kept.popitem()[1].close()


def _leave_workers_to_parent() -> None:
    """A fork has none of a pool's threads, and at its exit multiprocessing would end the parent's workers."""
    _kept.clear()
    children = multiprocessing.process._children  # type: ignore[attr-defined]
    children -= {child for child in children if child.name == _WORKER_NAME}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_workers_to_parent)
