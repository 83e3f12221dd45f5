"""A result as a short list of labelled facts, for the terminal, the page and the notebook."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bisect_trt.report import compiled, layout, outside, quantizers, wording
from bisect_trt.report.bundle import is_to_file
from bisect_trt.report.commands import cure_commands, modelopt_option
from bisect_trt.report.folder import finding_folder, has_zip
from bisect_trt.report.limits import format_used, largest_first
from bisect_trt.report.next_step import next_step
from bisect_trt.result import Cure, Finding, Mismatch, OutputRow, Result, Score
from bisect_trt.text import count, number, sentence, some


@dataclass(frozen=True)
class Fact:
    label: str
    text: str = ""
    # A path or command, to be copied and so never wrapped.
    code: str = ""
    warning: bool = False


@dataclass(frozen=True)
class Room:
    """How much a medium can show."""

    names: int
    rows: int
    command: int | None


SCREEN = Room(names=1, rows=3, command=480)
PAGE = Room(names=3, rows=8, command=None)


def summarize(result: Result, folder: Path | None, room: Room) -> list[Fact]:
    """Paths start at `folder`. There are none if the result is not saved."""
    facts = list(_limits_of_run(result))
    if result.faults:
        facts += finding_facts(result, 0, folder, room)
        facts += _further_findings(result, room)
        facts += (
            Fact("Metric", text)
            for text in _metrics(result, {row.name: row.scores for row in result.outputs}, room)
        )
    else:
        facts += _outputs(result, room)
        facts += _headroom(result, room)
        facts += _harmless(result, folder)
    facts += (Fact("Quantizers", text) for text in quantizers.ranking(result, room.rows))
    if result.cure:
        facts += _cure(result, result.cure, folder, room)
    facts += [Fact("Note", note) for note in result.notes]
    advice, to_file = next_step(result)
    facts.append(
        Fact("Next", advice, "" if to_file is None else _file(result, to_file, folder, layout.ISSUE_FILE))
    )
    if not folder:
        facts.append(Fact("Files", "result.save(folder) writes the full report and all other files."))
    return facts


def finding_facts(result: Result, index: int, folder: Path | None, room: Room) -> Iterator[Fact]:
    finding = result.findings[index]
    if finding.node and wording.is_located(result, finding):
        yield Fact("Node", _whereabouts(finding))
    elif finding.node:
        yield Fact("Node", f"Not located. It is at or before {_whereabouts(finding)}.", warning=True)
    if finding.source:
        yield Fact("Source", code=finding.source)
    if finding.repeats:
        names = some(finding.repeats, room.names)
        yield Fact("Repeats", f"The same at {count(len(finding.repeats), 'other node')}: {names}")
    yield Fact("Cause", finding.explanation)
    if finding.fix:
        yield Fact("Fix", finding.fix)
    yield from _shapes(result, finding)
    if finding.mismatch:
        sample = f"Sample {finding.sample + 1} of {result.samples}, " if result.samples > 1 else ""
        yield Fact("Values", sample + wording.wrong_values(finding.mismatch))
    elif mismatch := shown_mismatch(finding):
        yield Fact("Values", f"In the reproducer, {wording.wrong_values(mismatch)}")
    if visibility := wording.visibility(result, finding):
        yield Fact("Seen", visibility, warning=finding.seen == "marked")
    if result.backend != "observed":
        yield from _reproducer(result, index, folder)


def shown_mismatch(finding: Finding) -> Mismatch | None:
    """That of the whole model, or else the reproducer's."""
    return finding.mismatch or (finding.reproducer.mismatch if finding.reproducer else None)


def _limits_of_run(result: Result) -> Iterator[Fact]:
    if result.fallback and result.runtime.is_tensorrt:
        yield Fact("No GPU", "TensorRT only built. Every number is the emulator's.", warning=True)
    elif result.fallback:
        yield Fact("Emulator", sentence(f"Used because {result.fallback}"), warning=True)
    if result.stopped:
        yield Fact("Stopped", "The run was stopped early. This is what it had found so far.", warning=True)
    if result.rebuild:
        yield Fact("Rebuild", outside.rebuild_text(result, result.rebuild))


def _shapes(result: Result, finding: Finding) -> Iterator[Fact]:
    if finding.shapes:
        yield Fact("Shapes", f"Seen at {wording.shapes(finding.shapes)}.")
    if finding.reproducer and finding.reproducer.profile:
        profile = wording.ranges(result.settings.profile or finding.reproducer.profile)
        yield Fact("Shapes", f"It needs axes that stay dynamic: {profile}.")


