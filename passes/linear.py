"""Linear layers and other products: Gemm, MatMul and Einsum."""

import math
from typing import NamedTuple

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.operators import MOVES
from rknn_legalize.passes.blocks.maps import apply_matrix, pointwise
from rknn_legalize.passes.blocks.patterns import LINEAR, along_last_axis, linear_step, with_constant
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target


class Linear(NamedTuple):
    x: Tensor
    weight: np.ndarray
    bias: np.ndarray


def _linear(y: Tensor) -> Linear | None:
    """The layer x W + c that computes y for one reader."""
    if (add := y.only_from("Add")) and (pair := with_constant(add)):
        inner = _linear(pair[0])
        return inner and inner._replace(bias=inner.bias + pair[1].array)
    layer = y.only_from("MatMul", "Gemm")
    if not layer or any(t.data is None for t in layer.inputs[1:]) or layer.inputs[1].rank != 2:
        return None
    attrs, weight = layer.attrs, layer.inputs[1].array
    bias = np.zeros(()) if layer.data(2) is None else attrs["beta"] * layer.inputs[2].array
    weight = attrs.get("alpha", 1) * (weight.T if attrs.get("transB") else weight)
    return None if attrs.get("transA") else Linear(layer.x, weight, bias)


def _with_earlier_steps(layer: Linear) -> Linear:
    """(a x + d) W + c = x (a W) + (d W + c), for steps that nothing else reads"""
    maker = layer.x.only_from(*LINEAR)
    if not maker or not (step := linear_step(maker)):
        return layer
    x, scale, shift = step
    if not along_last_axis(scale, x) or not along_last_axis(shift, x):
        return layer
    bias = layer.bias + np.broadcast_to(shift.ravel(), x.shape[-1]) @ layer.weight
    return _with_earlier_steps(Linear(x, scale.reshape(-1, 1) * layer.weight, bias))


@rule("Add", stage="collapse")
def merge_linear_layers(node: Node, target: Target, b: Builder) -> Tensor | None:
    """x A + x B = x (A + B), which the toolkit fails to do by itself"""
    if node.y.dtype.kind != "f" or not node.x.shape == node.inputs[1].shape == node.y.shape:
        return None
    if not (one := _linear(node.x)) or not (other := _linear(node.inputs[1])):
        return None
    one, other = _with_earlier_steps(one), _with_earlier_steps(other)
    if not _alike(one.x, other.x):
        return None
    bias = Tensor.constant(np.asarray(one.bias + other.bias, node.y.dtype))
    return b.Add(b.MatMul(one.x, one.weight + other.weight), bias)


def _alike(one: Tensor, other: Tensor) -> bool:
    """The same tensor, or two Reshapes of it, which the toolkit makes one."""
    first, second = (each.made_by("Reshape", "Flatten", "Squeeze") for each in (one, other))
    return one is other or bool(
        first and second and first.x is second.x and one.shape == other.shape
    )


class Term(NamedTuple):
    tensor: Tensor
    labels: str


def _terms(node: Node) -> tuple[list[Term], str]:
    """The operands and the result's labels, with digits for the axes of an ellipsis."""
    given, arrow, wanted = "".join(node.attrs["equation"].split()).partition("->")
    terms = []
    for tensor, labels in zip(node.inputs, given.split(","), strict=True):
        hidden = tensor.rank - len(labels.replace("...", ""))
        terms.append(Term(tensor, labels.replace("...", "".join(map(str, range(hidden)))[::-1])))
    every = "".join(term.labels for term in terms)
    broadcast = "".join(sorted(set(filter(str.isdigit, every)), reverse=True))
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in every if c.isalpha() and every.count(c) == 1))
    return terms, wanted.replace("...", broadcast)


def _summed(b: Builder, term: Term, needed: str) -> Term:
    """Without the axes of size 1, and summed over those that nothing else has."""
    x, labels = term
    kept = [axis for axis in range(x.rank) if labels[axis] in needed and x.shape[axis] > 1]
    if summed := [axis for axis in range(x.rank) if axis not in kept and x.shape[axis] > 1]:
        x = b.ReduceSum(x, summed)
    return Term(b.reshape(x, *(x.shape[axis] for axis in kept)), "".join(labels[a] for a in kept))


