"""Names the cause of a precision fault, in the user's own numbers."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bisect_trt.case.case import Case
from bisect_trt.compare import MASK_SIZE, as_numbers, magnitudes, rms
from bisect_trt.graph.cut import downstream
from bisect_trt.graph.formats import FP32, Format
from bisect_trt.graph.model import Node
from bisect_trt.graph.ops import RESHAPES, SUMS, shape_operands
from bisect_trt.result import Cause
from bisect_trt.tensors.dtypes import is_float
from bisect_trt.tensors.spec import Array
from bisect_trt.text import number

_SUBTRACTS = SUMS | {"Add", "BatchNormalization", "Mean", "Sub", "Sum"}
# A result this many times smaller than its operands has lost three of their bits.
_CANCELLED = 8
# This far under the smallest normal value, three bits are gone too. It matters in this share of the elements.
_FEW_DIGITS, _MANY = 8, 0.25


@dataclass(frozen=True)
class Loss:
    cause: Cause
    # Where the value is lost, and where the error becomes large.
    source: str
    symptom: str
    explanation: str
    # The nodes that have to stay in fp32 for it.
    nodes: tuple[str, ...] = ()


def name_loss(
    case: Case, names: Sequence[str], reach: Sequence[str], own_errors: Mapping[str, float]
) -> Loss:
    """`names` have to stay in fp32, and the error becomes large in one of `reach`."""
    graph, held = case.graph, case.target.format
    nodes = [graph.node(name) for name in names]

    def symptom_of(source: Node) -> Node:
        reached = downstream(graph, source.writes)
        after = [node for node in map(graph.node, reach) if reached.intersection(node.writes)]
        worst = min(max(own_errors.get(node.name, 0) for node in after), 1)
        return next(node for node in after if own_errors.get(node.name, 0) >= worst / 2)

    def loss(cause: Cause, source: Node, explanation: str) -> Loss:
        return Loss(cause, source.name, symptom_of(source).name, explanation, tuple(names))

    # Overflow goes first: a small epsilon is in every norm, and seldom what ruins it.
    for node in nodes:
        for label, array in _values(case, node):
            if explanation := _overflow(label, array, held):
                return loss("overflow", node, explanation)
    for node in nodes:
        is_ruinous = own_errors.get(symptom_of(node).name) == np.inf
        for label, array in _values(case, node):
            if explanation := _underflow(label, array, held, is_ruinous):
                return loss("underflow", node, explanation)
    # A node that only moves values loses none, though they may be rounded on their way into it.
    source = next((node for node in nodes if node.op not in RESHAPES - {"Cast"}), nodes[0])
    symptom = symptom_of(source)
    operands = [array for label, array in _values(case, symptom) if label != "Its result"]
    results = [array for label, array in _values(case, symptom) if label == "Its result"]
    if symptom.op in _SUBTRACTS and operands and results:
        large = rms(as_numbers(operands[0]))
        small = float(np.std(operands[0])) if "Normalization" in symptom.op else rms(as_numbers(results[0]))
        if small < large / _CANCELLED:
            gap = f"{held.name} holds them only to the nearest {number(held.spacing(large))}"
            text = f"Values of about {number(large)} cancel to {number(small)} in {symptom.op}, and {gap}."
            return loss("cancellation", source, text)
    largest = max((magnitudes(array)[1] for array in operands or results), default=0)
    # The digits go where the values first get that large, as when an offset is added.
    sources = (
        node
        for node in nodes
        if _largest_result(case, node) >= largest / _CANCELLED and node.op not in RESHAPES - {"Cast"}
    )
    source = next((node for node in sources if symptom_of(node) is symptom), source)
    gap = f"where {held.name} values are {number(held.spacing(largest))} apart"
    return loss("rounding", source, f"{symptom.op} reads values that reach {number(largest)}, {gap}.")


def built_up(case: Case, names: Collection[str], own_errors: Mapping[str, float]) -> Loss:
    """Where no node amplifies error, the one of `names` that rounds most stands for all of them."""
    nodes = case.graph.in_order(names)
    node = max(nodes, key=lambda name: own_errors.get(name, 0))
    held = case.target.format
    name = "TF32" if held is FP32 and case.target.settings.tf32 else held.name
    text = f"No one node loses much, but rounding in {name} adds up past the bound."
    return Loss("accumulation", node, node, text, nodes)


def _largest_result(case: Case, node: Node) -> float:
    return max(
        (magnitudes(array)[1] for label, array in _values(case, node) if label == "Its result"), default=0
    )


def _values(case: Case, node: Node) -> Iterator[tuple[str, Array]]:
    """The node's float operands and results, each with the words for it."""
    graph = case.graph
    computed = case.reference.fetch(
        [name for name in (*node.reads, *node.writes) if name in case.reference.types]
    )
    shapes = set(shape_operands(node))
    for name in (*node.reads, *node.writes):
        if name in graph.constants:
            label, array = f"Its constant {name!r}", graph.originals.get(name, graph.constants[name])
        elif name in case.feeds or name in computed:
            label = "Its result" if name in node.writes else f"Its input {name!r}"
            array = case.feeds.get(name, computed.get(name))  # type: ignore[assignment]
        else:
            continue
        if is_float(array.dtype) and name not in shapes:
            yield label, array