def _whereabouts(finding: Finding) -> str:
    parts = [wording.place(finding), *map(wording.enclosure, reversed(finding.within))]
    if finding.module and finding.module not in finding.node.replace("/", "."):
        parts.append(f"in module {finding.module}")
    if finding.layer:
        parts.append(f"in engine layer {finding.layer}")
    if finding.symptom and finding.symptom != finding.node:
        parts.append(f"its error grows large at {finding.symptom}")
    return ", ".join(parts)


def _reproducer(result: Result, index: int, folder: Path | None) -> Iterator[Fact]:
    finding = result.findings[index]
    reproducer = finding.reproducer
    if not reproducer:
        yield Fact("Reproducer", "None was made.")
        return
    size = f"{len(finding.nodes):,} of {count(result.node_count, 'node')}"
    text = f"{size}, {wording.verification(finding, reproducer)}."
    if not reproducer.minimal:
        text += " It may shrink further."
    name = layout.SCRIPT_FILE if result.settings.compilation else layout.MODEL_FILE
    path = _file(result, index, folder, name)
    yield Fact("Reproducer", text, path, warning=not finding.verified)
    if text := compiled.through_onnx(result, finding):
        yield Fact("Via ONNX", text)
    if reproducer.references_agree is False:
        text = "onnx's reference evaluator disagrees with onnxruntime here, so the engine may be right."
        yield Fact("Doubt", text, warning=True)
    for run in finding.other_runs:
        outcome = {True: "fails", False: "passes", None: f"gave no answer. {run.reason}"}[run.fails]
        yield Fact("Elsewhere", sentence(f"{run.runtime or run.python} {outcome}"))
    if is_to_file(finding) and not has_zip(result, index):
        yield Fact("No zip", "It holds your real values; --include-data allows them in the zip.")


def _further_findings(result: Result, room: Room) -> Iterator[Fact]:
    further = result.findings[1:]
    for finding in further[: room.rows]:
        parts = [
            f"{wording.fault(finding)} at {wording.place(finding)}",
            *wording.qualifiers(result, finding),
        ]
        if not finding.verified and result.backend != "observed":
            parts.append("not verified")
        yield Fact("Also", ", ".join(parts))
    yield from _overflow_line("Also", len(further) - room.rows, "more finding")


def _harmless(result: Result, folder: Path | None) -> Iterator[Fact]:
    for index, finding in enumerate(result.findings):
        bug = f"A bug at {wording.place(finding)} shows only with tensors marked as outputs"
        text = f"{bug}, and does not affect your engine. You can report it with its reproducer."
        yield Fact("Aside", text, _file(result, index, folder, layout.ISSUE_FILE))


def _metrics(result: Result, scores: Mapping[str, Sequence[Score]], room: Room) -> list[str]:
    """The user's own, those that are missed first."""
    own = [(name, score) for name, each in scores.items() for score in each if score.bound is not None]
    over = f" over {result.samples:,} samples" * (result.samples > 1)
    shown = sorted(own, key=lambda pair: pair[1].met)[: room.rows]
    return [f"{name}: {wording.score(score)}{over}" for name, score in shown]


def _outputs(result: Result, room: Room) -> Iterator[Fact]:
    # Only a key-value cache has no metric.
    ranked = sorted(result.outputs, key=lambda output: (not output.scores, -output.error))
    for output in ranked[: room.rows]:
        parts = [_output_error(result, output), *map(wording.score, output.scores)]
        if result.samples > 1:
            parts.append(f"sample {output.worst_sample + 1} of {result.samples} is the worst")
        yield Fact("Output", "; ".join(parts))
        if tolerance := output.tolerance:
            yield Fact("Output", f"Test it with atol={number(tolerance.atol)}, rtol={number(tolerance.rtol)}")
        elif output.scores and output.scores[0].bound is None:
            advice = wording.metric_flag(output.name, output.scores[0])
            yield Fact(
                "Output",
                "Any tolerance that it meets would pass nonsense too. Test it with a metric:",
                advice,
            )
    yield from _overflow_line("Output", len(ranked) - room.rows, "more output")


