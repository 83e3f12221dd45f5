"""The one thing to do after reading a result."""

from bisect_trt.report import compiled, outside, wording
from bisect_trt.report.bundle import is_to_file
from bisect_trt.report.folder import has_zip
from bisect_trt.result import Result
from bisect_trt.settings import TORCH_TENSORRT
from bisect_trt.text import few_names


def next_step(result: Result) -> tuple[str, int | None]:
    """With the index of the finding whose issue.md is to be sent, if one is."""
    if advice := compiled.next_step(result):
        return advice, None
    if not result.faults:
        return _with_no_fault(result), None
    if change := outside.next_step(result):
        return change, None
    if result.backend == "observed":
        if all(wording.is_located(result, finding) for finding in result.findings):
            return "For a reproducer and a verified cure, run on the GPU, without saved tensors.", None
        return "To locate it, save every tensor, or run on the GPU, without saved tensors.", None
    for index, finding in enumerate(result.findings):
        if finding.verdict != "precision" and not finding.harmless and is_to_file(finding):
            return _upstream(result, index)
    return _with_no_engine_bug(result), None


def _with_no_fault(result: Result) -> str:
    if result.stopped:
        return "Run again and let it finish."
    if not result.outputs:
        remedy = "Save them too" if result.backend == "observed" else "Feed random values as inputs"
        return f"None of the model's outputs could be compared. {remedy}."
    if result.unjudged:
        return f"There is no verdict until these can be judged too: {few_names(result.unjudged)}."
    if result.backend == "emulator" or result.verdict == "untested":
        return "Run this on a machine with TensorRT and a GPU to test the engine."
    return "Nothing to fix. If a test fails, give it the tolerance or metric above."


def _with_no_engine_bug(result: Result) -> str:
    if not all(map(is_to_file, result.faults)):
        return "Change the model as the cause says. There is no engine bug to report."
    if not result.cure and result.findings[0].cause == "quantization":
        return "No cure was verified. Quantize again in a finer format, or with fewer nodes."
    if not result.cure:
        return "No cure was verified. Try a wider type, or --keep-fp32 for nodes near the fault."
    if result.backend == "emulator" or result.fallback:
        return "Confirm it on a GPU, then build your engine from fixed.onnx."
    if result.settings.typing == "weak":
        return "Build with these nodes pinned to fp32. There is no engine bug to report."
    return "Build your engine from fixed.onnx. There is no engine bug to report."


def _upstream(result: Result, index: int) -> tuple[str, int | None]:
    finding = result.findings[index]
    if not finding.reproducer or not finding.verified:
        advice = "Run again and let it finish" if result.stopped else "Run again on the GPU to confirm it"
        return f"{advice}: a report needs a verified reproducer.", None
    if finding.reproducer.references_agree is False:
        return "Check the operator's specification to see which side is right before you report it.", None
    if finding.is_plugin:
        to = "the author of that operator"
    elif result.backend == TORCH_TENSORRT:
        to = "github.com/pytorch/TensorRT"
    else:
        to = "NVIDIA" if result.runtime.is_tensorrt else "the runtime's maintainers"
    attach = ", and attach reproducer.zip" if has_zip(result, index) else ""
    return f"Send issue.md to {to}{attach}.", index
