"""A move from one layout to another, as the cheapest route of steps that are known to build."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, permutations, product

import numpy as np

from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.graph import Tensor
from rknn_legalize.ir.moves import frontings, overtakings
from rknn_legalize.ir.operators import merged
from rknn_legalize.passes.layout.layouts import (
    BATCH,
    CHANNELS,
    HEIGHT,
    WIDTH,
    Digit,
    Digits,
    Layout,
    Shape,
    cached,
    groupings,
    joined,
    refined,
    shape_of,
    size_of,
)
from rknn_legalize.passes.layout.steps import (
    Barrier,
    Cut,
    Route,
    Shuffle,
    Step,
    Turn,
    cost_of,
    with_barriers,
    written,
)
from rknn_legalize.targets import Target, layout_traps
from rknn_legalize.targets.transposes import BATCH_TO_ROWS, CHANNELS_TO_COLUMNS

KEEPING_THE_BATCH = [(BATCH, *perm) for perm in permutations((CHANNELS, HEIGHT, WIDTH))][1:]


def _order(layout: Layout) -> Digits:
    return tuple(chain(*layout))


def _as_transpose(before: Digits, after: Digits) -> tuple[list[int], list[int]]:
    return merged([digit.size for digit in before], [before.index(digit) for digit in after])


def _single_turns(start: Layout, end: Layout, target: Target) -> Iterator[Route]:
    before, after = _order(start), _order(end)
    if len(_as_transpose(before, after)[0]) > 4:
        return
    for view in groupings(before, 4):
        is_detour = start[CHANNELS] == end[CHANNELS] != view[CHANNELS]
        if is_detour and layout_traps.PLANES_TURNED.is_avoided(target):
            continue
        for perm in (*KEEPING_THE_BATCH, BATCH_TO_ROWS):
            if _order(tuple(view[axis] for axis in perm)) == after:
                yield [Turn(shape_of(view), perm)]


def _reorderings(outer: Shape, before: Digits, after: Digits) -> Iterator[Route]:
    """Of the positions of a map, by the Cuts of the Transpose itself or those of its inverse."""
    sizes, perm = _as_transpose(before, after)
    inverse = [sizes[axis] for axis in perm], np.argsort(perm).tolist()

    def cut(rows: int, pieces: int, axis: int) -> Step:
        return Cut((*outer, rows, math.prod(sizes) // rows), pieces, axis)

    yield [cut(passed, count, WIDTH) for passed, count in frontings(sizes, perm)]
    yield [cut(passed * count, count, HEIGHT) for passed, count in frontings(*inverse)][::-1]


def _position_routes(start: Layout, end: Layout) -> Iterator[Route]:
    """Between layouts with the same channels. Another batch is reached by way of none."""
    (batch, channels, *plane), (new_batch, _, *new_plane) = start, end
    before, after = _order(tuple(plane)), _order(tuple(new_plane))
    depth = size_of(channels)
    if batch == new_batch:
        yield from _reorderings((size_of(batch), depth), before, after)
        return
    first: Route = [Turn((size_of(batch), depth, 1, size_of(before)), BATCH_TO_ROWS)]
    last: Route = [Turn((1, depth, size_of(new_batch), size_of(after)), BATCH_TO_ROWS)]
    for middle in _reorderings((1, depth), batch + before, new_batch + after):
        yield (first if batch else []) + middle + (last if new_batch else [])


def _around(channels: Digits, layout: Layout) -> Layout | None:
    """The layout with these channels that a Reshape of this one has, if there is one."""
    order = _order(layout)
    start = order.index(channels[0]) if channels else 0
    stop = start + len(channels)
    return (order[:start], channels, (), order[stop:]) if order[start:stop] == channels else None


def _plain_routes(start: Layout, end: Layout) -> Iterator[Route]:
    """Those on which only a Reshape changes the channels."""
    if _order(start) == _order(end):
        yield []
        return
    if reshaped := _around(start[CHANNELS], end):
        yield from _position_routes(start, reshaped)
    if reshaped := _around(end[CHANNELS], start):
        yield from _position_routes(reshaped, end)


def _shuffling_routes(start: Layout, end: Layout) -> Iterator[Route]:
    old = start[CHANNELS]
    new = tuple(digit for digit in _order(end) if digit in old)
    if new != old:
        strides = {digit: size_of(old[place + 1 :]) for place, digit in enumerate(old)}
        order = tuple(Digit(digit.size, strides[digit]) for digit in new)
        shuffled = (start[BATCH], new, *start[HEIGHT:])
        for route in _plain_routes(shuffled, end):
            yield [Shuffle(shape_of(start), (order,)), *route]


def _swapped(layout: Layout) -> Layout:
    return tuple(layout[axis] for axis in CHANNELS_TO_COLUMNS)


def _swapping_routes(start: Layout, end: Layout) -> Iterator[Route]:
    """The new channels become the columns, and change places with the old ones."""
    old, new = start[CHANNELS], end[CHANNELS]
    views = [start, _swapped(end)]
    if set(old).isdisjoint(new):
        for layout in (start, end):
            others = tuple(digit for digit in _order(layout) if digit not in old + new)
            views += [(others, old, (), new), ((), old, others, new)]
    for view in dict.fromkeys(views):
        for first, last in product(_plain_routes(start, view), _plain_routes(_swapped(view), end)):
            yield [*first, Turn(shape_of(view), CHANNELS_TO_COLUMNS), *last]


def matrix_turns(sizes: Sequence[int], perm: Sequence[int]) -> list[Turn]:
    """Any Transpose is a few of [N, A, 1, B] to [N, B, 1, A]"""
    return [
        Turn((batch, rows, 1, columns), CHANNELS_TO_COLUMNS)
        for batch, rows, columns in overtakings(sizes, perm, with_followers=True)
    ]


def block_turns(sizes: Sequence[int], perm: Sequence[int]) -> list[Turn]:
    """Any Transpose is a few of [N, A, B, C] to [N, B, A, C]"""
    return [
        Turn((*outer, math.prod(sizes) // math.prod(outer)), (0, 2, 1, 3))
        for outer in overtakings(sizes, perm, with_followers=False)
    ]


def between_barriers(turns: Sequence[Turn]) -> Route:
    return [step for turn in turns for step in (Barrier(turn.view), turn, Barrier(turn.result))]


def _routes(start: Layout, end: Layout, target: Target) -> Iterator[Route]:
    yield from _single_turns(start, end, target)
    for kind in (_plain_routes, _shuffling_routes, _swapping_routes):
        yield from kind(start, end)
    for turns in (matrix_turns, block_turns):
        yield between_barriers(turns(*_as_transpose(_order(start), _order(end))))


@cached
def waypoint(start: Layout, end: Layout) -> Layout:
    """One map with the channels of `start`, and its positions in the order of `end`."""
    one, other = refined(start, _order(end)), refined(end, _order(start))
    if one is None or other is None:
        return end
    rows, columns = (
        joined(digit for digit in digits if digit not in one[CHANNELS])
        for digits in (other[BATCH], _order(other[CHANNELS:]))
    )
    return (), start[CHANNELS], rows, columns


def _in_order(layout: Layout) -> Layout:
    """The nearest layout that is a Reshape of the tensor."""
    order = tuple(sorted(_order(layout), key=lambda digit: -digit.stride))
    return tuple(map(joined, _around(layout[CHANNELS], (order,)) or ((), (), (), order)))


@cached
def _cheapest(start: Layout, end: Layout, target: Target) -> Route:
    if joined(_order(start)) == joined(_order(end)):
        return []
    one, other = refined(start, _order(end)), refined(end, _order(start))
    if one is None or other is None:
        first = _cheapest(start, _in_order(start), target)
        return first + _cheapest(_in_order(end), end, target)
    ends = shape_of(start), shape_of(end)
    routes = (with_barriers(route, *ends, target) for route in _routes(one, other, target))
    return min(routes, key=lambda route: cost_of(route, *ends, target))


@cached
def move_cost(start: Layout, end: Layout, target: Target) -> float:
    return cost_of(_cheapest(start, end, target), shape_of(start), shape_of(end), target)


def moved(b: Builder, x: Tensor, start: Layout, end: Layout, target: Target) -> Tensor:
    return written(b, x, _cheapest(start, end, target), shape_of(end))
