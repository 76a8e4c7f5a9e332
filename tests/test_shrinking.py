import random

import pytest

from rknn_legalize.toolkit.shrinking import fewest


@pytest.mark.parametrize("seed", range(40))
def test_only_the_needed_items_are_left(seed):
    draw = random.Random(seed)
    items = list(range(draw.randint(3, 300)))
    needed = sorted(draw.sample(items, draw.randint(1, 3)))
    assert fewest(items, lambda kept: set(needed) <= set(kept)) == needed


@pytest.mark.parametrize("first", range(0, 997, 83))
def test_neighbours_are_found_for_less_than_two_tests_of_the_whole(first):
    sizes = []

    def holds(kept):
        sizes.append(len(kept))
        return {first, first + 1, first + 2} <= set(kept)

    assert fewest(list(range(1000)), holds) == [first, first + 1, first + 2]
    assert sum(sizes) < 2 * 1000
