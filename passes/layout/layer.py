"""What a known layer has to say: the layouts in which it can work, and how it is written."""

from collections.abc import Iterator, Sequence
from itertools import chain

from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.passes.layout.layouts import (
    BATCH,
    CHANNELS,
    HEIGHT,
    WIDTH,
    Arrangement,
    Layout,
    Part,
    Parts,
    Shape,
    by_axes,
    groupings,
    joined,
    laid_out,
    layout_of,
)


class Layer:
    """A node, with the computed tensors that it reads and writes: its ports, operands first."""

    stays_with_its_source = False  # where the toolkit may fuse the two

    def __init__(
        self, node: Node, operands: Sequence[Tensor], shapes: Sequence[Shape], axes: Sequence[int]
    ) -> None:
        self.node, self.operands, self.ports = node, operands, [*operands, *node.outputs]
        self.shapes = shapes  # of the ports, all with the same number of axes
        self.axes = tuple(axes)  # along which it works; each stays in one piece
        self.span = tuple(map(max, zip(*shapes, strict=True)))

    def layouts(self, arrangement: Arrangement) -> list[Layout]:
        return [layout_of(arrangement, shape, self.axes) for shape in self.shapes]

    def choices(self, port: int, layout: Layout) -> list[Arrangement]:
        """The arrangements that suit it, and are near to this layout of one port."""
        shape = self.shapes[port]
        is_whole = all(n == self.span[a] or a in self.axes for a, n in enumerate(shape))
        if not is_whole or (seen := by_axes(layout, shape)) is None:
            return []
        near = self._in_one_piece(seen)
        if joined(chain(*layout_of(near, shape, self.axes))) != joined(chain(*layout)):
            near = self._as_exported(near)  # its positions have to be moved anyway
        elif self._has_all_axes(near) and self.suits(near):
            return [near]
        return list(dict.fromkeys(filter(self.suits, self._rearranged(near))))

    def _as_exported(self, seen: Arrangement) -> Arrangement:
        positions = (*seen[BATCH], *seen[HEIGHT], *seen[WIDTH])
        return (), seen[CHANNELS], (), tuple(sorted(positions, key=lambda p: (p.axis, -p.stride)))

    def plain_choices(self) -> Iterator[Arrangement]:
        whole = tuple(Part(a, n, 1) for a, n in enumerate(self.span) if n > 1 or a in self.axes)
        return filter(self.suits, self._rearranged(((), (), (), whole)))

    def _in_one_piece(self, seen: Arrangement) -> Arrangement:
        """Each of its axes stands whole, where that axis began."""
        firsts = {part.axis: part for part in reversed(list(chain(*seen)))}

        def kept(parts: Parts) -> Iterator[Part]:
            for part in parts:
                if part.axis not in self.axes:
                    yield part
                elif part == firsts[part.axis]:
                    yield Part(part.axis, self.span[part.axis], 1)

        return tuple(tuple(kept(parts)) for parts in seen)

    def _has_all_axes(self, seen: Arrangement) -> bool:
        return {part.axis for part in chain(*seen)}.issuperset(self.axes)

    def _rearranged(self, seen: Arrangement) -> Iterator[Arrangement]:
        own = tuple(Part(axis, self.span[axis], 1) for axis in self.axes)
        missing = tuple(part for part in own if part not in chain(*seen))
        order = seen[BATCH] + missing + tuple(chain(*seen[CHANNELS:]))
        yield from groupings(order, 4)
        for channels in dict.fromkeys((seen[CHANNELS], own)):
            rest = tuple(part for part in order if part not in channels)
            own_last = tuple(sorted(rest, key=own.__contains__))
            for positions in dict.fromkeys((rest, own_last)):
                for batch, rows, columns in groupings(positions, 3):
                    yield batch, channels, rows, columns

    def suits(self, arrangement: Arrangement) -> bool:
        raise NotImplementedError

    def write(self, b: Builder, arrangement: Arrangement, maps: list[Tensor]) -> list[Tensor]:
        """Its results, from its operands, all as maps."""
        raise NotImplementedError

    def _inputs(self, arrangement: Arrangement, maps: list[Tensor]) -> list[Tensor]:
        """Those of the node, with its constants laid out too."""
        given = dict(zip(self.operands, maps, strict=True))
        return [given.get(x) or self._constant(x, arrangement) for x in self.node.inputs]

    def _constant(self, x: Tensor, arrangement: Arrangement) -> Tensor:
        return Tensor.constant(laid_out(x.array, layout_of(arrangement, x.shape, self.axes)))


def computed(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x for x in dict.fromkeys(tensors) if x.data is None and not x.absent]
