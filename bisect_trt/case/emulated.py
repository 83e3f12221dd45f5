"""Runs a case on the emulator, for its outputs or for every tensor's range and error."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from bisect_trt.backends.emulator import emulate, run_each_emulated
from bisect_trt.backends.engine import Engine
from bisect_trt.backends.protocol import Run
from bisect_trt.backends.reference import Program, ReferenceFailure
from bisect_trt.case.case import Case
from bisect_trt.compare import OUTPUT_BOUND, distance, magnitudes
from bisect_trt.graph.cut import ancestors
from bisect_trt.graph.model import Graph, Node
from bisect_trt.parallel import checkpoint
from bisect_trt.result import TensorRow
from bisect_trt.tensors.spec import Array, Tensors

# Gives a run for each set of inputs. Those after one that fails may be left out.
type RunMany = Callable[[Sequence[Tensors]], list[Run]]
# Builds a case once, on an engine or the emulator.
type Runner = Callable[[Case], RunMany]
# Makes the same change, such as a cure, to the case of any sample.
type Vary = Callable[[Case], Case]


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
    return on_emulator(case, force_tf32)([case.feeds])[0].outputs


def on_emulator(case: Case, force_tf32: bool = False) -> RunMany:
    """A Runner whose outputs stay in fp32."""
    program = Program(emulate(case.typed, force_tf32 or case.target.settings.tf32), case.graph.outputs)
    return partial(run_each_emulated, lambda feeds: program.run(case.feeds | feeds))


def on_engine(engine: Engine) -> Runner:
    def runner(case: Case) -> RunMany:
        run_many = engine.running_many(case.build)
        return lambda samples: run_many(list(map(case.bound_feeds, samples)))

    return runner
