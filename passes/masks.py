"""Attention masks, as booleans, as integers and as sums."""

import numpy as np

from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.facts import values_of
from rknn_legalize.ir.graph import FLOAT, Node, Tensor
from rknn_legalize.ir.operators import MOVES
from rknn_legalize.passes.blocks.maps import map_shape
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target
from rknn_legalize.targets.forms import placement_of

LOWEST = float(np.finfo("f").min)


@rule("And", "Or", "Not", "Equal", "Cast", "Where", stage="collapse")
def simplify_logic(node: Node, target: Target, b: Builder) -> Tensor | None:
    """true And m = m, Equal(Cast(m), 0) = Not(m), Where(Not(m), a, b) = Where(m, b, a)"""
    negation = node.x.made_by("Not")
    match node.op:
        case "And" | "Or":
            for x, other in (node.inputs, node.inputs[::-1]):
                if other.scalar == (node.op == "And") and x.shape == node.y.shape:
                    return x
        case "Not" if negation:
            return negation.x
        case "Where" if node.inputs[1] is node.inputs[2] and node.inputs[1].shape == node.y.shape:
            return node.inputs[1]
        case "Where" if negation:
            return b.Where(negation.x, node.inputs[2], node.inputs[1])
        case "Where" if node.x.scalar is not None:
            chosen = node.inputs[1 if node.x.scalar else 2]
            return chosen if chosen.shape == node.y.shape else b.Expand(chosen, node.y.shape)
        case "Cast" if (cast := node.x.made_by("Cast")) and cast.x.dtype == bool:
            return cast.x if node.y.dtype == bool else b.copy(node, cast.x)[0]
        case "Equal" if node.inputs[1].scalar in (0, 1) and node.x.shape == node.y.shape:
            flags = cast.x if (cast := node.x.made_by("Cast")) else node.x
            if flags.dtype == bool:
                return flags if node.inputs[1].scalar else b.Not(flags)
    return None


def _split_mask(b: Builder, scores: Tensor) -> tuple[Tensor, Tensor] | None:
    """Finite scores, and the mask whose sum with them this is."""
    if add := scores.made_by("Add"):
        for finite, mask in (add.inputs, add.inputs[::-1]):
            if values_of(finite).finite:
                return finite, mask
            if values_of(mask).high < np.inf and (inner := _split_mask(b, finite)):
                return inner[0], b.Add(inner[1], mask)
    if where := scores.made_by("Where"):
        fills = [each.scalar == -np.inf for each in where.inputs[1:]]
        kept = where.inputs[2 if fills[0] else 1]
        if any(fills) and values_of(kept).finite and kept.shape == scores.shape:
            return kept, b.Where(where.x, *(-np.inf if fill else 0.0 for fill in fills))
    return None


def _floor_and_flags(b: Builder, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The mask with the lowest float for minus infinity, and 0 at those places and 1 elsewhere."""
    where = mask.made_by("Where")
    if where and all(each.data is not None for each in where.inputs[1:]):
        branches = [each.array for each in where.inputs[1:]]
        floored = b.Where(where.x, *(np.maximum(each, LOWEST) for each in branches))
        return floored, b.Where(where.x, *(np.isfinite(each).astype(float) for each in branches))
    floored = b.Clip(mask, LOWEST)
    return floored, b.Clip(b.Add(b.Sub(mask, floored), 1.0), 0.0, 1.0)


@rule("Where", stage="collapse")
def drop_nan_guard(node: Node, target: Target, b: Builder) -> Tensor | None:
    """Where(IsNaN(p), 0, p) = p, or for a Softmax, p times 0 in each row that is all masked"""
    test, fill, odds = node.x.made_by("IsNaN"), node.inputs[1], node.inputs[2]
    if not test or test.x is not odds or odds.shape != node.y.shape:
        return None
    if values_of(odds).finite:
        return odds
    softmax = odds.made_by("Softmax")
    if not softmax or fill.scalar != 0 or not (parts := _split_mask(b, softmax.x)):
        return None
    floored, flags = _floor_and_flags(b, parts[1])
    flags = b.reshape(flags, *flags.shape_at_rank(odds.rank))
    alive = b.ReduceMax(flags, [softmax.attrs["axis"]])
    if alive.scalar == 1:
        return odds
    return b.Mul(b.copy(softmax, b.Add(parts[0], floored))[0], alive)


@rule("IsNaN")
def nan_as_inequality(node: Node, target: Target, b: Builder) -> Tensor:
    """IsNaN(x) = Not(Equal(x, x))"""
    return b.Not(b.Equal(node.x, node.x))


def _needs_the_host(flags: Tensor, target: Target) -> bool:
    while (node := flags.producer) and node.kind in MOVES:
        flags = node.x
    return bool(node and placement_of(node, target) == "none")


def _blend(b: Builder, where: Node, least: float) -> Tensor | None:
    """With `least` for a branch of minus infinity."""
    branches = [least if each.scalar == -np.inf else each for each in where.inputs[1:]]
    if not all(values_of(t).finite if isinstance(t, Tensor) else np.isfinite(t) for t in branches):
        return None
    chosen = b.Cast(where.x, to=1)
    terms = [
        b.Mul(branch, weight)
        for branch, weight in zip(branches, (chosen, b.Add(b.Neg(chosen), 1.0)), strict=True)
        if getattr(branch, "scalar", None) != 0
    ]
    y = b.reduce("Add", terms) if terms else None
    return y if y and y.shape == where.y.shape else None


@rule("Where", stage="simplify")
def mask_as_floats(node: Node, target: Target, b: Builder) -> Tensor | None:
    """Where(m, a, b) = a m + b (1 - m), so that a mask made on the host arrives as floats"""
    if node.y.dtype != FLOAT or not _needs_the_host(node.x, target):
        return None
    # Before a Softmax the lowest float does all that minus infinity does, in a row that has a key.
    readers = [
        after
        for each in node.y.readers
        for after in (each.y.readers if each.kind == "Add" else [each])
    ]
    before_softmax = all(reader.kind == "Softmax" for reader in readers)
    guarded = any(
        after.kind == "IsNaN" for each in readers if each.outputs for after in each.y.readers
    )
    return _blend(b, node, LOWEST if before_softmax and not guarded else -np.inf)


@rule("Where", repairs="optimizer.where")
def select_by_blending(node: Node, target: Target, b: Builder) -> Tensor | None:
    """Where(m, a, b) = a m + b (1 - m), for finite a and b, and a constant or single m"""
    return _blend(b, node, -np.inf) if node.x.data is not None or node.y.size == 1 else None


@rule("Where", repairs="optimizer.where")
def select_between_maps(node: Node, target: Target, b: Builder) -> Tensor:
    """Where(m, a, b) = Reshape(Where(m', a', b')), with each spread to a whole map"""
    shape, maps = np.array(node.y.shape, np.int64), []
    for x in node.inputs:
        if x is not node.x and x.data is not None and x.size == 1:
            maps.append(b.reshape(x))
        else:
            whole = x if x.shape == node.y.shape else b.Expand(x, shape)
            maps.append(b.reshape(whole, *map_shape(node.y.shape)))
    return b.reshape(b.Where(*maps), *node.y.shape)
