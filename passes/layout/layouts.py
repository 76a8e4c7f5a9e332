"""Where a tensor's values lie in a map [N, C, H, W].

The index of a value in the flattened tensor is a number with several digits. A layout deals those
digits out to the four axes. So a Reshape changes no layout, and a Transpose only renames digits.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from itertools import chain, combinations_with_replacement, pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from rknn_legalize.passes.blocks.maps import map_shape

BATCH, CHANNELS, HEIGHT, WIDTH = range(4)
Shape = tuple[int, ...]
Item = TypeVar("Item")
cached = functools.lru_cache(1 << 14)  # a network repeats its blocks


class Digit(NamedTuple):
    size: int
    stride: int


class Part(NamedTuple):
    """A digit of the index along one axis."""

    axis: int
    size: int
    stride: int


Digits = tuple[Digit, ...]
Layout = tuple[Digits, ...]
Parts = tuple[Part, ...]
Arrangement = tuple[Parts, ...]  # a layout by axes, which tensors of other sizes can share


def size_of(digits: Iterable[Digit | Part]) -> int:
    return math.prod(digit.size for digit in digits)


@cached
def shape_of(layout: Layout | Arrangement) -> Shape:
    return tuple(map(size_of, layout))


def groupings(items: tuple[Item, ...], count: int) -> Iterator[tuple[tuple[Item, ...], ...]]:
    """Each way to cut a row into so many runs, which may be empty."""
    for cuts in combinations_with_replacement(range(len(items) + 1), count - 1):
        yield tuple(items[start:stop] for start, stop in pairwise((0, *cuts, len(items))))


def joined(digits: Iterable[Digit]) -> Digits:
    """The same order, in the fewest digits."""
    result: list[Digit] = []
    for size, stride in (digit for digit in digits if digit.size > 1):
        if result and result[-1].stride == size * stride:
            size *= result.pop().size
        result.append(Digit(size, stride))
    return tuple(result)


def _axes(shape: Shape) -> list[Digit]:
    return [Digit(size, math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape)]


@cached
def plain(shape: Shape) -> Layout:
    """That of a tensor which is only reshaped into a map."""
    image = map_shape(shape) if len(shape) <= 5 else (1, math.prod(shape[:-2]), *shape[-2:])
    return tuple(joined([digit]) for digit in _axes(image))


def is_in_order(layout: Layout) -> bool:
    """Whether a Reshape of the tensor gives it."""
    return len(joined(chain(*layout))) <= 1


def refined(layout: Layout, others: Iterable[Digit]) -> Layout | None:
    """With its digits cut wherever one of the others starts, if they can be."""
    own = list(chain(*layout))
    cuts = sorted({size_of(own), *(digit.stride for digit in (*own, *others))}, reverse=True)
    if any(high % low for high, low in pairwise(cuts)):
        return None
    finest = [Digit(high // low, low) for high, low in pairwise(cuts)]

    def pieces(digit: Digit) -> list[Digit]:
        top = digit.size * digit.stride
        return [each for each in finest if digit.stride <= each.stride < top]

    return tuple(tuple(chain(*map(pieces, digits))) for digits in layout)


@cached
def by_axes(layout: Layout, shape: Shape) -> Arrangement | None:
    axes = _axes(shape)
    if (fine := refined(layout, axes)) is None:
        return None

    def part(digit: Digit) -> Part:
        axis = next(axis for axis, each in enumerate(axes) if each.stride <= digit.stride)
        return Part(axis, digit.size, digit.stride // axes[axis].stride)

    return tuple(tuple(map(part, digits)) for digits in fine)


@cached
def layout_of(arrangement: Arrangement, shape: Shape, whole: tuple[int, ...] = ()) -> Layout:
    """For a tensor of this shape. It may lack axes, and the `whole` ones may have any size."""
    axes = _axes(shape)

    def digit(part: Part) -> Digit:
        axis = axes[part.axis]
        if axis.size == 1 or part.axis in whole:
            return axis
        return Digit(part.size, part.stride * axis.stride)

    return tuple(joined(map(digit, parts)) for parts in arrangement)


@cached
def transposed(layout: Layout, shape: Shape, perm: tuple[int, ...]) -> Layout | None:
    """The same map, as a layout of the transposed tensor."""
    if (arrangement := by_axes(layout, shape)) is None:
        return None
    renamed = tuple(
        tuple(part._replace(axis=perm.index(part.axis)) for part in parts) for parts in arrangement
    )
    return layout_of(renamed, tuple(shape[axis] for axis in perm))


def laid_out(values: np.ndarray, layout: Layout) -> np.ndarray:
    digits = list(chain(*layout))
    stored = sorted(digits, key=lambda digit: -digit.stride)
    cube = values.reshape([digit.size for digit in stored])
    return cube.transpose([stored.index(digit) for digit in digits]).reshape(shape_of(layout))
