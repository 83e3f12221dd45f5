"""What an engine tells of itself without being changed: its fused layers and unfused debug tensors."""

from collections.abc import Iterable

from bisect_trt.backends.protocol import Layer, Run
from bisect_trt.diagnose.compare import distance
from bisect_trt.diagnose.subject import Subject
from bisect_trt.diagnose.survey import Survey
from bisect_trt.diagnose.yardstick import MARGIN


def layer_of(node: str, layers: Iterable[Layer]) -> Layer | None:
    return next((layer for layer in layers if node in layer.nodes), None)


def first_wrong_layer(subject: Subject, survey: Survey, run: Run) -> Layer | None:
    """A guess for the reducer to try. Debug tensors have the engine's names, so they are matched by value."""
    graph = subject.graph
    for layer in run.layers:
        written = [name for node in layer.nodes if node in graph.position for name in graph.node(node).writes]
        for array in (run.debug_tensors[name] for name in layer.outputs if name in run.debug_tensors):
            alike = [name for name in written if name in survey.rows and graph.types[name].size == array.size]
            explained = [
                distance(array.reshape(expected.shape), expected).error
                <= MARGIN * (survey.rows[name].emulator_error + subject.target.format.unit)
                for name, expected in subject.reference.fetch(alike).items()
            ]
            if explained and not any(explained):
                return layer
    return None
