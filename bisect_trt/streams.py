"""The command's stdout and stderr, made so that neither can change its answer or its exit status."""

import io
import os
import sys
from typing import Any, TextIO

from bisect_trt.errors import MachineError
from bisect_trt.text import printable


def guard_streams() -> None:
    """A reader may leave early, and a locale may lack a character. Python would exit with 1 on both."""
    sys.stdout, sys.stderr = _guarded(sys.stdout, is_answer=True), _guarded(sys.stderr, is_answer=False)


def claim_stdout() -> TextIO:
    """From now on, whatever else prints, such as a user's backend or its C library, goes to stderr."""
    answer, sys.stdout = sys.stdout, sys.stderr
    os.dup2(sys.stderr.fileno(), 1)
    return answer


def tell(line: object) -> None:
    """One line on stderr, with any control characters spelled out."""
    print(printable(" ".join(str(line).splitlines())), file=sys.stderr)


def _guarded(stream: TextIO | None, is_answer: bool) -> TextIO:
    # The stream is None where the caller closed it. Opening another fills its place.
    descriptor = stream.fileno() if stream else os.open(os.devnull, os.O_WRONLY)
    outlet = io.BufferedWriter(_Outlet(os.dup(descriptor), is_answer))
    encoding = stream.encoding if stream else "ascii"
    return io.TextIOWrapper(outlet, encoding, "backslashreplace", line_buffering=True)


class _Outlet(io.FileIO):
    """Drops all that follows a failed write."""

    def __init__(self, descriptor: int, is_answer: bool) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._is_answer, self._is_broken = is_answer, False

    def write(self, data: Any) -> int:
        try:
            return len(data) if self._is_broken else super().write(data)
        except OSError as error:
            self._is_broken = True
            if self._is_answer and not isinstance(error, BrokenPipeError):
                raise MachineError(f"Cannot write to stdout: {error.strerror}.") from None
            return len(data)
