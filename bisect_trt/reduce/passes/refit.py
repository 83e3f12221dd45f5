"""Carries new lengths through a graph, and fits to them each weight, shape and attribute on the way."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import onnx
from onnx import helper, numpy_helper

from bisect_trt.case.case import Case
from bisect_trt.graph.export import value_info
from bisect_trt.graph.model import Graph, Node, all_nodes
from bisect_trt.graph.ops import LOOKUPS, shape_operands
from bisect_trt.reduce.passes.axes import Axis, data_operands
from bisect_trt.reduce.passes.fit_rules import RULES
from bisect_trt.reduce.passes.fitting import Fitting, Misfit, Shape
from bisect_trt.reduce.passes.variant import within_table
from bisect_trt.tensors.spec import Tensors


def refit(
    case: Case, nodes: Sequence[Node], caps: Mapping[Axis, int], sources: Mapping[str, str]
) -> tuple[Graph, Tensors] | None:
    """`caps` bounds the axes that `same_axes` names. `sources` are read in place of other tensors."""
    fit = Fitting(case, caps)
    try:
        return fit.finished([_fitted(fit, node, sources) for node in nodes])
    except Misfit:
        return None


def _fitted(fit: Fitting, old: Node, sources: Mapping[str, str]) -> Node:
    for name in old.reads:
        if name in sources:
            _follow(fit, old, name, fit.shape(sources[name]))
    node = old.reading(sources)
    for name in data_operands(node)[:1]:
        fit.cut(name)
    if _has_rule(fit, node, old):
        node = RULES[node.op](fit, node, old)
    for name in node.reads:
        fit.cut(name)
    if node.op in LOOKUPS and (indices := node.inputs[1]) in fit.arrays:
        with suppress(IndexError, ValueError):  # The checker rejects these.
            fit.arrays[indices] = within_table(node, fit.shape(node.inputs[0]), fit.arrays[indices])
    _settle_results(fit, node)
    return node


def _follow(fit: Fitting, reader: Node, skipped: str, shape: Shape) -> None:
    """What was to match a skipped tensor now has to match the shape of its stand-in."""
    rank = len(fit.old_shape(skipped))
    if rank == len(shape):
        fit.settle(skipped, shape)
    elif reader.op == "Concat" or fit.old_shape(skipped) == fit.old_shape(reader.writes[0]):
        for name in reader.reads:
            if len(fit.old_shape(name)) == rank:
                fit.cut(name, shape)
    elif shape and rank:
        fit.settle(skipped, (*fit.old_shape(skipped)[:-1], shape[-1]))


def _has_rule(fit: Fitting, node: Node, old: Node) -> bool:
    """Shapes that the graph computes follow by themselves, and a rule cannot place axes of another rank."""
    if node.domain or node.op not in RULES or not fit.old.constants.keys() >= set(shape_operands(old)):
        return False
    operands = zip(data_operands(node), data_operands(old), strict=True)
    keeps_ranks = all(len(fit.shape(new)) == len(fit.old_shape(was)) for new, was in operands)
    is_full = all(fit.old.type_of(name).size for name in (*data_operands(old), *old.writes))
    return is_full and (keeps_ranks or node.op == "Reshape")


def _settle_results(fit: Fitting, node: Node) -> None:
    inferred = {} if node.bodies else _inferred(fit, node)
    bodies = (body for inner in all_nodes([node]) for body in inner.bodies.values())
    written = (name for inner in all_nodes([node]) for name in inner.writes)
    for name in (*written, *(name for body in bodies for name in body.inputs)):
        old = fit.old.type_of(name).shape
        if name in inferred:
            fit.settle(name, inferred[name])
        elif old and None not in old:
            fit.settle(name, fit.planned(name))


def _inferred(fit: Fitting, node: Node) -> dict[str, Shape]:
    """The shapes of its results, where onnx can tell."""
    proto = helper.make_node(node.op, node.inputs, node.outputs, domain=node.domain)
    proto.attribute.extend(node.attributes.values())
    types = {name: value_info(name, fit.types.get(name)).type for name in node.reads}
    given = fit.arrays.keys() & shape_operands(node)
    data = {name: numpy_helper.from_array(fit.arrays[name]) for name in given}
    try:
        schema = onnx.defs.get_schema(node.op, fit.old.opsets.get(node.domain, 1), node.domain)
        results = onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
    except (onnx.defs.SchemaError, onnx.checker.ValidationError):
        return {}
    except onnx.shape_inference.InferenceError:
        raise Misfit from None
    tensors = {name: kind.tensor_type for name, kind in results.items() if kind.tensor_type.HasField("shape")}
    return {
        name: tuple(axis.dim_value for axis in tensor.shape.dim)
        for name, tensor in tensors.items()
        if all(axis.HasField("dim_value") for axis in tensor.shape.dim)
    }
