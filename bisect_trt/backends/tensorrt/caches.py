"""Compiled kernels or timed tactics. A worker keeps them, and passes them on to the others through files."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bisect_trt.backends.protocol import Job
from bisect_trt.settings import Settings

# The next call may be about another model, so a cache that has grown past this is not kept for it.
_MOST_BYTES_KEPT = 16 << 20
# A job passes its cache on if it took longer than all the others will take to read that.
_SHARING_SECONDS = 0.2
_SHARING_SECONDS_A_BYTE = 0.3 / (1 << 20)
# Each file also holds what its writer had read, so the newest few have nearly everything.
_MOST_FILES = 2


@dataclass
class _Cache:
    native: Any
    # As large as the largest file that was read or written.
    size: int = 0
    # When each of those files was written.
    known: dict[Path, int] = field(default_factory=dict)


class Caches:
    def __init__(self) -> None:
        self._kept: dict[Settings, _Cache] = {}
        self._folder = ""

    @contextmanager
    def open(
        self,
        job: Job,
        create: Callable[[], Any],
        merge: Callable[[Any, bytes], object],
        *,
        keep: bool = True,
        decides: bool = False,
    ) -> Iterator[Any]:
        """TensorRT's cache object, with what other workers have added. With `keep` it outlives the job.

        One that `decides` what is built is always passed on, so that all builds of a call choose alike.
        """
        if job.folder != self._folder:
            small = {key: cache for key, cache in self._kept.items() if cache.size <= _MOST_BYTES_KEPT}
            self._kept, self._folder = small, job.folder
        settings = replace(job.settings, profile=())
        cache = self._kept.get(settings) or _Cache(create())
        if keep:
            self._kept[settings] = cache
        own = Path(job.folder, f"{_stem(settings)}.{os.getpid()}")
        # The folder goes when the call ends, which a job that was started on a guess may outlast.
        with suppress(OSError):
            for serialized in _news(cache, own):
                merge(cache.native, serialized)
        started = time.perf_counter()
        yield cache.native
        if (
            decides
            or time.perf_counter() - started >= _SHARING_SECONDS + cache.size * _SHARING_SECONDS_A_BYTE
        ):
            with suppress(OSError):
                _write(cache, own)


def newest(folder: str, settings: Settings) -> bytes | None:
    """The cache that a worker last wrote for these settings."""
    files = list(Path(folder).glob(f"{_stem(settings)}.*"))
    return max(files, key=lambda path: path.stat().st_mtime_ns).read_bytes() if files else None


def _stem(settings: Settings) -> str:
    return f"cache-{hashlib.sha256(repr(settings).encode()).hexdigest()[:16]}"


def _news(cache: _Cache, own: Path) -> Iterator[bytes]:
    written = {path: path.stat().st_mtime_ns for path in own.parent.glob(f"{own.stem}.*")}
    unread = [path for path in written if written[path] != cache.known.get(path)]
    cache.known = written
    for path in sorted(unread, key=written.__getitem__)[-_MOST_FILES:]:
        serialized = path.read_bytes()
        cache.size = max(cache.size, len(serialized))
        yield serialized


def _write(cache: _Cache, path: Path) -> None:
    if (serialized := cache.native.serialize()) is not None:
        draft = path.with_name(f"draft-{path.name}")
        cache.size = draft.write_bytes(serialized)
        cache.known[path] = draft.replace(path).stat().st_mtime_ns
