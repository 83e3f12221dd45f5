"""Turns the end of a search into what upstream gets to see."""

import re
from dataclasses import replace
from functools import partial

import numpy as np

from bisect_trt.backends.engine import Build
from bisect_trt.backends.protocol import Run
from bisect_trt.case.case import Case
from bisect_trt.case.emulated import emulated_outputs
from bisect_trt.case.tolerance import tolerance_for
from bisect_trt.compare import OUTPUT_BOUND, as_numbers, describe
from bisect_trt.graph.anonymize import anonymous_names, renamed
from bisect_trt.graph.arrays import as_type
from bisect_trt.graph.bare import bare
from bisect_trt.graph.export import to_model, to_skeleton
from bisect_trt.graph.model import LOW_TYPES
from bisect_trt.judge.allowance import MARGIN
from bisect_trt.judge.executions import evidence_in
from bisect_trt.judge.faults import Evidence
from bisect_trt.judge.judge import Deviation
from bisect_trt.messages import without_names
from bisect_trt.reduce.experiments import Experiments
from bisect_trt.reduce.search import Search
from bisect_trt.reduce.tactics import needed_tactics
from bisect_trt.reduce.verify import Verification
from bisect_trt.result import Reproducer, Tolerance
from bisect_trt.tensors.dtypes import is_float
from bisect_trt.tensors.spec import Array

_UNNAMED = "..."
# So that a fault still breaks a tolerance that is doubled, as Polygraphy needs it to be.
_ROOM = 2.5


class AnonymizedBuild:
    """A case's build as upstream sees it: bare, and on request under other names."""

    def __init__(self, case: Case, anonymize: bool) -> None:
        self.case, self.is_anonymous, own = case, anonymize, case.build
        self._nodes, self._tensors = anonymous_names(own.graph) if anonymize else ({}, {})
        graph = renamed(bare(own.graph), self._nodes, self._tensors) if anonymize else bare(own.graph)
        feeds = {self.tensor(name): array for name, array in own.feeds.items()}
        profile = tuple(replace(each, input=self.tensor(each.input)) for each in own.settings.profile)
        self.build = Build(
            graph, feeds, replace(own.settings, profile=profile), tuple(map(self.node, own.keep_fp32))
        )

    @property
    def is_changed(self) -> bool:
        """Whether an engine would get another model than the search gave it."""
        return bool(to_skeleton(self.build.graph)[0] != to_skeleton(self.case.build.graph)[0])

    def node(self, name: str) -> str:
        return self._nodes.get(name, _UNNAMED) if self.is_anonymous else name

    def tensor(self, name: str) -> str:
        return self._tensors.get(name, _UNNAMED) if self.is_anonymous else name

    def message(self, text: str) -> str:
        """A message from before the renaming, without the user's names."""
        names = {*self._nodes, *self._tensors}
        # Compilers turn names into identifiers.
        return without_names(text, names | {re.sub(r"\W", "_", name) for name in names}, _UNNAMED)

    def trial(self, search: Search, fresh: bool) -> Evidence | None:
        run = search.state.engine.run(self.build, fresh=fresh, impatient=not fresh)
        return evidence_in(run, partial(self._evidence, search))

    def _evidence(self, search: Search, run: Run) -> Evidence | None:
        outputs = {name: run.outputs[self.tensor(name)] for name in self.case.graph.outputs if run.outputs}
        failure = run.failure and replace(run.failure, message=self._in_users_names(run.failure.message))
        evidence = search.fault.evidence(self.case, replace(run, outputs=outputs, failure=failure))
        return evidence and replace(evidence, run=replace(evidence.run, failure=run.failure))

    def _in_users_names(self, text: str) -> str:
        users = {new: old for names in (self._nodes, self._tensors) for old, new in names.items()}
        return re.sub(r"[^\W_]+_\d+", lambda name: users.get(name[0], name[0]), text)


def make_reproducer(
    search: Search,
    public: AnonymizedBuild,
    node: str,
    evidence: Evidence,
    verification: Verification,
    experiments: Experiments | None,
) -> Reproducer:
    """`experiments` is None where the search was stopped early."""
    case, deviation, failure = public.case, evidence.deviation, evidence.run.failure
    graph = case.build.graph
    expected = {
        name: as_type(array, graph.types[name].numpy) if graph.dtype(name) in LOW_TYPES else array
        for name, array in search.fault.expected(case).items()
    }
    rtol = MARGIN * case.target.format.unit
    emulated = emulated_outputs(case, force_tf32=case.target.may_use_tf32)
    tolerances = {
        name: tolerance_for(array, [emulated.get(name, array)], rtol) for name, array in expected.items()
    }
    mismatch = None
    if deviation:
        name = deviation.tensor
        mismatch = describe(public.tensor(name), deviation.actual, expected[name], deviation.wrong)
        tolerances[name] = _separating(deviation, expected[name], tolerances[name])
    message = failure.message if failure else None
    if message and not verification.evidence:
        message = public.message(message)
    vanishes = []
    if experiments:
        vanishes += ["building in fp32"] * experiments.vanishes_in_fp32
        vanishes += (f"marking {public.tensor(name)} as an output" for name in experiments.hiding)
        vanishes += ["dropping any one node"] * (len(case.graph.nodes) > max(len(search.fault.nodes), 1))
    return Reproducer(
        model=to_model(public.build.graph),
        inputs=public.build.feeds,
        expected={public.tensor(name): array for name, array in expected.items()},
        tolerances={public.tensor(name): tolerance for name, tolerance in tolerances.items()},
        node=public.node(node),
        mismatch=mismatch,
        message=message,
        synthetic=search.steps[-1].synthetic,
        anonymized=public.is_anonymous,
        runs=verification.runs,
        failures=verification.failures,
        minimal=experiments is not None,
        vanishes_with=tuple(vanishes),
        keep_fp32=public.build.keep_fp32,
        references_agree=experiments.references_agree if experiments else None,
        history=tuple(step.shrink for step in search.steps),
        from_builder=bool(failure and failure.is_from_builder),
        crash_code=failure.code if failure else None,
        timeout=failure.timeout if failure else None,
        condition=evidence.run.condition,
        tactics=needed_tactics(search, public),
        profile=public.build.settings.profile,
    )


@np.errstate(all="ignore")
def _separating(deviation: Deviation, expected: Array, usual: Tolerance) -> Tolerance:
    """As wide as rounding may need, but never so wide that the fault passes."""
    if deviation.allowed is None or deviation.wrong is None:
        return usual
    sizes = np.abs(as_numbers(expected))
    errors = np.abs(as_numbers(deviation.actual) - as_numbers(expected))
    errors = np.where(deviation.wrong, np.where(np.isnan(errors), np.inf, errors), 0)
    worst = int(np.argmax(errors))
    most_atol = float(errors[worst]) / _ROOM
    most_rtol = float(np.fmin(most_atol / sizes[worst], OUTPUT_BOUND)) if is_float(expected.dtype) else 0
    # The judge allowed for the last nodes only, where earlier tensors are outputs too.
    allowed = np.maximum(deviation.allowed, usual.atol + usual.rtol * sizes)

    def largest(values: Array) -> float:
        return float(values[np.isfinite(values)].max(initial=0))

    atol = min(largest(allowed - min(usual.rtol, most_rtol) * sizes), most_atol)
    rtol = min(
        max(largest((allowed - atol) / sizes), usual.rtol) if atol == most_atol else usual.rtol, most_rtol
    )
    return Tolerance(float(f"{atol:.2g}"), float(f"{rtol:.2g}"))
