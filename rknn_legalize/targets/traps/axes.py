"""Layers that work along the batch or down columns."""

import math

from rknn_legalize.ir.graph import FLOAT, Node, Tensor
from rknn_legalize.ir.operators import RESHAPES, permutation_of, reduced_axes
from rknn_legalize.targets import chips
from rknn_legalize.targets.transposes import is_of_a_product
from rknn_legalize.targets.traps.register import avoid


@avoid("product-with-a-vector", "MatMul", "the compiler fails to turn it", "optimizer.column")
def _multiplies_by_columns(matmul: Node) -> object:
    variables = all(each.data is None and each.rank > 2 for each in matmul.inputs)
    return variables and matmul.y.shape[-1] == 1 and matmul.y.dtype == FLOAT


def _as_the_toolkit_sees(x: Tensor) -> tuple[int, ...]:
    """It gives the result of each layer four axes."""
    return (1, x.size, 1, 1) if x.rank == 1 else (*x.shape[:2], *[1] * (4 - x.rank), *x.shape[2:])


def _shifted_batch(reshape: Node) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The two shapes, if the toolkit will read it as a Transpose that changes the batch."""
    x, y = reshape.x, reshape.y
    at_an_end = not x.producer or all(reader.kind == "Output" for reader in y.readers)
    if x.dtype != FLOAT or max(x.rank, y.rank) > 4 or (at_an_end and y.rank != 4):
        return None
    if is_of_a_product(reshape):
        return None
    before, after = map(_as_the_toolkit_sees, (x, y))
    alike = [n for n in before if n > 1] == [n for n in after if n > 1]
    return (before, after) if alike and before[0] != after[0] else None


def _kept_plane(reshape: Node) -> tuple[int, ...] | None:
    """If it changes the batch, and leaves the height and the width alone."""
    if not (shapes := _shifted_batch(reshape)):
        return None
    before, after = (shape[2:] for shape in shapes)
    return tuple(before) if before == after else None


@avoid(
    "batch-swapped-by-reshape",
    " ".join(RESHAPES),
    "the compiler fails to swap the batch and the channels",
    "optimizer.batch",
)
def _swaps_batch_and_channels(reshape: Node) -> object:
    plane = _kept_plane(reshape)
    return plane is not None and math.prod(plane) % chips.CHANNEL_BLOCK


@avoid(
    "steps-swapped-by-reshape",
    " ".join(RESHAPES),
    "the toolkit merges it with the next layer's Transpose, on the CPU",
    "optimizer.batch",
)
def _swaps_the_steps_of_an_lstm(reshape: Node) -> object:
    return _kept_plane(reshape) is not None and reshape.x.behind(*RESHAPES).made_by("LSTM")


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


@avoid("batch-transposed", "ReduceMean ReduceSum", "it goes by way of the batch", "optimizer.batch")
def _sums_ragged_rows(total: Node) -> object:
    is_over_rows = total.x.rank == 4 and total.x.dtype == FLOAT and reduced_axes(total) == [2]
    return is_over_rows and total.x.shape[3] % chips.CHANNEL_BLOCK


@avoid("batch-transposed", "Transpose", "the compiler fails to move its batch", "optimizer.batch")
def _moves_the_batch_awkwardly(transpose: Node) -> object:
    shape, perm = transpose.x.shape, permutation_of(transpose)
    if len(shape) != 4 or not perm[0] or transpose.x.dtype != FLOAT:
        return False
    if perm == [1, 0, 2, 3]:
        return math.prod(shape[2:]) % chips.CHANNEL_BLOCK
    return perm == [2, 1, 3, 0] or (shape[3] == 1 and perm[0] > 1)


@avoid("choice-of-one-value", "Where", "the compiler crashes on it", "optimizer.where")
def _chooses_one_value(where: Node) -> object:
    return where.y.size == 1 and where.y.dtype == FLOAT
