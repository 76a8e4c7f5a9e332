"""Feature maps: views as one, barriers, and moves between space and channels."""

import math
from collections.abc import Callable

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.facts import values_of
from rknn_legalize.ir.graph import FLOAT, Node, Tensor
from rknn_legalize.ir.operators import pad_value

MAX_WEIGHTS = 1 << 25  # elements of a constant that a rule invents
MAX_PIECES = 64  # layers side by side in one replacement; the compiler slows steeply past this
MODERATE_WIDTH = 1024  # within every family's widths and Transposes
SHUFFLES = ("transposes", "slices")  # the two ways to move values between space and channels


def affordable(*shape: int) -> None:
    require(math.prod(shape) <= MAX_WEIGHTS, "it would need too many weights")


def map_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """[N, C, H, W], with a signal as a map of height 1."""
    n, c = (*shape, 1, 1)[:2]
    return n, c, math.prod(shape[2:-1]), shape[-1] if shape[2:] else 1


def as_map(b: Builder, x: Tensor) -> Tensor:
    require(x.dtype == FLOAT, "the tensor is not float32")
    return b.reshape(x, *map_shape(x.shape))


def unmasked(x: Tensor) -> Tensor:
    """For a form that multiplies some of x by 0."""
    require(not values_of(x).masked, "its input may hold infinity, and 0 times that is NaN")
    return x


def barrier(b: Builder, x: Tensor, firm: bool = False) -> Tensor:
    """An identity that the compiler does not see through, so it cannot merge across it.

    It may still move a Reshape across, unless the barrier is `firm`: a kernel of three taps.
    """
    image = as_map(b, unmasked(x) if firm else x)
    taps, pads = ([0.0, 1.0, 0.0], [0, 1, 0, 1]) if firm else ([1.0], [0, 0, 0, 0])
    weight = np.tile(taps, (image.shape[1], 1, 1, 1))
    return b.reshape(b.Conv(image, weight, group=len(weight), pads=pads), *x.shape)


def pool_barrier(b: Builder, x: Tensor) -> Tensor:
    """An identity MaxPool. From any Transpose the toolkit searches along every path,
    which takes exponential time; it passes a Conv, but stops at a pool."""
    y = b.MaxPool(b.reshape(x, *x.shape[:2], 1, -1), kernel_shape=[2, 1], pads=[1, 0, 0, 0])
    return b.reshape(y, *x.shape)


def over_channels(b: Builder, x: Tensor, axis: int, apply: Callable[[Tensor], Tensor]) -> Tensor:
    """Runs `apply` on a map whose channels are this axis of `x`. It may change their number."""
    require(x.dtype == FLOAT, "the tensor is not float32")
    axis %= x.rank
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    if x.rank == 4 and axis:
        view, position = x, axis
    elif outer == 1 or (axis == 1 and x.rank == 3 and inner > 1):
        view, position = b.reshape(x, outer, x.shape[axis], 1, inner), 1
    elif inner == 1:
        view, position = b.reshape(x, -1, x.shape[axis - 1], 1, x.shape[axis]), 3
    else:
        view, position = b.reshape(x, 1, outer, x.shape[axis], inner), 2
    perm = [0, position, *(each for each in (1, 2, 3) if each != position)]
    if position == 3 and view.shape[2] == 1:
        perm = [0, 3, 2, 1]  # the one Transpose that every family builds at any size
    y = b.transpose(apply(b.transpose(view, *perm)), *np.argsort(perm).tolist())
    return b.reshape(y, *x.shape[:axis], -1, *x.shape[axis + 1 :])


def over_last_axis(b: Builder, image: Tensor, apply: Callable[[Tensor], Tensor]) -> Tensor:
    """The reverse: runs `apply` on the map with its channels last."""
    perm = [0, 3, 2, 1] if image.shape[2] == 1 else [0, 2, 3, 1]
    return b.transpose(apply(b.transpose(image, *perm)), *np.argsort(perm).tolist())


