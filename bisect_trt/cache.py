"""Answers to costly questions, so that none is worked out twice, whichever thread asks first."""

import json
import os
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from bisect_trt.errors import MachineError


class Cache:
    """`resume` names a file with a JSON line for each probe: its digest, and whether the fault showed."""

    def __init__(self, resume: str | os.PathLike[str] | None = None) -> None:
        self._answers: dict[Hashable, Any] = {}
        self._turns: dict[Hashable, threading.Lock] = {}
        self._path = Path(resume) if resume else None
        self._writing = threading.Lock()
        if self._path and self._path.is_file():
            for line in self._path.read_bytes().splitlines():
                # A run that was killed may have left half a line.
                with suppress(ValueError, TypeError):
                    key, shown = json.loads(line)
                    self._answers[key] = shown is True

    def answer[Answer](self, question: Hashable, work: Callable[[], Answer]) -> Answer:
        """`question` must hold all that decides the answer. If `work` raises, the next caller tries again."""
        with self._turns.setdefault(question, threading.Lock()):
            if question not in self._answers:
                self._answers[question] = work()
            return cast(Answer, self._answers[question])

    def probe[Evidence](self, digest: str, work: Callable[[], Evidence | None]) -> Evidence | bool | None:
        """An answer that later runs get too, though only as True or False."""

        def saved() -> Evidence | None:
            evidence = work()
            self._save(digest, evidence is not None)
            return evidence

        return self.answer(digest, saved)

    def _save(self, digest: str, shown: bool) -> None:
        if not self._path:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._writing, self._path.open("a") as file:
                file.write(f"\n{json.dumps([digest, shown])}")
        except OSError as error:
            raise MachineError(f"Cannot write {self._path}: {error.strerror}.") from None
