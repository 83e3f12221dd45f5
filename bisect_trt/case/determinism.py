"""Copies of a model whose outputs can be compared, though it draws at random or has near ties."""

from collections.abc import Collection
from dataclasses import replace

from bisect_trt.case.case import Case
from bisect_trt.case.choices import is_tie
from bisect_trt.graph.cut import ancestors, part
from bisect_trt.graph.model import FLOAT_TYPES, Graph, Node, unused_name
from bisect_trt.graph.ops import is_random
from bisect_trt.tensors.spec import Tensors


def with_fixed_draws(case: Case) -> Case:
    """The case without its random nodes. What they gave in the reference is fed as inputs."""
    graph = case.graph
    nodes = [node for node in graph.nodes if is_random(node, graph)]
    fed = {name for node in nodes for name in node.writes}
    if not fed or any(graph.type_of(name).container for name in fed):
        return case
    # What is made of these operands cannot be compared, so they are themselves.
    operands = _float_operands(case, [node for node in nodes if not node.op.endswith("Like")])
    outputs = [name for name in (*graph.outputs, *operands) if name not in fed]
    rest = part(graph, ancestors(graph, outputs, stop=fed), outputs)
    if not rest.nodes:
        return case
    values = case.reference.fetch(rest.inputs)
    fixed = _fed(case, rest, values).with_profile(case.extents.profile_for(values | case.feeds))
    case.reference.release()
    return replace(fixed, draws=tuple(node.name for node in nodes))


def with_fixed_choices(case: Case, outputs: Collection[str]) -> Case:
    """Each choice that leads to `outputs` is made and returned, but later nodes read the reference's.

    That keeps two things apart: how many choices rounding changes, and what it does to all else.
    """
    graph = case.graph
    ties = [node for node in ancestors(graph, outputs) if is_tie(case, node)]
    if not ties:
        return case
    made = [name for node in ties for name in node.writes]
    copies = {name: unused_name(f"{name}_in_fp32", graph.types) for name in made if name in graph.consumers}
    types = {**graph.types, **{copy: graph.types[name] for name, copy in copies.items()}}
    nodes = [node.reading(copies) for node in graph.nodes]
    split = part(replace(graph, types=types), nodes, (*graph.outputs, *made, *_float_operands(case, ties)))
    chosen = {copies[name]: array for name, array in case.reference.fetch(copies).items()}
    marked = case.marked.union(split.outputs).difference(graph.outputs)
    return replace(
        _fed(case, split, chosen), draws=case.draws, ties=tuple(node.name for node in ties), marked=marked
    )


def _float_operands(case: Case, nodes: list[Node]) -> list[str]:
    graph = case.graph
    computed = graph.producer.keys() - case.static
    return [
        name for node in nodes for name in node.reads if name in computed and graph.dtype(name) in FLOAT_TYPES
    ]


def _fed(case: Case, graph: Graph, values: Tensors) -> Case:
    inputs = tuple(dict.fromkeys((*case.graph.inputs, *graph.inputs)))
    graph = replace(graph, inputs=inputs, declared=case.graph.declared)
    return replace(Case.of(graph, values | case.feeds, case.with_profile(()).target), whole=case.as_given)
