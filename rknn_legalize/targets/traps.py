"""Valid ONNX on which the toolkit fails, whatever the sizes. Each was seen in its log."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from rknn_legalize.ir.graph import FLOAT, Node, Tensor
from rknn_legalize.ir.operators import (
    ALONG_ONE_AXIS,
    ELEMENTWISE,
    RESHAPES,
    pads_of,
    permutation_of,
)
from rknn_legalize.ir.window import window_of
from rknn_legalize.targets import Target, chips
from rknn_legalize.targets.profile import trap
from rknn_legalize.targets.violation import Violation

Test = Callable[[Node], object]
Trap = tuple[str, Test, Violation]
_TRAPS: dict[str, list[Trap]] = {}  # by operator
# Traps of shape or size, which limits and rules ask about by name.
PADDED_ROWS = trap("padded-rows")  # sharing a Conv between cores fails on a row of pure padding
REGROUPED_TOKENS = trap("regrouped-tokens")  # into windows or patches: it overflows
HIGH_MAP = trap("high-map")  # thousands of rows do not finish building
UNALIGNED_RESHAPE = trap("unaligned-reshape")  # of a map with odd channels: it may go to the CPU
MAX_MERGED_PAD = 15  # the manual's bound on a Conv's pads; the toolkit merges no larger Pad


def avoid(
    name: str, ops: str, message: str, limit: str = "optimizer.pattern"
) -> Callable[[Test], Test]:
    """The profile says which families fall for the trap of this name."""

    def register(test: Test) -> Test:
        for op in ops.split():
            _TRAPS.setdefault(op, []).append((trap(name), test, Violation(limit, message)))
        return test

    return register


def trap_violations(node: Node, target: Target) -> Iterator[Violation]:
    for tensor in node.inputs:
        given = tensor.static and tensor.data is None and not tensor.producer
        if given and _unreadable(tensor, node):
            message = f'the compiler cannot take the {tensor.dtype} input "{tensor.name}"'
            yield Violation("model.input_type", message)
    for name, test, violation in _TRAPS.get(node.kind, ()):
        if target.falls_for(name) and test(node):
            yield violation


def _unreadable(given: Tensor, reader: Node) -> bool:
    if given.dtype == np.int32:
        return reader.kind == "Cast" and reader.y.dtype.kind == "f"
    return given.dtype.kind in "iu" and given.dtype != np.int64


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


@avoid("softmax-after-where", "Softmax", "the toolkit fuses it with the Where, on the CPU")
def _follows_a_where(softmax: Node) -> object:
    return softmax.x.made_by("Where") and softmax.x.dtype == FLOAT


@avoid("shifted-sum-as-output", "Conv", "the toolkit fails to merge it with the sum that it reads")
def _is_added_to_a_sum_of_layers(conv: Node) -> object:
    added = any(reader.kind == "Add" and conv.x in reader.inputs for reader in conv.y.readers)
    x = conv.x
    while move := x.made_by("Transpose", *RESHAPES):
        x = move.x
    is_output = any(reader.kind == "Output" for reader in x.readers)
    return added and x is not conv.x and x.made_by("Add") and is_output


@avoid(
    "infinite-constant", "Max Min Mul", "it has a constant that is not finite", "quantizer.constant"
)
def _has_an_infinity(node: Node) -> object:
    return any(t.data is not None and not np.isfinite(t.data).all() for t in node.inputs)


@avoid("conv-split-off-its-channels", "Reshape", "the toolkit fails to split the Conv before it")
def _splits_a_conv_off_its_channels(reshape: Node) -> object:
    cuts = sum({"Slice": 1, "Split": 2}.get(reader.kind, 0) for reader in reshape.y.readers)
    conv = reshape.x.made_by("Conv")
    dense = conv and conv.attrs["group"] == 1
    gains_channels = dense and reshape.x.shape[1] == 1 < math.prod(reshape.y.shape[1:2])
    return cuts > 1 and gains_channels


@avoid("transposed-softmax", "MatMul", "the toolkit fails on a transposed Softmax")
def _reads_a_transposed_softmax(matmul: Node) -> object:
    weights = matmul.inputs[1].made_by("Transpose")
    return weights and weights.x.made_by("Softmax")


@avoid("attention-as-output", "MatMul", "the toolkit fails on attention that is an output")
def _ends_the_model_in_attention(matmul: Node) -> object:
    softmax = matmul.x.made_by("Softmax")
    last = all(reader.kind == "Output" for reader in matmul.y.readers)
    return softmax and softmax.x.made_by("MatMul") and last


@avoid(
    "slices-rejoined", "Concat", "the toolkit turns it into a Gather on the CPU", "optimizer.gather"
)
def _reorders_one_tensor(concat: Node) -> object:
    cuts = [tensor.made_by("Slice", "Split") for tensor in concat.inputs]
    if not cuts[0] or not all(cut and cut.x is cuts[0].x for cut in cuts):
        return False
    axis, y, whole = concat.attrs["axis"] % concat.y.rank, concat.y, cuts[0].x
    if axis == 1 or y.dtype != FLOAT:
        return False
    other_axes_whole = y.size * whole.shape[axis] == whole.size * y.shape[axis]
    return y.size <= whole.size and other_axes_whole


def _channel_axis(x: Tensor) -> int:
    """The axis that the toolkit will make the channels, once it has moved its Transposes."""
    if (transpose := x.made_by("Transpose")) and x.rank > 1:
        return permutation_of(transpose).index(1)
    if x.made_by("MatMul"):
        return x.rank - 1
    step = x.made_by("Add", "Sub", "Mul", "Div")
    return x.rank - 1 if step and step.x.made_by("MatMul") else min(1, x.rank - 1)


@avoid(
    "relu-after-irregular-broadcast", "Relu", "fused with the layer before it, it runs on the CPU"
)
def _follows_an_irregular_broadcast(relu: Node) -> object:
    x, step = relu.x, relu.x.only_from("Add", "Sub", "Mul", "Div")
    if not step:
        return False
    full = [tensor for tensor in step.inputs if tensor.data is None and tensor.shape == x.shape]
    axis = _channel_axis(full[0]) if full else 1
    others = [tensor for tensor in step.inputs if tensor not in full and tensor.size > 1]
    return any(other.shape_at_rank(x.rank)[axis] != other.size for other in others)


@avoid("conv-of-reshaped-vector", "Conv", "the toolkit hangs on a Conv of one reshaped position")
def _reads_a_reshaped_vector(conv: Node) -> object:
    x = conv.x
    if conv.attrs["group"] > 1 or x.shape[1] == 1 or math.prod(x.shape[2:]) > 1:
        return False
    if not (reshape := x.made_by(*RESHAPES)):
        return x.rank == 3 and not x.producer
    before = reshape.x.shape
    return len(before) > 2 and before[-1] == 1 and before != (*x.shape[:2], 1, 1)


@avoid(
    "pad-after-transpose",
    "Pad",
    "the toolkit moves it before the Transpose, where it pads channels on the CPU",
)
def _copies_after_a_transpose(pad: Node) -> object:
    transpose = pad.x.made_by("Transpose")
    moves_channels = transpose and permutation_of(transpose)[:2] != [0, 1]
    return moves_channels and pad.attrs["mode"] != "constant" and pad.x.dtype == FLOAT


@avoid("pool-after-large-pad", "MaxPool", "the toolkit merges a Pad that is larger than its kernel")
def _follows_a_large_pad(pool: Node) -> object:
    if not (pad := pool.x.made_by("Pad")) or not (pads := pads_of(pad)):
        return False
    pairs = zip(pads[2:], window_of(pool).axes, strict=True)
    return any(max(before + a.before, after + a.after) >= a.kernel for (before, after), a in pairs)


@avoid("unaligned-pad", "Pad", "with these channels it runs on the CPU", "optimizer.pad")
def _pads_odd_channels(pad: Node) -> object:
    moved = [transpose.x] if (transpose := pad.x.made_by("Transpose")) else []  # it pads first
    odd = pad.y.rank > 2 and any(t.shape[1] % chips.CHANNEL_BLOCK for t in (pad.y, *moved))
    return odd and pad.y.dtype == FLOAT


@avoid(
    "unaligned-channel-pad",
    "Pad",
    "on the batch or the channels it may run on the CPU",
    "optimizer.pad",
)
def _pads_channels(pad: Node) -> object:
    pads = pads_of(pad) or [(0, 0)]
    aligned = pad.y.rank == 4 and not any(pads[0]) and not pad.x.shape[1] % chips.CHANNEL_BLOCK
    return any(map(any, pads[:2])) and not aligned and pad.y.dtype == FLOAT


@avoid(
    "many-axes",
    " ".join(sorted(ELEMENTWISE - {"BatchNormalization"} | ALONG_ONE_AXIS)),
    "the toolkit fails on it with more than four axes",
    "tensor.rank",
)
def _has_many_axes(node: Node) -> object:
    return node.y.rank > 4 and (node.kind in ELEMENTWISE or node.x.rank > 4)


@avoid(
    "repeated-part", "Concat", "the toolkit fails on a part that it reads twice", "optimizer.repeat"
)
def _repeats_a_part(concat: Node) -> object:
    parts = [part for part in concat.inputs if part.data is None]
    reshaped = any(part.made_by(*RESHAPES) for part in parts)
    flattened = any(reader.kind in RESHAPES for reader in concat.y.readers)
    return (concat.y.rank != 4 or reshaped or flattened) and len(set(parts)) < len(parts)


@avoid(
    "irregular-where",
    "Where",
    "the compiler crashes on it, unless it chooses between whole maps",
    "optimizer.where",
)
def _chooses_irregularly(where: Node) -> object:
    flags, variables = where.x, [each for each in where.inputs[1:] if each.data is None]
    spread = any(each.shape != where.y.shape for each in variables)
    fixed = flags.data is not None and (where.y.rank != 4 or flags.rank < 2)
    return where.y.dtype == FLOAT and (spread or fixed)


def has_padded_rows(conv: Node) -> bool:
    """Whether a row of the output sees only padding, counting a Pad that the toolkit merges."""
    rows, (before, after) = window_of(conv).axes[0], (0, 0)
    pad = conv.x.made_by("Pad")
    if pad and pad.attrs["mode"] == "constant" and (pads := pads_of(pad)):
        before, after = pads[2]
    return rows.span <= max(rows.before + before, rows.after + after) <= MAX_MERGED_PAD


def may_leave_the_npu(node: Node, target: Target) -> bool:
    """For a form that fits either way, but which another should be preferred to."""
    if node.kind not in RESHAPES or not node.x.rank == node.y.rank == 4:
        return False
    return bool(node.y.shape[1] % chips.CHANNEL_BLOCK and target.falls_for(UNALIGNED_RESHAPE))
