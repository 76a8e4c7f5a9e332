"""The known layers that compute, each in its one form."""

from collections.abc import Iterator
from itertools import chain, islice, permutations

import numpy as np

from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.graph import FLOAT, Node, Tensor
from rknn_legalize.ir.operators import RESHAPES, reduced_axes
from rknn_legalize.ir.window import Axis, window_attributes, window_of
from rknn_legalize.passes.blocks.maps import barrier, over_last_axis, pointwise
from rknn_legalize.passes.blocks.patterns import linear_step, with_constant
from rknn_legalize.passes.layout.layer import Layer, computed
from rknn_legalize.passes.layout.layouts import (
    BATCH,
    CHANNELS,
    HEIGHT,
    WIDTH,
    Arrangement,
    Layout,
    Part,
    Parts,
    by_axes,
    is_in_order,
    laid_out,
    layout_of,
    plain,
    shape_of,
    size_of,
)
from rknn_legalize.targets import Target, chips, layout_traps
from rknn_legalize.targets.known_forms import has_softmax_along_width, takes_norms

LARGEST_BATCH = 4  # of a Conv; each map of a batch rounds its positions up, and has its commands
AS_REDUCTIONS = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}
MOST_ORDERS = 24  # of a batch: all, for heads in windows of three axes


def _divisor_of_scores(node: Node) -> float | None:
    if node.op != "Div" or node.y.dtype != FLOAT or node.tested:
        return None
    product = node.x.behind("Transpose", *RESHAPES).made_by("MatMul")
    is_of_scores = product and all(x.data is None for x in product.inputs)
    return node.inputs[1].scalar if is_of_scores else None


class Pointwise(Layer):
    """Activations and arithmetic. Along each axis of the map, an operand is whole or broadcast."""

    def __init__(self, node: Node, target: Target) -> None:
        operands, self.target = computed(node.inputs), target
        self.stays_with_its_source = len(operands) == 1
        super().__init__(
            node, operands, [x.shape_at_rank(node.y.rank) for x in (*operands, node.y)], ()
        )

    def suits(self, arrangement: Arrangement) -> bool:
        for x, layout in zip(self.ports, self.layouts(arrangement), strict=True):
            sizes = zip(shape_of(layout), shape_of(arrangement), strict=True)
            if any(size not in (1, whole) for size, whole in sizes):
                return False
            if x.dtype != FLOAT and not is_in_order(layout):  # the NPU cannot move flags
                return False
        return True

    def write(self, b: Builder, arrangement: Arrangement, maps: list[Tensor]) -> list[Tensor]:
        if self.node.op == "Neg":
            return [b.Mul(maps[0], -1.0)]
        if self.node.op == "Add" and self.node.x is self.node.inputs[1]:
            return [b.Mul(maps[0], 2.0)]
        divisor = _divisor_of_scores(self.node)
        if divisor and layout_traps.DIVIDED_SCORES.is_avoided(self.target):
            return [b.Mul(maps[0], 1 / divisor)]
        both_broadcast = len(maps) > 1 and all(x.size < self.node.y.size for x in maps)
        if both_broadcast and layout_traps.BOTH_BROADCAST.is_avoided(self.target):
            channels = size_of(arrangement[CHANNELS])
            ones = np.ones((channels, 1))
            maps = [
                pointwise(b, x, ones) if x.shape[1] < channels and x.dtype == FLOAT else x
                for x in maps
            ]
        return b.copy(self.node, *self._inputs(arrangement, maps))

    def _constant(self, x: Tensor, arrangement: Arrangement) -> Tensor:
        if x.absent or (x.size == 1 and self.node.op not in ("PRelu", "Where")):
            return Tensor.constant(x.array.reshape(())) if x.rank else x
        shape = x.shape_at_rank(len(self.span))
        spread = np.broadcast_to(x.array.reshape(shape), self.span)
        values = laid_out(spread, layout_of(arrangement, self.span))
        varies = [any(shape[part.axis] > 1 for part in parts) for parts in arrangement]
        needed = tuple(slice(None) if each else slice(1) for each in varies)
        return Tensor.constant(values[needed].copy())


class Channelwise(Layer):
    """Works along one axis, which is therefore the channels: Softmax, norms and the like."""

    def __init__(self, node: Node, axis: int) -> None:
        super().__init__(node, [node.x], [node.x.shape, node.y.shape], [axis % node.x.rank])

    def suits(self, arrangement: Arrangement) -> bool:
        return tuple(part.axis for part in arrangement[CHANNELS]) == self.axes

    def write(self, b: Builder, arrangement: Arrangement, maps: list[Tensor]) -> list[Tensor]:
        node, x = self.node, maps[0]
        match node.op:
            case "LayerNormalization" | "RMSNorm":
                gains = [b.reshape(each, -1) for each in node.inputs[1:] if not each.absent]
                last = {"axis": -1} if "axis" in node.attrs else {}
                return [over_last_axis(b, x, lambda rows: b.copy(node, rows, *gains, **last)[0])]
            case "BatchNormalization":
                step = linear_step(node)
                assert step
                _, scale, shift = step
                return [b.Conv(x, scale.reshape(-1, 1, 1, 1), shift.ravel(), group=scale.size)]
            case "CumSum":
                return b.copy(node, x, CHANNELS)
        return b.copy(node, x, axis=CHANNELS)


