"""Folds constants into convolutions, and puts activations where the compiler fuses them."""

import numpy as np

from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.operators import ACTIVATIONS, RESHAPES
from rknn_legalize.ir.quantized import is_quantized
from rknn_legalize.ir.window import CONVOLUTIONS, window_of
from rknn_legalize.passes.blocks.patterns import LINEAR, along_last_axis, linear_step
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target

_MOVES = (*RESHAPES, "Slice", "Transpose", "DepthToSpace", "SpaceToDepth", "MaxPool", "Concat")
MAX_OFFSET = 256  # a pixel's range; w x and w d cancel, which costs this many times the rounding
_NOT_MONOTONE = ("HardSwish", "Swish", "MishFormula", "Gelu")


def per_channel(values: np.ndarray, x: Tensor) -> np.ndarray | None:
    """One value for each channel of x, unless they vary along another axis."""
    shape = (1,) * (x.rank - values.ndim) + values.shape
    if x.rank < 2 or values.size != shape[1]:
        return None
    return np.broadcast_to(values.ravel(), x.shape[1:2])


def channel_step(node: Node) -> tuple[Tensor, np.ndarray, np.ndarray] | None:
    if not (step := linear_step(node)):
        return None
    scale, shift = per_channel(step[1], step[0]), per_channel(step[2], step[0])
    return None if scale is None or shift is None else (step[0], scale, shift)


def _foldable(x: Tensor) -> Node | None:
    conv = x.only_from(*CONVOLUTIONS)
    constant = conv and all(tensor.data is not None for tensor in conv.inputs[1:])
    return conv if conv and constant and not is_quantized(conv) else None


