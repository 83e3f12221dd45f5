"""What a run tells its caller while it works."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Progress:
    # One of: load, run, locate, reduce, verify, cure, done.
    step: str
    probes: int = 0
    nodes_left: int | None = None
    # A line that stays on screen, such as the blamed node as soon as it is known.
    news: str | None = None
    # A piece of TensorRT's own log, to be shown only on request.
    log: str | None = None


Listener = Callable[[Progress], None]


class Tracker:
    """Counts probes and times steps, and passes each change on to the listener."""

    def __init__(self, listener: Listener | None) -> None:
        self._listener = listener
        self._lock = threading.Lock()
        self._started = self._step_started = time.perf_counter()
        self._state = Progress("load")
        self.seconds: dict[str, float] = {}

    @property
    def probes(self) -> int:
        return self._state.probes

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    def begin(self, step: str) -> None:
        with self._lock:
            now, ended = time.perf_counter(), self._state.step
            self.seconds[ended] = self.seconds.get(ended, 0) + now - self._step_started
            self.seconds["total"] = now - self._started
            self._step_started = now
            self._tell(replace(self._state, step=step, nodes_left=None))

    def count_probe(self) -> None:
        with self._lock:
            self._tell(replace(self._state, probes=self._state.probes + 1))

    def nodes_left(self, count: int) -> None:
        with self._lock:
            self._tell(replace(self._state, nodes_left=count))

    def news(self, line: str) -> None:
        with self._lock:
            self._tell(replace(self._state, news=line))

    def log(self, text: str) -> None:
        with self._lock:
            self._tell(replace(self._state, log=text))

    def _tell(self, state: Progress) -> None:
        # Probes that were started on a guess may end after the run has.
        if self._listener and self._state.step != "done":
            self._listener(state)
        self._state = replace(state, news=None, log=None)
