import math
import random

import pytest

from bisect_trt.ddmin import drop_all_spare, sweep
from bisect_trt.parallel import first


def search(shrink, size, passes, jobs=1):
    """What `shrink` keeps of `size` items, and how many tests that took."""
    tested = []

    def test(kept):
        tested.append(kept)
        return passes(set(kept))

    def accept_first(candidates):
        found = first(test, candidates, jobs)
        return found[0] if found else None

    return shrink(range(size), accept_first), len(tested)


@pytest.mark.parametrize("shrink", [sweep, drop_all_spare])
def test_exactly_the_needed_items_stay_at_a_logarithmic_cost(shrink):
    chance = random.Random(0)
    for _ in range(150):
        size = round(2 ** chance.uniform(0, 12))
        needed = chance.sample(range(size), min(size, chance.randrange(7)))
        kept, tests = search(shrink, size, set(needed).issubset)
        assert kept == sorted(needed)
        assert tests <= 2 * (len(needed) + 1) * (math.log2(size) + 1), (size, needed)


def test_no_item_can_go_and_the_jobs_do_not_matter_even_where_the_test_is_erratic():
    for seed in range(40):

        def passes(kept, seed=seed):
            return len(kept) == 40 or (
                seed in kept and random.Random(f"{seed} {sorted(kept)}").random() < 0.4
            )

        kept, *others = (search(drop_all_spare, 40, passes, jobs)[0] for jobs in (1, 2, 7))
        assert others == [kept, kept]
        assert passes(set(kept))
        assert not any(passes(set(kept) - {item}) for item in kept)