def _scaled(b: Builder, conv: Node, scale: np.ndarray, shift: np.ndarray) -> Tensor:
    weight, bias = conv.inputs[1].data, conv.data(2)
    if (scale != 1).any():
        factors = scale[:, None]
        if conv.op == "ConvTranspose":
            group = conv.attrs["group"]
            factors = np.repeat(scale.reshape(group, -1), len(weight) // group, axis=0)
        weight = weight * factors.reshape(*factors.shape, *[1] * (weight.ndim - 2))
    return b.copy(conv, conv.x, weight, shift if bias is None else bias * scale + shift)[0]


@rule(*LINEAR, stage="simplify", optional=True)
def fold_into_conv(node: Node, target: Target, b: Builder) -> Tensor | None:
    """a conv(x, w, c) + d = conv(x, a w, a c + d), which covers BatchNormalization"""
    if not any(tensor.only_from(*CONVOLUTIONS, "Concat", "Reshape") for tensor in node.inputs):
        return None
    if not (step := channel_step(node)):
        return None
    x, scale, shift = step
    if (reshape := x.only_from("Reshape")) and reshape.x.shape[:2] == x.shape[:2]:
        x = reshape.x
    if conv := _foldable(x):
        return b.reshape(_scaled(b, conv, scale, shift), *node.y.shape)
    if not (concat := x.only_from("Concat")) or concat.attrs["axis"] % x.rank != 1:
        return None
    convs = [conv for part in concat.inputs if (conv := _foldable(part))]
    if len(convs) < len(concat.inputs):
        return None
    edges = np.cumsum([conv.y.shape[1] for conv in convs])[:-1]
    parts = zip(convs, np.split(scale, edges), np.split(shift, edges), strict=True)
    return b.reshape(b.concat([_scaled(b, *part) for part in parts], 1), *node.y.shape)


def _comes_from_conv(x: Tensor, activation: Node, target: Target, depth: int = 0) -> bool:
    """Whether only moves that commute with the activation lie between x and convolutions."""
    if conv := x.only_from(*CONVOLUTIONS):
        return x.rank <= 4 and target.fuses(conv.op, activation.op)
    if depth > 8 or not (move := x.only_from(*_MOVES)) or move.outputs[1:]:
        return False
    if move.op == "MaxPool" and (
        activation.op in _NOT_MONOTONE or activation.attrs.get("alpha", 0) < 0
    ):
        return False
    parts = move.inputs if move.op == "Concat" else move.inputs[:1]
    return all(_comes_from_conv(part, activation, target, depth + 1) for part in parts)


@rule(*sorted(ACTIVATIONS - {"PRelu"}), stage="simplify")
def hoist_activation(node: Node, target: Target, b: Builder) -> Tensor | None:
    """f(move(conv(x))) = move(f(conv(x))), for a Slice, Concat, shuffle or, if f rises, MaxPool"""
    if not (move := node.x.only_from(*_MOVES)) or not _comes_from_conv(node.x, node, target):
        return None
    parts = move.inputs if move.op == "Concat" else move.inputs[:1]
    return b.copy(move, *(b.copy(node, part)[0] for part in parts))[0]


@rule("Conv", stage="streamline")
def fold_into_next_conv(node: Node, target: Target, b: Builder) -> Tensor | None:
    """conv(a x + d, w, c) = conv(x, a w, c + w d); where it pads, conv(x + d / a, a w, c)"""
    steps, x = [], node.x
    while (maker := x.only_from(*LINEAR)) and (step := channel_step(maker)):
        x = step[0]
        steps.append(step)
    if not steps or x.producer is None or any(t.data is None for t in node.inputs[1:]):
        return None
    scale, shift = np.ones(x.shape[1]), np.zeros(x.shape[1])
    for _, a, d in reversed(steps):
        scale, shift = scale * a, shift * a + d
    if (np.abs(shift) > MAX_OFFSET * np.abs(scale)).any():
        return None
    window, weight, bias = window_of(node), node.inputs[1].data, node.data(2)
    bias = np.zeros(window.filters) if bias is None else bias

    def spread(values: np.ndarray) -> np.ndarray:
        rows = np.repeat(values.reshape(window.group, -1), window.filters // window.group, axis=0)
        return rows.reshape(*rows.shape, *[1] * len(window.axes))

    if not shift.any() or not any(axis.before or axis.after for axis in window.axes):
        bias = bias + (weight * spread(shift)).reshape(window.filters, -1).sum(axis=1)
    elif (scale == 1).all() or not scale.all() or not steps[1:]:
        return None
    else:
        x = b.Add(x, (shift / scale).reshape(-1, *[1] * len(window.axes)))
    return b.copy(node, x, weight * spread(scale), bias)[0]


@rule("Mul", "Div", stage="streamline")
def scale_before_relu(node: Node, target: Target, b: Builder) -> Tensor | None:
    """a Relu(conv(x)) = Relu(a conv(x)), for a > 0"""
    if not (step := channel_step(node)) or step[1].min() <= 0:
        return None
    if (relu := step[0].only_from("Relu", "LeakyRelu", "PRelu")) and (conv := _foldable(relu.x)):
        return b.copy(relu, _scaled(b, conv, step[1], step[2]))[0]
    return None


@rule("Mul", "Div", "Add", stage="streamline")
def fold_into_linear(node: Node, target: Target, b: Builder) -> Tensor | None:
    """a (x W + c) + d = x (a W) + (a c + d)"""
    if not (step := linear_step(node)) or not all(
        along_last_axis(each, node.y) for each in step[1:]
    ):
        return None
    x, scale, shift = step[0], step[1].ravel(), step[2].ravel()
    if (add := x.only_from("Add")) and (inner := linear_step(add)) and along_last_axis(inner[2], x):
        x, shift = inner[0], inner[2].ravel() * scale + shift
    elif node.op == "Add":
        return None
    layer = x.only_from("MatMul")
    if not layer or layer.data(1) is None or layer.inputs[1].rank != 2:
        return None
    y = b.MatMul(layer.x, layer.inputs[1].array * scale)
    return b.Add(y, shift) if shift.any() else y


@rule("Mul", "Div", stage="streamline")
def scale_at_the_source(node: Node, target: Target, b: Builder) -> Tensor | None:
    """a (move(conv(x)) y) = move(a conv(x)) y, as for the scale of attention"""
    if not (step := linear_step(node)) or step[1].size > 1:
        return None
    path, x = list[Node](), step[0]
    while move := x.only_from(*RESHAPES, "Transpose", "MatMul"):
        if move.op == "MatMul" and move.data(1) is not None:
            break
        path.append(move)
        x = move.x
    layer = x.only_from(*CONVOLUTIONS, "MatMul", "Add")
    source = layer and (layer.x if layer.x.data is None else layer.inputs[-1])
    if not path or not layer or any(t.data is None for t in layer.inputs if t is not source):
        return None
    y = b.Mul(x, float(step[1].item()))  # which folds into the layer next
    for move in reversed(path):
        y = b.copy(move, y)[0]
    return y
