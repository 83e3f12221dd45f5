"""Delta debugging that tries several candidates at once, with the result of trying them in turn."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Found = TypeVar("Found")


def in_background(work: Callable[[], Found]) -> Future[Found]:
    executor = ThreadPoolExecutor(1)
    future = executor.submit(work)
    executor.shutdown(wait=False)
    return future


def in_parallel(work: Callable[[Item], Found], items: Iterable[Item], jobs: int) -> list[Found]:
    executor = ThreadPoolExecutor(jobs)
    try:
        return list(executor.map(work, items))
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


class _Guess(threading.local):
    """Whether this thread's candidate can still matter."""

    abandoned: threading.Event | None = None


_guess = _Guess()


def is_abandoned() -> bool:
    """True once an earlier candidate has passed, so that a test can skip its costly part."""
    return bool(_guess.abandoned and _guess.abandoned.is_set())


def first(
    test: Callable[[Item], Found | None], items: Iterable[Item], jobs: int
) -> tuple[Item, Found] | None:
    """The earliest item that passes, whichever test ends first."""
    abandoned = threading.Event()

    def guess(item: Item) -> Found | None:
        _guess.abandoned = abandoned
        return test(item)

    remaining = iter(items)
    running: deque[tuple[Item, Future[Found | None]]] = deque()
    executor = ThreadPoolExecutor(jobs)
    try:
        while True:
            running.extend(
                (item, executor.submit(guess, item)) for item in islice(remaining, jobs - len(running))
            )
            if not running:
                return None
            item, future = running.popleft()
            if found := future.result():
                return item, found
    finally:
        abandoned.set()
        executor.shutdown(wait=False, cancel_futures=True)


def drop_chunks(
    items: Sequence[Item], accept_first: Callable[[Iterable[list[Item]]], list[Item] | None]
) -> list[Item]:
    """Drop ever smaller chunks, earlier items first, until no single item can go.

    `accept_first` is given lists of the items to keep, and returns the first that passes.
    """
    kept = list(items)
    size = max(len(kept) // 2, 1)
    while True:
        start, dropped, unchecked = 0, False, len(kept)
        while start < len(kept):
            before = kept
            rest = accept_first(before[:at] + before[at + size :] for at in range(start, len(before), size))
            if rest is None:
                break
            kept, dropped = rest, True
            start = unchecked = next((at for at, item in enumerate(rest) if item != before[at]), len(rest))
        if size == 1 and not (dropped and unchecked):
            return kept
        # Where no chunk could go most items are needed, and only small chunks have a chance.
        size = max(min(size // (2 if dropped else 4), len(kept) // 2), 1)
