"""Shrinks axes, together with the weights, shapes and attributes that depend on them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from bisect_trt.diagnose.subject import Subject
from bisect_trt.graph.model import Graph, Node, TensorType, unused_name
from bisect_trt.graph.ops import LOOKUPS, shape_operands
from bisect_trt.reduce.search import Search, rebuilt
from bisect_trt.tensors.spec import Array

# An axis of 1 would be broadcast, which is another computation.
_SHORTEST = 2
# Below this, a reader takes in all the values at a glance anyway.
_SMALL_ENOUGH = 16
_SIZE_ATTRIBUTES = ("group", "hidden_size", "num_groups", "split")


def shrink_dimensions(search: Search) -> None:
    """Axes of equal length are usually the same axis, so they shrink together."""

    def adopt(changes: list[dict[int, int]]) -> bool:
        subject = search.best
        if max((array.size for array in _data(subject).values()), default=0) <= _SMALL_ENOUGH:
            return True
        return bool(search.adopt_first("dimensions", changes, lambda sizes: _resized(subject, sizes)))

    lengths = _lengths(search.best)
    if not lengths or adopt([dict.fromkeys(lengths, _SHORTEST)]):
        return
    for length in lengths:
        adopt([{length: shorter} for shorter in _shorter(length)])


def _data(subject: Subject) -> dict[str, Array]:
    shapes = {name for node in subject.graph.nodes for name in shape_operands(node)}
    arrays = {**subject.feeds, **subject.graph.constants}
    return {name: array for name, array in arrays.items() if name not in shapes}


def _lengths(subject: Subject) -> list[int]:
    lengths = {length for array in _data(subject).values() for length in array.shape if length > _SHORTEST}
    return sorted(lengths, reverse=True)


def _shorter(length: int) -> Iterator[int]:
    size = _SHORTEST
    while size < length:
        yield size
        size *= 2


def _resized(subject: Subject, sizes: Mapping[int, int]) -> Subject | None:
    graph, data = subject.graph, _data(subject)
    indices = {node.inputs[1]: _rows(graph, node) for node in graph.nodes if node.op in LOOKUPS}

    def resized(name: str, array: Array) -> Array:
        if name not in data:
            return _mapped(array, sizes)
        cut = np.array(array[tuple(slice(sizes.get(length)) for length in array.shape)])
        return np.array(cut % sizes[indices[name]]) if indices.get(name) in sizes else cut

    feeds = {name: resized(name, array) for name, array in subject.feeds.items()}
    constants = {name: resized(name, array) for name, array in graph.constants.items()}
    originals = {name: resized(name, array) for name, array in graph.originals.items() if name in constants}
    types = {
        **graph.types,
        **{name: TensorType(graph.dtype(name), a.shape) for name, a in (feeds | constants).items()},
    }
    nodes = []
    for node in graph.nodes:
        if node.op == "Reshape" and node.inputs[1] in constants:
            shape = unused_name(f"{node.name}_shape", types)
            constants[shape] = _open_shape(graph, node, sizes)
            types[shape] = TensorType.of(constants[shape])
            node = replace(node, inputs=(node.inputs[0], shape))
        changed = {
            key: _mapped(np.array(node.attribute(key)), sizes).tolist()
            for key in _SIZE_ATTRIBUTES
            if key in node.attributes
        }
        nodes.append(node.with_attributes(**changed))
    read = {name for node in nodes for name in node.reads}
    constants = {name: array for name, array in constants.items() if name in read}
    smaller = replace(
        graph, nodes=tuple(nodes), constants=constants, originals=originals, types=types, declared={}
    )
    candidate = rebuilt(subject, smaller, feeds)
    # A Slice past the end of a shorter axis gives nothing, and an empty tensor is another case altogether.
    is_emptied = candidate and any(
        graph.types[name].size and not kind.size for name, kind in candidate.reference.types.items()
    )
    return None if is_emptied else candidate


def _rows(graph: Graph, lookup: Node) -> int:
    shape = graph.types[lookup.inputs[0]].shape or (0,)
    rows = shape[lookup.attribute("axis", 0)]
    return rows if isinstance(rows, int) else 0


def _mapped(array: Array, sizes: Mapping[int, int]) -> Array:
    if array.dtype.kind != "i":
        return array
    return np.array([sizes.get(value, value) for value in array.reshape(-1).tolist()], array.dtype).reshape(
        array.shape
    )


def _open_shape(graph: Graph, reshape: Node, sizes: Mapping[int, int]) -> Array:
    """The new shape. If it merges or splits a shrunken axis, its longest other axis takes up the rest."""
    before, after = (
        np.array(graph.types[name].shape, np.int64) for name in (reshape.inputs[0], reshape.writes[0])
    )
    shape = _mapped(after, sizes)
    if shape.size and _mapped(before, sizes).prod() != shape.prod():
        shape[np.argmax(np.where(shape == after, after, 0))] = -1
    return shape
