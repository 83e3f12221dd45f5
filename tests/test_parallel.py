import threading

import pytest

from bisect_trt.cache import Cache
from bisect_trt.parallel import (
    Abandoned,
    Guesses,
    Stopped,
    checkpoint,
    first,
    in_background,
    in_parallel,
    is_abandoned,
    stoppable,
)


def test_the_earliest_item_wins_even_if_a_later_one_ends_first():
    later_ended = threading.Event()

    def test(item):
        if item == "later":
            later_ended.set()
        return later_ended.wait(30) and item.upper()

    assert first(test, ["earlier", "later"], 2) == ("earlier", "EARLIER")


def test_a_test_that_can_no_longer_matter_is_told_so():
    started, returned, told = threading.Event(), threading.Event(), threading.Event()

    def test(item):
        if item == "earlier":
            return started.wait(30) and not is_abandoned()
        started.set()
        if returned.wait(30) and is_abandoned():
            told.set()
        return False

    assert first(test, ["earlier", "later"], 2) == ("earlier", True)
    returned.set()
    assert told.wait(30)


@pytest.mark.parametrize("jobs", [1, 3])
def test_items_are_drawn_only_as_they_are_needed(jobs):
    items = iter(range(100))
    assert first(lambda item: item >= 5, items, jobs) == (5, True)
    assert next(items) == 5 + jobs
    assert first(lambda _: False, items, jobs) is None


def test_all_that_a_guess_started_is_abandoned_with_it():
    go_on = threading.Event()

    def look(_=None):
        return go_on.wait(30) and is_abandoned()

    with Guesses() as guesses:
        nested = guesses.start(lambda: [in_background(look).result(), *in_parallel(look, range(2), 2)])
        search = guesses.start(lambda: first(lambda _: not look(), range(1000), 2))
    go_on.set()
    assert nested.result() == [True] * 3
    assert isinstance(search.exception(), Abandoned)
    assert not is_abandoned()


def test_a_stop_reaches_all_that_the_work_started():
    stop, started = threading.Event(), threading.Event()

    def search():
        return first(
            lambda _: in_background(lambda: (started.set(), stop.wait(30), checkpoint())).result(), [0], 1
        )

    running = stoppable(search, stop)
    assert started.wait(30)
    stop.set()
    assert isinstance(running.exception(), Stopped)
    checkpoint()


def test_an_answer_is_worked_out_once_and_an_abandoned_one_is_not_kept():
    cache, calls = Cache(), []

    def abandoned():
        raise Abandoned

    with pytest.raises(Abandoned):
        cache.answer("question", abandoned)
    answers = in_parallel(lambda _: cache.answer("question", lambda: calls.append(1) or 42), range(8), 8)
    assert (answers, calls) == ([42] * 8, [1])
