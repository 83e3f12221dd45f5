"""Writes issue.md. It reads nothing of a finding that is in the user's own names or numbers."""

import copy
import math
import platform
import re

import onnx

from bisect_trt.messages import scrubbed
from bisect_trt.report import commands, layout, wording
from bisect_trt.report.templating import render_text
from bisect_trt.result import Cause, Finding, Mismatch, Reproducer, Result
from bisect_trt.settings import Runtime
from bisect_trt.text import brackets, code_block, code_span, printable

SYMPTOMS: dict[Cause, str] = {
    "overflow": "overflows",
    "underflow": "underflows",
    "rounding": "loses its value to rounding",
    "cancellation": "loses its value to cancellation",
    "quantization": "loses too much to quantization",
    "accumulation": "adds to an error that builds up",
    "wrong_values": "gives wrong values",
    "inf_or_nan": "gives inf or NaN",
    "wrong_shape": "gives the wrong shape",
    "wrong_type": "gives the wrong type",
    "build_failure": "fails to build",
    "crash": "crashes",
    "hang": "hangs",
}
_ENGINES = {**wording.RUNTIMES, "emulator": "bisect-trt's emulator"}
_OUTCOMES = {True: "fails", False: "passes", None: "gave no answer"}
_MAX_SHOWN_ELEMENTS = 64
# Three such blocks still fit the 65,536 characters of a GitHub issue.
_MAX_BLOCK_CHARACTERS = 16_000


def issue_text(result: Result, finding: Finding, reproducer: Reproducer, zipped: bool) -> str:
    # With no GPU, TensorRT only built.
    is_emulated = result.fallback and finding.verdict != "build_failure"
    runtime = Runtime("emulator") if is_emulated else result.runtime
    # A custom backend's name is the user's own.
    engine = _ENGINES.get(runtime.name, "a custom backend")
    return render_text(
        layout.ISSUE_FILE,
        verdict=finding.verdict,
        op_type=finding.op_type,
        symptom=SYMPTOMS[finding.cause],
        verified=finding.verified and reproducer.failures > 0,
        reproducer=reproducer,
        runtime=runtime,
        engine=f"{engine} {runtime.version}".strip() if runtime.is_tensorrt else engine,
        rtx=commands.is_rtx(result),
        precision=result.precision,
        settings=result.settings,
        plugins=commands.plugin_files(result.settings),
        profile=_profile_text(reproducer),
        versions=_versions(runtime, finding) if finding.other_runs else [],
        cured=result.cure is not None,
        zipped=zipped,
        system=system_name(),
        machine=platform.machine(),
        python=platform.python_version(),
        graph=shortened(_graph_text(reproducer.model)),
        values=values_text(reproducer, reproducer.mismatch) if reproducer.mismatch else None,
        message=shortened(scrubbed(reproducer.message or "")),
        polygraphy=commands.polygraphy_command(result, reproducer),
        trtexec=commands.trtexec_command(result, reproducer),
        trtexec_checks=commands.trtexec_checks(result, reproducer),
        block=code_block,
        code=code_span,
        prose=prose,
    )


def _graph_text(model: onnx.ModelProto) -> str:
    outline = copy.deepcopy(model)
    graph = outline.graph
    constants = [attribute.t for node in graph.node for attribute in node.attribute]
    for tensor in *graph.initializer, *constants:
        if math.prod(tensor.dims) > _MAX_SHOWN_ELEMENTS:
            tensor.CopyFrom(onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type))
    return onnx.printer.to_text(outline)


def values_text(reproducer: Reproducer, mismatch: Mismatch) -> str:
    name, expected = repr(mismatch.tensor), f"{mismatch.dtype} {list(mismatch.shape)}"
    if not mismatch.elements:
        return f"{name}: expected {expected}, actual {mismatch.actual_dtype} {list(mismatch.actual_shape)}"
    head = f"{name}, {expected}: {mismatch.wrong_elements} of {math.prod(mismatch.shape)} elements are wrong"
    if tolerance := reproducer.tolerances.get(mismatch.tensor):
        head += f" (atol {tolerance.atol:g}, rtol {tolerance.rtol:g})"
    rows = [
        f"  at {list(e.index)}: expected {e.expected:.9g}, actual {e.actual:.9g}" for e in mismatch.elements
    ]
    return "\n".join([head, *rows])


def _profile_text(reproducer: Reproducer) -> str:
    return "\n".join(
        f"{each.input!r}: min {brackets(each.min)}, opt {brackets(each.opt)}, max {brackets(each.max)}, "
        f"run at {brackets(reproducer.inputs[each.input].shape)}"
        for each in reproducer.profile
    )


def _versions(runtime: Runtime, finding: Finding) -> list[tuple[str, str]]:
    """With no path of an interpreter, and no text of an error that may hold one."""
    is_own = runtime.is_tensorrt and finding.verified
    own = [(f"{_ENGINES[runtime.name]} {runtime.version}", _OUTCOMES[True])] if is_own else []
    others = [(run.runtime, _OUTCOMES[run.fails]) for run in finding.other_runs if run.runtime]
    return list(dict.fromkeys(own + others))


def system_name() -> str:
    """The distribution and not the kernel, whose release may carry the name of whoever built it."""
    try:
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        return f"{platform.system()} {platform.win32_ver()[0]}".strip()


def shortened(text: str) -> str:
    return text if len(text) <= _MAX_BLOCK_CHARACTERS else f"{text[:_MAX_BLOCK_CHARACTERS]}\n... (cut short)"


def prose(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&$~|#@]", r"\\\g<0>", printable(" ".join(text.split())))
