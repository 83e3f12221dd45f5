"""New nodes and constants for a graph, under names that it does not use."""

from collections import ChainMap
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from bisect_trt.graph.model import Graph, Node, TensorType, all_nodes, unused_name


class Additions:
    def __init__(self, graph: Graph, prefix: str) -> None:
        self._graph, self._prefix = graph, prefix
        self._constants, self._types = dict(graph.constants), dict(graph.types)
        self._taken = ChainMap[str, Any](
            self._types, dict.fromkeys(node.name for node in all_nodes(graph.nodes))
        )

    def new_name(self, like: str = "", dtype: int = 0) -> str:
        """For a tensor, and for the node that writes it. It has the shape and type of `like`, or `dtype`."""
        name = unused_name(f"{self._prefix}_{len(self._types)}", self._taken)
        kind = self._types.get(like, TensorType())
        self._types[name] = replace(kind, dtype=dtype or kind.dtype)
        return name

    def constant(self, value: Any, dtype: DTypeLike = np.float32) -> str:
        name = self.new_name()
        self._constants[name] = np.asarray(value, dtype)
        self._types[name] = TensorType.of(self._constants[name])
        return name

    def append(
        self, nodes: list[Node], op: str, *operands: str, result: str = "", like: str = "", **attributes: Any
    ) -> str:
        """Adds a node to `nodes`, and returns the name of its result."""
        name = self.new_name(like)
        nodes.append(Node(name, op, operands, (result or name,)).with_attributes(**attributes))
        return result or name

    def graph_of(self, nodes: Iterable[Node]) -> Graph:
        return replace(self._graph, nodes=tuple(nodes), constants=self._constants, types=self._types)
