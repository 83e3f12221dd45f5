"""Makes a model with random nodes comparable, by giving every run the same draws."""

from dataclasses import replace

from bisect_trt.diagnose.subject import Subject
from bisect_trt.graph.cut import ancestors, part
from bisect_trt.graph.ops import is_random


def with_fixed_draws(whole: Subject) -> Subject:
    """The model without its random nodes. What they gave in the reference is fed as inputs."""
    graph = whole.graph
    random = [node for node in graph.nodes if is_random(node, graph)]
    drawn = {name for node in random for name in node.writes}
    # What a random node makes of these cannot be compared, so they are themselves.
    operands = [name for node in random if not node.op.endswith("Like") for name in node.reads]
    outputs = [name for name in graph.outputs if name not in drawn]
    outputs += (name for name in operands if name in graph.producer and name not in drawn | whole.static)
    nodes = ancestors(graph, outputs, stop=drawn)
    fixed = part(graph, nodes, outputs)
    if not (random and nodes) or any(graph.type_of(name).container for name in (*drawn, *outputs)):
        return whole
    fixed = replace(
        fixed, inputs=tuple(dict.fromkeys((*graph.inputs, *fixed.inputs))), declared=graph.declared
    )
    subject = Subject.of(fixed, whole.reference.fetch(fixed.inputs) | whole.feeds, whole.target)
    whole.reference.release()
    return replace(subject, with_random_nodes=whole)
