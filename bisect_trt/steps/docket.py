"""The faults of one run. Reducing one can show that another is the same, or that there is one more."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from bisect_trt.backends.engine import Engine
from bisect_trt.cure import EngineFault
from bisect_trt.diagnose.judge import judge_run
from bisect_trt.diagnose.layers import first_wrong_layer, layer_of
from bisect_trt.parallel import first
from bisect_trt.reduce.faults import Fault
from bisect_trt.reduce.nodes import with_nodes
from bisect_trt.reduce.probes import ProbeLog
from bisect_trt.result import Finding
from bisect_trt.steps import suspects
from bisect_trt.steps.investigate import Investigation, investigate
from bisect_trt.steps.locate import Located
from bisect_trt.steps.suspects import Suspect

# Further faults are reported too, but without a reproducer.
_MOST_REDUCED = 8

EngineFaults = tuple[EngineFault, ...]


class Docket:
    """`foresee` may be told, from another thread, what the engine's faults will likely turn out to be."""

    def __init__(
        self,
        located: Located,
        engine: Engine,
        log: ProbeLog,
        anonymize: bool,
        foresee: Callable[[EngineFaults], object],
    ) -> None:
        self._located, self._engine, self._anonymize = located, engine, anonymize
        self._foresee = foresee
        self._examination = examination = located.examination
        self._log = log
        self._done: list[Investigation] = []
        self._waiting = list(located.suspects)
        self._aftereffects: dict[tuple[str, str, frozenset[str]], bool] = {}
        is_hidden = not all(suspect.is_located for suspect in self._waiting)
        if is_hidden and (
            layer := first_wrong_layer(examination.subject, examination.survey, examination.inspected())
        ):
            hints = [[name for name in layer.nodes if name in examination.subject.graph.position]]
            self._waiting = [
                each if each.is_located else replace(each, hints=hints) for each in self._waiting
            ]

    @property
    def findings(self) -> list[Finding]:
        """Whole at any moment, so that a run can be stopped."""
        layers = self._examination.inspected().layers
        found = [each.finding for each in self._done] + [each.finding for each in self._waiting]
        return [replace(f, layer=layer.name) if (layer := layer_of(f.node, layers)) else f for f in found]

    @property
    def engine_faults(self) -> EngineFaults:
        return _engine_faults([*self._done, *(Investigation(each.finding) for each in self._waiting)])

    def reduce_all(self) -> None:
        while self._waiting and len(self._done) < _MOST_REDUCED:
            suspect = self._waiting[0]
            self._engine.expect_probes(self._examination.subject.target.settings)
            if not self._is_aftereffect(suspect, self._done):
                foresee = partial(self._foresee_if_last, list(self._done), self._waiting[1:])
                self._done.append(investigate(suspect, self._engine, self._log, self._anonymize, foresee))
                if not suspect.is_located and self._done[-1].finding.reproducer:
                    self._engine.tracker.news(self._done[-1].finding.headline)
            del self._waiting[0]
            self._engine.raise_if_stopped()

    def look_further(self) -> bool:
        """One fault hides another that spoils the same outputs, so judge the model without those known."""
        faults = [finding for finding in self.findings if finding.verdict != "precision"]
        if (
            self._engine.is_emulator
            or len(self._done) >= _MOST_REDUCED
            or not all(f.reproducer for f in faults)
        ):
            return False
        precision = self._located.precision
        cured = self._examination.subject.keeping(precision.keeping.nearby if precision else ())
        blamed = {name for finding in faults for name in (finding.node, *finding.repeats)}
        rest = with_nodes(cured, Fault(), [name for name in cured.node_names if name not in blamed])
        # Where nothing failed to build or run, a failure now would be one of our own making.
        if not rest or ((run := self._engine.run(rest.build)).failure and not self._examination.run.failure):
            return False
        if run.failure:
            self._waiting.append(suspects.failed(rest, run.failure))
        elif deviations := judge_run(rest, run)[1]:
            self._waiting.append(suspects.hidden(rest, deviations, bool(self._examination.inside.errors)))
        else:
            return False
        self.reduce_all()
        return True

    def _foresee_if_last(
        self, earlier: list[Investigation], later: list[Suspect], likely: Investigation
    ) -> None:
        done = [*earlier, likely]
        # Two searches for one precision cure would get in each other's way.
        if not self._located.precision and all(self._is_aftereffect(suspect, done) for suspect in later):
            self._foresee(_engine_faults(done))

    def _is_aftereffect(self, suspect: Suspect, done: Sequence[Investigation]) -> bool:
        """Engines compute some tensors twice, so an operand that looks right can pass on an error."""
        earlier = frozenset(each.finding.node for each in done if each.finding.verdict == "miscompile")
        if suspect.finding.verdict != "miscompile" or not suspect.is_located or suspect.finding.repeats:
            return False
        whole, fault = suspect.wholes[-1], suspect.faults[0]
        if not earlier or earlier.isdisjoint(suspect.upstream):
            return False

        def shows(nodes: Sequence[str]) -> bool:
            part = with_nodes(whole, fault, nodes)
            return not part or bool(fault.evidence(part, self._engine.run(part.build)))

        if (key := (suspect.finding.node, suspect.finding.cause, earlier)) not in self._aftereffects:
            others = [name for name in whole.node_names if name not in earlier]
            self._aftereffects[key] = not first(shows, [[], others], self._engine.jobs)
        return self._aftereffects[key]


def _engine_faults(investigations: Sequence[Investigation]) -> EngineFaults:
    return tuple(
        EngineFault.of(each.finding, each.hiding, each.is_unsteady)
        for each in investigations
        if each.finding.verdict != "precision"
    )
