"""What a result says of opaque nodes, and of what could not be judged because of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from bisect_trt.case.case import Case
from bisect_trt.case.prepare import Opaque, Workload
from bisect_trt.cure import fixed_model
from bisect_trt.graph.formats import FP32
from bisect_trt.graph.model import FLOAT, Graph
from bisect_trt.graph.ops import QUANTIZERS
from bisect_trt.graph.rewrites import rewritten
from bisect_trt.remedies import Remedy
from bisect_trt.result import Cure, Finding
from bisect_trt.text import few_names, some

_MOST_NAMED = 3


def refusals(opaque: Opaque) -> Iterator[Finding]:
    """TensorRT's builder has no code for the node either, so the model cannot be built as it is."""
    for name, failure in opaque.failures.items():
        if failure.is_from_builder or failure.verdict != "build_failure":
            node, reason = opaque.model.graph.node(name), failure.first_line
            yield Finding(failure.verdict, failure.verdict, name, node.op, node.writes[0], name, reason)
            return


def with_the_whole_model(cure: Cure, workload: Workload, case: Case) -> Cure:
    """The nodes that were cut out go back as they were."""
    if not (opaque := workload.opaque) or not opaque.dropped:
        return cure
    whole = replace(workload, model=opaque.model)
    graph, target = whole.plan(workload.samples[0], workload.options.precision, case.target.is_weak)
    target = replace(target, pinned={**target.pinned, **dict.fromkeys(opaque.dropped, "it was not judged")})
    feeds = {name: case.feeds[name] for name in graph.inputs}
    uncut = Case(rewritten(graph, cure.rewritten), feeds, target, case.reference)
    return replace(cure, model=fixed_model(replace(Remedy.of(cure), rewrite=())(uncut), opaque.model))


def opaque_notes(opaque: Opaque, has_cure: bool) -> Iterator[str]:
    graph = opaque.model.graph
    if opaque.by_reference:
        yield f"The reference model gave the true results of {_named(graph, opaque.by_reference)}."
    if opaque.by_engine:
        yield (
            f"The same engine in fp32 gave the true results of {_named(graph, opaque.by_engine)}, so a fault "
            "that fp32 has too would not show. A --reference in standard operators would show it."
        )
    if opaque.unjudged:
        reasons = (each.first_line for each in opaque.failures.values())
        why = next((f" The engine says: {reason}" for reason in reasons), "")
        yield (
            f"Not judged: {_named(graph, opaque.unjudged)}, which onnxruntime cannot run. Pass its "
            f"library with --plugin on a GPU, or a --reference in standard operators.{why}"
        )
    if opaque.lost_outputs:
        cure = " The cure was checked up to there." * has_cure
        yield f"So these outputs were not judged either: {few_names(opaque.lost_outputs)}.{cure}"


def other_domain_notes(case: Case) -> Iterator[str]:
    typed = case.typed
    names = [
        node.name
        for node in typed.at_any_depth.values()
        if (node.domain or node.oracle)
        and node.op not in QUANTIZERS
        and FLOAT in map(typed.dtype, node.reads)
    ]
    if names and case.target.format is not FP32 and not case.target.is_typed:
        yield f"These operators are not ONNX's own, and stayed in fp32: {_named(typed, names)}."


def _named(graph: Graph, names: Sequence[str]) -> str:
    return some([f"{name} ({graph.node(name).op})" for name in names], _MOST_NAMED)
