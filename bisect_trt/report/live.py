"""Progress while a run works: live in a terminal or a notebook's cell, and plain lines elsewhere."""

import importlib
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from bisect_trt.progress import Listener, Progress
from bisect_trt.text import count, printable

_STEPS = {
    "load": "Loading the model",
    "run": "Running and comparing",
    "locate": "Locating the fault",
    "reduce": "Shrinking the graph",
    "verify": "Verifying the reproducer",
    "cure": "Searching for a cure",
    "done": "Done",
}
_TICK_SECONDS = 0.1
_PLAIN_LINE_SECONDS = 30


@contextmanager
def show_progress(verbose: bool = False) -> Iterator[Listener]:
    """Yields a listener that any thread may call. `verbose` shows TensorRT's own log too."""
    console = Console(stderr=True)
    kind = _Cell if console.is_jupyter else _Terminal if console.is_interactive else _Plain
    display: _Display = kind(console)
    narrator = _Narrator(display, verbose)
    finished = threading.Event()

    def keep_time() -> None:
        while not finished.wait(_TICK_SECONDS):
            narrator.refresh()

    clock = threading.Thread(target=keep_time, daemon=True)
    clock.start()
    try:
        yield narrator.hear
    finally:
        finished.set()
        clock.join()
        display.close()


class _Display(Protocol):
    def status(self, step: str, line: str) -> None:
        """Replace the line that says where the run is."""

    def keep(self, line: str) -> None:
        """Add a line that stays."""

    def close(self) -> None:
        """Take the status line away."""


class _Narrator:
    """Turns events into a status line and lines that stay."""

    def __init__(self, display: _Display, verbose: bool) -> None:
        self._display, self._verbose = display, verbose
        self._lock = threading.RLock()
        self._started = time.monotonic()
        self._state: Progress | None = None

    def hear(self, event: Progress) -> None:
        with self._lock:
            last, self._state = self._state, event
            if not last or last.step != event.step:
                self.refresh()
            if event.log and self._verbose:
                for line in event.log.splitlines():
                    self._display.keep(printable(line))
            if event.news:
                self._display.keep(printable(event.news))

    def refresh(self) -> None:
        with self._lock:
            if not (state := self._state):
                return
            parts = [] if state.nodes_left is None else [f"{count(state.nodes_left, 'node')} left"]
            if state.probes:
                parts.append(count(state.probes, "probe"))
            parts.append(f"{time.monotonic() - self._started:.0f} s")
            self._display.status(state.step, f"{_STEPS.get(state.step, state.step)} ({', '.join(parts)})")


class _Terminal:
    def __init__(self, console: Console) -> None:
        self._spinner = Spinner("line", style="cyan")
        self._live = Live(
            self._spinner, console=console, auto_refresh=False, transient=True, redirect_stdout=False
        )
        self._live.start()

    def status(self, step: str, line: str) -> None:
        self._spinner.update(text=Text(line))
        self._live.refresh()

    def keep(self, line: str) -> None:
        self._live.console.print(Text(line), soft_wrap=True)

    def close(self) -> None:
        self._live.stop()


class _Plain:
    """For logs: a line for each step of a model, and a sign of life during a long one."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._steps: set[str] = set()
        self._last_line = time.monotonic()

    def status(self, step: str, line: str) -> None:
        if step == "done":
            self._steps.clear()
        elif step not in self._steps or time.monotonic() - self._last_line > _PLAIN_LINE_SECONDS:
            self._steps.add(step)
            self.keep(line)

    def keep(self, line: str) -> None:
        self._last_line = time.monotonic()
        self._console.print(Text(line), soft_wrap=True)

    def close(self) -> None:
        self._console.file.flush()


class _Cell:
    """One output that is rewritten in place. Rich's own live display would need ipywidgets."""

    def __init__(self, console: Console) -> None:
        self._kept: list[str] = []
        self._shown = ""
        display = importlib.import_module("IPython.display").display
        self._output = display({"text/plain": ""}, raw=True, display_id=True)

    def status(self, step: str, line: str) -> None:
        text = "\n".join([*self._kept, line]).rstrip()
        if text != self._shown:
            self._shown = text
            self._output.update({"text/plain": text}, raw=True)

    def keep(self, line: str) -> None:
        # The next tick shows it, so a long log is not sent once for each line.
        self._kept.append(line)

    def close(self) -> None:
        self.status("done", "")
