"""Tells a misspelt input from a tensor that the model has no use for."""

import difflib
import re
from functools import lru_cache

_LIKENESS = 0.8


@lru_cache(maxsize=8)  # Every sample of a set asks the same.
def misspelling(unused: tuple[str, ...], unfed: tuple[str, ...]) -> tuple[str, str] | None:
    """An unused name, and the unfed input that it was probably meant to be."""
    by_numbers: dict[tuple[str, ...], dict[str, str]] = {}
    for name in unfed:
        by_numbers.setdefault(_numbers(name), {})[_letters(name)] = name
    for name in unused:
        candidates = by_numbers.get(_numbers(name), {})
        for close in difflib.get_close_matches(_letters(name), candidates, n=1, cutoff=_LIKENESS):
            return name, candidates[close]
    return None


def _numbers(name: str) -> tuple[str, ...]:
    """Names that differ in these, such as bias1 and bias2, are of different tensors."""
    return tuple(re.findall(r"\d+", name))


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()
