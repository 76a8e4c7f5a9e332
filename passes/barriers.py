"""Barriers: identity layers that keep the toolkit from merging what it would fail on."""

import math
from functools import partial

from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.facts import values_of
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.operators import ACTIVATIONS, RESHAPES
from rknn_legalize.passes.blocks.maps import barrier, over_channels
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target
from rknn_legalize.targets.traps.patterns import modulated_norm, shared_factor


@rule("Concat", repairs="optimizer.gather")
def keep_pieces_apart(node: Node, target: Target, b: Builder) -> Tensor:
    """Concat(a, b) = Concat(a, 1 b), or the toolkit makes a Gather of the moves around it"""
    reshaped = [x for x in dict.fromkeys(node.inputs) if x.made_by(*RESHAPES)]
    parted = {x: barrier(b, x, firm=not values_of(x).masked) for x in reshaped}
    if not parted:
        smallest = min(node.inputs, key=lambda tensor: tensor.size)
        parted[smallest] = barrier(b, smallest)
    return b.copy(node, *(parted.get(x, x) for x in node.inputs))[0]


@rule("Concat", repairs="optimizer.pattern")
def shield_gathered_parts(node: Node, target: Target, b: Builder) -> Tensor | None:
    """Concat(Gather(x), Gather(y)) = Concat(1 Gather(x), 1 Gather(y))"""
    parts = [barrier(b, x) if x.made_by("Gather") else x for x in node.inputs]
    return b.copy(node, *parts)[0] if b.nodes else None


@rule(*RESHAPES, "Softmax", "DequantizeLinear", repairs="optimizer.pattern")
def shield_result(node: Node, target: Target, b: Builder) -> Tensor:
    """y = 1 y, so that the toolkit does not see what follows y"""
    return barrier(b, b.copy(node)[0])


@rule(
    *sorted(ACTIVATIONS),
    *"Add Mul PRelu Concat Slice Conv ConvTranspose DepthToSpace Pad MaxPool".split(),
    *"Softmax GRU Expand".split(),
    *RESHAPES,
    repairs="optimizer.pattern optimizer.input optimizer.numbers",
)
def isolate_layer(node: Node, target: Target, b: Builder) -> list[Tensor] | None:
    """f(x) = f(1 x), so that the toolkit does not merge f with what comes before it"""
    if node.op in RESHAPES and not node.x.made_by("Transpose"):
        return None
    norm = modulated_norm(node) if node.op in ("Add", "Mul") else None
    operand = norm or next(x for x in node.inputs if x.data is None)
    is_move = node.op in ("Expand", *RESHAPES)  # which the toolkit takes across a plain barrier
    parted = barrier(b, operand, firm=is_move and not values_of(operand).masked)
    return b.copy(node, *(parted if x is operand else x for x in node.inputs))


@rule("Concat", repairs="optimizer.repeat")
def join_repeats_as_maps(node: Node, target: Target, b: Builder) -> Tensor:
    """Concat(x, x) = Concat(x, 1 x), as maps"""
    axis, shape = node.attrs["axis"] % node.y.rank, node.y.shape
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    latest, parts = dict[Tensor, Tensor](), []
    for x in node.inputs:
        view = x if node.y.rank == 4 else b.reshape(x, 1, outer, -1, inner)
        # Each copy is made from the last, or the toolkit would make them one again.
        latest[x] = barrier(b, latest[x]) if x in latest and x.data is None else view
        parts.append(latest[x])
    return b.reshape(b.concat(parts, axis if node.y.rank == 4 else 2), *shape)


@rule("Slice", "Concat", repairs="optimizer.part")
def shield_part(node: Node, target: Target, b: Builder) -> Tensor:
    """x[a:b] = 1 x[a:b], and the same for a Concat"""
    return barrier(b, b.copy(node)[0])


@rule("MatMul", repairs="optimizer.pattern")
def isolate_factor(node: Node, target: Target, b: Builder) -> Tensor | None:
    """f(x) x = f(x) (1 x)"""
    if (position := shared_factor(node)) is None:
        return None
    factors = list(node.inputs)
    summed_axis = (-1, -2)[position]  # which the NPU has as channels
    factors[position] = over_channels(b, factors[position], summed_axis, partial(barrier, b))
    return b.MatMul(*factors)


@rule("Concat", repairs="optimizer.merge")
def shield_turned_parts(node: Node, target: Target, b: Builder) -> Tensor:
    """Concat(Reshape(Transpose(x)), ..) = Concat(Reshape(1 Transpose(x)), ..)"""
    parts = (b.reshape(barrier(b, x.behind(*RESHAPES)), *x.shape) for x in node.inputs)
    return b.copy(node, *parts)[0]
