"""A validation set of any size, as a sequence that holds one sample in memory."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import overload

from bisect_trt.errors import InputError
from bisect_trt.tensors.refusal import located
from bisect_trt.tensors.sample import Found, Sample
from bisect_trt.tensors.spec import Tensors
from bisect_trt.tensors.spool import Spool

Convert = Callable[[Sample], Tensors]


class LazySamples(Sequence[Tensors]):
    def __init__(self, readers: Sequence[Callable[[], Tensors]]) -> None:
        self._readers = readers
        # One tuple, replaced whole, so that threads need no lock.
        self._latest: tuple[object, Tensors] = (None, {})

    def __len__(self) -> int:
        return len(self._readers)

    @overload
    def __getitem__(self, index: int) -> Tensors: ...
    @overload
    def __getitem__(self, index: slice) -> "LazySamples": ...
    def __getitem__(self, index: int | slice) -> "Tensors | LazySamples":
        if isinstance(index, slice):
            return LazySamples(self._readers[index])
        read, latest = self._readers[index], self._latest
        if latest[0] is not read:
            latest = self._latest = (None, {})  # Frees the last sample before the next is read.
            latest = self._latest = (read, read())
        return dict(latest[1])

    def __iter__(self) -> Iterator[Tensors]:
        return (self[index] for index in range(len(self)))


def gathered(source: Iterator[Found], convert: Convert) -> LazySamples:
    """Runs through the source once. Of the samples that can wait, only the first is read and checked now."""
    spool = Spool()
    entries: list[Found | Callable[[], Tensors]] = []
    for number, found in enumerate(source, start=1):
        try:
            entries.append(found if found.can_wait else spool.keep(convert(found.read())))
        except (InputError, MemoryError):
            with located(_place(found, number, is_only=number == 1 and next(source, None) is None)):
                raise
    samples = LazySamples(
        [
            partial(_read, entry, _place(entry, number, len(entries) == 1), convert)
            if isinstance(entry, Found)
            else entry
            for number, entry in enumerate(entries, start=1)
        ]
    )
    next(iter(samples), None)
    return samples


def _read(found: Found, place: str, convert: Convert) -> Tensors:
    sample = found.read()
    with located(place):
        return convert(sample)


def _place(found: Found, number: int, is_only: bool) -> str:
    return found.origin if is_only else f"{found.origin}, sample {number}".removeprefix(", ")
