"""The algebra of Reshapes and Transposes."""

import math
from collections.abc import Iterator, Sequence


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


def overtakings(
    sizes: Sequence[int], perm: Sequence[int], with_followers: bool
) -> Iterator[tuple[int, int, int]]:
    """Each axis moves forward to its place in turn, alone or with all that follow it.

    Gives the sizes of what stays ahead, of what is passed, and of what passes it.
    """
    order = list(range(len(sizes)))

    def size_of(axes: list[int]) -> int:
        return math.prod(sizes[axis] for axis in axes)

    for place, axis in enumerate(perm):
        if (start := order.index(axis)) > place:
            stop = len(order) if with_followers else start + 1
            passed, passing = order[place:start], order[start:stop]
            yield size_of(order[:place]), size_of(passed), size_of(passing)
            order[place:stop] = passing + passed
