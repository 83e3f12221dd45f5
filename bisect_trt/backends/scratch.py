"""Temporary folders. One that a killed process leaves behind is removed by the next to make one."""

import os
import platform
import shutil
import sys
import tempfile
from contextlib import ExitStack, suppress
from multiprocessing.util import Finalize
from pathlib import Path
from typing import IO
from urllib.parse import quote

from bisect_trt.errors import MachineError

_PREFIX = "bisect-trt-"
# Locked for as long as its folder is in use. Another machine that shares the disk may not see that lock.
_LOCK_FILE = f".in-use-on-{quote(platform.node(), safe='')}"


class ScratchFolder:
    def __init__(self) -> None:
        try:
            self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        except OSError as error:
            raise MachineError(f"Cannot make a temporary folder: {error.strerror}.") from None
        held = ExitStack()
        # Unlike weakref's, this runs at the end of a multiprocessing child, and never in a fork of its owner.
        self.remove = Finalize(self, _remove, (self.path, held), exitpriority=0)
        with suppress(OSError):  # Without locks, no folder is ever taken for abandoned.
            # Named only once it is locked, or another process could find it free.
            _lock(held.enter_context((self.path / ".new").open("wb")))
            (self.path / ".new").rename(self.path / _LOCK_FILE)
            _remove_abandoned(self.path)


def _remove_abandoned(own: Path) -> None:
    for folder in own.parent.glob(f"{_PREFIX}*"):
        with suppress(OSError), ExitStack() as held:
            if folder != own and folder.lstat().st_uid == os.getuid():
                _lock(held.enter_context((folder / _LOCK_FILE).open("r+b")))
                _remove(folder, held)


def _lock(file: IO[bytes]) -> None:
    if sys.platform == "win32":
        raise OSError("There is no flock.")
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove(folder: Path, held: ExitStack) -> None:
    held.close()
    # Twice, since a file that was already on its way can spoil the first.
    for _ in range(2):
        shutil.rmtree(folder, ignore_errors=True)
