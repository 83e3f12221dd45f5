"""What is said of a torch module that went to a compiler, and not through ONNX."""

from collections.abc import Iterator
from dataclasses import replace

from bisect_trt.graph.convert import to_graph
from bisect_trt.graph.keywords import as_arguments, keywords_for
from bisect_trt.graph.model import Graph
from bisect_trt.graph.weights import WeightReader
from bisect_trt.report import layout
from bisect_trt.result import Cure, Finding, Result
from bisect_trt.text import some


def through_onnx(result: Result, finding: Finding) -> str:
    """Empty where the question does not arise."""
    if finding.through_onnx:
        return (
            "Exported to ONNX, the reproducer goes wrong in the same TensorRT too, so the bug is TensorRT's."
        )
    if finding.through_onnx is False:
        return (
            "Exported to ONNX, the reproducer is right in the same TensorRT. "
            "That points to Torch-TensorRT's converters, or to a form of network that only they make."
        )
    is_open = result.runtime.gpu and result.settings.compilation and finding.verified
    if is_open and finding.verdict != "precision":
        return "The reproducer could not be compared through ONNX, so the bug may be TensorRT's own."
    return ""


def left_to_torch(result: Result, cure: Cure, most: int) -> str:
    """The change, as in "leave aten.cumsum.default to PyTorch". Empty where the cure has none such."""
    own, cured = result.settings.compilation, cure.settings and cure.settings.compilation
    added = (
        [name for name in cured.torch_executed_ops if name not in own.torch_executed_ops]
        if own and cured
        else []
    )
    return f"leave {some(added, most)} to PyTorch" if added else ""


def cure_file(result: Result) -> str:
    """The name of the file that holds the cure, for any model. Empty where none does."""
    if result.settings.compilation:
        return layout.FIXED_SCRIPT if _changes_module(result) else ""
    return layout.FIXED_FILE if result.cure else ""


def cure_lines(result: Result, cure: Cure, most: int) -> Iterator[tuple[str, str]]:
    """What to pass and what to edit, each with its label."""
    if arguments := cure_arguments(result, cure):
        yield "Arguments", arguments
    if _changes_module(result):
        yield from (("In fp32", line) for line in cure.sources[:most])


def next_step(result: Result) -> str:
    """Empty where the usual advice holds."""
    if result.verdict == "untested" and result.partition and not result.partition.engines:
        return "Give the compile option min_block_size=1, so that TensorRT gets the module."
    if not (result.settings.compilation and result.cure and result.verdict == "precision"):
        return ""
    if _changes_module(result):
        return "Compute those lines in fp32, as fixed.py does. There is no compiler bug to report."
    return "Compile with those arguments. There is no compiler bug to report."


def cure_arguments(result: Result, cure: Cure) -> str:
    """The compiler's keywords that the cure adds or changes."""
    if not (compilation := result.settings.compilation):
        return ""
    graph = to_graph(cure.model, WeightReader(None))
    own = keywords_for(replace(result.settings, compilation=replace(compilation, calls=0)), graph)
    return as_arguments(
        {key: value for key, value in _keywords(result, cure, graph).items() if own.get(key) != value}
    )


def cured_graph(result: Result) -> tuple[Graph, str] | None:
    """With the compiler's arguments. None unless the cure changes the module itself."""
    cure = result.cure
    if not (cure and _changes_module(result)):
        return None
    graph = to_graph(cure.model, WeightReader(None))
    return graph, as_arguments(_keywords(result, cure, graph))


def _changes_module(result: Result) -> bool:
    cure, settings = result.cure, result.settings
    return bool(
        settings.compilation
        and cure
        and (cure.mark_outputs or (cure.keep_fp32 and settings.typing != "weak"))
    )


def _keywords(result: Result, cure: Cure, graph: Graph) -> dict[str, str]:
    settings = cure.settings or result.settings
    assert settings.compilation
    return keywords_for(
        replace(settings, compilation=replace(settings.compilation, calls=0)), graph, cure.keep_fp32
    )
