"""The known layers that cut, join, pad or repeat."""

from collections.abc import Iterator

import numpy as np

from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.operators import RESHAPES, pads_of, slices_of
from rknn_legalize.passes.blocks.maps import barrier, joined_with_padding, take
from rknn_legalize.passes.blocks.patterns import picks_of
from rknn_legalize.passes.layout.layer import Layer, computed
from rknn_legalize.passes.layout.layouts import (
    BATCH,
    CHANNELS,
    HEIGHT,
    Arrangement,
    shape_of,
    size_of,
)
from rknn_legalize.targets import Target, layout_traps
from rknn_legalize.targets.concats import MOST_RAGGED_CHANNELS, is_ragged


class Copy(Layer):
    """Cuts, joins or pads. Each of its axes leads an axis of the map, so a run stays a run."""

    takes_runs = True  # otherwise each has an axis of the map to itself

    def suits(self, arrangement: Arrangement) -> bool:
        rows = (parts for parts in arrangement if self.takes_runs or len(parts) == 1)
        return {parts[0].axis for parts in rows if parts}.issuperset(self.axes)

    def places(self, arrangement: Arrangement) -> Iterator[tuple[int, int, int]]:
        """Each of its axes, the map's axis that it leads, and the values for each index."""
        for place, parts in enumerate(arrangement):
            if parts and parts[0].axis in self.axes:
                yield parts[0].axis, place, size_of(parts[1:])


class Pick(Copy):
    """A Slice, or a Gather by constant indices."""

    def __init__(self, node: Node, target: Target) -> None:
        x, self.target = node.x, target
        if node.op == "Gather":
            self.picks = dict([picks_of(node)])
        else:
            kept = enumerate(slices_of(node) or ())
            self.picks = {a: np.array(run) for a, run in kept if run != range(x.shape[a])}
        self.takes_runs = all((np.diff(each) == 1).all() for each in self.picks.values())
        sizes = (len(self.picks.get(axis, range(size))) for axis, size in enumerate(x.shape))
        super().__init__(node, [x], [x.shape, tuple(sizes)], list(self.picks))

    def write(self, b: Builder, arrangement: Arrangement, maps: list[Tensor]) -> list[Tensor]:
        y = maps[0]
        if y.behind(*RESHAPES).rank == 1 and layout_traps.VECTOR_CUT.is_avoided(self.target):
            y = barrier(b, y)
        for axis, place, run in self.places(arrangement):
            y = take(b, y, place, np.add.outer(self.picks[axis] * run, range(run)).ravel())
        return [y]


class Join(Copy):
    """A Concat, or its inverse, a Split."""

    def __init__(self, node: Node) -> None:
        operands = computed(node.inputs)
        shapes = [x.shape for x in (*operands, *node.outputs)]
        super().__init__(node, operands, shapes, [node.attrs["axis"] % node.x.rank])

    def suits(self, arrangement: Arrangement) -> bool:
        if not super().suits(arrangement):
            return False
        axis, place, run = next(self.places(arrangement))
        sizes = [x.shape[axis] * run for x in self.node.inputs if self.node.op == "Concat"]
        is_list = place == CHANNELS and (self.node.y.rank, axis) != (4, CHANNELS)
        return not (is_list and is_ragged(sizes) and sum(sizes) > MOST_RAGGED_CHANNELS)

    def write(self, b: Builder, arrangement: Arrangement, maps: list[Tensor]) -> list[Tensor]:
        axis, place, run = next(self.places(arrangement))
        if self.node.op == "Concat":
            return [b.concat(self._inputs(arrangement, maps), place)]
        return b.split(maps[0], place, [y.shape[axis] * run for y in self.node.outputs])


class Padding(Copy):
    def __init__(self, node: Node) -> None:
        self.pads, self.takes_runs = pads_of(node) or [], node.attrs["mode"] == "constant"
        axes = [axis for axis, pair in enumerate(self.pads) if any(pair)]
        super().__init__(node, [node.x], [node.x.shape, node.y.shape], axes)

    def suits(self, arrangement: Arrangement) -> bool:
        """Of a long list that is padded as channels, the toolkit makes a square matrix."""
        padded = [axis for axis, place, _ in self.places(arrangement) if place == CHANNELS]
        is_list = any((self.node.y.rank, axis) != (4, CHANNELS) for axis in padded)
        is_long = size_of(arrangement[CHANNELS]) > MOST_RAGGED_CHANNELS
        return super().suits(arrangement) and not (is_list and is_long)

    def write(self, b: Builder, arrangement: Arrangement, maps: list[Tensor]) -> list[Tensor]:
        y, fill, pads = maps[0], self.node.input(2), [(0, 0)] * 4
        for axis, place, run in self.places(arrangement):
            before, after = self.pads[axis]
            pads[place] = (run * before, run * after)
        for place in (BATCH, CHANNELS):  # where a Pad may go to the CPU
            y = joined_with_padding(b, y, place, pads[place], self.node)
        amounts = np.array([(0, 0), (0, 0), *pads[HEIGHT:]]).T.ravel()
        return [b.Pad(y, amounts, fill, **self.node.attrs) if amounts.any() else y]


class Repetition(Copy):
    """An Expand or a Tile, as where heads share their keys."""

    def __init__(self, node: Node) -> None:
        before, after = node.x.shape_at_rank(node.y.rank), node.y.shape
        axes = [axis for axis, size in enumerate(after) if size != before[axis]]
        super().__init__(node, [node.x], [before, after], axes)

    def write(self, b: Builder, arrangement: Arrangement, maps: list[Tensor]) -> list[Tensor]:
        x, shape = maps[0], shape_of(self.layouts(arrangement)[1])
        if all(size in (1, whole) for size, whole in zip(x.shape, shape, strict=True)):
            return [b.Expand(x, shape)]
        return [b.Tile(x, np.floor_divide(shape, x.shape))]
