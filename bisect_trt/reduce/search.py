"""The state of one reduction: the fault, the best candidate so far, and the way there."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TypeVar

import onnx

from bisect_trt.backends.engine import Engine
from bisect_trt.backends.reference import ReferenceFailure
from bisect_trt.diagnose.delta import sweep
from bisect_trt.diagnose.subject import Subject
from bisect_trt.graph.export import to_skeleton
from bisect_trt.graph.model import Graph
from bisect_trt.parallel import first
from bisect_trt.reduce.faults import Evidence, Fault
from bisect_trt.reduce.probes import ProbeLog
from bisect_trt.result import Shrink
from bisect_trt.tensors.spec import Tensors

Item = TypeVar("Item")

# Several scouts share the workers that the search leaves idle.
_SCOUT_JOBS = 3


@dataclass(frozen=True)
class Step:
    subject: Subject
    # None where the outcome was recalled from an earlier run.
    evidence: Evidence | None
    # None of the user's values is left in it.
    synthetic: bool
    shrink: Shrink

    @property
    def size(self) -> tuple[int, ...]:
        """What smaller means."""
        graph = self.subject.graph
        operands = sum(len(node.inputs) for node in graph.nodes)
        return len(graph.nodes), len(graph.outputs), operands, not self.synthetic, self.shrink.elements


class Search:
    def __init__(self, engine: Engine, fault: Fault, log: ProbeLog) -> None:
        self.engine, self.fault, self._log = engine, fault, log
        self.steps: list[Step] = []
        # For a fault that comes and goes: how often to try each candidate, and whether in new processes.
        self.attempts, self.fresh = 1, False
        self.is_scout = False
        self._fault_digest = hashlib.sha256(repr(fault).encode()).hexdigest()

    @property
    def best(self) -> Subject:
        return self.steps[-1].subject

    @property
    def leaves_workers_idle(self) -> bool:
        return len(self.best.graph.nodes) < self.engine.jobs and not (self.engine.is_emulator or self.fresh)

    def scout(self) -> "Search":
        """A copy to run a later pass on. All that it leaves behind is the outcomes of its probes."""
        scout = copy.copy(self)
        scout.steps, scout.is_scout = list(self.steps), True
        return scout

    def trial(self, subject: Subject, fresh: bool = False) -> Evidence | None:
        run = self.engine.run(subject.build, fresh=fresh, execute=self.fault.needs_execution)
        shown = [self.fault.evidence(subject, execution) for execution in run.executions]
        evidence = next(filter(None, shown), None)
        return evidence and replace(evidence, is_race=not all(shown))

    def adopt_first(
        self,
        label: str,
        items: Iterable[Item],
        make: Callable[[Item], Subject | None],
        synthetic: bool = False,
    ) -> Item | None:
        """Go on from the first candidate that shows the fault, and return the item that it was made of."""

        def test(numbered: tuple[int, Item]) -> tuple[Subject, Evidence | None] | None:
            try:
                made = make(numbered[1])
                return self._probe(subject) if made and (subject := self.fault.prepared(made)) else None
            except ReferenceFailure:
                return None

        jobs, remaining = _SCOUT_JOBS if self.is_scout else self.engine.jobs, enumerate(items, 1)
        place = (self._fault_digest, label, self.steps[-1].size if self.steps else ())
        # Where a scout has been, guesses behind the candidate that it adopted would only keep workers busy.
        scouted = islice(remaining, self._log.tried.get(place, 0))
        if not (found := first(test, scouted, jobs) or first(test, remaining, jobs)):
            return None
        (count, item), (subject, evidence) = found
        self._log.tried[place] = count
        self.adopt(label, subject, evidence, synthetic)
        return item

    def adopt(self, label: str, subject: Subject, evidence: Evidence | None, synthetic: bool = False) -> None:
        graph = subject.graph
        elements = sum(array.size for array in (*subject.feeds.values(), *graph.constants.values()))
        shrink = Shrink(label, self.engine.tracker.probes, len(graph.nodes), elements)
        synthetic = synthetic or any(step.synthetic for step in self.steps)
        self.steps.append(Step(subject, evidence, synthetic, shrink))
        if not self.is_scout:
            self.engine.tracker.nodes_left(len(graph.nodes))

    def drop(self, label: str, items: Sequence[Item], make: Callable[[list[Item]], Subject | None]) -> None:
        """Drop as many items as can go. `make` builds the candidate that keeps the given ones."""
        sweep(items, lambda candidates: self.adopt_first(label, candidates, make))

    def _probe(self, subject: Subject) -> tuple[Subject, Evidence | None] | None:
        context = (self._fault_digest, self.engine.digest(subject.build), self.attempts, self.fresh)
        key = hashlib.sha256(repr(context).encode()).hexdigest()[:32]
        with self._log.turn_for(key):
            if (shown := self._log.recall(key)) is not None:
                return (subject, self._log.scouted.get(key)) if shown else None
            evidence = next(
                filter(None, (self.trial(subject, self.fresh) for _ in range(self.attempts))), None
            )
            if evidence and self.is_scout:
                self._log.scouted[key] = evidence
            self._log.record(key, evidence is not None)
        return (subject, evidence) if evidence else None


def rebuilt(subject: Subject, graph: Graph, feeds: Tensors) -> Subject | None:
    """A candidate whose values are not those of `subject`. None unless it is valid ONNX."""
    candidate = Subject.of(graph, feeds, subject.target)
    try:
        onnx.checker.check_model(to_skeleton(candidate.build.graph)[0], full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return None
    return candidate
