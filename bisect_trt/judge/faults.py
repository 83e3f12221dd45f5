"""What it takes for a candidate to show the same fault. Saved probes know a fault by its repr."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from bisect_trt.backends.protocol import Failure, Run
from bisect_trt.case.case import Case
from bisect_trt.case.choices import flips
from bisect_trt.case.emulated import emulated_outputs
from bisect_trt.compare import allowance, distance, magnitudes, outside
from bisect_trt.graph.arrays import rounded
from bisect_trt.graph.model import Graph
from bisect_trt.judge.judge import Deviation, judge
from bisect_trt.messages import normalized
from bisect_trt.result import Cause
from bisect_trt.tensors.dtypes import is_float
from bisect_trt.tensors.spec import Tensors

_WRONG_VALUES = ("wrong_values", "inf_or_nan")


@dataclass(frozen=True)
class Evidence:
    run: Run
    deviation: Deviation | None = None
    # Another execution of the same engine did not show the fault.
    is_race: bool = False


@dataclass(frozen=True, kw_only=True)
class Fault:
    # Nodes that every candidate holds.
    nodes: tuple[str, ...] = ()
    # Nodes at which it was seen, and around which to look first.
    near: tuple[str, ...] = ()
    # Tensors that are outputs of every candidate that computes them.
    marks: tuple[str, ...] = ()

    @property
    def needs_execution(self) -> bool:
        return True

    def prepared(self, case: Case) -> Case | None:
        """The candidate as it is to be probed, or None if it cannot show the fault."""
        return case

    def expected(self, case: Case) -> Tensors:
        """The outputs that a reproducer holds the engine to."""
        return case.expected

    def evidence(self, case: Case, run: Run) -> Evidence | None:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class WrongTensor(Fault):
    # Any one of these may be the wrong one.
    tensors: tuple[str, ...]
    cause: Cause
    # A candidate has to exceed what rounding allows by this factor, so that the fault stays plain to see.
    margin: float

    def prepared(self, case: Case) -> Case | None:
        return None if set(case.graph.outputs).isdisjoint(self.tensors) else case

    def evidence(self, case: Case, run: Run) -> Evidence | None:
        if run.failure:
            return None
        causes = _WRONG_VALUES if self.cause in _WRONG_VALUES else (self.cause,)
        for deviation in judge(case, run.outputs, run.outputs.keys() & self.tensors).deviations:
            if deviation.cause in causes and deviation.excess >= self.margin:
                return Evidence(run, deviation)
        return None


@dataclass(frozen=True, kw_only=True)
class NoResult(Fault):
    failure: Failure
    # Every node and tensor name that a message could hold.
    names: frozenset[str] = field(repr=False)

    @property
    def needs_execution(self) -> bool:
        return not self.failure.is_from_builder

    def evidence(self, case: Case, run: Run) -> Evidence | None:
        if not run.failure or run.failure.verdict != self.failure.verdict:
            return None
        names = self.names | names_in(case.build.graph)
        wanted, got = (signature(failure, names) for failure in (self.failure, run.failure))
        return Evidence(run) if wanted[0] in got and set(got) <= set(wanted) else None


def names_in(graph: Graph) -> frozenset[str]:
    """Of all nodes and tensors, those in bodies too."""
    written = (name for node in graph.at_any_depth.values() for name in node.writes)
    return frozenset((*graph.at_any_depth, *written, *graph.inputs, *graph.constants))


def signature(failure: Failure, names: Iterable[str]) -> list[str]:
    """The message's lines, without what differs between graphs that fail for the same reason."""
    if failure.verdict == "hang":
        return ["hang"]
    text = normalized(failure.message, names)
    lines = [" ".join(line.split()) for line in text.splitlines() if line.strip()] or [""]
    # What a process printed before it died is seldom the same twice.
    return lines[:1] if failure.verdict == "crash" else lines


@dataclass(frozen=True, kw_only=True)
class LostPrecision(Fault):
    cause: Cause
    # The distance from the reference that one of `marks` has to exceed, on the emulator and the engine.
    threshold: float
    # The user's own inputs, which may be what does not fit.
    spared_inputs: tuple[str, ...] = ()
    # `marks` are choices, and `threshold` is a share of them. Otherwise one near tie would do.
    counts_flips: bool = field(default=False, repr=False)

    def prepared(self, case: Case) -> Case | None:
        """Inputs are rounded beforehand, so that the fault is the graph's and not the boundary Cast's."""
        held, feeds = case.target.format, dict(case.feeds)
        for name, array in case.feeds.items():
            if array.dtype == np.float32 and name not in self.spared_inputs:
                if magnitudes(array)[1] > held.largest:
                    return None
                feeds[name] = rounded(array, held.numpy)
        if any(not np.array_equal(feeds[name], array) for name, array in case.feeds.items()):
            case = Case.of(case.graph, feeds, case.target)
        # Made-up values that are too large would show an error too, but not this one.
        results = case.reference.fetch([name for name in self.marks if name in case.reference.types])
        floats = (array for array in results.values() if is_float(array.dtype))
        if self.cause != "overflow" and any(magnitudes(array)[1] > held.largest for array in floats):
            return None
        return case if self.evidence(case, Run(emulated_outputs(case))) else None

    @np.errstate(all="ignore")
    def evidence(self, case: Case, run: Run) -> Evidence | None:
        for name, expected in case.reference.fetch(run.outputs.keys() & self.marks).items():
            actual = run.outputs[name]
            node = case.graph.producer[name]
            if self.counts_flips and flips(node, actual, expected).share <= self.threshold:
                continue
            if self.counts_flips and actual.shape != expected.shape:
                return Evidence(run, Deviation(name, self.cause, actual, expected))
            if actual.shape == expected.shape and distance(actual, expected).size > self.threshold:
                allowed = allowance(expected, self.threshold)
                wrong = outside(actual, expected, allowed)
                return Evidence(
                    run, Deviation(name, self.cause, actual, expected, wrong=wrong, allowed=allowed)
                )
        return None
