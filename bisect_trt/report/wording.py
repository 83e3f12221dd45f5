"""The words for verdicts, findings and reproducers, so that every report says the same."""

import math
import re
from collections.abc import Iterator, Mapping

from bisect_trt.report import quantizers
from bisect_trt.report.shell import command_line
from bisect_trt.result import (
    Cause,
    Enclosure,
    Finding,
    Latencies,
    Mismatch,
    Reproducer,
    Result,
    Score,
    Verdict,
)
from bisect_trt.settings import TENSORRTS, TORCH_TENSORRT, Profile
from bisect_trt.text import brackets, count, number, some, told_apart

VERDICTS: dict[Verdict, str] = {
    "healthy": "Healthy",
    "precision": "Precision fault",
    "miscompile": "Miscompile",
    "build_failure": "Build failure",
    "crash": "Crash",
    "hang": "Hang",
    "integration": "Integration fault",
    "untested": "Untested",
}
_CAUSES: dict[Cause, str] = {
    "inf_or_nan": "inf or NaN",
    "wrong_values": "wrong values",
    "wrong_shape": "wrong shape",
    "wrong_type": "wrong type",
}
_MEANINGS: dict[Verdict, str] = {
    "healthy": "The difference from fp32 is ordinary rounding.",
    "precision": "{precision} cannot hold these values. Any correct engine could do this.",
    "miscompile": "The engine's result is wrong in a way that rounding does not explain.",
    "build_failure": "No engine could be built.",
    "crash": "The process died while it built or ran the engine.",
    "hang": "The engine did not finish building or running in time.",
    "integration": "The outputs are what a right engine gives when the code around it makes a mistake.",
    "untested": "No fault was found, but that does not show that the engine is right.",
}
RUNTIMES = {name: product.title for name, product in TENSORRTS.items()} | {TORCH_TENSORRT: "Torch-TensorRT"}
_METRICS = {"psnr": "PSNR in dB", "relative": "relative error over all"}
# A bound tighter than this would fail on the next build.
_LEAST_LOSS = 1e-4
# A decoder has dozens, whose shapes follow from the first few.
_MOST_INPUTS = 2
# Latencies this close are the same, and from this ratio on people count in times.
_SAME_SPEED, _TIMES = 0.005, 1.5
_SEEN = {
    "marked": "Seen only with tensors marked as outputs. Your engine may have it too, within rounding.",
    "unmarked": "Marking tensors as outputs hides it, which points to a fusion.",
}
_SEEN_IN_SAVED = {"marked": "This tensor is wrong, but no output that was saved shows it."}


def tone(verdict: Verdict) -> str:
    return {"healthy": "good", "precision": "warn", "untested": "unknown"}.get(verdict, "bad")


def where(result: Result) -> str:
    if result.backend == "emulator":
        return "(emulator only: TensorRT was not run)"
    if result.backend == "observed":
        if result.saved_engine:
            return f"(the saved engine {result.saved_engine})"
        return "(saved tensors)" if result.rebuild else "(saved tensors: no engine was run)"
    engine = f"on {RUNTIMES.get(result.backend, result.backend)} {result.runtime.version}".strip()
    return f"{engine} (no GPU: built, not run)" if result.fallback else engine


def headline(result: Result) -> str:
    return f"{VERDICTS[result.verdict]}: {result.name} in {result.precision} {where(result)}"


def meaning(result: Result) -> str:
    if result.verdict == "precision" and result.findings[0].cause == "accumulation":
        return f"Rounding in {result.precision} adds up to too much. Any correct engine could do this."
    if result.faults and all(finding.cause == "unsupported" for finding in result.faults):
        return "No engine could be built, because of a known limit of TensorRT."
    return quantizers.meaning(result) or _MEANINGS[result.verdict].format(precision=result.precision)


def cause(finding: Finding) -> str:
    return _CAUSES.get(finding.cause, finding.cause.replace("_", " "))


def fault(finding: Finding) -> str:
    """As in "Precision fault (overflow)", or "Crash"."""
    verdict = VERDICTS[finding.verdict]
    return verdict if finding.cause == finding.verdict else f"{verdict} ({cause(finding)})"


def place(finding: Finding) -> str:
    return f"{finding.node} ({finding.op_type})" if finding.node else finding.tensor or "no single node"


def enclosure(around: Enclosure) -> str:
    holder = f"{around.op_type} {around.node}"
    if around.branch:
        return f"in the {around.branch.removesuffix('_branch')} branch of {holder}"
    return f"in {holder}" + ("" if around.iteration is None else f" at iteration {around.iteration}")


def is_located(result: Result, finding: Finding) -> bool:
    """From saved outputs alone, a miscompile is put down to the node that writes the wrong one."""
    if result.backend != "observed" or finding.verdict == "precision" or not finding.node:
        return True
    return any(row.name == finding.tensor and row.replay_excess is not None for row in result.tensors)


