"""Nodes inside If, Loop and Scan, and the names that they have once those are unrolled."""

import re
from collections.abc import Container, Iterator
from itertools import count

from bisect_trt.graph.model import FLOAT_TYPES, Graph, Node, all_nodes

# A copy is called as in "mul#(loop:2)". That of the first iteration keeps the name of its original.
_COPY = re.compile(r"#\((.*?):(\d+)\)")
_GLUE = "#(glue"
# Bodies may reuse each other's names, as both branches of a merged decoder do. The second is "mul#[2]".
_NAMESAKE = re.compile(r"#\[\d+\]")


def namesake(name: str, taken: Container[str]) -> str:
    return (
        next(each for number in count(2) if (each := f"{name}#[{number}]") not in taken)
        if name in taken
        else name
    )


def as_in_file(text: str) -> str:
    """With each name as the user's file has it."""
    return _NAMESAKE.sub("", own_name(text)) if "#" in text else text


def copy_name(name: str, loop: str, iteration: int) -> str:
    return f"{name}#({own_name(loop)}:{iteration})" if name and iteration else name


def glue_name(holder: str, number: int) -> str:
    """For a node of ours that does part of the work of `holder`, such as stacking its results."""
    return f"{holder}{_GLUE}{number})"


def is_glue(name: str) -> bool:
    return _GLUE in name


def own_name(text: str) -> str:
    """With each copy's name turned into that of its original."""
    return _COPY.sub("", text) if "#(" in text and not is_glue(text) else text


def iterations(name: str) -> dict[str, int]:
    """Of a copy, by the name of each loop around it. Those at their first are left out."""
    return {loop: int(number) for loop, number in _COPY.findall(name)}


def users_node(name: str) -> str:
    return own_name(name.partition(_GLUE)[0])


def holders(graph: Graph, name: str) -> list[tuple[Node, str]]:
    """The nodes that this one is inside, the outermost first, each with the key of that body."""

    def paths(nodes: tuple[Node, ...]) -> Iterator[list[tuple[Node, str]]]:
        for node in nodes:
            if node.name == name:
                yield []
            for key, body in node.bodies.items():
                yield from ([(node, key), *path] for path in paths(body.nodes))

    return [] if name in graph.position else next(paths(graph.nodes), [])


def outermost(graph: Graph, name: str) -> str:
    return next((node.name for node, _ in holders(graph, name)), name)


def with_their_bodies(graph: Graph, names: Container[str]) -> set[str]:
    return {node.name for node in all_nodes(each for each in all_nodes(graph.nodes) if each.name in names)}


def held_together(graph: Graph, names: Container[str]) -> set[str]:
    """The nodes that keep their type if these do.

    Those are the nodes in their bodies, and each holder that passes their tensors in or out, or on to its
    next iteration. The rest of such a holder's body is free.
    """
    held = with_their_bodies(graph, names)
    nodes = list(all_nodes(graph.nodes))
    for holder in reversed([node for node in nodes if node.bodies]):
        bodies = holder.bodies.values()
        entering = {name for body in bodies for name in body.inputs if graph.dtype(name) in FLOAT_TYPES}
        passed = (*holder.inputs, *(name for body in bodies for name in body.outputs))
        leaving = {name for name in passed if graph.dtype(name) in FLOAT_TYPES}
        kept = (node for node in nodes if node.name in held)
        if any(leaving.intersection(node.writes) or entering.intersection(node.reads) for node in kept):
            held.add(holder.name)
    return held


def depths(nodes: tuple[Node, ...]) -> list[int]:
    """How many levels of bodies each holder among the nodes has, the deepest first."""
    inner = (tuple(n for body in node.bodies.values() for n in body.nodes) for node in nodes if node.bodies)
    return sorted((1 + max(depths(each), default=0) for each in inner), reverse=True)
