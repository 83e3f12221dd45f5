"""Swaps one result's files for another's, and touches no file that someone else wrote or edited."""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from bisect_trt.errors import InputError
from bisect_trt.report.layout import RESULT_FILE, WEIGHTS_SUFFIX, is_result_file, is_subfolder

# The digest of each file as it was written. Only a file that still matches may be deleted.
MANIFEST_FILE = ".bisect-trt.json"
_STAGING_FOLDER = ".bisect-trt.tmp"

Manifest = dict[str, list[str]]


def own_files(folder: Path) -> list[Path]:
    """An earlier result's files. Refuses a folder with anything else under a name that a result uses."""
    manifest = _read_manifest(folder)
    files = list(_under_result_names(folder, folder))
    for path in files:
        digests = manifest.get(path.relative_to(folder).as_posix(), [])
        if not digests or path.is_symlink() or not path.is_file() or _digest(path) not in digests:
            problem = "was changed after bisect-trt wrote it" if digests else "was not written by bisect-trt"
            raise InputError(f"{str(path)!r} {problem}; move it away, or choose another output folder")
    return files


def refuse_losing(doomed: Sequence[Path], inputs: Iterable[str | os.PathLike[str]]) -> None:
    """Raises if a run would read any of the files: by its name, its folder's, or as a model's weights."""
    files = [path.resolve() for path in doomed]
    places = {*files, *(file.parent for file in files)}
    weights = [file for file in files if file.suffix == WEIGHTS_SUFFIX]
    for source in inputs if files else ():
        path = Path(source).resolve()
        if path in places or any(_names_file_beside(path, file) for file in weights):
            raise InputError(
                f"{str(source)!r} is part of the result that this run would replace; "
                "choose another output folder"
            )


def _names_file_beside(model: Path, file: Path) -> bool:
    return model.parent == file.parent and model.is_file() and file.name.encode() in model.read_bytes()


@contextmanager
def replacing_result(folder: Path) -> Iterator[Path]:
    """Yields an empty folder to write into. If that ends well, its files replace the earlier result's."""
    folder.mkdir(parents=True, exist_ok=True)
    staging = folder / _STAGING_FOLDER
    with _locked(folder):
        shutil.rmtree(staging, ignore_errors=True)  # A killed save leaves it behind.
        staging.mkdir()
        try:
            yield staging
            _swap(folder, staging)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _swap(folder: Path, staging: Path) -> None:
    """At any instant the files are all old or all new, and result.json is there only if all the rest is."""
    new = {
        path.relative_to(staging).as_posix(): [_digest(path)]
        for path in _under_result_names(staging, staging)
    }
    old_files = own_files(folder)
    old = _read_manifest(folder)
    _write_manifest(folder, staging, {name: old.get(name, []) + new.get(name, []) for name in old | new})
    for path in sorted(old_files, key=lambda path: path.name != RESULT_FILE):
        path.unlink()
        for parent in path.relative_to(folder).parents[:-1]:
            with suppress(OSError):  # It is not empty yet, or holds a file of the user's.
                (folder / parent).rmdir()
    for name in sorted(new, key=lambda name: name == RESULT_FILE):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(folder / name)
    _write_manifest(folder, staging, new)


def _under_result_names(top: Path, folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        relative = path.relative_to(top)
        if is_subfolder(relative) and path.is_dir() and not path.is_symlink():
            yield from _under_result_names(top, path)
        elif is_subfolder(relative) or is_result_file(relative):
            yield path


def _read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    try:
        return {name: list(digests) for name, digests in json.loads(path.read_bytes()).items()}
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{str(path)!r} is damaged; choose another output folder") from None


def _write_manifest(folder: Path, staging: Path, manifest: Manifest) -> None:
    (staging / MANIFEST_FILE).write_bytes(json.dumps(manifest, indent=2).encode() + b"\n")
    (staging / MANIFEST_FILE).replace(folder / MANIFEST_FILE)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Makes two saves into one folder take turns, where the system has such locks."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems have none.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
