"""Lists and opens the user's files."""

import glob
import os
import re
import stat
from collections.abc import Iterable
from pathlib import Path

from bisect_trt.errors import InputError
from bisect_trt.tensors.refusal import located, refused_as


def check_regular(path: Path) -> None:
    with refused_as("cannot be read"):
        # A device or a pipe may never end.
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError("not a regular file")


def contents(path: Path) -> bytes:
    check_regular(path)
    with refused_as("cannot be read"):
        return path.read_bytes()


def entries(folder: Path) -> list[Path]:
    """What the folder holds that is not hidden."""
    with located(str(folder)), refused_as("cannot be read"):
        return _in_natural_order(entry for entry in folder.iterdir() if not entry.name.startswith("."))


def is_pattern(path: Path) -> bool:
    """A real file of that name wins."""
    return glob.has_magic(str(path)) and not os.path.lexists(path)


def matches(pattern: Path) -> list[Path]:
    with located(str(pattern)), refused_as("cannot be read"):
        return _in_natural_order(map(Path, glob.glob(str(pattern), recursive=True)))  # noqa: PTH207


def _in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """So that 10 follows 9."""

    def key(path: Path) -> tuple[list[str | int], Path]:
        pieces = re.split(r"(\d+)", str(path))
        return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], path

    return sorted(paths, key=key)
