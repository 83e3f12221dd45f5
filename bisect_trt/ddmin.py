"""Delta debugging.

What is kept has passed the test at every moment, so a search that is cut short still has an answer.
Candidates are handed over in a fixed order and the first to pass wins, so that several can be tried at once
with the same result. The test need not be monotone. To reduce a new kind of item, write an `accept_first`.
"""

from collections.abc import Callable, Iterable, Sequence

type AcceptFirst[Item] = Callable[[Iterable[list[Item]]], list[Item] | None]

# After a drop, the next try is this many times as large.
_GROWTH = 4


def sweep[Item](items: Sequence[Item], accept_first: AcceptFirst[Item]) -> list[Item]:
    """Go through the items once, dropping as many at a time as can go.

    `accept_first` is given lists of the items to keep, and returns the first that passes. Each item that
    has to stay costs a binary search at most, and a single test if the one before it stayed too.
    """
    kept = list(items)
    # Items before `start` have to stay, and so does one of the `window` items from there on.
    start, window, size = 0, None, max(len(kept) // 2, 1)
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
            window = None
        elif count < size:
            window = min(2 * count + 1, size) - count
        elif window:
            window = max(window - count, 0)
        start = at
        size = max(window // 2, 1) if window else _GROWTH * count
    return kept


def drop_all_spare[Item](items: Sequence[Item], accept_first: AcceptFirst[Item]) -> list[Item]:
    """Sweep until no single item can go."""
    kept = sweep(items, accept_first)
    while len(kept) < len(items):
        items = kept
        rest = accept_first([*items[:at], *items[at + 1 :]] for at in range(len(items)))
        kept = list(items) if rest is None else sweep(rest, accept_first)
    return kept
