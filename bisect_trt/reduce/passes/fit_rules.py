"""How each operator's shapes, bounds and attributes follow new lengths.

A rule takes the node as it reads the new tensors, and the node as it was.
"""

import math
from collections.abc import Callable, Iterator

from bisect_trt.graph.model import Node
from bisect_trt.reduce.passes.fitting import SHORTEST, Fitting, Misfit, Shape


def _reshape(fit: Fitting, node: Node, old: Node) -> Node:
    result, shape = old.writes[0], fit.shape(node.inputs[0])
    before, after = fit.old_shape(old.inputs[0]), fit.old_shape(result)
    if shape == before and fit.planned(result) == after:
        return node
    lengths = list(after)
    whole = [(range(len(shape)), range(len(after)))]
    for inputs, outputs in _merged_axes(before, after) if len(shape) == len(before) else whole:
        rest = math.prod(shape[axis] for axis in inputs)
        # Axes that have their length go first. Of the others, the one with most room takes the rest.
        order = sorted(
            (axis for axis in outputs if after[axis] > 1),
            key=lambda axis: (not fit.has_length(result, axis), fit.length(result, axis)),
        )
        for done, axis in enumerate(order, 1):
            later = len(order) - done
            most = min(fit.length(result, axis), max(rest // SHORTEST**later, 1))
            lengths[axis] = next(n for n in range(most, 0, -1) if rest % n == 0) if later else rest
            rest //= lengths[axis]
    return fit.with_operand(node, 1, lengths)


def _slice(fit: Fitting, node: Node, old: Node) -> Node:
    starts, ends, axes, steps = (fit.operand(node, slot) for slot in range(1, 5))
    shape, before = fit.shape(node.inputs[0]), fit.old_shape(old.inputs[0])
    for index, axis in enumerate(axis % len(shape) for axis in axes or range(len(starts))):
        step = steps[index] if steps else 1
        picked = range(before[axis])[starts[index] : ends[index] : step]
        count = _in_proportion(fit, old, old.writes[0], axis, shape[axis])
        if picked and (shape[axis], count) != (before[axis], len(picked)):
            span = (count - 1) * abs(step) + 1
            if span > shape[axis]:
                raise Misfit
            # Rounded up, so that a slice that skips the first element still does.
            low = min(-(-min(picked[0], picked[-1]) * shape[axis] // before[axis]), shape[axis] - span)
            backwards = (low + span - 1, low - 1 - shape[axis])
            starts[index], ends[index] = (low, low + span) if step > 0 else backwards
    return fit.with_operand(fit.with_operand(node, 1, starts), 2, ends)


def _split(fit: Fitting, node: Node, old: Node) -> Node:
    shape = fit.shape(node.inputs[0])
    axis = node.attribute("axis", 0) % len(shape)
    sizes = [_in_proportion(fit, old, name, axis, shape[axis]) for name in old.writes[:-1]]
    sizes.append(shape[axis] - sum(sizes))
    if min(sizes) < 1:
        raise Misfit
    if "split" in node.attributes:
        return node.with_attributes(split=sizes)
    return fit.with_operand(node, 1, sizes) if fit.operand(node, 1) else node


def _pad(fit: Fitting, node: Node, old: Node) -> Node:
    shape, pads = fit.shape(node.inputs[0]), fit.operand(node, 1)
    for index, axis in enumerate(
        [axis % len(shape) for axis in fit.operand(node, 3) or range(len(shape))] * 2
    ):
        if pads and fit.length(old.writes[0], axis) < fit.old_shape(old.writes[0])[axis]:
            pads[index] = max(min(pads[index], 1), -1)
    return fit.with_operand(node, 1, pads)


def _tile(fit: Fitting, node: Node, old: Node) -> Node:
    repeats = [
        min(count, max(fit.length(old.writes[0], axis, count * length) // max(length, 1), SHORTEST))
        for axis, (count, length) in enumerate(
            zip(fit.operand(node, 1), fit.shape(node.inputs[0]), strict=True)
        )
    ]
    return fit.with_operand(node, 1, repeats)


def _fill(fit: Fitting, node: Node, old: Node) -> Node:
    slot = len(node.inputs) - 1
    pairs = zip(fit.operand(node, slot)[::-1], fit.planned(old.writes[0])[::-1], strict=False)
    return fit.with_operand(node, slot, [1 if given == 1 else length for given, length in pairs][::-1])


def _resize(fit: Fitting, node: Node, old: Node) -> Node:
    shape, sizes = fit.shape(node.inputs[0]), fit.operand(node, 3)
    axes = [axis % len(shape) for axis in node.attribute("axes", range(len(sizes)))] if sizes else []
    before, after = fit.old_shape(old.inputs[0]), fit.old_shape(old.writes[0])
    return fit.with_operand(node, 3, [max(after[axis] * shape[axis] // before[axis], 1) for axis in axes])


def _top_k(fit: Fitting, node: Node, old: Node) -> Node:
    shape = fit.shape(node.inputs[0])
    axis = node.attribute("axis", -1) % len(shape)
    count = min(fit.length(old.writes[0], axis), shape[axis])
    return fit.with_operand(node, 1, [count]) if fit.operand(node, 1) else node


def _group_norm(fit: Fitting, node: Node, old: Node) -> Node:
    return node.with_attributes(num_groups=_groups(fit, node, old, node.attribute("num_groups")))


def _conv(fit: Fitting, node: Node, old: Node) -> Node:
    weight, before = node.inputs[1], node.attribute("group", 1)
    shape, groups = list(fit.planned(weight)), _groups(fit, node, old, before)
    if before > 1 and weight in fit.unfitted:
        channels, (filters, each, *_) = fit.shape(node.inputs[0])[1], fit.old_shape(weight)
        if node.op == "Conv":
            shape[:2] = groups * min(filters // before, max(shape[0] // groups, SHORTEST)), channels // groups
        else:
            shape[:2] = channels, each
        fit.cut(weight, tuple(shape))
        for bias in old.inputs[2:]:
            fit.cut(bias, (shape[0] if node.op == "Conv" else each * groups,))
        node = node.with_attributes(group=groups)
    return node.with_attributes(kernel_shape=shape[2:]) if "kernel_shape" in node.attributes else node


def _pool(fit: Fitting, node: Node, old: Node) -> Node:
    sizes = zip(
        node.attribute("kernel_shape"),
        fit.shape(node.inputs[0])[2:],
        fit.old_shape(old.inputs[0])[2:],
        strict=True,
    )
    return node.with_attributes(
        kernel_shape=[min(size, new) if new < was else size for size, new, was in sizes]
    )


def _groups(fit: Fitting, node: Node, old: Node, groups: int) -> int:
    before, channels = fit.old_shape(old.inputs[0])[1], fit.shape(node.inputs[0])[1]
    if channels == before or groups == 1:
        return groups
    return channels if groups == before else math.gcd(groups, channels, max(channels // SHORTEST, 1))


def _in_proportion(fit: Fitting, old: Node, result: str, axis: int, length: int) -> int:
    """A length for the result that is the same share of the operand's as before."""
    before, share = fit.old_shape(old.inputs[0])[axis], fit.old_shape(result)[axis]
    return fit.length(result, axis, max(share * length // max(before, 1), min(share, SHORTEST)))


def _merged_axes(before: Shape, after: Shape) -> Iterator[tuple[range, range]]:
    """The shortest runs of axes that hold the same elements before and after a Reshape."""
    ends_before, ends_after = (
        {math.prod(shape[:end]): end for end in range(len(shape) + 1)} for shape in (before, after)
    )
    start = (0, 0)
    for size in sorted(ends_before.keys() & ends_after.keys()):
        end = ends_before[size], ends_after[size]
        yield range(start[0], end[0]), range(start[1], end[1])
        start = end


RULES: dict[str, Callable[[Fitting, Node, Node], Node]] = {
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool),
    **dict.fromkeys(("ConstantOfShape", "Expand"), _fill),
    **dict.fromkeys(("Conv", "ConvTranspose"), _conv),
    "GroupNormalization": _group_norm,
    "Pad": _pad,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Split": _split,
    "Tile": _tile,
    "TopK": _top_k,
}
