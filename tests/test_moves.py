"""The algebra of Transposes, against numpy."""

import numpy as np
import pytest

from rknn_legalize.ir.moves import as_transpose, frontings


def drawn(seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(2, 5, random.integers(2, 6)).tolist()
    perm = random.permutation(len(sizes)).tolist()
    return sizes, perm, np.arange(np.prod(sizes)).reshape(sizes).transpose(perm).ravel()


@pytest.mark.parametrize("seed", range(20))
def test_transpose_is_found_from_the_order_of_its_values(seed):
    order = drawn(seed)[2]
    sizes, perm = as_transpose(order)
    assert (np.arange(order.size).reshape(sizes).transpose(perm).ravel() == order).all()


@pytest.mark.parametrize("order", [[1, 2, 3, 0], [0, 2, 1], [0, 1, 3, 2], [3, 2, 1, 0]])
def test_other_orders_are_no_transposes(order):
    assert as_transpose(np.array(order)) is None


@pytest.mark.parametrize("seed", range(20))
def test_axes_moved_to_the_front_in_turn_make_the_transpose(seed):
    sizes, perm, order = drawn(seed)
    row = np.arange(order.size)
    for passed, size in frontings(sizes, perm):
        row = row.reshape(passed, size, -1).swapaxes(0, 1).ravel()
    assert (row == order).all()
