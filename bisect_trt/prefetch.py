"""Runs later steps ahead of time, while the run waits for an engine.

This only warms `RunState.cache`: it calls the ordinary steps at low priority and throws their results away.
So a run without it gives the same result, and a wrong guess costs only time.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from bisect_trt.case.prepare import Workload
from bisect_trt.case.samples import SampleSet
from bisect_trt.cure import find_cure, time_in_fp32
from bisect_trt.judge.observation import Observation, Observations
from bisect_trt.judge.tally import Tally
from bisect_trt.locate.observe import Preview
from bisect_trt.locate.screen import Observed
from bisect_trt.locate.suspects import Located, Suspect, of_engine, of_precision
from bisect_trt.notes import other_type_notes
from bisect_trt.parallel import Guesses
from bisect_trt.reduce.minimize import explain, first_verification, search_for
from bisect_trt.reduce.search import Search
from bisect_trt.reduce.shrink import Settled
from bisect_trt.result import Finding
from bisect_trt.state import RunState

# The plain engine and the marked one each take a worker. With no third, a guess would only delay them.
_FEWEST_JOBS = 3


@contextmanager
def prefetching(workload: Workload, state: RunState) -> Iterator[Callable[[object], None]]:
    """Yields the listener for `RunState.emit`."""
    with Guesses() as from_previews, Guesses() as from_suspects:
        yield _Prefetcher(workload, state.quiet(), from_previews, from_suspects).hear


@dataclass
class _Prefetcher:
    workload: Workload
    state: RunState
    # The first are abandoned once the faults are located, and the others when the run ends.
    from_previews: Guesses
    from_suspects: Guesses
    observed: Observations | None = None
    suspects: Sequence[Suspect] = ()

    def hear(self, event: object) -> None:
        has_spare_workers = self.state.jobs >= _FEWEST_JOBS
        match event:
            case Preview(observation) if has_spare_workers and len(self.workload.samples) == 1:
                self.from_previews.start(partial(self._look_into, observation))
            case Observed(observations):
                self.observed = observations
            case Located(suspects) if self.observed:
                self.suspects, findings = suspects, [suspect.finding for suspect in suspects]
                self.from_previews.abandon()
                if findings and all(finding.verdict == "precision" for finding in findings):
                    self._finish(self.observed, findings, self.from_suspects)
                elif findings and has_spare_workers:
                    # The real search may first wait for the engine's debug tensors.
                    if not suspects[0].is_located:
                        self.from_suspects.start(partial(search_for, suspects[0], self.state))
                    self.from_suspects.start(
                        partial(time_in_fp32, self.observed.of(findings[0].sample), self.state)
                    )
            case Settled(search, with_values) if has_spare_workers:
                search, evidence = search.copy(self.state), search.steps[-1].evidence
                # A wrong guess may have used up the spare worker.
                if not with_values:
                    self.state.engine.warm_up(search.best.target.settings)
                # A race takes too many fresh processes to spend on a guess.
                elif evidence and not evidence.is_race:
                    self.from_suspects.start(partial(first_verification, search))
                if self.observed and [search.fault] == [f for each in self.suspects for f in each.faults]:
                    self.from_suspects.start(partial(self._cure, self.observed, self.suspects[0], search))

    def _cure(self, observations: Observations, suspect: Suspect, search: Search) -> None:
        find_cure(observations, [explain(suspect, search)[0]], self.state)

    def _look_into(self, preview: Observation) -> None:
        # Its faults will be sought in an unrolled copy.
        if any(node.bodies for node in preview.case.graph.nodes):
            return
        suspects = of_engine(preview)
        # An engine nearly always has the emulator's precision faults.
        if not suspects and preview.is_damaged and (suspects := of_precision(preview, self.state)):
            samples = SampleSet(self.workload, self.state.engine.can_type_weakly)
            alone = Observations(samples, Tally(self.workload, preview.case, preview.criterion), [preview])
            self._finish(alone, [suspect.finding for suspect in suspects], self.from_previews)
        for suspect in suspects:
            search_for(suspect, self.state)

    def _finish(self, observations: Observations, findings: list[Finding], guesses: Guesses) -> None:
        """Neither the cure nor the other type has to wait for a reproducer to be verified."""
        guesses.start(partial(find_cure, observations, findings, self.state))
        if findings[0].verdict == "precision" and findings[0].cause != "quantization":
            guesses.start(partial(other_type_notes, observations, self.state))
