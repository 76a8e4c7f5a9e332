"""The algebra of Transposes, against numpy."""

import numpy as np
import pytest

from rknn_legalize.ir.moves import frontings


def drawn(seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(2, 5, random.integers(2, 6)).tolist()
    perm = random.permutation(len(sizes)).tolist()
    return sizes, perm, np.arange(np.prod(sizes)).reshape(sizes).transpose(perm).ravel()


@pytest.mark.parametrize("seed", range(20))
def test_axes_moved_to_the_front_in_turn_make_the_transpose(seed):
    sizes, perm, order = drawn(seed)
    row = np.arange(order.size)
    for passed, size in frontings(sizes, perm):
        row = row.reshape(passed, size, -1).swapaxes(0, 1).ravel()
    assert (row == order).all()
