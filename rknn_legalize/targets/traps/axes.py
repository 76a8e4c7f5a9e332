"""Ranks and axes that are far from a batch of maps."""

import math

from rknn_legalize.ir.graph import FLOAT, Node, Tensor
from rknn_legalize.ir.operators import (
    ALONG_ONE_AXIS,
    ELEMENTWISE,
    RESHAPES,
    merged,
    permutation_of,
    reduced_axes,
)
from rknn_legalize.ir.window import WINDOW_OPS
from rknn_legalize.targets import chips
from rknn_legalize.targets.traps.register import avoid

_AT_MOST_FOUR = ELEMENTWISE | ALONG_ONE_AXIS | {"CumSum"}
LONGEST_ROW = 1 << 14  # the register that overflows has 14 bits


@avoid(
    "many-axes",
    " ".join(sorted(_AT_MOST_FOUR)),
    "the toolkit fails on it with more than four axes",
    "tensor.rank",
)
def _has_many_axes(node: Node) -> object:
    return node.y.rank > 4 and (node.kind in ELEMENTWISE or node.x.rank > 4)


@avoid("six-axes", "Gather", "the toolkit fails on it with so many axes", "tensor.rank")
def _picks_from_six_axes(gather: Node) -> object:
    x = gather.x
    last_of_five = x.rank == 5 and x.shape[0] > 1 and gather.attrs["axis"] % 5 == 4
    return (x.rank > 5 or last_of_five) and gather.data(1) is not None and x.dtype == FLOAT


@avoid("six-axes-joined", "Concat Split", "the toolkit fails on it with six axes", "tensor.rank")
def _joins_six_axes(node: Node) -> object:
    return node.x.rank > 5 and node.x.dtype == FLOAT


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
    "quantized-volume",
    "DequantizeLinear",
    "the toolkit loops on it with more than four axes",
    "tensor.rank",
)
def _quantizes_many_axes(dequantize: Node) -> object:
    y, source = dequantize.y, dequantize.x.behind("QuantizeLinear")
    convolved = any(reader.kind in WINDOW_OPS for reader in y.readers)
    return y.rank > 4 and not convolved and source.made_by("Transpose", "Gather", *RESHAPES)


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


@avoid(
    "five-axes-transposed",
    "Transpose",
    "with so many axes it runs on the CPU",
    "tensor.rank",
)
def _turns_many_axes(transpose: Node) -> object:
    """A pixel shuffle has a layer of its own."""
    perm, shape = permutation_of(transpose), transpose.x.shape
    sizes, order = merged(shape, perm)
    too_many = len(sizes) > 4 or (len(sizes) == 4 and order[0] and shape[0] > 1)
    shuffles_pixels = perm == [0, 1, 4, 2, 5, 3] and shape[2] == shape[3]
    return len(perm) > 4 and too_many and not shuffles_pixels and transpose.x.dtype == FLOAT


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


@avoid("cut-vector", "Slice Split", "the toolkit fails on it with one axis", "tensor.rank")
def _cuts_a_vector(cut: Node) -> object:
    return cut.x.rank == 1 and cut.x.dtype == FLOAT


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
    return before == after and math.prod(before) % chips.CHANNEL_BLOCK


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


@avoid("frames-swapped", "Transpose", "the compiler fails to move such planes", "tensor.rank")
def _swaps_frames_and_channels(transpose: Node) -> object:
    """A channel shuffle, which parts the two axes and joins them again, has a layer of its own."""
    if permutation_of(transpose) != [0, 2, 1, 3, 4] or transpose.x.dtype != FLOAT:
        return False
    batch, frames, channels, *plane = transpose.x.shape
    parted, joined = transpose.x.made_by("Reshape"), (batch, frames * channels, *plane)
    rejoined = all(
        each.kind == "Reshape" and each.y.shape == joined for each in transpose.y.readers
    )
    shuffles = parted and parted.x.shape == joined and rejoined
    return not shuffles and math.prod(plane) % chips.CHANNEL_BLOCK


