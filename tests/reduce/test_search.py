"""A search that follows a scout."""

import pytest

from bisect_trt.backends.choose import Choice
from bisect_trt.backends.engine import Engine
from bisect_trt.options import Options
from bisect_trt.progress import Tracker
from bisect_trt.reduce.faults import Evidence, Fault
from bisect_trt.reduce.probes import ProbeLog
from bisect_trt.reduce.search import Search
from tests.graph.models import subject_of
from tests.random_graphs import random_graph


class Everywhere(Fault):
    def evidence(self, subject, run):
        return Evidence(run)


@pytest.fixture
def search():
    engine = Engine(Choice("emulator"), Options(jobs=8), Tracker(None))
    yield Search(engine, Everywhere(), ProbeLog(None))
    engine.close()


def adopted(search, items, first_to_show):
    subject = subject_of(*random_graph(0, 3), "fp32")
    return search.adopt_first("guess", items, lambda item: subject if item >= first_to_show else None)


def test_nothing_is_tried_behind_the_candidate_that_a_scout_adopted(search):
    assert adopted(search.scout(), range(20), first_to_show=2) == 2
    items = iter(range(20))
    assert adopted(search, items, first_to_show=2) == 2
    assert (next(items), search.engine.tracker.probes) == (3, 1)


@pytest.mark.parametrize(("first_to_show", "expected"), [(0, 0), (3, 3), (19, 19), (20, None)])
def test_a_scout_that_tried_other_candidates_does_not_mislead(search, first_to_show, expected):
    adopted(search.scout(), range(20), first_to_show=2)
    assert adopted(search, range(20), first_to_show) == expected
