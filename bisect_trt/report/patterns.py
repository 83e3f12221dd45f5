"""Regular expressions for node names, as ModelOpt's tools take them: matched from the name's start."""

import re
from collections.abc import Collection, Iterator, Sequence

from bisect_trt.grouping import grouped

_NUMBER = re.compile(r"([0-9]+)")


def patterns_for(names: Sequence[str], others: Collection[str]) -> Iterator[str]:
    """A few regular expressions that match all of `names` and none of `others`."""
    rivals = grouped(map(_NUMBER.split, others), _wording)
    patterns = (
        pattern.rpartition("/")
        for wording, alike in grouped(map(_NUMBER.split, dict.fromkeys(names)), _wording).items()
        for pattern in _patterns(alike, ["".join(parts) for parts in rivals.get(wording, ())])
    )
    # torch names a node by its module's path, and nodes of one module share a pattern.
    for module, split in grouped(patterns, lambda parts: "".join(parts[:2])).items():
        ends = "|".join(parts[2] for parts in split)
        yield f"{module}({ends})$" if len(split) > 1 else f"{module}{ends}$"


def _patterns(alike: Sequence[list[str]], others: Sequence[str]) -> Iterator[str]:
    """For names that differ only in their numbers, each split at those."""
    columns = [list(dict.fromkeys(column)) for column in zip(*alike, strict=True)]
    for are_listed in False, True:
        pattern = "".join(
            _escaped(column[0]) if len(column) == 1 else f"({'|'.join(column)})" if are_listed else r"\d+"
            for column in columns
        )
        if not any(re.fullmatch(pattern, name) for name in others):
            yield pattern
            return
    fewest = min((len(column), index) for index, column in enumerate(columns) if len(column) > 1)[1]
    for part in grouped(alike, lambda parts: parts[fewest]).values():
        yield from _patterns(part, others)


def _wording(parts: list[str]) -> tuple[str, ...]:
    return tuple(parts[::2])


def _escaped(text: str) -> str:
    """Escaping also hides a leading dash and line breaks."""
    return "".join(re.escape(char) if char.isprintable() else ascii(char)[1:-1] for char in text)
