"""Tensors with more axes than a batch of maps, or fewer."""

import math

from rknn_legalize.ir.graph import FLOAT, Node
from rknn_legalize.ir.operators import (
    ALONG_ONE_AXIS,
    ELEMENTWISE,
    RESHAPES,
    merged,
    permutation_of,
    reduced_axes,
    slices_of,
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
    if node.kind == "Slice" and _cuts_only_the_first_axis(node):
        return False  # as where queries, keys and values are parted
    return node.y.rank > 4 and (node.kind in ELEMENTWISE or node.x.rank > 4)


def _cuts_only_the_first_axis(cut: Node) -> bool:
    kept, whole = slices_of(cut), [range(size) for size in cut.x.shape]
    return bool(kept and kept[0].step == 1 and kept[1:] == whole[1:] and cut.x.producer)


@avoid("six-axes", "Gather", "the toolkit fails on it with so many axes", "tensor.rank")
def _picks_from_six_axes(gather: Node) -> object:
    x = gather.x
    last_of_five = x.rank == 5 and min(x.shape[:2]) > 1 and gather.attrs["axis"] % 5 == 4
    first_of_input = x.rank == 5 and not x.producer and gather.attrs["axis"] % 5 == 0
    is_such = x.rank > 5 or last_of_five or first_of_input
    return is_such and gather.data(1) is not None and x.dtype == FLOAT


@avoid("six-axes-joined", "Concat Split", "the toolkit fails on it with six axes", "tensor.rank")
def _joins_six_axes(node: Node) -> object:
    return node.x.rank > 5 and node.x.dtype == FLOAT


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


@avoid("cut-vector", "Slice Split", "the toolkit fails on it with one axis", "tensor.rank")
def _cuts_a_vector(cut: Node) -> object:
    return cut.x.rank == 1 and cut.x.dtype == FLOAT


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
