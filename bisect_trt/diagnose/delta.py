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


AcceptFirst = Callable[[Iterable[list[Item]]], list[Item] | None]


def sweep(items: Sequence[Item], accept_first: AcceptFirst[Item]) -> list[Item]:
    """Go through the items once, dropping as many at a time as can go.

    `accept_first` is given lists of the items to keep, and returns the first that passes. Each item that
    has to stay costs a binary search at most, and a single test if the one before it stayed too.
    """
    kept = list(items)
    # Items before `start` have to stay, and so does one of the `doubt` items from there on.
    start, doubt, size = 0, None, max(len(kept) // 2, 1)
    while start < len(kept):
        before = kept
        size = min(size, len(before) - start)
        cuts = [(start, size >> halvings) for halvings in range(size.bit_length())]
        cuts += ((at, 1) for at in range(start + 1, len(before)))
        rest = accept_first(before[:at] + before[at + count :] for at, count in cuts)
        if rest is None:
            break
        kept, count = rest, len(before) - len(rest)
        at = next((at for at, item in enumerate(rest) if item != before[at]), len(rest))
        if at > start:
            doubt = None
        elif count < size:
            doubt = min(2 * count + 1, size) - count
        elif doubt:
            doubt = max(doubt - count, 0)
        start = at
        size = max(doubt // 2, 1) if doubt else 4 * count
    return kept


def drop_all_spare(items: Sequence[Item], accept_first: AcceptFirst[Item]) -> list[Item]:
    """Sweep until no single item can go."""
    kept = sweep(items, accept_first)
    while len(kept) < len(items):
        items = kept
        rest = accept_first([*items[:at], *items[at + 1 :]] for at in range(len(items)))
        kept = list(items) if rest is None else sweep(rest, accept_first)
    return kept
