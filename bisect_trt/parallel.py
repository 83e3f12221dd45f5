"""Work done in threads, with the result of doing it in turn, and the two ways in which it is cut short."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar, copy_context
from functools import partial
from itertools import islice
from typing import Self

_stop: ContextVar[threading.Event | None] = ContextVar("stop", default=None)
# One event for each guess that the current work rests on.
_wrong_guesses: ContextVar[tuple[threading.Event, ...]] = ContextVar("wrong_guesses", default=())
_priority = ContextVar("priority", default=0)
# The system may hand a signal to any thread, and Python acts on it only when the main one wakes.
_WAKE_SECONDS = 0.1


class Stopped(Exception):
    """The time limit or Ctrl-C has ended the run. A search catches this and returns its best so far."""


class Abandoned(Exception):
    """The result of this work can no longer matter. Nothing catches this, so nothing half done is cached."""


def checkpoint() -> None:
    """Called before each costly piece of work."""
    if (stop := _stop.get()) and stop.is_set():
        raise Stopped
    if is_abandoned():
        raise Abandoned


def is_abandoned() -> bool:
    return any(event.is_set() for event in _wrong_guesses.get())


def priority() -> int:
    """0 for work that is needed, and lower the less likely it is to be."""
    return _priority.get()


class Guesses:
    """Work that is started before it is known to be needed, and abandoned together."""

    def __init__(self) -> None:
        self._wrong = threading.Event()

    def start[Found](self, work: Callable[[], Found], priority: int = -1) -> Future[Found]:
        """`priority` is relative to the caller's."""

        def guess() -> Found:
            _wrong_guesses.set((*_wrong_guesses.get(), self._wrong))
            _priority.set(_priority.get() + priority)
            return work()

        return in_background(guess)

    def abandon(self) -> None:
        self._wrong.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.abandon()


def stoppable[Found](work: Callable[[], Found], stop: threading.Event) -> Future[Found]:
    """Once `stop` is set, each checkpoint raises Stopped, in the work and in all that it has started."""

    def watched() -> Found:
        _stop.set(stop)
        return work()

    return in_background(watched)


def outlasting_an_interrupt[Found](running: Future[Found], on_interrupt: Callable[[], None]) -> Found:
    """Waits for the result. Only a second Ctrl-C ends the wait."""

    def awaited() -> Found:
        while not running.done():
            wait([running], _WAKE_SECONDS)
        return running.result()

    try:
        return awaited()
    except KeyboardInterrupt:
        on_interrupt()
        return awaited()


def in_background[Found](work: Callable[[], Found]) -> Future[Found]:
    executor = ThreadPoolExecutor(1)
    future = executor.submit(copy_context().run, work)
    executor.shutdown(wait=False)
    return future


def in_parallel[Item, Found](work: Callable[[Item], Found], items: Iterable[Item], jobs: int) -> list[Found]:
    executor = ThreadPoolExecutor(jobs)
    try:
        futures = [executor.submit(copy_context().run, work, item) for item in items]
        return [future.result() for future in futures]
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def first[Item, Found](
    test: Callable[[Item], Found | None], items: Iterable[Item], jobs: int
) -> tuple[Item, Found] | None:
    """The earliest item that passes, whichever test ends first."""
    remaining = iter(items)
    running: deque[tuple[Item, Future[Found | None]]] = deque()
    with Guesses() as guesses:
        while True:
            checkpoint()
            for item in islice(remaining, jobs - len(running)):
                running.append((item, guesses.start(partial(test, item), priority=-len(running))))
            if not running:
                return None
            item, future = running.popleft()
            if found := future.result():
                return item, found
