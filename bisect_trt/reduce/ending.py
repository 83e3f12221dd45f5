"""What follows a search: verification and experiments. Both start as soon as its result looks final."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from bisect_trt.diagnose.subject import Subject
from bisect_trt.parallel import Foresight
from bisect_trt.reduce.experiments import Experiments, experiment, references_agree
from bisect_trt.reduce.reproducer import Publication
from bisect_trt.reduce.search import Search
from bisect_trt.reduce.shrink import settle
from bisect_trt.reduce.verify import Verification, verify
from bisect_trt.result import Verdict


class Ending:
    """`foresee` is told, from another thread, of each result that looks final, and of its experiments."""

    def __init__(
        self, search: Search, verdict: Verdict, foresee: Callable[[Search, Experiments], None]
    ) -> None:
        self._search, self._verdict, self._foresee = search, verdict, foresee
        # The search as it stood at each of those results.
        self._paused: dict[Subject, Search] = {}
        self._verifications = Foresight[Subject, Verification](lambda best: verify(self._paused[best]))
        self._experiments = Foresight(self._look_ahead)
        self._agreements = Foresight(self._references_agree)

    def anticipate(self, are_values_final: bool) -> None:
        search, evidence = self._search, self._search.steps[-1].evidence
        if not search.leaves_workers_idle or search.best in self._paused:
            return
        self._start_experiments()
        if not are_values_final:
            # A wrong guess may have used up the spare worker.
            search.engine.expect_probes(search.best.target.settings)
        # A race takes too many fresh processes to spend on a guess.
        elif not (evidence and evidence.is_race):
            self._verifications.start(search.best)
            self._agreements.start(search.best)

    def conclude(self, start_again: Callable[[], bool], anonymize: bool) -> tuple[Verification, Experiments]:
        search, reduced = self._search, self._search.best
        search.engine.tracker.begin("verify")
        # Nearly always the first verification holds, so these need not wait for it.
        self._start_experiments()
        self._agreements.start(reduced)
        verification = settle(search, self._verifications.result(reduced), start_again)
        if anonymize:
            verification = verify(search, partial(Publication(search.best, anonymize).trial, search))
        has_held = search.best is reduced and search.attempts == 1
        experiments = self._experiments.result(reduced) if has_held else self._experiment(search)
        return verification, replace(experiments, references_agree=self._agreements.result(search.best))

    def _start_experiments(self) -> None:
        self._paused.setdefault(self._search.best, self._search.scout())
        self._experiments.start(self._search.best)

    def _look_ahead(self, best: Subject) -> Experiments:
        experiments = self._experiment(self._paused[best])
        self._foresee(self._paused[best], experiments)
        return experiments

    def _references_agree(self, best: Subject) -> bool | None:
        return references_agree(best) if self._verdict == "miscompile" else None

    def _experiment(self, search: Search) -> Experiments:
        return Experiments() if self._verdict == "precision" else experiment(search)
