"""Keeps samples that can be had only once, such as a generator's, out of memory."""

import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO

from bisect_trt.errors import InputError, MachineError
from bisect_trt.tensors.spec import Tensors

MAX_SPOOLED_BYTES = 16 << 30
_BYTES_IN_MEMORY = 1 << 20


class Spool:
    """Its file has no name, so the system frees it however the process ends."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        self._size, self._lock = 0, threading.Lock()
        weakref.finalize(self, _discard, self._file)

    def keep(self, tensors: Tensors) -> Callable[[], Tensors]:
        """Copies the tensors as they are now. What it returns reads them back."""
        start = self._size
        with self._file_at(start):
            pickle.dump(tensors, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
            self._size = self._file.tell()
        if self._size > MAX_SPOOLED_BYTES:
            raise InputError(
                f"the samples so far take over {MAX_SPOOLED_BYTES >> 30} GiB, the limit for a source that is "
                "read only once; end it sooner, or save the samples as .npz files in a folder"
            )
        return partial(self._read, start)

    def _read(self, start: int) -> Tensors:
        with self._file_at(start):
            tensors: Tensors = pickle.load(self._file)
        return tensors

    @contextmanager
    def _file_at(self, offset: int) -> Iterator[None]:
        try:
            with self._lock:
                self._file.seek(offset)
                yield
        except OSError as error:
            raise MachineError(
                f"Cannot keep the samples in a temporary file: {error.strerror}. Set TMPDIR elsewhere."
            ) from error


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # Closing tries again to write what a full disk refused.
        file.close()