class Norm(Channelwise):
    def __init__(self, node: Node, axis: int, target: Target) -> None:
        super().__init__(node, axis)
        self.target = target

    def suits(self, arrangement: Arrangement) -> bool:
        return super().suits(arrangement) and takes_norms(shape_of(arrangement), self.target)


class Softmax(Channelwise):
    """Some chips also have it along the width, on planes up to a size."""

    def __init__(self, node: Node, target: Target) -> None:
        super().__init__(node, node.attrs["axis"])
        is_short = self.span[self.axes[0]] <= target.bound("softmax.classes")
        is_possible = is_short and has_softmax_along_width(target)
        self.plane = target.bound("softmax.plane") if is_possible else 0

    def suits(self, arrangement: Arrangement) -> bool:
        is_width = tuple(part.axis for part in arrangement[WIDTH]) == self.axes
        fits = size_of(chain(*arrangement[HEIGHT:])) <= self.plane
        return super().suits(arrangement) or (is_width and fits)

    def write(self, b: Builder, arrangement: Arrangement, maps: list[Tensor]) -> list[Tensor]:
        return b.copy(self.node, maps[0], axis=CHANNELS if super().suits(arrangement) else WIDTH)


class Linear(Channelwise):
    """A product with a constant matrix, along any axis: a 1x1 Conv."""

    def __init__(self, node: Node, x: Tensor, axis: int, matrix: np.ndarray) -> None:
        self.matrix, axis = matrix, axis % x.rank
        result = (*x.shape[:axis], len(matrix), *x.shape[axis + 1 :])
        Layer.__init__(self, node, [x], [x.shape, result], [axis])

    def suits(self, arrangement: Arrangement) -> bool:
        return super().suits(arrangement) and size_of(arrangement[BATCH]) <= LARGEST_BATCH

    def write(self, b: Builder, arrangement: Arrangement, maps: list[Tensor]) -> list[Tensor]:
        attrs, bias = self.node.attrs, self.node.data(2)
        if bias is not None:
            bias = np.broadcast_to(attrs["beta"] * bias.ravel(), len(self.matrix))
        return [pointwise(b, maps[0], attrs.get("alpha", 1) * self.matrix, bias)]


def _is_softmax(x: Tensor) -> bool:
    return bool(x.behind("Transpose", *RESHAPES).made_by("Softmax"))


def _has_ragged_rows(left: Tensor) -> bool:
    """Whether its rows were channels, whose heads a Reshape parts in the middle of a block."""
    turn = left.made_by("Transpose")
    parting = turn.x.made_by(*RESHAPES) if turn else None
    if not parting or parting.x.rank != 4:
        return False
    batch, rows = left.shape[BATCH], left.shape[WIDTH]
    old_batch, channels = parting.x.shape[:HEIGHT]
    parts_heads = old_batch < batch and old_batch * channels == batch * rows
    return parts_heads and rows % chips.CHANNEL_BLOCK > 0


def _is_a_scaled_part(right: Tensor) -> bool:
    """As the keys of a fused layer are."""
    step = right.behind(*RESHAPES).made_by("Add", "Sub", "Mul", "Div")
    scaled = step and with_constant(step)
    return bool(scaled and scaled[0].made_by("Slice", "Split"))


