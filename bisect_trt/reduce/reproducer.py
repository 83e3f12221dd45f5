"""Turns the end of a search into what upstream gets to see."""

from dataclasses import replace

import numpy as np

from bisect_trt.backends.engine import Build
from bisect_trt.diagnose.bound import tolerance_for
from bisect_trt.diagnose.compare import as_numbers, describe, is_float
from bisect_trt.diagnose.judge import Deviation
from bisect_trt.diagnose.subject import Subject
from bisect_trt.diagnose.survey import emulated_outputs
from bisect_trt.diagnose.yardstick import MARGIN
from bisect_trt.graph.anonymize import anonymous_names, renamed
from bisect_trt.graph.arrays import as_type
from bisect_trt.graph.export import to_model
from bisect_trt.graph.model import LOW_TYPES
from bisect_trt.reduce.experiments import Experiments
from bisect_trt.reduce.faults import Evidence, without_names
from bisect_trt.reduce.search import Search
from bisect_trt.reduce.verify import Verification
from bisect_trt.result import Reproducer, Tolerance


class Publication:
    """A subject's build under the names that upstream sees."""

    def __init__(self, subject: Subject, anonymize: bool) -> None:
        self.subject, self.is_anonymous, self.build = subject, anonymize, subject.build
        self._nodes, self._tensors = anonymous_names(self.build.graph) if anonymize else ({}, {})
        if anonymize:
            graph = renamed(self.build.graph, self._nodes, self._tensors)
            feeds = {self.tensor(name): array for name, array in self.build.feeds.items()}
            self.build = Build(graph, feeds, self.build.settings, tuple(map(self.node, self.build.keep_fp32)))

    def node(self, name: str) -> str:
        return self._nodes.get(name, name)

    def tensor(self, name: str) -> str:
        return self._tensors.get(name, name)

    def message(self, text: str) -> str:
        """Only a message from before the renaming holds the user's names."""
        return without_names(
            text, {*self._nodes, *self._tensors} - {*self._nodes.values(), *self._tensors.values()}, "..."
        )

    def trial(self, search: Search, fresh: bool) -> Evidence | None:
        run = search.engine.run(self.build, fresh=fresh)
        outputs = {name: run.outputs[self.tensor(name)] for name in self.subject.graph.outputs if run.outputs}
        message = run.failure and without_names(
            run.failure.message, [*self._nodes.values(), *self._tensors.values()], "@"
        )
        failure = run.failure and replace(run.failure, message=message or "")
        evidence = search.fault.evidence(self.subject, replace(run, outputs=outputs, failure=failure))
        return evidence and replace(evidence, run=replace(evidence.run, failure=run.failure))


def make_reproducer(
    search: Search,
    public: Publication,
    node: str,
    evidence: Evidence,
    verification: Verification,
    experiments: Experiments | None,
) -> Reproducer:
    """`experiments` is None where the search was stopped early."""
    subject, deviation, failure = public.subject, evidence.deviation, evidence.run.failure
    graph = subject.build.graph
    expected = {
        name: as_type(array, graph.types[name].numpy) if graph.dtype(name) in LOW_TYPES else array
        for name, array in subject.expected.items()
    }
    rtol = MARGIN * subject.target.format.unit
    emulated = emulated_outputs(subject)
    tolerances = {
        name: tolerance_for(array, [emulated.get(name, array)], rtol) for name, array in expected.items()
    }
    mismatch = None
    if deviation:
        name = deviation.tensor
        mismatch = describe(public.tensor(name), deviation.actual, expected[name], deviation.wrong)
        tolerances[name] = _separating(deviation, rtol) or tolerances[name]
    vanishes = []
    if experiments:
        vanishes += ["building in fp32"] * experiments.vanishes_in_fp32
        vanishes += (f"marking {public.tensor(name)} as an output" for name in experiments.hiding)
        vanishes += ["dropping any one node"] * (len(subject.graph.nodes) > max(len(search.fault.nodes), 1))
    return Reproducer(
        model=to_model(public.build.graph),
        inputs=public.build.feeds,
        expected={public.tensor(name): array for name, array in expected.items()},
        tolerances={public.tensor(name): tolerance for name, tolerance in tolerances.items()},
        node=public.node(node),
        mismatch=mismatch,
        message=public.message(failure.message) if failure else None,
        synthetic=search.steps[-1].synthetic,
        anonymized=public.is_anonymous,
        runs=verification.runs,
        failures=verification.failures,
        minimal=experiments is not None,
        vanishes_with=tuple(vanishes),
        keep_fp32=public.build.keep_fp32,
        references_agree=experiments.references_agree if experiments else None,
        history=tuple(step.shrink for step in search.steps),
    )


@np.errstate(all="ignore")
def _separating(deviation: Deviation, rtol: float) -> Tolerance | None:
    """As wide as rounding may need, but never so wide that the fault passes, even if it is doubled."""
    if deviation.allowed is None or deviation.wrong is None:
        return None
    sizes = np.abs(as_numbers(deviation.expected))
    errors = np.nan_to_num(np.abs(as_numbers(deviation.actual) - as_numbers(deviation.expected)), nan=np.inf)
    worst = int(np.argmax(np.where(deviation.wrong, errors, 0)))
    rtol = min(rtol, float(errors[worst] / sizes[worst]) / 2.5) if is_float(deviation.expected) else 0
    needed = deviation.allowed - rtol * sizes
    atol = min(float(needed[np.isfinite(needed)].max(initial=0)), float(errors[worst]) / 2.5)
    return Tolerance(float(f"{atol:.2g}"), float(f"{rtol:.2g}"))