@avoid("sum-of-late-axis", "ReduceSum", "with so many axes the toolkit refuses it", "tensor.rank")
def _sums_a_late_axis(total: Node) -> object:
    return total.x.rank > 4 and total.x.dtype == FLOAT and max(reduced_axes(total) or [0]) > 2


@avoid("sum-of-large-maps", "ReduceSum", "such maps overflow as one row", "tensor.rank")
def _sums_large_maps(total: Node) -> object:
    is_such = total.x.rank > 4 and total.x.dtype == FLOAT and reduced_axes(total) == [1]
    return is_such and math.prod(total.x.shape[2:]) >= LONGEST_ROW


@avoid("sum-of-reshaped-vector", "ReduceSum", "the toolkit hangs on it", "tensor.rank")
def _sums_a_reshaped_vector(total: Node) -> object:
    x = total.x
    is_vector = x.rank < 3 and x.size in x.shape and total.y.size == 1
    return is_vector and x.dtype == FLOAT and x.behind(*ELEMENTWISE).made_by(*RESHAPES)


@avoid("sum-over-batch", "ReduceSum", "the compiler fails to turn it", "tensor.rank")
def _sums_a_batch_of_one_channel(total: Node) -> object:
    return total.x.shape[1:2] == (1,) and total.x.dtype == FLOAT and reduced_axes(total) == [0]


@avoid("column-with-row", "Add Sub Mul", "the compiler crashes on it in two axes", "tensor.rank")
def _spreads_a_column_and_a_row(node: Node) -> object:
    both_spread = all(x.data is None and x.size < node.y.size for x in node.inputs)
    return node.y.rank == 2 and node.y.dtype == FLOAT and both_spread


@avoid("axes-gained-by-gather", "Gather", "the toolkit fails on so many axes", "tensor.rank")
def _picks_into_many_axes(gather: Node) -> object:
    gains = gather.y.rank > min(gather.x.rank, 4)
    return gains and gather.data(1) is not None and gather.y.dtype == FLOAT


@avoid(
    "odd-volumes-joined",
    "Concat",
    "the toolkit fails on five axes, with a constant part or of rows or columns",
    "tensor.rank",
)
def _joins_odd_volumes(concat: Node) -> object:
    y, padded = concat.y, any(part.data is not None for part in concat.inputs)
    is_thin = y.shape[4:] == (1,) or y.shape[2:4] == (1, 1)
    return y.rank == 5 and y.dtype == FLOAT and (padded or is_thin)


@avoid(
    "hollow-volume-turned",
    "Transpose",
    "the toolkit hangs on so many axes, where the last has length 1",
    "tensor.rank",
)
def _turns_into_columns(transpose: Node) -> object:
    y = transpose.y
    return y.rank > 4 and y.shape[-1] == 1 and y.dtype == FLOAT


@avoid("peak-of-many-axes", "ReduceMax", "the toolkit hangs on so many axes", "tensor.rank")
def _peaks_over_many_axes(peak: Node) -> object:
    return peak.x.rank > 4 and peak.x.dtype == FLOAT and len(reduced_axes(peak) or ()) > 1


@avoid("mean-of-all", "ReduceMean", "the toolkit loses the axes of its result", "tensor.rank")
def _averages_everything(mean: Node) -> object:
    y = mean.y
    return (
        y.rank > 1
        and reduced_axes(mean) == list(range(y.rank))
        and y.size == 1
        and y.dtype == FLOAT
    )


@avoid("mean-of-far-axes", "ReduceMean", "the toolkit turns so many axes on the CPU", "tensor.rank")
def _averages_far_axes(mean: Node) -> object:
    axes = reduced_axes(mean) or [0]
    has_gaps = axes[-1] - axes[0] >= len(axes)
    return mean.x.dtype == FLOAT and (mean.x.rank > 5 or (mean.x.rank == 5 and has_gaps))
