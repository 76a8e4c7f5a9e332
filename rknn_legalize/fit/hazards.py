"""Valid ONNX on which the toolkit fails, whatever the sizes."""

import math
from collections.abc import Iterator

import numpy as np

from rknn_legalize.fit.forms import is_per_channel
from rknn_legalize.fit.violation import Violation
from rknn_legalize.graph import FLOAT, Node, Tensor
from rknn_legalize.schema import RESHAPES
from rknn_legalize.targets import Target, chips

_READABLE_INTEGERS = (np.dtype("int32"), np.dtype("int64"))


def hazard_violations(node: Node, target: Target) -> Iterator[Violation]:
    for tensor in node.inputs:
        if tensor.static and tensor.data is None and not tensor.producer:
            narrow = tensor.dtype.kind in "iu" and tensor.dtype not in _READABLE_INTEGERS
            if narrow or (
                tensor.dtype == np.int32 and node.kind == "Cast" and node.y.dtype.kind == "f"
            ):
                message = f'the compiler cannot take the {tensor.dtype} input "{tensor.name}"'
                yield Violation("model.input_type", message)
    if node.kind == "Reshape" and _splits_a_conv_off_its_channels(node):
        yield Violation("optimizer.pattern", "the toolkit fails to split the Conv before it")
    if node.kind == "MatMul" and (weights := node.inputs[1].made_by("Transpose")):
        if weights.x.made_by("Softmax") and target.placement("Softmax") == "npu":
            yield Violation("optimizer.pattern", "the toolkit fails on a transposed Softmax")
    if node.kind == "Concat" and _reorders(node) and target.placement("Gather") != "npu":
        yield Violation("optimizer.gather", "the toolkit turns it into a Gather on the CPU")
    if node.kind == "Relu" and target.family in chips.RELU_DRAGS_TO_CPU and _irregular(node.x):
        yield Violation("optimizer.pattern", "fused with the layer before it, it runs on the CPU")
    if node.kind == "Conv" and _reads_reshaped_vector(node):
        yield Violation("optimizer.pattern", "the toolkit hangs on a Conv of one reshaped position")
    if node.kind == "MatMul" and _ends_the_model_in_attention(node):
        yield Violation("optimizer.pattern", "the toolkit fails on attention that is an output")
    if node.kind == "LSTM" and not node.input(3) and target.placement("LSTM") == "npu":
        yield Violation("model.spelling", "the compiler crashes on an LSTM without a bias")
    if node.kind in ("Max", "Min", "Mul"):
        if any(t.data is not None and not np.isfinite(t.data).all() for t in node.inputs):
            yield Violation("quantizer.constant", "it has a constant that is not finite")


def _splits_a_conv_off_its_channels(reshape: Node) -> bool:
    cuts = sum({"Slice": 1, "Split": 2}.get(reader.kind, 0) for reader in reshape.y.readers)
    conv = reshape.x.made_by("Conv")
    return bool(
        cuts > 1
        and conv
        and conv.attrs["group"] == 1
        and reshape.x.shape[1] == 1 < math.prod(reshape.y.shape[1:2])
    )


def _reorders(concat: Node) -> bool:
    """Whether it joins pieces of one tensor along the axis on which they were cut."""
    cuts = [tensor.made_by("Slice", "Split") for tensor in concat.inputs]
    axis, y = concat.attrs["axis"] % concat.y.rank, concat.y
    if not cuts[0] or not all(cut and cut.x is cuts[0].x for cut in cuts) or y.dtype != FLOAT:
        return False
    whole = cuts[0].x.shape
    return (
        axis != 1
        and y.shape[axis] <= whole[axis]
        and y.size // y.shape[axis] * whole[axis] == cuts[0].x.size
    )


def _irregular(x: Tensor) -> bool:
    """Whether it comes from arithmetic with an operand that is neither its like nor per channel."""
    node = x.only_from("Add", "Sub", "Mul", "Div")
    operands = [t for t in node.inputs if t.data is not None or t.shape != x.shape] if node else []
    return not all(t.size == 1 or is_per_channel(t, x) for t in operands)


def _reads_reshaped_vector(conv: Node) -> bool:
    x = conv.x
    if conv.attrs["group"] > 1 or x.shape[1] == 1 or math.prod(x.shape[2:]) > 1:
        return False
    if reshape := x.made_by(*RESHAPES):
        return (
            reshape.x.rank > 2
            and reshape.x.shape[-1] == 1
            and reshape.x.shape != (*x.shape[:2], 1, 1)
        )
    return x.rank == 3 and not x.producer


def _ends_the_model_in_attention(matmul: Node) -> bool:
    softmax = matmul.x.made_by("Softmax")
    last = all(reader.kind == "Output" for reader in matmul.y.readers)
    return bool(softmax and softmax.x.made_by("MatMul") and last)
