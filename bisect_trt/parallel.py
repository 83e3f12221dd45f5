"""Work done in threads, much of it on a guess, with the result of doing it in turn."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import partial
from itertools import islice
from typing import Generic, TypeVar

Item = TypeVar("Item")
Found = TypeVar("Found")

# One event for each guess that the current work rests on.
_wrong_guesses: ContextVar[tuple[threading.Event, ...]] = ContextVar("wrong_guesses", default=())
_doubt = ContextVar("doubt", default=0)


class Abandoned(Exception):
    """The result of this work can no longer matter."""


def is_abandoned() -> bool:
    return any(event.is_set() for event in _wrong_guesses.get())


def raise_if_abandoned() -> None:
    if is_abandoned():
        raise Abandoned


def doubt() -> int:
    """0 for work that is needed, and more the less likely it is to be."""
    return _doubt.get()


class Guesses:
    """Work that is started before it is known to be needed, and abandoned together."""

    def __init__(self) -> None:
        self._wrong = threading.Event()

    def start(self, work: Callable[[], Found], doubt: int = 1) -> Future[Found]:
        def guess() -> Found:
            _wrong_guesses.set((*_wrong_guesses.get(), self._wrong))
            _doubt.set(_doubt.get() + doubt)
            return work()

        return in_background(guess)

    def abandon(self) -> None:
        self._wrong.set()

    def __enter__(self) -> "Guesses":
        return self

    def __exit__(self, *exception: object) -> None:
        self.abandon()


class Foresight(Generic[Item, Found]):
    """A function that can be started on a likely argument before the real one is known."""

    def __init__(self, work: Callable[[Item], Found]) -> None:
        self._work = work
        self._started: dict[Item, tuple[Guesses, Future[Found]]] = {}
        self._changing = threading.Lock()
        # What one guess foresees may be right even if that guess is wrong, so it is not abandoned with it.
        self._context = copy_context()

    def start(self, likely: Item) -> None:
        with self._changing:
            if likely not in self._started:
                guess = Guesses()
                future = self._context.run(guess.start, partial(self._work, likely))
                self._started[likely] = guess, future

    def result(self, item: Item) -> Found:
        with self._changing:
            started, self._started = self._started, {}
        for likely, (guess, _) in started.items():
            if likely != item:
                guess.abandon()
        return started[item][1].result() if item in started else self._work(item)


def in_background(work: Callable[[], Found]) -> Future[Found]:
    executor = ThreadPoolExecutor(1)
    future = executor.submit(copy_context().run, work)
    executor.shutdown(wait=False)
    return future


def in_parallel(work: Callable[[Item], Found], items: Iterable[Item], jobs: int) -> list[Found]:
    executor = ThreadPoolExecutor(jobs)
    try:
        futures = [executor.submit(copy_context().run, work, item) for item in items]
        return [future.result() for future in futures]
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def first(
    test: Callable[[Item], Found | None], items: Iterable[Item], jobs: int
) -> tuple[Item, Found] | None:
    """The earliest item that passes, whichever test ends first."""
    remaining = iter(items)
    running: deque[tuple[Item, Future[Found | None]]] = deque()
    with Guesses() as guesses:
        while True:
            raise_if_abandoned()
            for item in islice(remaining, jobs - len(running)):
                running.append((item, guesses.start(partial(test, item), doubt=len(running))))
            if not running:
                return None
            item, future = running.popleft()
            if found := future.result():
                return item, found
