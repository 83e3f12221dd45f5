"""Works out which axes of different tensors are the same axis, and so have to keep one length."""

from collections.abc import Hashable, Iterator, Sequence

from bisect_trt.graph.model import Graph, Node, all_nodes
from bisect_trt.graph.ops import shape_slots

# A tensor's name, and the position of one of its axes.
Axis = tuple[str, int]
# For each operand and then the first result, a label for each axis.
Labels = Sequence[Sequence[Hashable]]

_CHANNEL_NORMS = ("BatchNormalization", "GroupNormalization", "InstanceNormalization")
# These move axes in ways that are not spelled out here, so their lengths are all there is to go by.
_SHUFFLES = ("DequantizeLinear", "Einsum", "GatherND", "GRU", "LSTM", "QuantizeLinear", "RNN", "ScatterND")


def same_axes(graph: Graph) -> dict[Axis, Axis]:
    """For each axis of each tensor, one that stands for all that are the same as it."""
    leaders: dict[Axis, Axis] = {}

    def leader(axis: Axis) -> Axis:
        while leaders.setdefault(axis, axis) != axis:
            leaders[axis] = axis = leaders[leaders[axis]]
        return axis

    for node in graph.nodes:
        seen: dict[Hashable, Axis] = {}
        for name, labels in _labelled(graph, node):
            for position, meaning in enumerate(zip(labels, graph.type_of(name).shape or (), strict=False)):
                own = leader((name, position))
                leaders[own] = leader(seen.setdefault(meaning, own))
    return {axis: leader(axis) for axis in leaders}


def data_operands(node: Node) -> list[str]:
    slots = shape_slots(node)
    return [name for slot, name in enumerate(node.inputs) if name and slot not in slots]


def _labelled(graph: Graph, node: Node) -> Iterator[tuple[str, Sequence[Hashable]]]:
    """Within one node, axes with the same label and length are the same axis."""
    names = [name for inner in all_nodes([node]) for name in (*data_operands(inner), *inner.writes)]
    names += (name for body in node.bodies.values() for name in body.inputs)
    ranks = [len(graph.type_of(name).shape or ()) for name in names]
    labels = _labels(node, ranks)
    for index, (name, rank) in enumerate(zip(names, ranks, strict=True)):
        yield name, labels[index] if index < len(labels) else ["any"] * rank


def _labels(node: Node, ranks: list[int]) -> Labels:
    count = len(data_operands(node))
    operands, result = ranks[:count], ranks[count]
    first = range(ranks[0])
    if node.bodies or node.op in _SHUFFLES or not operands:
        return []
    if node.op == "MatMul" and min(operands) > 1:
        ends = ("mk", "kn", "mn")
        return [[*range(2 - rank, 0), *end] for rank, end in zip(ranks, ends, strict=True)]
    if node.op == "Gemm":
        bias = ["mn"[2 - rank :] for rank in operands[2:]]
        return [
            "km" if node.attribute("transA") else "mk",
            "nk" if node.attribute("transB") else "kn",
            *bias,
            "mn",
        ]
    if node.op in ("Conv", "ConvTranspose"):
        # With groups, lengths are equal only where each channel has its own filter.
        channels = "mc" if node.op == "Conv" else "cm"
        names = "cc" if node.attribute("group", 1) > 1 else channels
        filters, space = names[channels.index("m")], first[2:]
        kernel = [("kernel", axis) for axis in space]
        return [["n", "c", *space], [*names, *kernel], *[filters] * (count - 2), ["n", filters, *space]]
    if node.op == "Transpose":
        return [first, node.attribute("perm", first[::-1])]
    if node.op == "Gather":
        axis, picks = node.attribute("axis", 0) % ranks[0], range(-operands[1], 0)
        return [first, picks, [*first[:axis], *picks, *first[axis + 1 :]]]
    if node.op in _CHANNEL_NORMS:
        return [first, *[[1]] * (count - 1), first]
    if node.op in ("Flatten", "Reshape"):
        # Its axes are matched up anew for each candidate.
        return [first, range(-result, 0)]
    if result == max(operands) or node.op == "Expand":
        return [range(-rank, 0) for rank in ranks]
    return []
