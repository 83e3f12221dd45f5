"""Replaces If, Loop and Scan by the nodes that they ran for one sample."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bisect_trt.graph.bodies import copy_name, glue_name
from bisect_trt.graph.model import Body, Graph, Node, TensorType, all_nodes
from bisect_trt.tensors.spec import Array

# Before this, Unsqueeze takes its axes as an attribute.
_AXES_AS_OPERAND = 13


def unrolled(graph: Graph, courses: Mapping[str, int]) -> Graph:
    """`courses` says for each node to replace whether its condition held, or how often it ran."""
    unroller = _Unroller(graph, courses)
    nodes = unroller.unroll(graph.nodes)
    return replace(graph, nodes=nodes, constants=unroller.constants, types=unroller.types)


def taken_branch(holds: int) -> str:
    return "then_branch" if holds else "else_branch"


def scanned(scan: Node) -> list[tuple[str, int, int]]:
    """Each operand that is taken apart, with its axis and whether it is read backwards."""
    count = scan.attribute("num_scan_inputs")
    axes, backwards = (scan.attribute(f"scan_input_{key}", [0] * count) for key in ("axes", "directions"))
    return list(zip(scan.inputs[-count:], axes, backwards, strict=True))


class _Unroller:
    def __init__(self, graph: Graph, courses: Mapping[str, int]) -> None:
        self._opset, self._courses = graph.opsets[""], courses
        self.nodes: list[Node] = []
        self.constants, self.types = dict(graph.constants), dict(graph.types)

    def unroll(self, nodes: Sequence[Node]) -> tuple[Node, ...]:
        outer, self.nodes = self.nodes, []
        for node in nodes:
            if node.name in self._courses:
                {"If": self.branch, "Loop": self.loop, "Scan": self.scan}[node.op](
                    node, self._courses[node.name]
                )
            else:
                node = node.with_bodies(lambda body: replace(body, nodes=self.unroll(body.nodes)))
                self.nodes.append(node)
        done, self.nodes = tuple(self.nodes), outer
        return done

    def branch(self, node: Node, holds: int) -> None:
        self._finish(node, self._run(node, node.bodies[taken_branch(holds)], 0, []), [])

    def loop(self, node: Node, count: int) -> None:
        body, states, turns = node.bodies["body"], list(node.inputs[2:]), []
        for turn in range(count):
            counters = [
                self._constant(node, np.full(self._is_listed(name) * [1], value))
                for name, value in zip(body.inputs, (np.int64(turn), True), strict=False)
            ]
            _, *results = self._run(node, body, turn, [*counters, *states])
            states = results[: len(states)]
            turns.append(results[len(states) :])
        self._finish(node, states, turns)

    def scan(self, node: Node, count: int) -> None:
        operands, turns = scanned(node), []
        states = list(node.inputs[: -len(operands)])
        for turn in range(count):
            rows = [
                self._glue(node, "Gather", name, self._constant(node, np.array(at, np.int64)), axis=axis)
                for name, axis, is_backwards in operands
                for at in [count - 1 - turn if is_backwards else turn]
            ]
            results = self._run(node, node.bodies["body"], turn, [*states, *rows])
            states = results[: len(states)]
            turns.append(results[len(states) :])
        self._finish(node, states, turns)

    def _run(self, holder: Node, body: Body, turn: int, operands: Sequence[str]) -> list[str]:
        """Adds a copy of the body, and returns what it gives."""
        inner = list(all_nodes(body.nodes))
        local = [name for node in inner for name in node.writes]
        local += (name for node in inner for each in node.bodies.values() for name in each.inputs)
        copies = {name: copy_name(name, holder.name, turn) for name in local}
        self.types |= {copy: self.types[name] for name, copy in copies.items() if name in self.types}
        names = copies | dict(zip(body.inputs, operands, strict=True))

        def renamed(old: Sequence[str]) -> tuple[str, ...]:
            return tuple(names.get(name, name) for name in old)

        def copied(node: Node) -> Node:
            name = copy_name(node.name, holder.name, turn)
            node = replace(node, name=name, inputs=renamed(node.inputs), outputs=renamed(node.outputs))
            return node.with_bodies(
                lambda old: Body(tuple(map(copied, old.nodes)), renamed(old.inputs), renamed(old.outputs))
            )

        self.nodes += map(copied, body.nodes)
        return list(renamed(body.outputs))

    def _finish(self, node: Node, last: Sequence[str], turns: Sequence[Sequence[str]]) -> None:
        """Writes the node's own outputs: the last states, and then what each iteration gave, stacked."""
        for result, name in zip(node.outputs, last, strict=False):
            self._glue(node, "Identity", name, result=result)
        stacks = node.outputs[len(last) :]
        axes, backwards = (
            node.attribute(f"scan_output_{k}", [0] * len(stacks)) for k in ("axes", "directions")
        )
        for slot, result in enumerate(stacks):
            rows = [self._unsqueezed(node, results[slot], axes[slot]) for results in turns]
            self._glue(node, "Concat", *rows[:: -1 if backwards[slot] else 1], result=result, axis=axes[slot])

    def _unsqueezed(self, holder: Node, name: str, axis: int) -> str:
        if self._opset < _AXES_AS_OPERAND:
            return self._glue(holder, "Unsqueeze", name, axes=[axis])
        return self._glue(holder, "Unsqueeze", name, self._constant(holder, np.array([axis], np.int64)))

    def _is_listed(self, name: str) -> bool:
        """Some exporters give a loop's counter an axis."""
        return bool(self.types.get(name, TensorType()).shape)

    def _glue(self, holder: Node, op: str, *operands: str, result: str = "", **attributes: Any) -> str:
        name = glue_name(holder.name, len(self.types))
        self.types[name] = replace(self.types.get(operands[0], TensorType()), shape=None)
        self.nodes.append(Node(name, op, operands, (result or name,)).with_attributes(**attributes))
        return result or name

    def _constant(self, holder: Node, array: Array) -> str:
        name = glue_name(holder.name, len(self.types))
        self.constants[name], self.types[name] = array, TensorType.of(array)
        return name