def _output_error(result: Result, output: OutputRow) -> str:
    loss = "quantization" if result.quantizers else "rounding"
    if result.backend == "emulator":
        return f"{output.name}: {loss} predicts a relative error of {number(output.predicted_error, 2)}"
    error, predicted = number(output.error, 2), number(output.predicted_error, 2)
    return f"{output.name}: relative error {error}; {loss} predicts {predicted}"


def _headroom(result: Result, room: Room) -> Iterator[Fact]:
    rows, limit = largest_first(result), format_used(result).largest
    if not rows:
        return
    end = f"{result.precision} ends at {number(limit)}."
    within = [row for row in rows if row.max_abs <= limit]
    if within and (largest := within[0]).max_abs < limit / 1e6:
        yield Fact("Range", f"{end} Nothing is near: {largest.name} is largest, at {number(largest.max_abs)}")
    else:
        yield Fact("Range", f"{end} Closest to overflow:")
        for row in within[:3]:
            share = row.max_abs / limit
            nearness = f" ({share:.0%} of the limit)" if share >= 0.01 else ""
            yield Fact("Range", f"{row.name} reaches {number(row.max_abs)}{nearness}")
    if beyond := [row.name for row in rows if row.max_abs > limit]:
        yield Fact("Range", f"Past it, with no harm seen in the outputs: {some(beyond, room.names)}")


def _cure(result: Result, cure: Cure, folder: Path | None, room: Room) -> Iterator[Fact]:
    changes = list(quantizers.changes(cure, room.rows))
    if cure.rewritten:
        changes.append(f"write {some(cure.rewritten, room.names)} in another way that means the same")
    if cure.keep_fp32:
        names = f" ({', '.join(cure.keep_fp32)})" if len(", ".join(cure.keep_fp32)) <= 40 else ""
        changes.append(f"keep {count(len(cure.keep_fp32), 'node')} in fp32{names}")
    if cure.mark_outputs:
        noun = "an output" if len(cure.mark_outputs) == 1 else "outputs"
        changes.append(f"mark {some(cure.mark_outputs, room.names)} as {noun}")
    if left := compiled.left_to_torch(result, cure, room.rows):
        changes.append(left)
    elif cure.settings and cure.settings.tf32 != result.settings.tf32:
        changes.append("turn TF32 off")
    elif cure.settings:
        changes.append(f"build at optimization level {cure.settings.optimization_level}")
    if cure.profile:
        opts = wording.shapes({each.input: each.opt for each in cure.profile})
        changes.append(f"build for the opt shapes {opts}")
    elif cure.profile is not None:
        changes.append("pin the dynamic axes, with one engine for each shape")
    change = " and ".join(changes)
    where = " on the emulator" if result.backend == "emulator" or result.fallback else ""
    proof = f"With that, the whole model ran{where} with a relative error of {number(cure.error, 2)}."
    yield Fact(
        "Cure",
        f"{change[:1].upper()}{change[1:]}. {proof}",
        str(folder / file) if folder and (file := compiled.cure_file(result)) else "",
    )
    yield from (Fact(label, code=code) for label, code in compiled.cure_lines(result, cure, room.rows))
    yield from (Fact("Cure", text) for text in _metrics(result, cure.scores, room))
    if cure.latencies:
        uncured = "before" if result.quantizers else result.precision
        yield Fact("Speed", wording.speed(cure.latencies, uncured))
    if (option := modelopt_option(result)) and len(option) <= (room.command or len(option)):
        yield Fact("ModelOpt", "Or quantize the float model again, with this added:", option)
    # TensorRT for RTX takes no plugin, and fixed.onnx still holds any that was not judged.
    can_be_built = not (result.settings.compilation or (result.unjudged and result.backend == "tensorrt-rtx"))
    commands = cure_commands(result, folder or Path()) if can_be_built else {}
    if room.command and sum(map(len, commands.values())) > room.command:
        yield Fact("Cure", f"The report lists the nodes, and the {' and '.join(commands)} commands.")
    elif commands:
        place = "the working folder" if folder and folder.parts else "the result folder"
        yield Fact("Cure", f"To apply it with NVIDIA's tools, run this in {place}:")
        yield from (Fact(label, code=command) for label, command in commands.items())


def _overflow_line(label: str, left_out: int, noun: str) -> Iterator[Fact]:
    if left_out > 0:
        yield Fact(label, f"{count(left_out, noun)} in the report")


def _file(result: Result, index: int, folder: Path | None, name: str) -> str:
    return str(folder / finding_folder(result, index) / name) if folder else ""
