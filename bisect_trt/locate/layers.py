"""What an engine tells of itself without being changed: its fused layers and unfused debug tensors."""

from collections.abc import Iterable

from bisect_trt.backends.protocol import Layer, Run
from bisect_trt.case.case import Case
from bisect_trt.case.emulated import EmulatedRun
from bisect_trt.compare import distance
from bisect_trt.judge.allowance import MARGIN


def layer_of(node: str, layers: Iterable[Layer]) -> Layer | None:
    return next((layer for layer in layers if node in layer.nodes), None)


def first_wrong_layer(case: Case, emulated: EmulatedRun, run: Run) -> Layer | None:
    """A guess for the reducer to try. Debug tensors have the engine's names, so they are matched by value."""
    graph = case.graph
    for layer in run.layers:
        written = [name for node in layer.nodes if node in graph.position for name in graph.node(node).writes]
        for array in (run.debug_tensors[name] for name in layer.outputs if name in run.debug_tensors):
            alike = [
                name for name in written if name in emulated.rows and graph.types[name].size == array.size
            ]
            explained = [
                distance(array.reshape(expected.shape), expected).error
                <= MARGIN * (emulated.rows[name].emulator_error + case.target.format.unit)
                for name, expected in case.reference.fetch(alike).items()
            ]
            if explained and not any(explained):
                return layer
    return None
