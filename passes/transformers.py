"""Keeps token streams in the NPU's own layout, channels first, from layer to layer."""

import math

import numpy as np

from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.operators import BINARY, RESHAPES, UNARY, merged, permutation_of, slices_of
from rknn_legalize.passes.blocks.maps import pointwise
from rknn_legalize.passes.blocks.patterns import with_constant
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target, forms


def _part(node: Node, output: int) -> tuple[int, range] | None:
    """The axis and the run of indices that this result of a Split, Slice or Gather keeps."""
    if node.op == "Split":
        axis = node.attrs["axis"] % node.x.rank
        start = sum(tensor.shape[axis] for tensor in node.outputs[:output])
        return axis, range(start, start + node.outputs[output].shape[axis])
    if node.op == "Gather":
        axis, index = node.attrs["axis"] % node.x.rank, node.inputs[1].scalar
        if index is None or node.inputs[1].size != 1:
            return None
        return axis, range(int(index) % node.x.shape[axis], int(index) % node.x.shape[axis] + 1)
    cut = [(a, r) for a, r in enumerate(slices_of(node) or ()) if r != range(node.x.shape[a])]
    return cut[0] if len(cut) == 1 and cut[0][1].step == 1 and cut[0][1] else None


@rule("Split", "Slice", "Gather", stage="collapse")
def split_projection(node: Node, target: Target, b: Builder) -> list[Tensor] | None:
    """Split(heads(x [Q K V])) = heads(x Q), heads(x K), heads(x V)"""
    x, perm = node.x, list(range(node.x.rank))
    if transpose := x.made_by("Transpose"):
        x, perm = transpose.x, permutation_of(transpose)
    if not (reshape := x.made_by("Reshape")) or len(reshape.x.readers) > 1:
        return None
    layer, bias = reshape.x.made_by("MatMul", "Conv", "Add"), None
    if layer and layer.op == "Add" and (pair := with_constant(layer)) and pair[1].rank == 1:
        layer, bias = pair[0].only_from("MatMul"), pair[1].data
    if not layer or layer.op == "Add" or any(t.data is None for t in layer.inputs[1:]):
        return None
    weight, conv = layer.inputs[1].data, layer.op == "Conv"
    if layer.attrs.get("group", 1) > 1 or not (
        conv or weight.ndim == 2 and target.placement(forms.GATHER) != "npu"
    ):
        return None
    position = 1 if conv else layer.y.rank - 1
    before, width = math.prod(layer.y.shape[:position]), layer.y.shape[position]
    products = [math.prod(x.shape[:axis]) for axis in range(x.rank + 1)]
    # The axes that the layer's channels were reshaped into.
    factors = [
        a for a in range(x.rank) if before <= products[a] < products[a + 1] <= before * width
    ]
    parts = [_part(node, index) for index in range(len(node.outputs))]
    if len(factors) < 2 or math.prod(x.shape[axis] for axis in factors) != width:
        return None
    columns, results = np.arange(width).reshape([x.shape[axis] for axis in factors]), []
    for part, output in zip(parts, node.outputs, strict=True):
        if not part or (axis := perm[part[0]]) not in factors:
            return None
        kept = columns.take(part[1], factors.index(axis)).ravel()
        if conv:
            y = b.copy(layer, layer.x, *(tensor.data[kept] for tensor in layer.inputs[1:]))[0]
        else:
            y = b.MatMul(layer.x, weight[:, kept])
            y = y if bias is None else b.Add(y, np.broadcast_to(bias, width)[kept])
        y = b.reshape(y, *x.shape[:axis], len(part[1]), *x.shape[axis + 1 :])
        if len(part[1]) == 1 and part[0] == 0:  # five axes would not build
            y = b.reshape(y, *x.shape[:axis], *x.shape[axis + 1 :])
            y = b.transpose(y, *(each - 1 if each > axis else each for each in perm[1:]))
        else:
            y = b.transpose(y, *perm)
        results.append(b.reshape(y, *output.shape))
    return results


def _are_attention_scores(x: Tensor) -> bool:
    """Their heads are channels, before the Softmax and after it."""
    product = x.made_by("MatMul")
    return bool(x.made_by("Softmax") or (product and all(t.data is None for t in product.inputs)))


def _is_map(x: Tensor, depth: int = 0) -> bool:
    """Whether x has the layout of a convolution's result."""
    if x.made_by("Conv", "Gather") or (x.rank == 4 and _are_attention_scores(x)):
        return True
    node = x.made_by("Reshape", "Slice", "Concat", *UNARY, *BINARY)
    alike = [t for t in node.inputs if t.rank == 4 and t.shape[1] == x.shape[1]] if node else []
    return x.rank == 4 and depth < 6 and any(_is_map(tensor, depth + 1) for tensor in alike)


