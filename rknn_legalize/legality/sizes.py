"""The limits on the sizes of tensors."""

import math
from collections.abc import Iterator

from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.integers import ceil_div, round_up
from rknn_legalize.ir.operators import ELEMENTWISE, RESHAPES, permutation_of, reduced_axes
from rknn_legalize.ir.window import CONVOLUTIONS
from rknn_legalize.targets import Target, chips, forms
from rknn_legalize.targets.transposes import is_of_a_product, reshape_fits, transpose_fits
from rknn_legalize.targets.violation import Violation, at_most

COPIES = ("Slice", "Split", "Concat", "Pad")
POOLS = ("MaxPool", "AveragePool")
LAYERS = (*sorted(ELEMENTWISE), *CONVOLUTIONS, *COPIES, *POOLS)
MAX_SCORE_STEPS = 4  # before attention's Softmax: a scale, a cap, a bias and a mask


def size_violations(node: Node, target: Target) -> Iterator[Violation]:
    if node.kind in ("MaxPool", "GlobalMaxPool") and node.x.rank == 4:
        yield from at_most(target, "pool.buffer", "the buffer that it needs", pool_buffer(node))
    match node.kind:
        case "Transpose" if not is_of_a_product(node):
            yield from _transposing(node.x.shape, permutation_of(node), target)
        case "Reshape" if node.x.rank == node.y.rank == 4:
            yield from _reshape_violations(node, target)
        case "Softmax" if target.placement(forms.SOFTMAX_OVER_CHANNELS) == "npu":
            yield from _softmax_violations(node, target)
        case "ReduceSum" | "ReduceMean" if node.x.rank == 4 and reduced_axes(node) == [3]:
            yield from _along_width(node, target)
        case "MatMul" | "Gemm" if node.y.rank:
            yield from _product_violations(node, target)
        case "Gather" if node.data(1) is not None and node.x.rank > 2:
            yield from at_most(target, "tensor.pool_width", "width", node.x.shape[-1])
        case kind if kind in LAYERS and node.y.rank in (3, 4) and node.y.dtype.kind == "f":
            yield from _layer_violations(node, target)
        case "Add" if _is_a_bias(node):
            pass
        case kind if kind in ELEMENTWISE and node.y.rank == 2 and node.y.dtype.kind == "f":
            yield from at_most(target, "tensor.channels", "the number of channels", node.y.shape[1])


def pool_buffer(pool: Node) -> int:
    """The compiler cuts a high map into bands that fit, but not one barely a window high."""
    _, channels, height, width = pool.x.shape
    kernel = pool.attrs.get("kernel_shape", [height])[0]
    # With a kernel of 7, 9 rows fail and 10 build. It splits a larger kernel by itself.
    low = 2 < kernel <= 7 and height < 1.5 * kernel
    return round_up(channels, chips.CHANNEL_BLOCK) * width * kernel if low else 0


def _is_a_bias(add: Node) -> bool:
    """The compiler makes it part of the linear layer, whose own limits then apply."""
    x, bias = add.inputs if add.x.data is None else add.inputs[::-1]
    layer = x.only_from("MatMul")
    per_column = bias.data is not None and bias.shape == x.shape[-1:]
    return bool(layer and layer.data(1) is not None and per_column)


def _reshape_violations(node: Node, target: Target) -> Iterator[Violation]:
    is_last = all(reader.kind == "Output" for reader in node.y.readers)
    if (is_last and node.x.shape[0] != node.y.shape[0]) or is_of_a_product(node):
        return
    if node.x.producer and not is_last:
        positions = max(math.prod(tensor.shape[2:]) for tensor in (node.x, node.y))
        yield from at_most(target, "reshape.positions", "the count of positions", positions)
    if not reshape_fits(node.x.shape, node.y.shape, target):
        yield Violation("transpose.size", "the toolkit makes too large a Transpose of it")


def _transposing(shape: tuple[int, ...], perm: list[int], target: Target) -> Iterator[Violation]:
    if not transpose_fits(shape, perm, target):
        yield Violation("transpose.size", f"{list(shape)} is too large to transpose by {perm}")


