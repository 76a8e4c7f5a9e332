"""Reads scalar arithmetic through the many ways in which exporters spell it."""

import math
from dataclasses import dataclass

import numpy as np

from rknn_legalize.ir.builder import require
from rknn_legalize.ir.graph import Node, Tensor

LINEAR = ("BatchNormalization", "Add", "Sub", "Mul", "Div", "Neg")  # what `linear_step` reads


def near(value: float, wanted: float) -> bool:
    """Equal, but for the rounding of a constant to float32."""
    return math.isclose(value, wanted, rel_tol=3e-6, abs_tol=1e-9)


def with_constant(node: Node) -> tuple[Tensor, Tensor] | None:
    """The variable and the constant operand of a binary node that broadcasts only the constant."""
    if len(node.inputs) != 2 or node.y.dtype.kind != "f":
        return None
    x, constant = node.inputs if node.x.data is None else node.inputs[::-1]
    return (x, constant) if constant.data is not None and x.shape == node.y.shape else None


def linear_step(node: Node) -> tuple[Tensor, np.ndarray, np.ndarray] | None:
    """(x, scale, shift), if the node is scale x + shift with finite constants."""
    one, zero = np.ones(()), np.zeros(())
    if node.kind == "Neg":
        return node.x, -one, zero
    if node.kind == "BatchNormalization":
        if node.outputs[1:] or any(tensor.data is None for tensor in node.inputs[1:]):
            return None
        shape = (-1, *[1] * (node.x.rank - 2))
        gamma, beta, mean, variance = (t.data.astype(float).reshape(shape) for t in node.inputs[1:])
        scale = gamma / np.sqrt(variance + node.attrs["epsilon"])
        return node.x, scale, beta - mean * scale
    if node.kind not in ("Add", "Sub", "Mul", "Div") or not (pair := with_constant(node)):
        return None
    x, c, reverse = pair[0], np.asarray(pair[1].data, float), pair[0] is not node.x
    if not np.isfinite(c).all() or (node.op == "Div" and (reverse or not c.all())):
        return None
    if node.op in ("Mul", "Div"):
        return x, c if node.op == "Mul" else 1 / c, zero
    return (x, -one, c) if node.op == "Sub" and reverse else (x, one, c if node.op == "Add" else -c)


def along_last_axis(values: np.ndarray, x: Tensor) -> bool:
    return values.size == 1 or values.shape[-1:] == x.shape[-1:] == (values.size,)


@dataclass(frozen=True)
class Affine:
    """scale x + shift, with scalars."""

    x: Tensor
    scale: float = 1.0
    shift: float = 0.0

    def is_(self, x: Tensor, scale: float = 1.0, shift: float = 0.0) -> bool:
        return self.x is x and near(self.scale, scale) and near(self.shift, shift)


def affine_views(tensor: Tensor) -> list[Affine]:
    """The tensor as a scalar function of itself, and of each tensor up a chain of such steps."""
    views = [Affine(tensor)]
    while len(views) < 6 and (node := views[-1].x.made_by("Add", "Sub", "Mul", "Div", "Neg")):
        if not (step := linear_step(node)) or step[1].size > 1 or step[2].size > 1:
            break
        last = views[-1]
        views.append(
            Affine(step[0], last.scale * step[1].item(), last.scale * step[2].item() + last.shift)
        )
    return views


def affine(tensor: Tensor) -> Affine:
    return affine_views(tensor)[-1]


def multiple_of(tensor: Tensor, x: Tensor) -> float | None:
    """a, if the tensor is a x."""
    views = affine_views(tensor)
    return next((view.scale for view in views if view.x is x and near(view.shift, 0)), None)


def bounds_of(node: Node) -> tuple[Tensor, float, float] | None:
    """(x, low, high), if the node clamps x between scalars."""
    if node.kind == "Relu":
        return node.x, 0.0, math.inf
    if node.kind == "Clip":
        low, high = (
            t.scalar if (t := node.input(i)) else v for i, v in ((1, -math.inf), (2, math.inf))
        )
        return None if low is None or high is None or low > high else (node.x, low, high)
    if node.kind in ("Max", "Min") and (pair := with_constant(node)):
        if (value := pair[1].scalar) is not None:
            return (pair[0], value, math.inf) if node.op == "Max" else (pair[0], -math.inf, value)
    return None


def squared(tensor: Tensor) -> Tensor | None:
    if (node := tensor.made_by("Pow")) and node.inputs[1].scalar == 2:
        return node.x
    return node.x if (node := tensor.made_by("Mul")) and node.x is node.inputs[1] else None


def picks_of(node: Node) -> tuple[int, np.ndarray]:
    """The axis of a Gather, and its indices in a row."""
    axis, indices = node.attrs["axis"] % node.x.rank, node.data(1)
    require(indices is not None and indices.size, "the indices are not constant")
    assert indices is not None
    size = node.x.shape[axis]
    require(indices.min() >= -size and indices.max() < size, "an index is out of range")
    return axis, indices.ravel().astype(np.int64) % size
