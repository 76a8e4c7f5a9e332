"""Layers that work along the batch or down columns, or that count an axis from the back."""

import math

from rknn_legalize.ir.graph import FLOAT, Node, Tensor
from rknn_legalize.ir.operators import RESHAPES, permutation_of
from rknn_legalize.targets import chips
from rknn_legalize.targets.traps.register import avoid


@avoid("picks-down-columns", "Gather Concat", "the toolkit hangs on it", "optimizer.gather")
def _picks_down_columns(node: Node) -> object:
    """It makes a Gather of slices that are joined again."""
    y = node.y
    if y.shape[2:] != (1,) or y.dtype != FLOAT or node.attrs["axis"] % 3 != 1:
        return False
    if node.op == "Gather":
        return node.data(1) is not None and node.x.rank == 3 and y.shape[1] > 1
    cuts = [part.made_by("Slice") for part in node.inputs]
    return all(cuts) and len({cut.x for cut in cuts if cut}) == 1


@avoid(
    "negative-axis",
    "LogSoftmax LpNormalization",
    "the toolkit fails on an axis that counts from the back",
    "model.spelling",
)
def _counts_from_the_back(node: Node) -> object:
    return node.attrs["axis"] < 0


@avoid(
    "pad-of-many-axes", "Pad", "the toolkit fails on it with more than four axes", "optimizer.pad"
)
def _pads_many_axes(pad: Node) -> object:
    return pad.x.rank > 4 and pad.x.dtype == FLOAT


def _rows_times_a_column(matmul: Node) -> int:
    """The number of rows, if it multiplies tensors and the second is a column."""
    variables = all(each.data is None and each.rank > 2 for each in matmul.inputs)
    is_such = variables and matmul.y.shape[-1] == 1 and matmul.y.dtype == FLOAT
    return matmul.y.shape[-2] if is_such else 0


@avoid("product-with-a-vector", "MatMul", "the compiler turns it on the CPU", "optimizer.column")
def _multiplies_by_columns(matmul: Node) -> object:
    return _rows_times_a_column(matmul) > 1


@avoid("product-of-two-vectors", "MatMul", "the compiler fails to turn it", "optimizer.column")
def _multiplies_two_vectors(matmul: Node) -> object:
    return _rows_times_a_column(matmul) == 1


@avoid("sum-down-columns", "CumSum", "the toolkit hangs on it", "optimizer.column")
def _sums_down_columns(cumsum: Node) -> object:
    axis, shape = cumsum.data(1), cumsum.x.shape
    return axis is not None and shape[-1] == 1 and axis.item() % len(shape) == len(shape) - 2


@avoid("softmax-down-columns", "Softmax", "the compiler turns it on the CPU", "optimizer.column")
def _normalizes_columns(softmax: Node) -> object:
    return softmax.x.shape[3:] == (1,) and softmax.attrs["axis"] % softmax.x.rank == 2


@avoid("softmax-over-batch", "Softmax", "the compiler fails to turn it", "optimizer.batch")
def _normalizes_the_batch(softmax: Node) -> object:
    return softmax.x.rank == 4 and softmax.attrs["axis"] % 4 == 0


def _as_the_toolkit_sees(x: Tensor) -> tuple[int, ...]:
    """It gives the result of each layer four axes."""
    return (1, x.size, 1, 1) if x.rank == 1 else (*x.shape[:2], *[1] * (4 - x.rank), *x.shape[2:])


def _shifted_batch(reshape: Node) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The two shapes, if the toolkit will read it as a Transpose that changes the batch."""
    x, y = reshape.x, reshape.y
    at_an_end = not x.producer or all(reader.kind == "Output" for reader in y.readers)
    if x.dtype != FLOAT or max(x.rank, y.rank) > 4 or (at_an_end and y.rank != 4):
        return None
    before, after = map(_as_the_toolkit_sees, (x, y))
    alike = [n for n in before if n > 1] == [n for n in after if n > 1]
    return (before, after) if alike and before[0] != after[0] else None


@avoid(
    "batch-swapped-by-reshape",
    " ".join(RESHAPES),
    "the compiler fails to swap the batch and the channels",
    "optimizer.batch",
)
def _swaps_batch_and_channels(reshape: Node) -> object:
    if not (shapes := _shifted_batch(reshape)):
        return False
    before, after = (shape[2:] for shape in shapes)
    # Behind an LSTM, it is merged with the next layer's Transpose, which fails at any size.
    is_ragged = math.prod(before) % chips.CHANNEL_BLOCK
    return before == after and (is_ragged or reshape.x.behind(*RESHAPES).made_by("LSTM"))


@avoid(
    "columns-shifted-by-reshape",
    " ".join(RESHAPES),
    "the toolkit makes it a Transpose that hangs, or runs on the CPU",
    "optimizer.batch",
)
def _shifts_columns_into_the_batch(reshape: Node) -> object:
    if not (shapes := _shifted_batch(reshape)):
        return False
    before, after = shapes
    return before[3] == after[3] == 1 and before[2] != after[2]


@avoid("batch-transposed", "Transpose", "the compiler fails to move its batch", "optimizer.batch")
def _moves_the_batch_awkwardly(transpose: Node) -> object:
    shape, perm = transpose.x.shape, permutation_of(transpose)
    if perm == [1, 0, 2]:
        shape, perm = _as_the_toolkit_sees(transpose.x), [1, 0, 2, 3]
    if len(shape) < 4 or not perm[0] or transpose.x.dtype != FLOAT:
        return False
    # The batch steps behind the axes that follow it, and the last axes stay.
    behind = perm.index(0)
    stepped = perm == [*range(1, behind + 1), 0, *range(behind + 1, len(shape))]
    if stepped and len(shape) - behind == 3:
        return math.prod(shape[-2:]) % chips.CHANNEL_BLOCK
    return len(shape) == 4 and (perm == [2, 1, 3, 0] or (shape[3] == 1 and perm[0] > 1))


@avoid("choice-of-one-value", "Where", "the compiler crashes on it", "optimizer.where")
def _chooses_one_value(where: Node) -> object:
    return where.y.size == 1 and where.y.dtype == FLOAT
