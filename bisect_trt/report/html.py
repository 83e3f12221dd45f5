"""report.html, one file that works offline, and the part of it that a notebook shows."""

import math
from itertools import groupby
from pathlib import Path

from markupsafe import Markup

from bisect_trt.report import layout, quantizers
from bisect_trt.report.bundle import is_to_file
from bisect_trt.report.charts import chart_data
from bisect_trt.report.commands import polygraphy_command, trtexec_checks, trtexec_command
from bisect_trt.report.compiled import cure_file
from bisect_trt.report.folder import finding_folder, has_zip
from bisect_trt.report.summary import PAGE, Fact, finding_facts, shown_mismatch, summarize
from bisect_trt.report.templating import render_html
from bisect_trt.result import Reproducer, Result, Shrink


def render_report(result: Result) -> str:
    # Where the engine gave no result, the emulator's errors would only mislead.
    has_errors = bool(result.tensors) and result.verdict not in ("build_failure", "crash", "hang")
    # The page lies in the result's folder, so its paths are relative.
    here = Path()
    files = _files(result)
    links = {str(path): path.as_posix() for paths in files for path in paths}
    return render_html(
        "report.html",
        result=result,
        has_errors=has_errors,
        summary=_summary(result, here, links),
        file_list=lambda index: render_html("files.html", paths=files[index]) if files[index] else "",
        facts_of=lambda index: _fact_list(list(finding_facts(result, index, here, PAGE)), links),
        commands_of=lambda reproducer: _fact_list(_commands(result, reproducer), links),
        shown_mismatch=shown_mismatch,
        shrinking=_shrinking,
        quantizers=quantizers,
        settings=_settings(result),
        data=chart_data(result),
    )


def render_summary(result: Result) -> str:
    """A fragment with no script, whose styles apply to itself alone."""
    return str(_summary(result, None, links={}))


def _summary(result: Result, folder: Path | None, links: dict[str, str]) -> Markup:
    facts = _fact_list(summarize(result, folder, PAGE), links)
    return render_html("summary.html", result=result, facts=facts)


def _fact_list(facts: list[Fact], links: dict[str, str]) -> Markup:
    """`links` gives the address for a fact whose code is the path of a file."""
    return render_html("facts.html", facts=facts, links=links)


def _files(result: Result) -> list[list[Path]]:
    """Those of each finding. The result's own files are listed with the first."""
    first, *further = [_finding_files(result, index) for index in range(len(result.findings))] or [[]]
    fixed = [Path(name)] if (name := cure_file(result)) else []
    return [[*fixed, *first, Path(layout.RESULT_FILE), Path(layout.TENSORS_FILE)], *further]


def _finding_files(result: Result, index: int) -> list[Path]:
    reproducer = result.findings[index].reproducer
    if not reproducer:
        return []
    upstream = [layout.ZIP_FILE, layout.ISSUE_FILE] if has_zip(result, index) else [layout.ISSUE_FILE]
    names = upstream if is_to_file(result.findings[index]) else []
    names += [layout.MODEL_FILE, layout.SCRIPT_FILE]
    names += [layout.INPUTS_FILE, layout.EXPECTED_FILE]
    names += [layout.raw_file("input", position) for position in range(len(reproducer.inputs))]
    if trtexec_checks(result, reproducer):
        names += [layout.raw_file("expected", position) for position in range(len(reproducer.expected))]
    if result.settings.compilation:
        names = [name for name in names if name in (layout.ZIP_FILE, layout.ISSUE_FILE, layout.SCRIPT_FILE)]
    return [finding_folder(result, index) / name for name in names]


def _commands(result: Result, reproducer: Reproducer) -> list[Fact]:
    if result.settings.compilation:
        return [Fact("Script", code="python repro.py")]
    commands = {
        "Script": "python repro.py",
        "Polygraphy": polygraphy_command(result, reproducer),
        "trtexec": trtexec_command(result, reproducer),
    }
    return [Fact(label, code=command) for label, command in commands.items() if command]


def _shrinking(result: Result, reproducer: Reproducer) -> list[tuple[Shrink, int]]:
    """The last of each run of like steps, and the width of its bar in percent, on a log scale."""
    steps = [Shrink("whole model", 0, result.node_count, 0)]
    steps += [list(run)[-1] for _, run in groupby(reproducer.history, key=lambda shrink: shrink.step)]
    most = max([1, *(shrink.nodes for shrink in steps)])
    return [(shrink, round(100 * math.log1p(shrink.nodes) / math.log1p(most))) for shrink in steps]


def _settings(result: Result) -> dict[str, object]:
    settings, runtime = result.settings, result.runtime
    longest_first = sorted(result.seconds.items(), key=lambda item: -item[1])
    rows = {
        "Backend": f"{runtime.name} {runtime.version}",
        "GPU": runtime.gpu,
        "Compute capability": runtime.compute_capability,
        "Driver": runtime.driver,
        "CUDA": runtime.cuda,
        "Precision": result.precision,
        "Typing": settings.typing,
        "Builder flag": settings.weak_precision,
        "TF32": "allowed" if settings.tf32 else "off",
        "Optimization level": settings.optimization_level,
        "Workspace (MiB)": settings.workspace_mib,
        "Plugins": ", ".join(settings.plugins),
        "Device": settings.device if runtime.is_tensorrt else None,
        "Nodes": result.node_count,
        "Input samples": result.samples,
        "Probes": result.probes,
        "Time": ", ".join(f"{step} {seconds:.1f} s" for step, seconds in longest_first),
    }
    return {label: value for label, value in rows.items() if value not in (None, "")}
