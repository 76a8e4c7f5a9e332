"""The steps of a move that are known to build, and what they cost."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.facts import values_of
from rknn_legalize.ir.graph import Tensor
from rknn_legalize.ir.integers import round_up
from rknn_legalize.legality.cost import POSITION_BLOCK
from rknn_legalize.passes.blocks.maps import MAX_PIECES, barrier, pool_barrier
from rknn_legalize.passes.layout.layouts import (
    BATCH,
    CHANNELS,
    HEIGHT,
    WIDTH,
    Layout,
    Shape,
    cached,
    laid_out,
)
from rknn_legalize.targets import Target, chips, layout_traps
from rknn_legalize.targets.transposes import (
    BATCH_TO_ROWS,
    CHANNELS_TO_COLUMNS,
    reshape_fits,
    transpose_fits,
)

# Costs are in values that are read or written. The first is legality.cost's LAYER_CYCLES.
LAYER = 2_000
PER_MAP = 100  # each map of a batch has register commands of its own
COLUMN = 1.5  # the toolkit turns a map of width 1 about, and often fails at that
OVERSIZE = 6  # as legality.cost's TILING_COST
ON_THE_CPU = 3
CHANNELS_PER_PASS = 256  # a Conv of so many takes about as long as a copy
UNSURE = 2  # a Transpose that builds only within an envelope is taken where it saves a step
LARGEST_PLANE = 8192  # half of all Reshapes of a larger one go to the CPU


@cached
def weight(shape: Shape, target: Target) -> float:
    """What it costs a layer to read or write such a map."""
    batch, channels, height, width = shape
    limits = ("tensor.batch", "tensor.channels", "tensor.height", "tensor.pool_width")
    fits = all(size <= target.bound(limit) for size, limit in zip(shape, limits, strict=True))
    positions = round_up(height * width, POSITION_BLOCK)
    stored: float = batch * (round_up(channels, chips.CHANNEL_BLOCK) * positions + PER_MAP)
    if width == 1 < height:
        stored *= COLUMN
    stored += height  # other things being equal, one row is best
    return stored if fits else OVERSIZE * stored


class Turn(NamedTuple):
    """A Transpose. Like each step, it starts with a Reshape to `view`."""

    view: Shape
    perm: tuple[int, ...]

    @property
    def result(self) -> Shape:
        return tuple(self.view[axis] for axis in self.perm)

    def passes(self, target: Target) -> float:
        is_column = self.perm == BATCH_TO_ROWS and self.view[WIDTH] == 1
        if is_column and layout_traps.COLUMN_OF_BATCH.is_avoided(target):
            return math.inf
        if not transpose_fits(self.view, self.perm, target):
            return OVERSIZE
        if _is_matrix(self) or self.perm == BATCH_TO_ROWS:
            return 1
        # The envelopes are for one map, and a turn of the planes is merged even across a Conv.
        is_measured = self.view[BATCH] == 1 and self.perm[CHANNELS] != CHANNELS
        return UNSURE if is_measured else OVERSIZE

    def write(self, b: Builder, x: Tensor) -> Tensor:
        return b.transpose(x, *self.perm)


class Cut(NamedTuple):
    """Into equal pieces along the height or the width, which are joined along the other."""

    view: Shape
    pieces: int
    axis: int

    @property
    def result(self) -> Shape:
        batch, channels, height, width = self.view
        if self.axis == HEIGHT:
            return batch, channels, height // self.pieces, width * self.pieces
        return batch, channels, height * self.pieces, width // self.pieces

    def passes(self, target: Target) -> float:
        return 2 + self.pieces / MAX_PIECES if self.pieces <= MAX_PIECES else math.inf

    def write(self, b: Builder, x: Tensor) -> Tensor:
        pieces = b.split(x, self.axis, [self.view[self.axis] // self.pieces] * self.pieces)
        return b.concat(pieces, WIDTH if self.axis == HEIGHT else HEIGHT)


class Shuffle(NamedTuple):
    """Of the channels. On most chips it becomes a 1x1 Conv."""

    view: Shape
    order: Layout

    @property
    def result(self) -> Shape:
        return self.view

    def passes(self, target: Target) -> float:
        return 1 + self.view[CHANNELS] / CHANNELS_PER_PASS

    def write(self, b: Builder, x: Tensor) -> Tensor:
        return b.Gather(x, laid_out(np.arange(self.view[CHANNELS]), self.order).ravel(), axis=1)


class Barrier(NamedTuple):
    """An identity layer, since the toolkit would merge two Transposes into one of many axes."""

    view: Shape
    is_pool: bool = False  # in place of a Conv

    @property
    def result(self) -> Shape:
        return self.view

    def passes(self, target: Target) -> float:
        return 1

    def write(self, b: Builder, x: Tensor) -> Tensor:
        if self.is_pool:
            return pool_barrier(b, x)
        return barrier(b, x, firm=not values_of(x).masked)


Step = Turn | Cut | Shuffle | Barrier
Route = list[Step]


def _is_matrix(step: Step) -> bool:
    """The one Transpose that every family builds at any size."""
    return isinstance(step, Turn) and step.perm == CHANNELS_TO_COLUMNS and step.view[HEIGHT] == 1


def _absorbs_reshape(step: Step | None, own: Shape, other: Shape) -> bool:
    """Whether the toolkit would merge the Reshape between these shapes with the step beside it."""
    if not isinstance(step, Turn) or step.perm != BATCH_TO_ROWS:
        return False
    if own[BATCH] > 1:
        return own[HEIGHT:] != other[HEIGHT:]
    return own[:HEIGHT] != other[:HEIGHT]


def _would_merge(one: Step | None, other: Step | None) -> bool:
    """Only a Reshape of heads into the batch, or out of it, parts two Transposes."""
    if not isinstance(one, Turn) or not isinstance(other, Turn):
        return False
    batches = one.result[BATCH], other.view[BATCH]
    return batches[0] == batches[1] or min(batches) == 1


def _would_turn_a_column(one: Step | None, other: Step | None) -> bool:
    """The toolkit moves a Transpose of the batch behind a Cut."""
    is_turn = isinstance(one, Turn) and one.perm == BATCH_TO_ROWS
    return is_turn and isinstance(other, Cut) and other.result[WIDTH] == 1


def _would_turn_too_many_rows(one: Step | None, other: Step | None, target: Target) -> bool:
    """With the batch back in the height, the Transpose of the matrices is one of a whole map."""
    if not isinstance(one, Turn) or one.perm != BATCH_TO_ROWS or not other or not _is_matrix(other):
        return False
    batch, channels, _, width = other.view
    return not transpose_fits((1, channels, batch, width), CHANNELS_TO_COLUMNS, target)


def with_barriers(route: Route, start: Shape, end: Shape, target: Target) -> Route:
    """With a Barrier wherever the toolkit would make something else of two steps."""
    result: Route = []
    absorbing, merging, column, rows = (
        trap.is_avoided(target)
        for trap in (
            layout_traps.RESHAPE_ABSORBED,
            layout_traps.TRANSPOSES_MERGED,
            layout_traps.COLUMN_OF_BATCH,
            layout_traps.ROWS_TURNED,
        )
    )
    for one, other in pairwise((None, *route, None)):
        before = one.result if one else start
        after = other.view if other else end
        if absorbing and _absorbs_reshape(one, before, after):
            result.append(Barrier(before))
        elif (
            (absorbing and _absorbs_reshape(other, after, before))
            or (merging and _would_merge(one, other))
            or (column and _would_turn_a_column(one, other))
        ):
            result.append(Barrier(after, rows and _would_turn_too_many_rows(one, other, target)))
        if other:
            result.append(other)
    return result


def _is_turn(before: Shape, after: Shape) -> bool:
    """Whether the toolkit makes a Transpose of this Reshape, which it merges with any other."""
    long_axes = [[size for size in shape if size > 1] for shape in (before, after)]
    return before[BATCH] != after[BATCH] and long_axes[0] == long_axes[1]


def _moves_heads(before: Shape, after: Shape) -> bool:
    """Between [1, heads, A, B] and [heads, A, 1, B], as the toolkit does around any product."""
    (one, heads, rows, columns), batched = sorted((before, after))
    return one == 1 and batched == (heads, rows, 1, columns)


def _reshape_passes(before: Shape, after: Shape, beside: Route, target: Target) -> float:
    if _moves_heads(before, after) and all(_is_matrix(step) for step in beside):
        return 1
    if not reshape_fits(before, after, target) or (beside and _is_turn(before, after)):
        return OVERSIZE
    if before[HEIGHT:] == after[HEIGHT:]:
        return 1
    positions = {math.prod(shape[HEIGHT:]) for shape in (before, after)}
    is_ragged = any(shape[CHANNELS] % chips.CHANNEL_BLOCK for shape in (before, after))
    keeps_channels = before[:HEIGHT] == after[:HEIGHT]
    is_plain = len(positions) == 1 and (keeps_channels or not is_ragged)
    return 1 if is_plain and max(positions) <= LARGEST_PLANE else ON_THE_CPU


def cost_of(route: Route, start: Shape, end: Shape, target: Target) -> float:
    def cost(passes: float, before: Shape, after: Shape) -> float:
        return LAYER + passes * (weight(before, target) + weight(after, target))

    total = sum(cost(step.passes(target), step.view, step.result) for step in route)
    befores = [start, *(step.result for step in route)]
    afters = [*(step.view for step in route), end]
    for place, (before, after) in enumerate(zip(befores, afters, strict=True)):
        if before != after:
            beside = route[max(place - 1, 0) : place + 1]
            total += cost(_reshape_passes(before, after, beside, target), before, after)
    return total


def written(b: Builder, x: Tensor, route: Route, end: Shape) -> Tensor:
    for step in route:
        x = step.write(b, b.reshape(x, *step.view))
    return b.reshape(x, *end)
