"""The state of one reduction: the fault, the best candidate so far, and the way there."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx

from bisect_trt.backends.reference import ReferenceFailure
from bisect_trt.case.case import Case
from bisect_trt.ddmin import sweep
from bisect_trt.graph.bodies import depths, is_glue
from bisect_trt.graph.export import to_skeleton
from bisect_trt.graph.model import Graph
from bisect_trt.judge.executions import evidence_in
from bisect_trt.judge.faults import Evidence, Fault
from bisect_trt.parallel import first
from bisect_trt.result import Shrink
from bisect_trt.state import RunState
from bisect_trt.tensors.spec import Tensors


@dataclass(frozen=True)
class Step:
    case: Case
    # None where the outcome was recalled from an earlier run.
    evidence: Evidence | None
    # None of the user's values is left in it.
    synthetic: bool
    shrink: Shrink

    @property
    def size(self) -> tuple[list[int], list[int]]:
        """What smaller means. Less control flow comes first, though unrolling it adds nodes."""
        graph = self.case.graph
        own = sum(not is_glue(name) for name in graph.at_any_depth)
        operands = sum(len(node.inputs) for node in graph.nodes)
        width = sum(sum(each.max) - sum(each.min) for each in self.case.profile)
        structure = [len(graph.nodes), own, len(graph.outputs), operands]
        return depths(graph.nodes), [*structure, not self.synthetic, self.shrink.elements, width]


class Search:
    def __init__(self, state: RunState, fault: Fault) -> None:
        self.state, self.fault = state, fault
        self.steps: list[Step] = []
        # Of the whole model. A cut also makes constants of what was computed from the inputs.
        self.from_model: set[str] = set()
        # For a fault that comes and goes: how often to try each candidate, and whether in new processes.
        self.attempts, self.fresh = 1, False
        self._fault_digest = hashlib.sha256(repr(fault).encode()).hexdigest()

    @property
    def best(self) -> Case:
        return self.steps[-1].case

    def copy(self, state: RunState | None = None) -> "Search":
        """As it stands now, whatever becomes of this one."""
        other = copy.copy(self)
        other.steps, other.state = list(self.steps), state or self.state
        return other

    def trial(self, case: Case, fresh: bool = False) -> Evidence | None:
        execute = self.fault.needs_execution
        run = self.state.engine.run(case.build, fresh=fresh, execute=execute, impatient=not fresh)
        return evidence_in(run, partial(self.fault.evidence, case))

    def adopt_first[Item](
        self, label: str, items: Iterable[Item], make: Callable[[Item], Case | None], synthetic: bool = False
    ) -> Item | None:
        """Go on from the first candidate that shows the fault, and return the item that it was made of."""
        if not (found := first(partial(self.test, make), items, self.state.jobs)):
            return None
        item, (case, evidence) = found
        self.adopt(label, case, evidence, synthetic)
        return item

    def test[Item](
        self, make: Callable[[Item], Case | None], item: Item
    ) -> tuple[Case, Evidence | None] | None:
        try:
            made = make(item)
            found = self.probe(case) if made and (case := self.fault.prepared(made)) else None
            # The first guess is a cut of what the user builds. Later ones may fit only one size.
            return found if found and (not self.steps or found[0].extents.is_valid) else None
        except ReferenceFailure:
            return None

    def adopt(self, label: str, case: Case, evidence: Evidence | None, synthetic: bool = False) -> None:
        graph = case.graph
        elements = sum(array.size for array in (*case.feeds.values(), *graph.constants.values()))
        shrink = Shrink(label, self.state.progress.probes, len(graph.nodes), elements)
        synthetic = synthetic or any(step.synthetic for step in self.steps)
        self.steps.append(Step(case, evidence, synthetic, shrink))
        self.state.progress.nodes_left(len(graph.nodes))

    def drop[Item](
        self, label: str, items: Sequence[Item], make: Callable[[list[Item]], Case | None]
    ) -> None:
        """Drop as many items as can go. `make` builds the candidate that keeps the given ones."""
        sweep(items, lambda candidates: self.adopt_first(label, candidates, make))

    def probe(self, case: Case) -> tuple[Case, Evidence | None] | None:
        """None unless it shows the fault. An outcome that an earlier run saved comes with no evidence."""

        def evidence() -> Evidence | None:
            return next(filter(None, (self.trial(case, self.fresh) for _ in range(self.attempts))), None)

        shown = self.state.cache.probe(self.digest(case), evidence)
        return (case, None if shown is True else shown) if shown else None

    def digest(self, case: Case) -> str:
        """Of all that decides what the case shows in this search."""
        context = (self._fault_digest, self.state.engine.digest(case.build), self.attempts, self.fresh)
        return hashlib.sha256(repr(context).encode()).hexdigest()[:32]


def rebuilt(case: Case, graph: Graph, feeds: Tensors) -> Case | None:
    """A candidate whose values are not those of `case`. None unless it is valid ONNX."""
    candidate = replace(Case.of(graph, feeds, case.target), marked=case.marked)
    # The checker refuses a plugin that has no domain, though TensorRT takes it.
    if any(node.oracle and not node.domain for node in graph.nodes):
        return candidate
    try:
        onnx.checker.check_model(to_skeleton(candidate.build.graph)[0], full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return None
    return candidate
