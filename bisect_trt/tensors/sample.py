"""One set of tensors as the user gave it, before it is matched to a model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Sample:
    # Arrays, torch tensors, nested lists, scalars or raw bytes.
    values: dict[str, object]
    # The order of the values has a meaning, and their names may have none.
    positional: bool = False

    @classmethod
    def unnamed(cls, values: Iterable[object]) -> "Sample":
        return cls({f"#{index}": value for index, value in enumerate(values)}, positional=True)

    @property
    def is_unnamed(self) -> bool:
        return self.positional and "#0" in self.values


@dataclass(frozen=True)
class Found:
    """A sample that a source has, and that may not have been read yet."""

    read: Callable[[], Sample]
    # Where it came from, for messages.
    origin: str = ""
    # If not, it has to be read and copied before the source is asked for the next.
    can_wait: bool = True

    @classmethod
    def in_hand(cls, sample: Sample, origin: str = "", can_wait: bool = True) -> "Found":
        return cls(lambda: sample, origin, can_wait)
