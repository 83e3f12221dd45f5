"""The summary of a result, on one screen."""

import io
import textwrap
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.text import Text

from bisect_trt.report import layout, wording
from bisect_trt.report.summary import SCREEN, Fact, summarize
from bisect_trt.result import Result
from bisect_trt.text import printable

_COLOURS = {"good": "green", "warn": "yellow", "bad": "red", "unknown": "magenta"}
_INDENT = 12
_WIDEST = 110
# An engine's error message can run to pages. The report has it whole.
_MOST_CHARACTERS = 330


def print_summary(result: Result, folder: Path | None, console: Console | None = None) -> None:
    """`folder` is where the result was saved, if it was."""
    console = console or Console()
    facts = summarize(result, folder, SCREEN)
    if folder:
        facts.append(Fact("Report", code=str(folder / layout.REPORT_FILE)))
    lines = [
        Text(printable(wording.headline(result)), f"bold {_COLOURS[wording.tone(result.verdict)]}"),
        Text(wording.meaning(result)),
        Text(),
    ]
    width = max(min(console.width, _WIDEST) - _INDENT, 20)
    last_label = ""
    for fact in facts:
        for line in _lines(fact, width):
            label, last_label = "" if fact.label == last_label else fact.label, fact.label
            lines.append(Text.assemble((label.ljust(_INDENT), "bold"), line))
    # Soft wrapping leaves long lines to the terminal, so that they can be copied whole.
    console.print(Text("\n").join(lines), soft_wrap=True)


def summary_text(result: Result) -> str:
    text = io.StringIO()
    print_summary(result, None, Console(file=text, width=_WIDEST, force_jupyter=False, color_system=None))
    return text.getvalue().rstrip()


def _lines(fact: Fact, width: int) -> Iterator[Text]:
    text = printable(fact.text)
    if len(text) > _MOST_CHARACTERS:
        text = text[:_MOST_CHARACTERS] + "... (more in the report)"
    for line in textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False):
        yield Text(line, "yellow" if fact.warning else "")
    if fact.code:
        yield Text(printable(fact.code), "cyan")
