"""Finds the fp32 constants that a 16-bit model's own were cast from."""

from dataclasses import replace

from bisect_trt.graph.model import FLOAT, LOW_TYPES, Graph, Node, all_nodes


def with_originals(graph: Graph, source: Graph) -> Graph:
    """Converters rename constants, nodes or tensors, but seldom all three, so each is tried."""
    by_name = {node.name: node for node in all_nodes(source.nodes)}
    originals = {}
    for node in all_nodes(graph.nodes):
        twins = [by_name.get(node.name), *(source.producer.get(name) for name in node.writes)]
        for slot, name in enumerate(node.inputs):
            if name in graph.constants and graph.dtype(name) in LOW_TYPES:
                guesses = (name, *(_operand(twin, node, slot) for twin in twins))
                for guess in guesses:
                    array = source.constants.get(guess)
                    if (
                        array is not None
                        and source.dtype(guess) == FLOAT
                        and array.shape == graph.types[name].shape
                    ):
                        originals[name] = array
                        break
    return replace(graph, originals=originals)


def _operand(twin: Node | None, node: Node, slot: int) -> str:
    return twin.inputs[slot] if twin and twin.op == node.op and slot < len(twin.inputs) else ""
