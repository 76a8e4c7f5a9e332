"""Valid ONNX on which the toolkit fails, whatever the sizes. Each was seen in its log."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from rknn_legalize.fit.violation import Violation
from rknn_legalize.graph import FLOAT, Node, Tensor
from rknn_legalize.schema import RESHAPES, pads_of, permutation_of
from rknn_legalize.targets import Target, chips
from rknn_legalize.window import window_of

Test = Callable[[Node, Target], object]
_HAZARDS: dict[str, list[tuple[Test, Violation]]] = {}


def hazard(ops: str, message: str, limit: str = "optimizer.pattern") -> Callable[[Test], Test]:
    def register(test: Test) -> Test:
        for op in ops.split():
            _HAZARDS.setdefault(op, []).append((test, Violation(limit, message)))
        return test

    return register


def hazard_violations(node: Node, target: Target) -> Iterator[Violation]:
    for tensor in node.inputs:
        if (
            tensor.static
            and tensor.data is None
            and not tensor.producer
            and _unreadable(tensor, node)
        ):
            message = f'the compiler cannot take the {tensor.dtype} input "{tensor.name}"'
            yield Violation("model.input_type", message)
    yield from (violation for test, violation in _HAZARDS.get(node.kind, ()) if test(node, target))


def _unreadable(given: Tensor, reader: Node) -> bool:
    if given.dtype == np.int32:
        return reader.kind == "Cast" and reader.y.dtype.kind == "f"
    return given.dtype.kind in "iu" and given.dtype != np.int64


@hazard("LSTM", "the compiler crashes on an LSTM without a bias", "model.spelling")
def _lacks_a_bias(lstm: Node, target: Target) -> object:
    return not lstm.input(3) and target.placement("LSTM") == "npu"


@hazard("Max Min Mul", "it has a constant that is not finite", "quantizer.constant")
def _has_an_infinity(node: Node, target: Target) -> object:
    return any(t.data is not None and not np.isfinite(t.data).all() for t in node.inputs)


@hazard("Reshape", "the toolkit fails to split the Conv before it")
def _splits_a_conv_off_its_channels(reshape: Node, target: Target) -> object:
    cuts = sum({"Slice": 1, "Split": 2}.get(reader.kind, 0) for reader in reshape.y.readers)
    conv = reshape.x.made_by("Conv")
    dense = conv and conv.attrs["group"] == 1
    return cuts > 1 and dense and reshape.x.shape[1] == 1 < math.prod(reshape.y.shape[1:2])


@hazard("MatMul", "the toolkit fails on a transposed Softmax")
def _reads_a_transposed_softmax(matmul: Node, target: Target) -> object:
    weights = matmul.inputs[1].made_by("Transpose")
    return weights and weights.x.made_by("Softmax") and target.placement("Softmax") == "npu"


@hazard("MatMul", "the toolkit fails on attention that is an output")
def _ends_the_model_in_attention(matmul: Node, target: Target) -> object:
    softmax = matmul.x.made_by("Softmax")
    last = all(reader.kind == "Output" for reader in matmul.y.readers)
    return softmax and softmax.x.made_by("MatMul") and last


@hazard("Concat", "the toolkit turns it into a Gather on the CPU", "optimizer.gather")
def _reorders_one_tensor(concat: Node, target: Target) -> object:
    cuts = [tensor.made_by("Slice", "Split") for tensor in concat.inputs]
    if not cuts[0] or not all(cut and cut.x is cuts[0].x for cut in cuts):
        return False
    axis, y, whole = concat.attrs["axis"] % concat.y.rank, concat.y, cuts[0].x
    if axis == 1 or y.dtype != FLOAT or target.placement("Gather") == "npu":
        return False
    return y.size <= whole.size and y.size * whole.shape[axis] == whole.size * y.shape[axis]


def _channel_axis(x: Tensor) -> int:
    """The axis that the toolkit will make the channels, once it has moved its Transposes."""
    if (transpose := x.made_by("Transpose")) and x.rank > 1:
        return permutation_of(transpose).index(1)
    if x.made_by("MatMul"):
        return x.rank - 1
    step = x.made_by("Add", "Sub", "Mul", "Div")
    return x.rank - 1 if step and step.x.made_by("MatMul") else min(1, x.rank - 1)


@hazard("Relu", "fused with the layer before it, it runs on the CPU")
def _follows_an_irregular_broadcast(relu: Node, target: Target) -> object:
    x, step = relu.x, relu.x.only_from("Add", "Sub", "Mul", "Div")
    if not step or target.family not in chips.RELU_DRAGS_TO_CPU:
        return False
    full = [tensor for tensor in step.inputs if tensor.data is None and tensor.shape == x.shape]
    axis = _channel_axis(full[0]) if full else 1
    others = [tensor for tensor in step.inputs if tensor not in full and tensor.size > 1]
    return any(((1,) * (x.rank - t.rank) + t.shape)[axis:][:1] != (t.size,) for t in others)


@hazard("Conv", "the toolkit hangs on a Conv of one reshaped position")
def _reads_a_reshaped_vector(conv: Node, target: Target) -> object:
    x = conv.x
    if conv.attrs["group"] > 1 or x.shape[1] == 1 or math.prod(x.shape[2:]) > 1:
        return False
    if not (reshape := x.made_by(*RESHAPES)):
        return x.rank == 3 and not x.producer
    before = reshape.x.shape
    return len(before) > 2 and before[-1] == 1 and before != (*x.shape[:2], 1, 1)


@hazard("Pad", "the toolkit moves it before the Transpose, where it pads channels on the CPU")
def _copies_after_a_transpose(pad: Node, target: Target) -> object:
    transpose = pad.x.made_by("Transpose")
    moves_channels = transpose and permutation_of(transpose)[:2] != [0, 1]
    return moves_channels and pad.attrs["mode"] != "constant" and pad.x.dtype == FLOAT


@hazard("MaxPool", "the toolkit merges a Pad that is larger than its kernel")
def _follows_a_large_pad(pool: Node, target: Target) -> object:
    pads = (pad := pool.x.made_by("Pad")) and pads_of(pad)
    pairs = zip(pads[2:], window_of(pool).axes, strict=True) if pads else ()
    return any(max(before + a.before, after + a.after) >= a.kernel for (before, after), a in pairs)
