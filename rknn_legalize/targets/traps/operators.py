"""Convolutions, pools and recurrent layers within the manual's limits."""

import math

import numpy as np

from rknn_legalize.ir.graph import FLOAT, Node, Tensor
from rknn_legalize.ir.operators import ACTIVATIONS, RESHAPES
from rknn_legalize.ir.window import WINDOW_OPS, window_of
from rknn_legalize.targets import chips
from rknn_legalize.targets.transposes import UNTURNED_BATCH, swaps_batch_and_rows
from rknn_legalize.targets.traps.register import avoid

LARGEST_FORMED_PLANE = 16 << 13  # a register of 13 bits counts its blocks of 16
SHORTEST_VECTOR = 512  # of a dense layer on one position; 256 crashes
SMALL_LSTM_BATCH = 3  # builds as it is, over more than two steps; a larger one is padded to fours
WIDEST_QUANTIZED_PEAK = 16  # a side of 17 overflows
_ALWAYS_ON_THE_NPU = (*ACTIVATIONS, *WINDOW_OPS, "GlobalAveragePool", "Add", "Mul", "Abs")


@avoid(
    "lstm-without-bias", "LSTM", "the compiler crashes on an LSTM without a bias", "model.spelling"
)
def _lacks_a_bias(lstm: Node) -> object:
    return not lstm.input(3)


@avoid(
    "lstm-without-cell-state",
    "LSTM",
    "the toolkit needs both first states or neither",
    "model.spelling",
)
def _lacks_a_state(lstm: Node) -> object:
    return any(map(lstm.input, (4, 5, 6))) and not all(map(lstm.input, (5, 6)))


@avoid("lstm-of-odd-batch", "LSTM", "the compiler pads its batch on the CPU", "optimizer.batch")
def _has_an_odd_batch(lstm: Node) -> object:
    steps, batch, _ = lstm.x.shape
    return batch > 1 and batch % 4 and (batch > SMALL_LSTM_BATCH or steps <= 2)


@avoid("conv-of-many-columns", "Conv", "the compiler turns it on the CPU", "optimizer.batch")
def _reads_many_columns(conv: Node) -> object:
    batch, _, *plane = conv.x.shape
    is_ragged_column = plane[1:] == [1] and plane[0] > 1 and plane[0] % 16
    return is_ragged_column and batch > UNTURNED_BATCH and batch % 8


@avoid("conv-of-long-batch", "Conv", "the compiler overflows as it turns it", "optimizer.batch")
def _reads_a_long_batch(conv: Node) -> object:
    def overflows(batch: int, channels: int, *plane: int) -> bool:
        length = math.prod(plane)
        is_turned = batch > UNTURNED_BATCH and length == max(plane)
        return is_turned and not swaps_batch_and_rows(batch, channels, 1, length)

    return conv.x.rank < 5 and any(overflows(*tensor.shape) for tensor in (conv.x, conv.y))


@avoid(
    "pool-overhanging",
    "MaxPool AveragePool",
    "its first window reaches past the map, and its pads are uneven",
    "pool.overhang",
)
def _overhangs_unevenly(pool: Node) -> object:
    return any(a.before + a.size < a.kernel and a.before != a.after for a in window_of(pool).axes)


@avoid("conv-of-padding-alone", "Conv", "it sees nothing but padding", "conv.padded_rows")
def _steps_over_its_input(conv: Node) -> object:
    axes = window_of(conv).axes
    rows = np.arange(axes[0].out)[:, None] * axes[0].stride - axes[0].before
    taps = rows + np.arange(axes[0].kernel) * axes[0].dilation
    return len(axes) == 2 and not ((taps >= 0) & (taps < axes[0].size)).any()


@avoid("grouped-volume", "Conv", "the compiler crashes on groups in 3-D", "optimizer.volume")
def _convolves_a_volume_in_groups(conv: Node) -> object:
    window = window_of(conv)
    plain_depthwise = window.group == window.channels == window.filters
    return len(window.axes) == 3 and window.group > 1 and not plain_depthwise


@avoid("overpadded-volume", "Conv", "the compiler crashes on such pads in 3-D", "optimizer.volume")
def _pads_a_volume_widely(conv: Node) -> object:
    _, *plane = window_of(conv).axes
    return len(plane) == 2 and any(max(a.before, a.after) >= min(a.size, a.span) for a in plane)


@avoid("padded-volume", "AveragePool", "the compiler crashes on pads in 3-D", "optimizer.volume")
def _averages_a_padded_volume(pool: Node) -> object:
    return pool.x.rank == 5 and window_of(pool).padded


@avoid(
    "peak-in-quantized-file",
    "GlobalMaxPool",
    "in a quantized file so large a map overflows",
    "pool.kernel",
    quantized=True,
)
def _pools_a_large_map(pool: Node) -> object:
    return max(pool.x.shape[2:]) > WIDEST_QUANTIZED_PEAK


@avoid("two-way-gru-of-a-batch", "GRU", "it runs both ways on a batch", "optimizer.batch")
def _runs_both_ways_on_a_batch(gru: Node) -> object:
    return gru.attrs["direction"] == "bidirectional" and gru.x.shape[1] > 1


@avoid("large-planes-formed", "Reshape", "such planes overflow, unless the channels fill blocks")
def _forms_large_planes(reshape: Node) -> object:
    x, y = reshape.x, reshape.y
    if y.rank != 4 or y.dtype != FLOAT or not x.producer or x.shape[-2:] == y.shape[-2:]:
        return False
    is_used = any(reader.kind != "Output" for reader in y.readers)
    is_ragged = y.shape[1] > 1 and y.shape[1] % chips.CHANNEL_BLOCK
    return is_used and is_ragged and math.prod(y.shape[2:]) > LARGEST_FORMED_PLANE


@avoid(
    "short-vector-layer",
    "Conv MatMul Gemm",
    "this release crashes on a dense layer of one short vector; a newer one builds it",
)
def _is_dense_on_a_short_vector(layer: Node) -> object:
    x = layer.x
    if layer.data(1) is None or not x.rank or layer.attrs.get("group", 1) > 1:
        return False
    channels = x.shape[1 if layer.kind == "Conv" else -1]
    return x.size == channels < SHORTEST_VECTOR


def is_written_by_the_npu(x: Tensor) -> bool:
    """Not by a move, which may go to the CPU. The toolkit drops one to fewer axes."""
    x = x.behind("DequantizeLinear", "QuantizeLinear")
    source = x.behind(*ACTIVATIONS, *RESHAPES)
    if not source.producer and source.rank != 4:  # an activation keeps such an input's layout
        return False
    return bool((x if x.rank == 4 else x.behind(*RESHAPES)).made_by(*_ALWAYS_ON_THE_NPU))


@avoid("div-of-planes", "Div", "the runtime divides only what NPU layers wrote")
def _divides_planes(div: Node) -> object:
    are_computed = all(x.data is None for x in div.inputs)
    return are_computed and div.y.dtype == FLOAT and not all(map(is_written_by_the_npu, div.inputs))
