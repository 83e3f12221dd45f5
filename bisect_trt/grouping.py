"""Sorts things into groups."""

from collections.abc import Callable, Hashable, Iterable


def grouped[Member, Key: Hashable](
    members: Iterable[Member], key: Callable[[Member], Key]
) -> dict[Key, list[Member]]:
    """In the order in which each key first comes up."""
    groups: dict[Key, list[Member]] = {}
    for member in members:
        groups.setdefault(key(member), []).append(member)
    return groups
