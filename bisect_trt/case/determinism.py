"""Makes a model deterministic, so that its outputs can be compared: random draws, and near ties."""

from collections.abc import Sequence
from dataclasses import replace

from bisect_trt.case.case import Case
from bisect_trt.case.ties import is_tie
from bisect_trt.graph.cut import ancestors, part
from bisect_trt.graph.model import FLOAT_TYPES, Node
from bisect_trt.graph.ops import is_random


def with_fixed_draws(case: Case) -> Case:
    return _fed_instead(case, [node for node in case.graph.nodes if is_random(node, case.graph)])


def with_fixed_ties(case: Case) -> Case:
    """For a model in which a near tie decides a shape, as a detector's threshold does."""
    return _fed_instead(case, [node for node in case.graph.nodes if is_tie(case, node)])


def _fed_instead(case: Case, nodes: Sequence[Node]) -> Case:
    """The case without these nodes. What they gave in the reference is fed as inputs."""
    if not nodes:
        return case
    graph = case.graph
    fed = {name for node in nodes for name in node.writes}
    # What is made of these operands cannot be compared, so they are themselves.
    operands = (name for node in nodes if not node.op.endswith("Like") for name in node.reads)
    computed = graph.producer.keys() - case.static
    outputs = [
        *graph.outputs,
        *(name for name in operands if name in computed and graph.dtype(name) in FLOAT_TYPES),
    ]
    outputs = [name for name in outputs if name not in fed]
    rest = part(graph, ancestors(graph, outputs, stop=fed), outputs)
    if not rest.nodes or any(graph.type_of(name).container for name in fed):
        return case
    rest = replace(rest, inputs=tuple(dict.fromkeys((*graph.inputs, *rest.inputs))), declared=graph.declared)
    fixed = Case.of(rest, case.reference.fetch(rest.inputs) | case.feeds, case.target)
    case.reference.release()
    return replace(fixed, whole=case.as_given, fed=(*case.fed, *(node.name for node in nodes)))
