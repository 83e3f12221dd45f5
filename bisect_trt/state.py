"""What all steps of one run share."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace

from bisect_trt.backends.engine import Engine
from bisect_trt.backends.pool import Pool
from bisect_trt.cache import Cache
from bisect_trt.options import Options
from bisect_trt.progress import Tracker


@dataclass(frozen=True)
class RunState:
    options: Options
    engine: Engine
    progress: Tracker
    cache: Cache
    # Set by Ctrl-C and by the time limit.
    stop_flag: threading.Event
    # Steps tell this what they have learned. Nothing that it does may change a result.
    emit: Callable[[object], None] = lambda event: None

    @staticmethod
    def open(options: Options, workers: Pool | None = None, progress: Tracker | None = None) -> "RunState":
        stop_flag, progress = threading.Event(), progress or Tracker(None)
        engine = Engine(options, workers, stop_flag, progress)
        return RunState(options, engine, progress, Cache(options.resume), stop_flag)

    @property
    def jobs(self) -> int:
        return self.options.workers

    @property
    def is_stopped(self) -> bool:
        return self.stop_flag.is_set()

    def quiet(self) -> "RunState":
        """For work that the user is not to hear of. Its builds are still counted."""
        return replace(self, progress=Tracker(None))

    def stop(self) -> None:
        """End every build in progress, and refuse new ones. Idle workers stay warm for the next call."""
        self.stop_flag.set()
        self.engine.interrupt()

    def close(self) -> None:
        self.stop()
        self.engine.close()
