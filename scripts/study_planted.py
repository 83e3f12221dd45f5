"""Plant faults in healthy models, and count how often the blame falls on the exact node.

    python scripts/study_planted.py

The faulty engine is the emulator with one node's result spoiled, and the error carried downstream. The node
is any whose result is a float that depends on the inputs' values. A fault counts if it changes the type, or
moves an element by more than 8 unit roundoffs of that element's size plus the tensor's root mean square.

The peer blames the first tensor that fails Polygraphy's elementwise comparison. In its favour, it gets the
best atol and rtol for each precision, chosen afterwards, and attention masks are left out of its comparison.
"""

import argparse
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import threading

from bisect_trt.backends.emulator import run_emulated
from bisect_trt.backends.engine import Build, Engine
from bisect_trt.backends.protocol import Run
from bisect_trt.case.case import Case
from bisect_trt.case.prepare import Workload, prepare
from bisect_trt.compare import MASK_SIZE, rms
from bisect_trt.graph.arrays import rounded
from bisect_trt.graph.model import FLOAT, Node
from bisect_trt.locate.marked import run_marked
from bisect_trt.locate.screen import observe_samples
from bisect_trt.locate.suspects import locate
from bisect_trt.options import Options
from bisect_trt.parallel import in_background
from bisect_trt.progress import Tracker
from bisect_trt.settings import Precision, Runtime
from bisect_trt.state import RunState
from bisect_trt.tensors.spec import Array
from scripts.models import INPUTS_FILE, MODEL_FILE, fetch
from tests.planted import run_spoiled

MODELS = ("minilm", "resnet50", "bart")
PRECISIONS: tuple[Precision, ...] = ("fp16", "bf16")
BEYOND_ROUNDING = 8
# For atol and rtol alike: 0, and eight steps a decade from 1e-5 to 1000.
TOLERANCES = np.append(0, np.logspace(-5, 3, 65))


def ordinary_rms(array: Array) -> float:
    return rms(array[np.abs(array) < MASK_SIZE])


def with_one_off(array: Array, place: float, by: float) -> Array:
    changed = array.copy()
    changed.flat[int(place * array.size)] += by
    return changed


def with_swapped_axes(array: Array, _: float) -> Array:
    return np.squeeze(array).swapaxes(-1, -2).reshape(array.shape)


# Each takes the right result, and a number from 0 to 1 that picks an element.
CHANGES: dict[str, Callable[[Array, float], Array]] = {
    "zeros": lambda array, _: np.zeros_like(array),
    "one element": lambda array, place: with_one_off(array, place, ordinary_rms(array) or 1),
    "10% scale": lambda array, _: array * np.float32(1.1),
    "swapped axes": with_swapped_axes,
    "inf": lambda array, place: with_one_off(array, place, np.inf),
    "wrong type": lambda array, _: array,
}


@dataclass(frozen=True)
class Fault:
    kind: str
    node: Node
    place: float

    @np.errstate(all="ignore")
    def spoil(self, right: Array) -> Array:
        return CHANGES[self.kind](right.astype(np.float32), self.place)


@dataclass(frozen=True)
class Outcome:
    model: str
    precision: Precision
    fault: Fault
    counts: bool
    blamed: str | None
    # Whether the peer blames the exact node, by atol and rtol.
    peer: Array

    @property
    def is_exact(self) -> bool:
        return self.blamed == self.fault.node.name


class FaultyEngine(Engine):
    runtime = Runtime("planted")

    def __init__(self, fault: Fault | None) -> None:
        super().__init__(Options(backend="emulator", jobs=1), None, threading.Event(), Tracker(None))
        self._fault = fault

    def warm_up(self, *_: object) -> None:
        """It needs no workers."""

    @np.errstate(all="ignore")
    def run(self, build: Build, **_: bool) -> Run:
        fault, graph = self._fault, build.graph
        if fault and fault.kind != "wrong type":
            return Run(run_spoiled(graph, build.feeds, [graph.node(fault.node.name)], fault.spoil))
        outputs = run_emulated(graph, build.feeds, False)
        if fault and (tensor := fault.node.writes[0]) in outputs:
            outputs[tensor] = outputs[tensor].astype(np.float16)
        return Run(outputs)


def first_suspect(workload: Workload, case: Case, fault: Fault) -> str | None:
    state = replace(RunState.open(workload.options), engine=FaultyEngine(fault))
    # The first node to fail its replay is the first suspect, so the slower steps run only if none does.
    if deviations := run_marked(case, state, in_background(Run)).deviations:
        return case.graph.producer[deviations[0].tensor].name
    suspects = locate(observe_samples(workload, state), state)
    return suspects[0].finding.node if suspects else None


@np.errstate(all="ignore")
def is_beyond_rounding(wrong: Array, right: Array, unit: float) -> bool:
    allowed = BEYOND_ROUNDING * unit * (np.abs(right) + ordinary_rms(right))
    return bool((np.abs(wrong - right) > allowed).any())


