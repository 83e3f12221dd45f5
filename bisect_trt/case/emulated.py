"""Every tensor's range in the reference, and its error on the emulator."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from bisect_trt.backends.emulator import emulate
from bisect_trt.backends.reference import Program, ReferenceFailure
from bisect_trt.case.bound import OUTPUT_BOUND
from bisect_trt.case.case import Case
from bisect_trt.compare import distance, magnitudes
from bisect_trt.graph.cut import ancestors
from bisect_trt.graph.model import Graph, Node
from bisect_trt.parallel import checkpoint
from bisect_trt.result import TensorRow
from bisect_trt.tensors.spec import Array, Tensors


@dataclass(frozen=True)
class EmulatedRun:
    rows: dict[str, TensorRow]
    # The emulator's. One is missing where rounding keeps it from being computed, as a rounded index can.
    outputs: Tensors

    def ruined_path(self, graph: Graph, outputs: Iterable[str]) -> list[Node]:
        """The nodes from which an error past the bound reaches `outputs`, without being absorbed."""
        sound = {name for name, row in self.rows.items() if row.emulator_error <= OUTPUT_BOUND}
        return ancestors(graph, outputs, stop=sound)


def emulated_run(case: Case) -> EmulatedRun:
    graph, typed = case.graph, case.typed
    emulation = emulate(typed, case.target.settings.tf32)
    emulated = Program(emulation, case.reference.types).stream(case.feeds)
    rows, outputs = {}, {name: array for name, array in case.expected.items() if name in graph.inputs}
    wanted = set(graph.outputs)
    for name, expected in case.reference.stream():
        checkpoint()
        array: Array | None = None
        with suppress(ReferenceFailure, StopIteration):
            _, array = next(emulated)
        if array is not None and name in wanted:
            outputs[name] = array
        node, dtype = graph.producer[name], typed.types[name].numpy.name
        error = distance(array, expected).error
        rows[name] = TensorRow(name, node.name, node.op, dtype, expected.shape, *magnitudes(expected), error)
    return EmulatedRun(rows, outputs)


def emulated_outputs(case: Case, force_tf32: bool = False) -> Tensors:
    try:
        emulation = emulate(case.typed, force_tf32 or case.target.settings.tf32)
        return Program(emulation, case.graph.outputs).run(case.feeds)
    except ReferenceFailure:
        return {}
