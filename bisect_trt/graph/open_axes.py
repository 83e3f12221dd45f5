"""Gives a graph back the dynamic axes that fitting it to one sample took away."""

from dataclasses import replace

from bisect_trt.graph.model import Graph, TensorType, all_nodes
from bisect_trt.settings import Profile, ShapeRange


def with_open_axes(graph: Graph, profile: Profile) -> Graph:
    """An input's axis is open where the profile varies it. Nothing is said of the lengths that follow."""
    if not profile:
        return graph
    bodies = [body for node in all_nodes(graph.nodes) for body in node.bodies.values()]
    types = dict(graph.types)
    for name in (*graph.outputs, *(name for body in bodies for name in (*body.inputs, *body.outputs))):
        if name not in graph.inputs and (kind := graph.type_of(name)).shape:
            types[name] = TensorType(kind.dtype, (None,) * len(kind.shape))
    for each in profile:
        types[each.input] = TensorType(graph.dtype(each.input), _open_shape(graph, each))
    return replace(graph, types=types)


def _open_shape(graph: Graph, shapes: ShapeRange) -> tuple[int | str | None, ...]:
    # An engine takes axes of one name for equal, and builds on that.
    names = graph.declared.get(shapes.input, TensorType()).shape or (None,) * len(shapes.min)
    return tuple(
        least if least == most else name if isinstance(name, str) else None
        for least, most, name in zip(shapes.min, shapes.max, names, strict=True)
    )
