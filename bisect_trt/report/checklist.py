"""One Markdown checklist for several models, grouped by how they fail."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from bisect_trt.errors import BisectError
from bisect_trt.grouping import grouped
from bisect_trt.messages import scrubbed
from bisect_trt.report import layout, wording
from bisect_trt.result import Finding, Result
from bisect_trt.text import code_span, count, number

_BUILD, _CRASH, _TOLERANCE, _NOT_FINITE, _TYPE, _NOT_RUN, _PASSING = _HEADINGS = (
    "Build or type error",
    "Crash or hang",
    "Beyond tolerance",
    "Inf or NaN",
    "Wrong output type or shape",
    "Not run",
    "Passing",
)
_HEADING_OF_CAUSE = {
    "build_failure": _BUILD,
    "crash": _CRASH,
    "hang": _CRASH,
    "inf_or_nan": _NOT_FINITE,
    "wrong_type": _TYPE,
    "wrong_shape": _TYPE,
}
_LONGEST_MESSAGE = 200


class Checklist(dict[str, Result | BisectError]):
    """Each model's result, or the error that stopped it, by label. It prints as Markdown."""

    def __str__(self) -> str:
        return render_checklist([(label, outcome, None) for label, outcome in self.items()])

    _repr_markdown_ = __str__


def render_checklist(entries: Sequence[tuple[str, Result | BisectError, Path | None]]) -> str:
    """Each entry is a model's label, its result or what stopped it, and the folder it was saved in."""
    groups: dict[str, list[str]] = {heading: [] for heading in _HEADINGS}
    for label, outcome, folder in entries:
        report = ""
        if folder and isinstance(outcome, Result):
            report = f" Report: {code_span(str(folder / layout.REPORT_FILE))}"
        for heading, text in _items(outcome):
            groups[heading].append(
                f"- [{'x' if heading == _PASSING else ' '}] {code_span(label)}{text}.{report}"
            )
    passing, not_run = len(groups[_PASSING]), len(groups[_NOT_RUN])
    failing = len(entries) - passing - not_run
    title = f"# {count(len(entries), 'model')}: {failing} failing, {not_run} not run, {passing} passing"
    sections = [f"## {heading}\n\n" + "\n".join(items) for heading, items in groups.items() if items]
    return "\n\n".join([title, *sections]) + "\n"


def _items(outcome: Result | BisectError) -> Iterator[tuple[str, str]]:
    """A model is listed once under each way in which it fails."""
    if isinstance(outcome, BisectError):
        yield _NOT_RUN, f": {_message(str(outcome))}"
        return
    setup = f" in {outcome.precision} {wording.where(outcome)}"
    setup += ", stopped early: " if outcome.stopped else ": "
    by_heading = grouped(outcome.faults, lambda finding: _heading(outcome, finding))
    for heading, (first, *others) in by_heading.items():
        more = f"; {count(len(others), 'more finding')} of this class" if others else ""
        yield heading, setup + _describe(outcome, first) + more
    if outcome.verdict == "healthy":
        worst = max((output.error for output in outcome.outputs), default=0)
        yield _PASSING, f"{setup}relative error {number(worst, 2)}"
    elif not outcome.faults:
        yield _NOT_RUN, setup + (_message(outcome.fallback) if outcome.fallback else "no answer")


def _heading(result: Result, finding: Finding) -> str:
    # An overflow can leave the outputs finite, and a tracking issue sorts by what the outputs show.
    if finding.verdict == "precision" and not all(math.isfinite(output.error) for output in result.outputs):
        return _NOT_FINITE
    return _HEADING_OF_CAUSE.get(finding.cause, _TOLERANCE)


def _describe(result: Result, finding: Finding) -> str:
    """Leaves out the explanation, which holds the user's values."""
    reproducer = finding.reproducer
    node = reproducer.node if reproducer and reproducer.anonymized else finding.node
    parts = [
        wording.fault(finding) + (f" at {code_span(node)} ({code_span(finding.op_type)})" if node else "")
    ]
    parts += wording.qualifiers(result, finding)
    if reproducer:
        parts.append(f"reproducer of {count(len(finding.nodes), 'node')}")
        parts.append(wording.verification(finding, reproducer))
        if reproducer.references_agree is False:
            parts.append("onnx's reference evaluator disagrees with onnxruntime")
        if reproducer.message:
            parts.append(_message(reproducer.message))
    return ", ".join(parts)


def _message(message: str) -> str:
    line = " ".join(scrubbed(message).split())
    return code_span(line if len(line) <= _LONGEST_MESSAGE else line[:_LONGEST_MESSAGE] + "...")
