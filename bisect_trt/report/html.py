"""report.html, one file that works offline, and the part of it that a notebook shows."""

import math
from itertools import groupby
from pathlib import Path

from markupsafe import Markup

from bisect_trt.report.charts import chart_data
from bisect_trt.report.commands import polygraphy_command, trtexec_command
from bisect_trt.report.libraries import layout_library, plotting_library
from bisect_trt.report.summary import PAGE, Fact, finding_facts, shown_mismatch, summarize
from bisect_trt.report.templating import render_html
from bisect_trt.result import Reproducer, Result, Shrink


def render_report(result: Result) -> str:
    # Where the engine gave no result, the emulator's errors would only mislead.
    has_errors = bool(result.tensors) and result.verdict not in ("build_failure", "crash", "hang")
    has_charts = has_errors or any(map(shown_mismatch, result.findings))
    # The page lies in the result's folder, so its paths are relative.
    here = Path()
    return render_html(
        "report.html",
        result=result,
        has_errors=has_errors,
        summary=_summary(result, here),
        facts_of=lambda index: _fact_list(list(finding_facts(result, index, here, PAGE))),
        commands_of=lambda reproducer: _fact_list(_commands(result, reproducer)),
        shown_mismatch=shown_mismatch,
        shrinking=_shrinking,
        settings=_settings(result),
        data=chart_data(result),
        plotting_library=Markup(plotting_library() if has_charts else ""),
        layout_library=Markup(layout_library() if result.findings else ""),
    )


def render_summary(result: Result) -> str:
    """A fragment with no script, whose styles apply to itself alone."""
    return str(_summary(result, None))


def _summary(result: Result, folder: Path | None) -> Markup:
    return render_html("summary.html", result=result, facts=_fact_list(summarize(result, folder, PAGE)))


def _fact_list(facts: list[Fact]) -> Markup:
    return render_html("facts.html", facts=facts)


def _commands(result: Result, reproducer: Reproducer) -> list[Fact]:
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