def _along_width(node: Node, target: Target) -> Iterator[Violation]:
    """The toolkit swaps width and channels, applies a 1x1 Conv, and swaps them back."""
    n, c, h, _ = node.x.shape
    for shape in (node.x.shape, (n, node.y.size // (n * c * h), h, c)):
        yield from _transposing(shape, [0, 3, 2, 1], target)


def _softmax_violations(node: Node, target: Target) -> Iterator[Violation]:
    x, axis = node.x, node.attrs["axis"] % node.x.rank
    classes, batch = x.shape[axis], x.shape[0] if x.rank > 2 and axis else 1
    if classes == 1:
        yield Violation("softmax.single", "it is over a single value")
    limit = "softmax.vector" if x.rank == 2 and x.size == classes else "softmax.classes"
    yield from at_most(target, limit, "its length", classes)
    yield from at_most(target, "softmax.batch", "batch", batch)
    if x.rank == 4 and axis == 1:
        yield from at_most(target, "softmax.width", "width", x.shape[3])
    yield from at_most(target, "softmax.positions", "its count", x.size // max(classes * batch, 1))
    yield from at_most(target, "softmax.plane", "height x width", _turned_plane(x, axis))


def _turned_plane(x: Tensor, axis: int) -> int:
    """The toolkit turns a map for a Softmax along its rows or columns, even through Reshapes."""
    moved = x.behind("Transpose", *RESHAPES, *ELEMENTWISE)
    if axis == 1 and forms.is_turned(x) and not moved.made_by("MatMul"):
        return math.prod(moved.shape[2:])
    source = x.behind(*RESHAPES)
    if axis == x.rank - 1 and source.shape[3:] == x.shape[-1:] and source.shape[2] > 1:
        x, axis = source, 3
    is_turned = x.rank == 4 and axis > 1 and min(x.shape[2:]) > 1
    return math.prod(x.shape[2:]) if is_turned and not (axis == 3 and _are_scores(x)) else 0


def _are_scores(x: Tensor, steps: int = MAX_SCORE_STEPS) -> bool:
    """Those of attention, which the toolkit computes in the layout that Softmax needs."""
    if product := x.made_by("MatMul"):
        return all(each.data is None for each in product.inputs)
    step = x.made_by(*ELEMENTWISE) if steps else None
    return bool(step and any(_are_scores(each, steps - 1) for each in step.inputs))


def has_heads(product: Node) -> bool:
    """The toolkit moves them into the batch, unless it has a layer for the whole attention."""
    is_attention = product.x.behind("Transpose", *RESHAPES).made_by("Softmax")
    return math.prod(product.y.shape[:-2]) > 1 and not is_attention


def blocks_beside_sum(product: Node) -> int:
    """How many times the summed axis counts: once for each block of channels, if it is longest."""
    side = max(product.y.shape[-2:])
    return ceil_div(side, chips.CHANNEL_BLOCK) if side < product.x.shape[-1] else 1


def _product_violations(node: Node, target: Target) -> Iterator[Violation]:
    yield from at_most(target, "matmul.columns", "the result's last axis", node.y.shape[-1])
    if node.data(1) is None:
        depth = node.x.shape[0 if node.attrs.get("transA") else -1]
        yield from at_most(target, "matmul.depth", "the summed axis", depth)
        if has_heads(node):
            summed = round_up(depth, chips.CHANNEL_BLOCK) * blocks_beside_sum(node)
            yield from at_most(target, "matmul.head_depth", "the count of summed blocks", summed)
    elif node.inputs[1].rank == 2 and node.x.rank == 4 and node.x.made_by("Conv", *POOLS):
        yield from _along_width(node, target)


def _layer_violations(node: Node, target: Target) -> Iterator[Violation]:
    shapes = [tensor.shape for tensor in (node.y, node.x) if tensor.rank == node.y.rank]
    batch, channels, *_, width = map(max, zip(*shapes, strict=True))
    if node.kind in POOLS:
        yield from at_most(target, "pool.width", "width", width)
    if node.kind in ("Pad", *POOLS):
        yield from at_most(target, "tensor.pool_width", "width", width)
    elif node.kind in COPIES or math.prod(node.y.shape[2:-1]) == 1:
        # A signal's layers are turned upright together, or the toolkit turns its Slices back.
        yield from at_most(target, "tensor.copy_width", "width", width)
    if node.kind in ELEMENTWISE or node.kind in CONVOLUTIONS:
        yield from at_most(target, "tensor.width", "width", width)
    if node.kind in ("Pad", *POOLS) and node.y.rank == 4:
        yield from at_most(target, "tensor.height", "height", max(shape[2] for shape in shapes))
    if node.kind == "Conv" and node.attrs["group"] == 1:
        yield from at_most(target, "matmul.columns", "the number of filters", node.y.shape[1])
    elif node.kind in ELEMENTWISE or node.kind in (*POOLS, "Conv"):
        yield from at_most(target, "tensor.channels", "the number of channels", channels)
    if node.kind in ELEMENTWISE:
        yield from at_most(target, "tensor.batch", "batch", batch)
