"""Results that ONNX leaves open. An emulation varies them, so that no engine is blamed for its choice."""

from dataclasses import replace
from functools import partial

import numpy as np

from bisect_trt.backends.reference import Program, ReferenceFailure
from bisect_trt.case.case import Case
from bisect_trt.case.criterion import Criterion
from bisect_trt.graph.additions import Additions
from bisect_trt.graph.cast import widen
from bisect_trt.graph.model import FLOAT, Body, Graph, Node

# A byte that is drawn at random can be the reference's by chance, but hardly twice.
_DRAWS = 2


def without_open_results(case: Case, criterion: Criterion) -> Criterion:
    """The criterion, less the elements of the outputs that such a result bears on."""
    wide = widen(case.graph)
    varied = with_open_results_varied(wide)
    if len(varied.types) == len(wide.types):
        return criterion
    program, expected = Program(varied, list(criterion.expected)), case.expected
    try:
        runs = [program.run(case.feeds) for _ in range(_DRAWS)]
    except ReferenceFailure:
        return criterion
    open_elements = {
        name: np.any([run[name] != expected[name] for run in runs], axis=0)
        & (expected[name] == expected[name])
        for name in criterion.expected
        if all(run[name].shape == expected[name].shape for run in runs)
    }
    return replace(criterion, open_elements=open_elements)


def with_open_results_varied(emulation: Graph) -> Graph:
    additions = Additions(emulation, "varied")
    constant = additions.constant

    def varied(nodes: tuple[Node, ...]) -> tuple[Node, ...]:
        done: list[Node] = []
        add = partial(additions.append, done)

        def cast_anything_out_of_range(node: Node) -> None:
            value, span = node.inputs[0], np.iinfo(emulation.types[node.writes[0]].numpy)
            fits = add(
                "And",
                add("Greater", value, constant(span.min - 1)),
                add("Less", value, constant(span.max + 1)),
            )
            other = add("RandomUniformLike", value, low=float(span.min), high=float(span.max))
            done.append(replace(node, inputs=(add("Where", fits, value, other),)))

        def scatter_in_both_orders(node: Node, rank: int) -> None:
            axes = range(rank - 1) if node.op == "ScatterND" else [node.attribute("axis", 0)]
            slicing = [constant([end] * len(axes), np.int64) for end in (-1, np.iinfo(np.int64).min)]
            slicing += (constant(list(axes), np.int64), slicing[0])
            data, *writes = node.inputs
            backwards = replace(node, inputs=(data, *(add("Slice", name, *slicing) for name in writes)))
            if emulation.dtype(node.writes[0]) != FLOAT:
                done.append(backwards)
                return
            # With more than two writers it could be a third value, so the element is not judged at all.
            last, first = additions.new_name(), additions.new_name()
            done.extend((replace(node, outputs=(last,)), replace(backwards, name=first, outputs=(first,))))
            add("Where", add("Equal", last, first), last, constant(np.nan), result=node.writes[0])

        for node in nodes:
            rank = len(emulation.type_of(node.inputs[1]).shape or ()) if len(node.inputs) == 3 else 0
            if _is_cast_to_integer(emulation, node):
                cast_anything_out_of_range(node)
            elif _may_write_twice(node, rank):
                scatter_in_both_orders(node, rank)
            else:
                done.append(
                    node.with_bodies(lambda body: Body(varied(body.nodes), body.inputs, body.outputs))
                )
        return tuple(done)

    return additions.graph_of(varied(emulation.nodes))


def _is_cast_to_integer(graph: Graph, node: Node) -> bool:
    """A CPU makes the lowest integer of an inf, a NaN or a value that does not fit, and a GPU the nearest."""
    is_from_float = node.op in ("Cast", "CastLike") and graph.dtype(node.inputs[0]) == FLOAT
    return (
        is_from_float and bool(graph.dtype(node.writes[0])) and graph.types[node.writes[0]].numpy.kind in "iu"
    )


def _may_write_twice(node: Node, rank_of_indices: int) -> bool:
    """Where two updates have one index, any of them may be the one that stays."""
    has_several = node.op == "ScatterElements" or (node.op == "ScatterND" and rank_of_indices > 1)
    return has_several and node.attribute("reduction", b"none") == b"none"