class Product(Layer):
    """Of two computed tensors: [N, K, 1, rows] and [N, K, 1, columns] give [N, columns, 1, rows].

    That is the NPU's own form. The toolkit cancels the Transposes around it, and makes one layer of
    two such products with a Softmax over channels between them. It takes the Softmax for the first
    factor, so one in second place changes places: A B = (B' A')'.
    """

    def __init__(self, node: Node, target: Target) -> None:
        *_, rows, columns = node.y.shape
        depth, self.target = node.x.shape[-1], target
        planes = (rows, depth, 1), (1, depth, columns), (rows, 1, columns)
        batches = (x.shape_at_rank(node.y.rank)[:-2] for x in (*node.inputs, node.y))
        left, right, result = ((*one, *other) for one, other in zip(batches, planes, strict=True))
        if _is_softmax(node.inputs[1]) and layout_traps.SOFTMAX_SECOND.is_avoided(target):
            super().__init__(node, node.inputs[::-1], [right, left, result], ())
        else:
            super().__init__(node, list(node.inputs), [left, right, result], ())

    def _axes_of(self, *ports: int) -> Parts:
        """Those that just these ports have. So heads that share their keys are further rows."""
        return tuple(
            Part(axis, size, 1)
            for axis, size in enumerate(self.span)
            if size > 1 and ports == tuple(i for i in range(3) if self.shapes[i][axis] > 1)
        )

    def layouts(self, arrangement: Arrangement) -> list[Layout]:
        rows, depth, columns = self._axes_of(0, 2), self._axes_of(0, 1), self._axes_of(1, 2)
        planes = (depth, (), rows), (depth, (), columns), (columns, (), rows)
        pairs = zip(planes, self.shapes, strict=True)
        return [layout_of((arrangement[BATCH], *plane), shape) for plane, shape in pairs]

    def choices(self, port: int, layout: Layout) -> list[Arrangement]:
        """Only the order of the windows is free. The heads come last, next to their channels."""
        if (seen := by_axes(layout, self.shapes[port])) is None:
            return []
        axes = {part.axis for part in self._axes_of(0, 1, 2)}
        windows, heads = (
            tuple(part for part in parts if part.axis in axes)
            for parts in (chain(seen[BATCH], *seen[HEIGHT:]), seen[CHANNELS])
        )
        orders = islice(permutations(windows), MOST_ORDERS)
        return [(tuple(sorted(order + heads, key=lambda part: part.axis)),) for order in orders]

    def plain_choices(self) -> Iterator[Arrangement]:
        return iter(self.choices(0, plain(self.shapes[0])))

    def write(self, b: Builder, arrangement: Arrangement, maps: list[Tensor]) -> list[Tensor]:
        (left, right), target = maps, self.target
        has_constant = left.data is not None or right.data is not None
        parts_attention = has_constant and layout_traps.CONSTANT_IN_ATTENTION.is_avoided(target)
        is_ragged = _has_ragged_rows(left) and layout_traps.RAGGED_HEADS.is_avoided(target)
        weighs_values = _is_softmax(left)
        if (parts_attention and weighs_values) or is_ragged:
            left = barrier(b, left)
        if _is_a_scaled_part(right) and layout_traps.SCALED_PART.is_avoided(target):
            right = barrier(b, right)
        y = b.MatMul(b.transpose(left, 0, 2, 3, 1), b.transpose(right, 0, 2, 1, 3))
        y = b.transpose(y, 0, 3, 1, 2)
        return [barrier(b, y) if parts_attention and not weighs_values else y]


class Reduction(Layer):
    """Over the channels, or over the positions."""

    def __init__(self, node: Node) -> None:
        x = node.x
        axes = [axis for axis in reduced_axes(node) or () if x.shape[axis] > 1]
        result = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        super().__init__(node, [x], [x.shape, result], axes)

    def _reduced(self, arrangement: Arrangement) -> list[int]:
        return [i for i, parts in enumerate(arrangement) if any(p.axis in self.axes for p in parts)]

    def suits(self, arrangement: Arrangement) -> bool:
        reduced = self._reduced(arrangement)
        is_pure = all(part.axis in self.axes for axis in reduced for part in arrangement[axis])
        return is_pure and reduced in ([CHANNELS], [HEIGHT], [WIDTH], [HEIGHT, WIDTH])

    def write(self, b: Builder, arrangement: Arrangement, maps: list[Tensor]) -> list[Tensor]:
        x, axes = maps[0], self._reduced(arrangement)
        if CHANNELS not in axes:
            axes = [axis for axis in (HEIGHT, WIDTH) if axis in axes or x.shape[axis] == 1]
        op: str = self.node.op
        return [b.op(AS_REDUCTIONS.get(op, op), x, axes)]


class Signal(Layer):
    """A convolution or a pool in one dimension is the same on a map of height 1."""

    def __init__(self, node: Node) -> None:
        super().__init__(node, [node.x], [node.x.shape, node.y.shape], ())

    def layouts(self, arrangement: Arrangement) -> list[Layout]:
        return [plain(shape) for shape in self.shapes]

    def choices(self, port: int, layout: Layout) -> list[Arrangement]:
        return [((),)]

    def plain_choices(self) -> Iterator[Arrangement]:
        yield ((),)

    def write(self, b: Builder, arrangement: Arrangement, maps: list[Tensor]) -> list[Tensor]:
        node, (axis,) = self.node, window_of(self.node).axes
        kept = {
            k: v for k, v in node.attrs.items() if k in ("group", "ceil_mode", "count_include_pad")
        }
        attrs = kept | window_attributes((Axis(1, transposed=axis.transposed), axis))
        weights = [b.reshape(each, *each.shape[:2], 1, -1) for each in node.inputs[1:2]]
        return [b.op(node.op, maps[0], *weights, *node.inputs[2:], **attrs)]
