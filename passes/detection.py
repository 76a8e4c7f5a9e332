"""The box decoding of anchor-free detectors, such as YOLOv5u, v8 and 11."""

import numpy as np

from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.integers import even_parts
from rknn_legalize.ir.operators import permutation_of, slices_of
from rknn_legalize.passes.blocks.maps import barrier, pointwise
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target


def _untransposed(x: Tensor) -> tuple[Tensor, list[int]]:
    perm = list(range(x.rank))
    while node := x.only_from("Transpose"):
        x, perm = node.x, [permutation_of(node)[axis] for axis in perm]
    return x, perm


def _scales(b: Builder, x: Tensor) -> list[Tensor]:
    """The maps that, flattened and joined end to end, make x."""
    if x.rank == 4:
        return [x]
    node = x.made_by("Reshape", "Concat", "Split", "Slice")
    if node and node.op == "Reshape" and node.x.rank == 4 and node.x.shape[:2] == x.shape[:2]:
        return [node.x]
    if node and node.op == "Concat" and node.attrs["axis"] % 3 == 2:
        return [image for part in node.inputs for image in _scales(b, part)]
    if node and node.op in ("Split", "Slice") and node.x.shape[::2] == x.shape[::2]:
        if node.op == "Split":
            start = sum(part.shape[1] for part in node.outputs[: node.outputs.index(x)])
            return [b.slice(image, 1, start, start + x.shape[1]) for image in _scales(b, node.x)]
        if (kept := slices_of(node)) and all(each.step == 1 for each in kept):
            return [b.slice(image, 1, kept[1].start, kept[1].stop) for image in _scales(b, node.x)]
    return [b.reshape(x, *x.shape[:2], 1, -1)]


def _bands(b: Builder, image: Tensor, positions: int) -> list[Tensor]:
    cuts = even_parts(image.shape[2], positions // image.shape[3])
    bands = [b.slice(image, 2, *cut) for cut in cuts]
    return [barrier(b, band) for band in bands] if bands[1:] else bands


@rule("Conv", stage="collapse")
def decode_boxes_per_scale(node: Node, target: Target, b: Builder) -> Tensor | None:
    """sum_i w_i Softmax(bins)_i over all anchors = the same on each scale's map, flattened last"""
    weight = node.data(1)
    if weight is None or node.x.rank != 4 or weight.shape != (1, node.x.shape[1], 1, 1):
        return None
    probabilities, outer = _untransposed(node.x)
    if not (softmax := probabilities.only_from("Softmax")) or node.x.shape[2:] != node.y.shape[2:]:
        return None
    logits, inner = _untransposed(softmax.x)
    bins_are_channels = [inner[axis] for axis in outer] == [0, 2, 1, 3]
    if (
        not bins_are_channels
        or inner[softmax.attrs["axis"]] != 2
        or any(node.attrs.get("pads", ()))
    ):
        return None
    n, sides, bins, _ = logits.shape
    reshape = logits.only_from("Reshape")
    if not reshape or reshape.x.rank not in (3, 4) or reshape.x.shape[:2] != (n, sides * bins):
        return None
    expectation, bias = np.kron(np.eye(sides), weight.ravel()), node.input(2)
    most = min(target.bound("softmax.positions"), target.bound("reshape.on_npu"))
    upright = node.y.shape[-1] > target.bound("tensor.copy_width")
    distances = []
    for image in (band for each in _scales(b, reshape.x) for band in _bands(b, each, most)):
        y = b.Softmax(b.reshape(image, n * sides, bins, *image.shape[2:]), axis=1)
        # Flattened while it has many channels: a Reshape of four may go to the CPU.
        y = b.reshape(y, n, sides * bins, *((-1, 1) if upright else (1, -1)))
        distances.append(pointwise(b, y, expectation, bias and b.Tile(bias, [sides])))
    return b.reshape(b.concat(distances, 2 if upright else 3), *node.y.shape)
