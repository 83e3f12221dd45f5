"""Takes chance out of a model, so that its outputs can be compared: random draws, and near ties."""

from collections.abc import Sequence
from dataclasses import replace

from bisect_trt.diagnose.amplifiers import is_tie
from bisect_trt.diagnose.subject import Subject
from bisect_trt.graph.cut import ancestors, part
from bisect_trt.graph.model import FLOAT_TYPES, Node
from bisect_trt.graph.ops import is_random


def with_fixed_draws(subject: Subject) -> Subject:
    return _fed_instead(subject, [node for node in subject.graph.nodes if is_random(node, subject.graph)])


def with_fixed_ties(subject: Subject) -> Subject:
    """For a model in which a near tie decides a shape, as a detector's threshold does."""
    return _fed_instead(subject, [node for node in subject.graph.nodes if is_tie(subject, node)])


def _fed_instead(subject: Subject, chancy: Sequence[Node]) -> Subject:
    """The subject without these nodes. What they gave in the reference is fed as inputs."""
    if not chancy:
        return subject
    graph = subject.graph
    fed = {name for node in chancy for name in node.writes}
    # What is made of these operands cannot be compared, so they are themselves.
    operands = (name for node in chancy if not node.op.endswith("Like") for name in node.reads)
    computed = graph.producer.keys() - subject.static
    outputs = [
        *graph.outputs,
        *(name for name in operands if name in computed and graph.dtype(name) in FLOAT_TYPES),
    ]
    outputs = [name for name in outputs if name not in fed]
    rest = part(graph, ancestors(graph, outputs, stop=fed), outputs)
    if not rest.nodes or any(graph.type_of(name).container for name in fed):
        return subject
    rest = replace(rest, inputs=tuple(dict.fromkeys((*graph.inputs, *rest.inputs))), declared=graph.declared)
    fixed = Subject.of(rest, subject.reference.fetch(rest.inputs) | subject.feeds, subject.target)
    subject.reference.release()
    return replace(fixed, whole=subject.as_given, fed=(*subject.fed, *(node.name for node in chancy)))
