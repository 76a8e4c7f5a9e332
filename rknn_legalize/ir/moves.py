"""The algebra of Reshapes and Transposes."""

import math
from collections.abc import Iterator, Sequence

import numpy as np


def as_transpose(order: np.ndarray) -> tuple[list[int], list[int]] | None:
    """The sizes and the permutation of the Transpose that puts a row in this order, if one does."""
    axes: list[tuple[int, int]] = []  # stride and size, in the order of the result
    while len(order) > 1:
        stride = int(order[1])
        breaks = np.flatnonzero(order != stride * np.arange(len(order)))
        size = int(breaks[0]) if breaks.size else len(order)
        if size < 2 or len(order) % size:
            return None
        if (order != np.add.outer(order[::size], stride * np.arange(size)).ravel()).any():
            return None
        axes.insert(0, (stride, size))
        order = order[::size]
    before = sorted(axes, reverse=True)
    return [size for _, size in before], [before.index(axis) for axis in axes]


def frontings(sizes: Sequence[int], perm: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The fewest moves of one axis to the front that make this Transpose.

    Gives the size of all that it passes, and its own.
    """
    order, moved = list(range(len(sizes))), list(perm[:-1])
    while moved and moved[-1] < perm[len(moved)]:  # the last axes are in order already
        moved.pop()
    for axis in reversed(moved):
        yield math.prod(sizes[each] for each in order[: order.index(axis)]), sizes[axis]
        order.remove(axis)
        order.insert(0, axis)
