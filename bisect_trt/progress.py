"""What a run tells its caller while it works."""

from collections.abc import Callable
from dataclasses import dataclass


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