def _product(b: Builder, one: Term, other: Term, needed: str) -> Term:
    if one.tensor.data is not None:  # weights belong on the right
        one, other = other, one
    other = _summed(b, other, other.labels)
    one = _summed(b, one, needed + other.labels)
    other = _summed(b, other, needed + one.labels)
    sizes = {
        c: n for term in (one, other) for c, n in zip(term.labels, term.tensor.shape, strict=True)
    }
    shared = [c for c in one.labels if c in other.labels]
    batch, depth = [c for c in shared if c in needed], [c for c in shared if c not in needed]
    rows, columns = ([c for c in term.labels if c not in shared] for term in (one, other))

    def arranged(term: Term, *groups: list[str]) -> Tensor:
        moved = b.transpose(term.tensor, *(term.labels.index(c) for group in groups for c in group))
        return b.reshape(moved, 1, *(math.prod(sizes[c] for c in group) for group in groups))

    left, right = arranged(one, batch, rows, depth), arranged(other, batch, depth, columns)
    if right.data is not None and not batch:
        left, right = b.reshape(left, *left.shape[1:]), b.reshape(right, *right.shape[2:])
    y, labels = b.MatMul(left, right) if depth else b.Mul(left, right), batch + rows + columns
    return Term(b.reshape(y, *(sizes[c] for c in labels)), "".join(labels))


@rule("Einsum", stage="collapse")
def einsum_as_matmul(node: Node, target: Target, b: Builder) -> Tensor:
    """Einsum(a, b) = a' b', each operand transposed into [batch, own axes, summed axes]"""
    terms, wanted = _terms(node)
    require(all(len(set(t.labels)) == len(t.labels) for t in terms), "it takes a diagonal")
    result = terms.pop(0)
    while terms:
        other = terms.pop(0)
        result = _product(b, result, other, wanted + "".join(term.labels for term in terms))
    y, labels = _summed(b, result, wanted)
    return b.reshape(
        b.transpose(y, *(labels.index(c) for c in wanted if c in labels)), *node.y.shape
    )


@rule("MatMul", repairs="optimizer.column")
def dot_as_sum(node: Node, target: Target, b: Builder) -> Tensor | None:
    """x v = the sum along each row of x times v', for a column v"""
    column = node.inputs[1]
    if min(node.x.rank, column.rank) < 2 or column.shape[-1] > 1:
        return None
    terms = b.Mul(node.x, b.reshape(column, *column.shape[:-2], 1, -1))
    return apply_matrix(b, terms, -1, np.ones((1, terms.shape[-1])))


def _meets_a_moved_mask(scores: Tensor) -> bool:
    """With one query, the layout moves any mask."""
    others = (
        x for add in scores.readers if add.kind == "Add" for x in add.inputs if x is not scores
    )
    return any(
        scores.shape[-2] == 1 or (x.data is None and not x.behind(*MOVES).producer) for x in others
    )


@rule("Mul", "Div", stage="simplify")
def scale_queries(node: Node, target: Target, b: Builder) -> Tensor | None:
    """(q K) c + m = (c q) K + m, where the toolkit's attention fails on the first"""
    scores, factor = with_constant(node) or (node.y, node.y)
    product = scores.only_from("MatMul")
    if not product or not factor.scalar or node.tested or (node.op == "Div" and factor is node.x):
        return None
    are_matrices = all(x.data is None and x.rank > 1 for x in product.inputs)
    if not are_matrices or not _meets_a_moved_mask(node.y):
        return None
    return b.MatMul(b.op(node.op, product.x, factor.scalar), product.inputs[1])


def _is_too_wide(node: Node, target: Target) -> bool:
    matrix = node.data(1)
    is_plain = matrix is not None and matrix.ndim == 2 and node.x.data is None
    return is_plain and node.x.rank > 2 and node.y.shape[-1] > target.usual_bound("tensor.channels")


@rule("MatMul", stage="collapse")
def split_vocabulary(node: Node, target: Target, b: Builder) -> Tensor | None:
    """x [A B] = [x A, x B], for one token x and more columns than a map has channels"""
    if not _is_too_wide(node, target) or node.x.size > node.x.shape[-1]:
        return None
    matrix, step = node.inputs[1].array, target.usual_bound("tensor.channels")
    blocks = (matrix[:, start : start + step] for start in range(0, matrix.shape[1], step))
    column = b.reshape(node.x, 1, -1, 1, 1)
    return b.reshape(b.concat([pointwise(b, column, each.T) for each in blocks], 1), *node.y.shape)