def _channels_first(x: Tensor) -> Tensor | None:
    """The map [N, C, H, W] of which x is the channels-last view [.., C]."""
    view = x
    while reshape := view.made_by(*RESHAPES):
        view = reshape.x
    if not (transpose := view.made_by("Transpose")) or (image := transpose.x).rank != 4:
        return None
    same = merged(image.shape, permutation_of(transpose)) == merged(image.shape, (0, 2, 3, 1))
    return image if same and x.shape[-1:] == image.shape[1:2] and _is_map(image) else None


def _channels_last(b: Builder, image: Tensor, like: Tensor) -> Tensor:
    perm = (0, 3, 2, 1) if image.shape[2] == 1 else (0, 2, 3, 1)
    return b.reshape(b.transpose(image, *perm), *like.shape)


def _lacks_norms(target: Target) -> bool:
    """Elsewhere no norm is decomposed, and the toolkit finds this layout by itself."""
    return target.placement(forms.LAYER_NORM) == "none"


@rule("MatMul", stage="simplify")
def linear_as_conv(node: Node, target: Target, b: Builder) -> Tensor | None:
    """tokens(x) W = tokens(conv1x1(x, W))"""
    weight = node.data(1)
    if weight is None or weight.ndim != 2 or not _lacks_norms(target):
        return None
    if not (image := _channels_first(node.x)) or weight.shape[1] > target.bound("matmul.columns"):
        return None
    return _channels_last(b, pointwise(b, image, weight.T), node.y)


@rule(*sorted(UNARY | BINARY), stage="simplify")
def stay_channels_first(node: Node, target: Target, b: Builder) -> Tensor | None:
    """f(tokens(x), y) = tokens(f(x, map(y))), so that Transposes meet and cancel"""
    full = [t for t in node.inputs if t.data is None and not t.absent]
    if not _lacks_norms(target) or any(tensor.shape != node.y.shape for tensor in full):
        return None
    images = [_channels_first(tensor) for tensor in full]
    if not (image := next(filter(None, images), None)) or any(map(_is_map, full)):
        return None
    n, c, h, w = image.shape
    operands = []
    for tensor in node.inputs:
        if tensor.absent or tensor.size == 1 and tensor.data is not None:
            operands.append(tensor if not tensor.rank else b.reshape(tensor))
        elif tensor.data is not None and tensor.size == tensor.shape[-1]:
            operands.append(b.reshape(tensor, c, 1, 1))
        elif (own := _channels_first(tensor)) and own.shape[0] == n:
            operands.append(b.reshape(own, *image.shape))
        else:
            tokens = b.Expand(tensor, node.y.shape) if tensor.data is not None else tensor
            view, perm = ((n, w, 1, c), (0, 3, 2, 1)) if h == 1 else ((n, h, w, c), (0, 3, 1, 2))
            operands.append(b.transpose(b.reshape(tokens, *view), *perm))
    return _channels_last(b, b.copy(node, *operands)[0], node.y)


@rule("Slice", "Concat", stage="simplify")
def shift_channels_first(node: Node, target: Target, b: Builder) -> Tensor | None:
    """A Slice or Concat of tokens(x) along height or width is the same on x."""
    parts = node.inputs if node.op == "Concat" else [node.x]
    images = [x for part in parts if (x := _channels_first(part))]
    if not _lacks_norms(target) or len(images) < len(parts) or node.y.rank != 4:
        return None
    if node.y.shape[::3] != node.x.shape[::3] or images[0].shape[0] != node.y.shape[0]:
        return None
    images = [
        b.reshape(x, *x.shape[:2], *part.shape[1:3]) for x, part in zip(images, parts, strict=True)
    ]
    if node.op == "Concat":
        return _channels_last(b, b.concat(images, node.attrs["axis"] % 4 + 1), node.y)
    if not (part := _part(node, 0)):
        return None
    return _channels_last(b, b.slice(images[0], part[0] + 1, part[1].start, part[1].stop), node.y)


@rule("MatMul", repairs="optimizer.pattern")
def swap_attention_product(node: Node, target: Target, b: Builder) -> Tensor | None:
    """v p' = (p v')'"""
    swap = [*range(node.y.rank - 2), node.y.rank - 1, node.y.rank - 2]
    if any(t.rank != node.y.rank for t in node.inputs) or not node.inputs[1].made_by("Transpose"):
        return None
    values, weights = (b.transpose(tensor, *swap) for tensor in node.inputs)
    return b.transpose(b.MatMul(weights, values), *swap)
