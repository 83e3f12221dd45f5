"""Every tensor's range in the reference, and its error on the emulator."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from bisect_trt.backends.emulator import emulate
from bisect_trt.backends.reference import Program, ReferenceFailure
from bisect_trt.diagnose.bound import OUTPUT_BOUND
from bisect_trt.diagnose.compare import distance, magnitudes
from bisect_trt.diagnose.subject import Subject
from bisect_trt.graph.cut import ancestors
from bisect_trt.graph.model import Graph, Node
from bisect_trt.result import TensorRow
from bisect_trt.tensors.spec import Array, Tensors


@dataclass(frozen=True)
class Survey:
    rows: dict[str, TensorRow]
    # The emulator's. One is missing where rounding keeps it from being computed, as a rounded index can.
    outputs: Tensors

    def ruined_path(self, graph: Graph, outputs: Iterable[str]) -> list[Node]:
        """The nodes from which an error past the bound reaches `outputs`, without being absorbed."""
        sound = {name for name, row in self.rows.items() if row.emulator_error <= OUTPUT_BOUND}
        return ancestors(graph, outputs, stop=sound)


def take_survey(subject: Subject) -> Survey:
    graph, typed = subject.graph, subject.typed
    emulation = emulate(typed, subject.target.settings.tf32)
    emulated = Program(emulation, subject.reference.types).stream(subject.feeds)
    rows, outputs = {}, {name: array for name, array in subject.expected.items() if name in graph.inputs}
    wanted = set(graph.outputs)
    for name, expected in subject.reference.stream():
        array: Array | None = None
        with suppress(ReferenceFailure, StopIteration):
            _, array = next(emulated)
        if array is not None and name in wanted:
            outputs[name] = array
        node, dtype = graph.producer[name], typed.types[name].numpy.name
        error = distance(array, expected).error
        rows[name] = TensorRow(name, node.name, node.op, dtype, expected.shape, *magnitudes(expected), error)
    return Survey(rows, outputs)


def emulated_outputs(subject: Subject, force_tf32: bool = False) -> Tensors:
    try:
        emulation = emulate(subject.typed, force_tf32 or subject.target.settings.tf32)
        return Program(emulation, subject.graph.outputs).run(subject.feeds)
    except ReferenceFailure:
        return {}
