"""Keeps one model's result when another model of the same name takes its folder."""

import itertools
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from bisect_trt.errors import InputError
from bisect_trt.report.layout import SOURCE_FILE
from bisect_trt.report.replace import own_files, refuse_losing, replacing_result


def source_record(model: Path, folder: Path) -> bytes:
    """Relative, so that it still holds when a project is moved or cloned."""
    place = model.parent.resolve() / model.name
    with suppress(ValueError):  # It is on another drive.
        return os.fsencode(os.path.relpath(place, folder.resolve()))
    return os.fsencode(place)


def set_aside(folder: Path, model: Path, inputs: Collection[Path]) -> Path | None:
    """If the folder holds the result of another model, copies that to a folder beside it, and returns it."""
    if (other := _source_of(folder)) is None or other == model.parent.resolve() / model.name:
        return None
    wish = f"{folder.name}-{other.parent.name}"
    places = (folder.with_name(f"{wish}-{count}" if count > 1 else wish) for count in itertools.count(1))
    aside = next(place for place in places if _is_free(place, other, inputs))
    with replacing_result(aside) as staging:
        for file in own_files(folder):
            copy = staging / file.relative_to(folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        (staging / SOURCE_FILE).write_bytes(source_record(other, aside))
    return aside


def _source_of(folder: Path) -> Path | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        return Path(os.path.normpath(folder.resolve() / os.fsdecode((folder / SOURCE_FILE).read_bytes())))
    return None


def _is_free(folder: Path, model: Path, inputs: Collection[Path]) -> bool:
    """It is new, or holds just an older result of that model, which may go."""
    with suppress(InputError):
        if _source_of(folder) == model:
            refuse_losing(own_files(folder), inputs)
            return True
    return not os.path.lexists(folder)