def pointwise(b: Builder, x: Tensor, matrix: np.ndarray, bias: np.ndarray | None = None) -> Tensor:
    return b.Conv(x, matrix.astype(x.dtype)[:, :, None, None], bias)


def apply_matrix(b: Builder, x: Tensor, axis: int, matrix: np.ndarray) -> Tensor:
    """y[.., i, ..] = sum_j matrix[i, j] x[.., j, ..]"""
    return over_channels(b, x, axis, lambda image: pointwise(b, image, matrix))


def take(b: Builder, x: Tensor, axis: int, indices: range | np.ndarray) -> Tensor:
    """A Gather, which is legalized in turn, unless a Slice will do."""
    wanted = np.asarray(indices)
    if (np.diff(wanted) == 1).all():
        return b.slice(x, axis, int(wanted[0]), int(wanted[-1]) + 1)
    return b.Gather(x, wanted, axis=axis)


def joined_with_padding(
    b: Builder, x: Tensor, axis: int, amounts: tuple[int, ...], pad: Node
) -> Tensor:
    """What this Pad adds along one axis, by a Concat or a Gather."""
    if (mode := pad.attrs["mode"]) != "constant":
        return take(b, x, axis, np.pad(np.arange(x.shape[axis]), amounts, mode))
    shapes = [(*x.shape[:axis], amount, *x.shape[axis + 1 :]) for amount in amounts]
    first, last = (Tensor.constant(np.full(each, pad_value(pad), x.dtype)) for each in shapes)
    return b.concat([part for part in (first, x, last) if part.size], axis)


def subsample(b: Builder, x: Tensor, axis: int, step: int) -> Tensor:
    return take(b, x, axis, range(0, x.shape[axis], step))


def _rows(b: Builder, x: Tensor, axis: int, block: int) -> Tensor:
    """A view in which each row holds `block` neighbours along the axis, and what lies between."""
    n, c, _, w = x.shape
    return b.reshape(x, n, c, -1, block * (w if axis == 2 else 1))


def space_to_channels(b: Builder, x: Tensor, axis: int, block: int, keep: int, way: str) -> Tensor:
    """y[p C + c, i] = x[c, block i + p], for the phases p below `keep`."""
    if block == 1:
        return x
    n, c, h, w = x.shape
    size = (h // block, w) if axis == 2 else (h, w // block)
    if way == "slices":
        require(2 * keep <= MAX_PIECES, "there would be too many slices")
        rows, width = _rows(b, x, axis, block), w if axis == 2 else 1
        phases = [b.slice(rows, 3, p * width, (p + 1) * width) for p in range(keep)]
        return b.reshape(b.concat(phases, 1), n, keep * c, *size)
    if axis == 2:
        y = b.transpose(b.reshape(b.transpose(x, 0, 3, 2, 1), n, w, h // block, -1), 0, 3, 2, 1)
    else:
        y = b.transpose(b.reshape(b.transpose(x, 0, 2, 3, 1), n, *size, -1), 0, 3, 1, 2)
    return b.slice(y, 1, 0, keep * c)


def channels_to_space(b: Builder, x: Tensor, rows: int, columns: int, way: str) -> Tensor:
    """y[c, rows i + p, columns j + q] = x[(q rows + p) C + c, i, j]"""
    n, channels, h, w = x.shape
    c = channels // (rows * columns)
    if channels == c:
        return x
    if way == "transposes":
        y = b.reshape(b.transpose(x, 0, 2, 3, 1), n * h, w * columns, rows, c)
        y = b.reshape(b.transpose(y, 0, 2, 1, 3), n, h * rows, w * columns, c)
        return b.transpose(y, 0, 3, 1, 2)
    require(rows + columns <= MAX_PIECES, "there would be too many slices")
    y = b.concat(b.split(b.reshape(x, n, channels, h * w, 1), 1, [c * rows] * columns), 3)
    y = b.concat(b.split(b.reshape(y, n, c * rows, h, -1), 1, [c] * rows), 3)
    return b.reshape(y, n, c, h * rows, w * columns)
