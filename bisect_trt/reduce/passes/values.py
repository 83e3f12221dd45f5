"""Replaces the user's weights, inputs and activations with made-up values that show the same fault."""

import zlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from onnx import AttributeProto, numpy_helper

from bisect_trt.case.case import Case
from bisect_trt.graph.arrays import as_type, stored
from bisect_trt.graph.model import Node, TensorType, all_nodes
from bisect_trt.graph.ops import LOOKUPS
from bisect_trt.graph.quantizers import code_of, is_exotic
from bisect_trt.reduce.passes.private import Holder, private_values, shape_values
from bisect_trt.reduce.passes.recipes import PLAIN_RECIPES, RECIPES
from bisect_trt.reduce.passes.scales import made_up_scales
from bisect_trt.reduce.passes.variant import variant, within_table
from bisect_trt.reduce.passes.windows import moved_windows
from bisect_trt.reduce.search import Search
from bisect_trt.tensors.dtypes import is_float
from bisect_trt.tensors.spec import Array

# With more values than this that nothing can stand in for, further probes are unlikely to clear them all.
_MOST_STUCK = 3


def replace_values(search: Search) -> None:
    last = search.steps[-1]
    # Made-up values look like any others, so a second try on the same candidate would never end.
    if last.synthetic or last.shrink.step == "values":
        return
    real = private_values(last.case, search.from_model)
    if not real:
        search.steps[-1] = replace(last, synthetic=True)
        return
    left = dict(real)

    def replaces(group: Collection[Holder]) -> int | None:
        make = partial(_made_up, search.best, {holder: real[holder] for holder in group})
        recipe = search.adopt_first("values", range(len(RECIPES)), make, synthetic=len(group) == len(left))
        for holder in group if recipe is not None else ():
            del left[holder]
        return recipe

    if (recipe := replaces(real)) is not None:
        if recipe >= PLAIN_RECIPES and len(real) > 1:
            _simplify(search, real)
        return
    groups, stuck = _halves(list(real)), list[Holder]()
    while groups and len(stuck) <= _MOST_STUCK:
        if replaces(group := groups.pop()) is None:
            groups += _halves(group)
            stuck += group if len(group) == 1 else []
    # One value may have to change before another can.
    for holder in [] if groups else stuck:
        replaces([holder])


def _halves(holders: list[Holder]) -> list[list[Holder]]:
    middle = len(holders) // 2
    return [holders[middle:], holders[:middle]] if middle else []


def _simplify(search: Search, real: Mapping[Holder, Array]) -> None:
    """Small integers for all that can take them, so that the values which matter stand out."""
    case = search.best

    def keeping(kept: list[Holder]) -> Case | None:
        return _made_up(case, {holder: array for holder, array in real.items() if holder not in kept}, 0)

    search.drop("values", list(real), keeping)


def _made_up(case: Case, real: Mapping[Holder, Array], recipe: int) -> Case | None:
    graph = case.graph
    moved = moved_windows(case, real, recipe)
    # Any other made-up shape could ask for any amount of memory.
    if not shape_values(case).isdisjoint(real.keys() - moved.keys()):
        return None
    new = {holder: _values(holder, array, recipe) for holder, array in real.items()} | moved
    new |= made_up_scales(graph, real, recipe)
    if any(array.dtype.kind == "O" for array in new.values()):
        return None
    for node in all_nodes(graph.nodes):
        if node.op in LOOKUPS and node.inputs[1] in new:
            table = graph.type_of(node.inputs[0]).shape
            if table and (rows := tuple(n for n in table if isinstance(n, int))) == table:
                new[node.inputs[1]] = within_table(node, rows, new[node.inputs[1]])

    def replaced(arrays: Mapping[str, Array]) -> dict[str, Array]:
        return {name: stored(new[name], a.dtype) if name in new else a for name, a in arrays.items()}

    def with_new_attributes(node: Node) -> Node:
        node = node.with_bodies(lambda body: replace(body, nodes=tuple(map(with_new_attributes, body.nodes))))
        keys = (key for key in node.attributes if (node.name, key) in new)
        return node.with_attributes(**{key: _like(node.attributes[key], new[node.name, key]) for key in keys})

    changed = replace(
        graph,
        nodes=tuple(map(with_new_attributes, graph.nodes)),
        constants=replaced(graph.constants),
        originals=replaced(graph.originals),
    )
    return variant(case, changed, replaced(case.feeds))


@np.errstate(all="ignore")
def _values(holder: Holder, real: Array, recipe: int) -> Array:
    if real.dtype.kind == "S":
        return np.arange(real.size).reshape(real.shape).astype("S")
    if real.dtype.kind == "O":
        return np.full(real.shape, None)
    random = np.random.default_rng([recipe, zlib.crc32(repr(holder).encode())])
    values = np.asarray(RECIPES[recipe](real, random))
    if is_exotic(dtype := TensorType.of(real).dtype):
        values = np.asarray(values.clip(code_of(dtype).low, code_of(dtype).high), np.float32)
    elif real.dtype.kind in "iu":
        values = np.asarray(values.clip(np.iinfo(real.dtype).min, np.iinfo(real.dtype).max))
    return (
        stored(as_type(values, np.dtype(np.float32)), real.dtype)
        if is_float(real.dtype)
        else as_type(values, real.dtype)
    )


def _like(attribute: AttributeProto, array: Array) -> Any:
    return numpy_helper.from_array(array) if attribute.type == AttributeProto.TENSOR else array.tolist()