def qualifiers(result: Result, finding: Finding) -> Iterator[str]:
    if not is_located(result, finding):
        yield "or before it"
    if finding.repeats:
        yield count(len(finding.repeats), "repeat")
    if finding.harmless:
        yield "which does not affect your engine"
    elif finding.seen == "marked":
        yield "not in the outputs" if result.backend == "observed" else "only with tensors marked"


def visibility(result: Result, finding: Finding) -> str:
    if finding.harmless:
        return "Only with tensors marked as outputs. The engine as you build it is shown not to have it."
    if finding.reproducer and finding.reproducer.condition and not finding.intermittent:
        return f"Only {finding.reproducer.condition}. The engine's other executions are right."
    return (_SEEN_IN_SAVED if result.backend == "observed" else _SEEN).get(finding.seen, "")


def wrong_values(mismatch: Mismatch) -> str:
    # A 16-bit output is compared with fp32 values, so types that differ need not be the fault.
    differs = (mismatch.dtype, mismatch.shape) != (mismatch.actual_dtype, mismatch.actual_shape)
    if differs and not mismatch.elements:
        expected = f"{mismatch.dtype}{brackets(mismatch.shape)}"
        actual = f"{mismatch.actual_dtype}{brackets(mismatch.actual_shape)}"
        return f"{mismatch.tensor}: expected {expected}, got {actual}."
    share = f"{mismatch.wrong_elements:,} of {count(math.prod(mismatch.shape), 'element')} wrong"
    share += f", in {mismatch.part}" if mismatch.part else ""
    if not mismatch.elements:
        return f"{mismatch.tensor}: {share}."
    worst = mismatch.elements[0]
    expected, actual = told_apart(worst.expected, worst.actual)
    index = brackets(worst.index).replace(" ", "") if worst.index else ""
    return f"{mismatch.tensor}{index}: expected {expected}, got {actual} ({share})."


def shapes(by_input: Mapping[str, tuple[int, ...]]) -> str:
    return some([f"{name}:{_sizes(shape)}" for name, shape in by_input.items()], _MOST_INPUTS)


def ranges(profile: Profile) -> str:
    """As in "x from 1x3 to 8x3 (opt 4x3)"."""
    spans = [f"{r.input} from {_sizes(r.min)} to {_sizes(r.max)} (opt {_sizes(r.opt)})" for r in profile]
    return some(spans, _MOST_INPUTS)


def _sizes(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def score(found: Score) -> str:
    """As in "top-1 agreement 95%, which misses 99%"."""
    top = re.fullmatch(r"top(\d+|k)", found.metric)
    is_share = bool(top) or found.metric == "agreement"

    def figure(value: float) -> str:
        return f"{number(100 * value, 4)}%" if is_share else number(value, 5)

    name = f"top-{top[1]} agreement" if top else _METRICS.get(found.metric, found.metric)
    bound = (
        "" if found.bound is None else f", which {'meets' if found.met else 'misses'} {figure(found.bound)}"
    )
    return f"{name} {figure(found.value)}{bound}"


def metric_flag(output: str, found: Score) -> str:
    """With a bound that leaves room for twice the loss that was seen."""
    is_error = found.metric == "relative"
    loss = float(f"{max(2 * (found.value if is_error else 1 - found.value), _LEAST_LOSS):.1g}")
    return command_line(["--metric", f"{output}={found.metric}:{loss if is_error else max(1 - loss, 0):.6g}"])


def speed(latencies: Latencies, precision: str) -> str:
    """As in "3% slower than fp16, 2.1 times as fast as fp32"."""

    def beside(other: float, name: str) -> str:
        ratio = latencies.cured / other
        if abs(ratio - 1) < _SAME_SPEED or Latencies.are_close(latencies.cured, other):
            return f"about as fast as {name}"
        if ratio > 1:
            return f"{ratio - 1:.0%} slower than {name}"
        return (
            f"{1 / ratio - 1:.0%} faster than {name}"
            if ratio > 1 / _TIMES
            else f"{1 / ratio:.1f} times as fast as {name}"
        )

    parts = [
        beside(latencies.uncured, precision),
        *([beside(latencies.fp32, "fp32")] if latencies.fp32 else []),
    ]
    return f"The cured engine takes {number(1000 * latencies.cured)} ms: {', '.join(parts)}."


def verification(finding: Finding, reproducer: Reproducer) -> str:
    rate = f"the fault showed in {reproducer.failures} of {count(reproducer.runs, 'fresh run')}"
    if not finding.verified:
        return f"NOT verified: {rate if reproducer.runs else 'it was not run in a fresh process'}"
    return (
        "verified in a fresh process" if reproducer.failures == reproducer.runs else f"intermittent: {rate}"
    )