def _overflow(label: str, array: Array, held: Format) -> str | None:
    if (largest := magnitudes(array)[1]) <= held.largest:
        return None
    extreme = largest if (as_numbers(array) == largest).any() else -largest
    verb = "is" if array.size == 1 else "holds" if largest >= MASK_SIZE else "reaches"
    return f"{label} {verb} {number(extreme, 2)}; {held.name} ends at {number(held.largest)}."


def _underflow(label: str, array: Array, held: Format, is_ruinous: bool) -> str | None:
    values, smallest = as_numbers(array), magnitudes(array)[0]
    sizes = np.abs(values[values != 0])
    # A few tiny elements are usual. They are the cause only if a 0 in their place gives inf or NaN.
    mostly_tiny = sizes.size and np.mean(sizes < held.smallest_normal / _FEW_DIGITS) > _MANY
    if not (mostly_tiny or (is_ruinous and 0 < smallest < held.smallest / 2)):
        return None
    if smallest < held.smallest / 2:
        limit = f"{held.name} rounds anything under {number(held.smallest / 2, 2)} to 0"
    else:
        limit = f"{held.name} loses digits under {number(held.smallest_normal, 2)}"
    return f"{label} {'is' if array.size == 1 else 'falls to'} {number(smallest, 2)}; {limit}."


def first_nonfinite(case: Case) -> Loss | None:
    """Where the reference itself turns finite inputs into an output that is inf or NaN."""
    graph = case.graph

    def nonfinite(names: Sequence[str]) -> list[str]:
        values = case.reference.fetch(
            [name for name in names if name in case.reference.types or name in case.feeds]
        )
        return [
            name for name, array in values.items() if is_float(array.dtype) and not np.isfinite(array).all()
        ]

    if nonfinite(graph.inputs) or not (trail := nonfinite(graph.outputs)):
        return None
    while earlier := nonfinite(graph.producer[trail[0]].reads):
        trail = earlier
    node = graph.producer[trail[0]]
    constants = (graph.constants[name] for name in node.reads if name in graph.constants)
    overflowed = any(is_float(array.dtype) and np.isinf(as_numbers(array)).any() for array in constants)
    guess = (
        "one of its constants is infinite" if overflowed else "a small constant may have been rounded to 0"
    )
    text = f"Even raised to fp32 it gives inf or NaN: {guess}. Pass the fp32 original with --reference."
    return Loss("overflow" if overflowed else "underflow", node.name, node.name, text)
