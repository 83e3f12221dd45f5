"""The parts of an output that have a scale of their own, as a detector's scores have beside its boxes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto

from bisect_trt.backends.reference import Program, ReferenceFailure
from bisect_trt.case.case import Case
from bisect_trt.compare import as_numbers, extremes
from bisect_trt.graph.cut import parents, rings
from bisect_trt.graph.model import FLOAT_TYPES, Graph, Node, TensorType
from bisect_trt.graph.ops import REARRANGING, SQUASHING
from bisect_trt.grouping import grouped
from bisect_trt.tensors.spec import Array

# Scales that lie closer together than this are one scale.
_APART = 8
# Fewer values than this can all be small by chance.
_FEWEST_VALUES = 16
# In a shorter slice the size of the values says too little of its scale, unless a gap sets it apart.
_FEWEST_IN_A_SLICE = 4
# Training leaves channels that stand for 0. One is taken for that if it is under this size, and under this
# share of the largest.
_DEAD, _DEAD_SHARE = 1e-5, 1e-5
# Tracing takes 8 bytes for each element. A larger output is split only along its own axes.
_MOST_TRACED = 1 << 24


@dataclass(frozen=True, eq=False)
class Piece:
    """The elements of an output that one node computed."""

    node: Node
    # Their flat positions in the output, in that node's own shape where they are all there. None for all.
    places: Array | None
    # Its small values, such as low probabilities, stand for 0 and have no scale of their own.
    is_squashed: bool


@dataclass(frozen=True, eq=False)
class Part:
    # Flat positions in the output.
    places: Array
    origin: str

    def name(self, shape: tuple[int, ...]) -> str:
        """As in "columns 4 to 83"."""
        for axis, indices in enumerate(map(np.unique, np.unravel_index(self.places, shape))):
            is_slab = len(indices) * np.prod(shape) == self.places.size * shape[axis]
            if is_slab and len(indices) < shape[axis] and indices[-1] - indices[0] < len(indices):
                noun = {len(shape) - 1: "column", len(shape) - 2: "row"}.get(axis) or ("item", "channel")[
                    axis > 0
                ]
                span = f"s {indices[0]} to {indices[-1]}" if len(indices) > 1 else f" {indices[0]}"
                return noun + span + f" of axis {axis}" * (1 < axis < len(shape) - 2)
        return f"the {self.places.size:,} elements of one scale from {self.origin!r}"


def pieces_of(case: Case, output: str) -> list[Piece]:
    """Follows the output back through Concats, reshapes and the like, by running those on element numbers."""
    graph = case.graph
    if output not in graph.producer:
        return []
    whole = [Piece(graph.producer[output], None, _is_squashed(graph, graph.producer[output]))]
    moves, sources = _moves_into(case, output)
    sizes = [graph.type_of(name).size for name in sources]
    if not moves or max(sum(sizes), graph.type_of(output).size) > _MOST_TRACED:
        return whole
    starts = np.cumsum([0, *sizes])
    numbers = {
        name: np.arange(start, start + size).reshape(np.array(graph.types[name].shape, int))
        for name, start, size in zip(sources, starts, sizes, strict=False)
    }
    try:
        traced = _run_on_numbers(case, moves, numbers, output).reshape(-1)
    except ReferenceFailure:
        return whole
    pieces, order = [], np.argsort(traced, kind="stable")
    edges = np.searchsorted(traced[order], starts)
    for name, start, end in zip(sources, edges, edges[1:], strict=False):
        if name in graph.producer and end > start:
            places, node = order[start:end], graph.producer[name]
            is_whole = np.array_equal(traced[places], numbers[name].reshape(-1))
            places = places.reshape(numbers[name].shape) if is_whole else places
            pieces.append(Piece(node, places, _is_squashed(graph, node)))
    return pieces or whole


def parts_of(expected: Array, pieces: Sequence[Piece], finely: bool = False) -> Iterator[Part]:
    """The pieces, and in each the slices whose scale lies far from the others'. Parts may overlap.

    `finely` also splits scales that shade into one another, which is safe only for a measure that knows how
    far rounding moves each element.
    """
    sizes = np.abs(as_numbers(expected))
    if (extreme := extremes(expected)) is not None:
        sizes[extreme] = 0

    def pool(piece: Piece) -> str:
        is_alike = piece.is_squashed or (piece.places is not None and piece.places.size < _FEWEST_VALUES)
        return piece.node.op if is_alike else f"node {piece.node.name}"

    for pooled in grouped(pieces, pool).values():
        places = [piece.places.reshape(-1) for piece in pooled if piece.places is not None]
        if places and (joined := np.concatenate(places)).size < sizes.size and sizes[joined].any():
            yield Part(joined, pooled[0].node.name)
    for piece in pieces:
        if finely or not piece.is_squashed:
            view = sizes.reshape(expected.shape) if piece.places is None else sizes[piece.places]
            for axis in range(view.ndim):
                for tier in _tiers(view, axis, finely):
                    every = (
                        np.arange(sizes.size).reshape(view.shape) if piece.places is None else piece.places
                    )
                    chosen = every.take(tier, axis).reshape(-1)
                    if len(np.unique(sizes[chosen])) >= _FEWEST_VALUES:
                        yield Part(chosen, piece.node.name)


def _tiers(sizes: Array, axis: int, finely: bool) -> Iterator[Array]:
    """The indices along the axis at each scale below the largest."""
    if sizes.shape[axis] < 2 or sizes.size <= _FEWEST_VALUES:
        return
    others, length = (
        tuple(other for other in range(sizes.ndim) if other != axis),
        sizes.size // sizes.shape[axis],
    )
    counts = np.count_nonzero(sizes, axis=others) if others else sizes > 0
    # A slice that is mostly zeros, as behind a Relu, has only the tail of a larger scale in it.
    filled = np.flatnonzero(2 * counts > length)
    scales = sizes.sum(axis=others, dtype=np.float64)[filled] / counts[filled]
    alive = scales >= min(_DEAD, _DEAD_SHARE * scales.max(initial=0))
    filled, scales = filled[alive], scales[alive]
    if not filled.size or scales.max() < _APART * scales.min():
        return
    order = np.argsort(-scales, kind="stable")
    steps = np.log(scales[order]) / -np.log(_APART)
    is_new = np.diff(steps) >= 1
    if finely and length >= _FEWEST_IN_A_SLICE:
        is_new |= np.diff(np.floor(steps - steps[0])) > 0
    for tier in np.split(filled[order], np.flatnonzero(is_new) + 1)[1:]:
        yield np.sort(tier)


def _data(node: Node) -> tuple[str, ...]:
    return node.inputs if node.op == "Concat" else node.inputs[:1]


def _moves_into(case: Case, output: str) -> tuple[list[Node], list[str]]:
    """The nodes that only put elements in fixed places, and the tensors that they start from."""
    graph = case.graph
    moves, sources, pending = set[str](), dict[str, None](), [output]
    for name in pending:
        node = graph.producer.get(name)
        is_move = node and node.op in REARRANGING and graph.dtype(node.inputs[0]) in FLOAT_TYPES
        if not (node and is_move and case.static.issuperset(set(node.reads).difference(_data(node)))):
            sources[name] = None
        elif node.name not in moves:
            moves.add(node.name)
            pending += _data(node)
    return list(map(graph.node, graph.in_order(moves))), list(sources)


def _run_on_numbers(case: Case, moves: list[Node], numbers: dict[str, Array], output: str) -> Array:
    graph = case.graph
    operands = {name for node in moves for name in node.reads if name not in _data(node)}
    constants = case.values(operands)
    types = {name: TensorType.of(array) for name, array in (constants | numbers).items()}
    types |= {name: TensorType(TensorProto.INT64) for node in moves for name in node.writes}
    nodes = (replace(node, op="Identity", attributes={}) if node.op == "Cast" else node for node in moves)
    tracing = Graph(tuple(nodes), tuple(numbers), (output,), constants, types, graph.opsets)
    return Program(tracing, [output]).run(numbers)[output]


def _is_squashed(graph: Graph, node: Node) -> bool:
    """Whether all its values come from a Sigmoid or the like, or are gated by one."""

    def carried(graph: Graph, node: Node) -> list[Node]:
        names = _data(node) if node.op in REARRANGING or node.op.startswith("Gather") else ()
        return [graph.producer[name] for name in names if name in graph.producer]

    def squashes(root: Node) -> bool:
        factors = parents(graph, root) if root.op == "Mul" else []
        return root.op in SQUASHING or (len(factors) == 2 and any(each.op in SQUASHING for each in factors))

    reached = (graph.node(name) for ring in rings(graph, [node.name], carried) for name in ring)
    return all(squashes(each) for each in reached if not carried(graph, each))
