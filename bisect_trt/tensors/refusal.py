"""Turns whatever is wrong with a user's tensors into one line that says where."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from bisect_trt.errors import BisectError, InputError, MachineError

_LONGEST_QUOTE = 200


@contextmanager
def located(place: str) -> Iterator[None]:
    """Puts `place`, a file or a tensor, in front of any refusal raised inside."""
    prefix = f"{' '.join(place.splitlines())}: " if place else ""
    try:
        yield
    except InputError as error:
        raise InputError(f"{prefix}{error}") from error
    except MemoryError as error:
        raise MachineError(f"{prefix}not enough memory to hold the tensors") from error


@contextmanager
def refused_as(problem: str) -> Iterator[None]:
    """Wraps a call into another library's parser: none of them documents what damaged data makes it raise."""
    try:
        yield
    except (BisectError, MemoryError):
        raise
    except Exception as error:
        reason = error.strerror if isinstance(error, OSError) else None
        detail = " ".join((reason or str(error) or type(error).__name__).split())
        raise InputError(f"{problem} ({_shortened(detail)})") from error


def quoted(value: object) -> str:
    """Text from a user's file, fit for a one-line message."""
    return _shortened(repr(value))


def closest_name_hint(name: str, candidates: Iterable[str]) -> str:
    closest = difflib.get_close_matches(name, list(candidates), n=1, cutoff=0)
    return f"; the closest name is {quoted(closest[0])}" if closest else ""


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."


# Every tensor of a large model for one sample is a few GiB.
MAX_EXPANDED_BYTES = 16 << 30


def check_expanded_size(size: int, what: str) -> None:
    if size > MAX_EXPANDED_BYTES:
        raise InputError(
            f"{what} would take {size:,} bytes, over the limit of {MAX_EXPANDED_BYTES >> 30} GiB"
        )
