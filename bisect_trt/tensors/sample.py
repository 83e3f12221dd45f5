"""One set of tensors as the user gave it, before it is matched to a model."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Sample:
    # Arrays, torch tensors, nested lists or scalars.
    values: dict[str, object]
    # The order of the values has a meaning, and their names may have none.
    positional: bool = False
    # Where it came from, for messages.
    origin: str = ""

    @classmethod
    def unnamed(cls, values: Iterable[object]) -> "Sample":
        return cls({f"#{index}": value for index, value in enumerate(values)}, positional=True)

    @property
    def is_unnamed(self) -> bool:
        return self.positional and "#0" in self.values
