"""The outcomes of probes, kept so that no candidate is built twice, not even by a later run."""

import json
import os
import threading
from collections.abc import Hashable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from bisect_trt.errors import MachineError
from bisect_trt.reduce.faults import Evidence


class ProbeLog:
    """One JSON line for each probe: a digest of all that decides it, and whether the fault showed."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self._path = Path(path) if path else None
        self._outcomes: dict[str, bool] = {}
        # What scouts have seen, for when the search gets there. It is not saved.
        self.scouted: dict[str, Evidence] = {}
        # How many candidates a pass tried at each place before one showed the fault.
        self.tried: dict[Hashable, int] = {}
        self._turns: dict[str, threading.Lock] = {}
        self._writing = threading.Lock()
        if self._path and self._path.is_file():
            for line in self._path.read_bytes().splitlines():
                # A run that was killed may have left half a line.
                with suppress(ValueError, TypeError):
                    key, shown = json.loads(line)
                    self._outcomes[key] = shown is True

    def turn_for(self, key: str) -> AbstractContextManager[object]:
        """Held during a probe, so that a second thread with the same candidate waits for the outcome."""
        return self._turns.setdefault(key, threading.Lock())

    def recall(self, key: str) -> bool | None:
        return self._outcomes.get(key)

    def record(self, key: str, shown: bool) -> None:
        with self._writing:
            self._outcomes[key] = shown
            if self._path:
                try:
                    self._path.parent.mkdir(parents=True, exist_ok=True)
                    with self._path.open("a") as file:
                        file.write(f"\n{json.dumps([key, shown])}")
                except OSError as error:
                    raise MachineError(f"Cannot write {self._path}: {error.strerror}.") from None