@np.errstate(all="ignore")
def fails_polygraphy(actual: Array, expected: Array) -> Array:
    """By atol and rtol. An element fails if it is past both, and NaN is past everything."""
    wanted = expected.astype(np.float64).ravel()
    gaps = np.nan_to_num(np.abs(actual.ravel() - wanted), nan=np.inf)
    gaps[np.abs(wanted) >= MASK_SIZE] = 0
    passed = (np.searchsorted(TOLERANCES, errors) for errors in (gaps, gaps / (np.abs(wanted) + 2e-16)))
    reached = np.zeros((len(TOLERANCES) + 1,) * 2, bool)
    reached[tuple(passed)] = True
    # An element that is past one pair of tolerances is past all tighter ones.
    return np.logical_or.accumulate(np.logical_or.accumulate(reached[::-1, ::-1], 0), 1)[-2::-1, -2::-1]


def victims(case: Case, kind: str) -> list[Node]:
    def suits(node: Node) -> bool:
        result = case.graph.type_of(node.writes[0])
        if result.dtype != FLOAT or node.writes[0] in case.static:
            return False
        if kind == "swapped axes":
            return sum(axis != 1 for axis in result.shape or ()) > 1
        return kind != "inf" or node.op in ("Conv", "Relu")

    return list(filter(suits, case.graph.nodes))


def study(model: str, precision: Precision, kinds: Sequence[str], seed: int) -> Iterator[Outcome]:
    folder, engine = fetch(model), FaultyEngine(None)
    workload = prepare(folder / MODEL_FILE, folder / INPUTS_FILE, Options(precision))
    case = workload.case(workload.samples[0], precision)
    held, expected = case.target.format, case.reference.fetch(case.graph.tensors)
    healthy = engine.run(case.marking(list(expected)).build).outputs
    # A fault changes no tensor before its own, so those fail as they do in the healthy engine.
    fails = [fails_polygraphy(healthy[name], array) for name, array in expected.items()]
    chance = random.Random(f"{seed} {model} {precision}")
    for kind in kinds:
        fault = Fault(kind, chance.choice(victims(case, kind)), chance.random())
        tensor = fault.node.writes[0]
        wrong = rounded(fault.spoil(healthy[tensor]), held.numpy)
        counts = kind == "wrong type" or is_beyond_rounding(wrong, healthy[tensor], held.unit)
        false_alarms = np.any(fails[: list(expected).index(tensor)], axis=0)
        peer = fails_polygraphy(wrong, expected[tensor]) & ~false_alarms
        yield Outcome(model, precision, fault, counts, first_suspect(workload, case, fault), peer)


def plan(count: int, seed: int) -> dict[tuple[str, Precision], list[str]]:
    """The kinds of fault to plant in each model and precision."""
    chance = random.Random(seed)
    kinds: dict[tuple[str, Precision], list[str]] = {pair: [] for pair in product(MODELS, PRECISIONS)}
    for index in range(count):
        kind = list(CHANGES)[index % len(CHANGES)]
        # The transformers have no Conv or Relu.
        kinds["resnet50" if kind == "inf" else chance.choice(MODELS), chance.choice(PRECISIONS)].append(kind)
    return {pair: planted for pair, planted in kinds.items() if planted}


def report(outcomes: Sequence[Outcome]) -> Iterator[str]:
    counted = [outcome for outcome in outcomes if outcome.counts]
    yield f"{len(counted)} of {len(outcomes)} faults move their node's result beyond rounding.\n"
    best = {}
    for precision in dict.fromkeys(outcome.precision for outcome in counted):
        hits = np.sum([outcome.peer for outcome in counted if outcome.precision == precision], axis=0)
        best[precision] = np.unravel_index(hits.argmax(), hits.shape)
        atol, rtol = TOLERANCES[list(best[precision])]
        yield f"Polygraphy's best tolerance in {precision}: atol {atol:.2g}, rtol {rtol:.2g}."
    yield "\n| Faults | Count | bisect-trt | Polygraphy |\n|---|---|---|---|"
    for label in ("all", *CHANGES, *MODELS, *PRECISIONS):
        if rows := [row for row in counted if label in ("all", row.fault.kind, row.model, row.precision)]:
            exact = sum(row.is_exact for row in rows), sum(row.peer[best[row.precision]] for row in rows)
            shares = " | ".join(f"{count} ({count / len(rows):.1%})" for count in exact)
            yield f"| {label} | {len(rows)} | {shares} |"
    yield ""
    for outcome in outcomes:
        # A fault within rounding may go unseen, but it must not be pinned on another node.
        if not outcome.is_exact and (outcome.counts or outcome.blamed):
            node = outcome.fault.node
            yield (
                f"Missed: {outcome.fault.kind} at {node.name} ({node.op}) of {outcome.model} "
                f"in {outcome.precision}. Blamed: {outcome.blamed or 'nothing'}."
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    outcomes: list[Outcome] = []
    for (model, precision), kinds in plan(arguments.faults, arguments.seed).items():
        print(f"{model} in {precision}: {len(kinds)} faults", file=sys.stderr, flush=True)
        outcomes += study(model, precision, kinds, arguments.seed)
    print(*report(outcomes), sep="\n")


if __name__ == "__main__":
    main()
