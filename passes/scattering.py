"""Reads and writes at indices: GatherND, GatherElements and the Scatters."""

import math

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.facts import values_of
from rknn_legalize.ir.graph import FLOAT, Node, Tensor
from rknn_legalize.ir.writes import row_write
from rknn_legalize.passes.blocks.maps import affordable, take
from rknn_legalize.passes.blocks.patterns import picks_of
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target


def _numbered(shape: tuple[int, ...], start: int = 0) -> np.ndarray:
    affordable(*shape)
    return np.arange(start, start + math.prod(shape)).reshape(shape)


def _traced(b: Builder, node: Node, *numbered: np.ndarray | Tensor) -> np.ndarray:
    """For each value of the result, the number of the value that it copies."""
    require(node.data(1) is not None, "the indices are not constant")
    sources = b.copy(node, *numbered)[0].data
    require(sources is not None and sources.size, "an index is out of range")
    return np.asarray(sources)


def _period(values: np.ndarray) -> int:
    divisors = (n for n in range(1, len(values) + 1) if len(values) % n == 0)
    return next(n for n in divisors if (values.reshape(-1, n) == values[:n]).all())


def _grid(sources: np.ndarray, shape: tuple[int, ...]) -> list[np.ndarray] | None:
    """The indices on each axis whose every combination, in order, the sources are."""
    columns, picks, repeat = np.unravel_index(sources.ravel(), shape), list[np.ndarray](), 1
    for column in columns[::-1]:
        column = column[::repeat]
        picks.insert(0, column[: _period(column)])
        repeat *= len(picks[0])
    whole = np.ravel_multi_index(np.ix_(*picks), shape)
    return picks if np.array_equal(whole.ravel(), sources.ravel()) else None


def _picked(b: Builder, x: Tensor, sources: np.ndarray) -> Tensor:
    if picks := _grid(sources, x.shape):
        for axis, indices in enumerate(picks):
            x = take(b, x, axis, indices)
        return b.reshape(x, *sources.shape)
    flat, run = sources.ravel(), 1
    for length in (math.prod(x.shape[axis:]) for axis in range(x.rank - 1, 0, -1)):
        if len(flat) % length == 0 and not (flat[::length] % length).any():
            run = length if (np.diff(flat.reshape(-1, length)) == 1).all() else run
    rows = take(b, b.reshape(x, 1, -1, 1, run), 1, flat[::run] // run)
    return b.reshape(rows, *sources.shape)


@rule("GatherND", "GatherElements")
def gather_by_axes(node: Node, target: Target, b: Builder) -> Tensor:
    """x[constant indices] = a Gather on each axis, or one over the rows of x"""
    return _picked(b, node.x, _traced(b, node, _numbered(node.x.shape)))


@rule("Gather", stage="simplify")
def drop_whole_gather(node: Node, target: Target, b: Builder) -> Tensor | None:
    """x[0, 1, .. n - 1] = x"""
    axis, indices = picks_of(node)
    whole = np.array_equal(indices, np.arange(node.x.shape[axis]))
    return b.reshape(node.x, *node.y.shape) if whole else None


def _pasted(b: Builder, x: Tensor, box: list[range], patch: Tensor) -> Tensor:
    """x with the patch in the place of the box."""
    axis = next((a for a, size in enumerate(x.shape) if len(box[a]) < size), None)
    if axis is None:
        return patch
    start, stop = box[axis].start, box[axis].stop
    inner = [range(len(each)) if a == axis else each for a, each in enumerate(box)]
    parts = [b.slice(x, axis, 0, start)] if start else []
    parts.append(_pasted(b, b.slice(x, axis, start, stop), inner, patch))
    parts += [b.slice(x, axis, stop, x.shape[axis])] if stop < x.shape[axis] else []
    return b.concat(parts, axis)


@rule("ScatterND", "ScatterElements", stage="collapse")
def scatter_as_concat(node: Node, target: Target, b: Builder) -> Tensor:
    """x[box] = u is a Concat of u and the rest of x; other constant indices, a Gather of both"""
    x, indices, updates = node.inputs
    require(node.attrs["reduction"] == "none", "it accumulates")
    sources = _traced(b, node, _numbered(x.shape), indices, _numbered(updates.shape, x.size))
    box = [range(each.min(), each.max() + 1) for each in np.nonzero(sources >= x.size)]
    inside = sources[tuple(slice(each.start, each.stop) for each in box)]
    if (inside >= x.size).all():
        return _pasted(b, x, box, _picked(b, updates, inside - x.size))
    for axis in range(x.rank):  # as for x[:, ::2] = u
        shape = (*x.shape[:axis], updates.size * x.shape[axis] // x.size, *x.shape[axis + 1 :])
        if math.prod(shape) == updates.size:
            order = np.concatenate([_numbered(x.shape), _numbered(shape, x.size)], axis)
            moved = np.argsort(order.ravel())[sources]
            if _grid(moved, order.shape):
                return _picked(b, b.concat([x, b.reshape(updates, *shape)], axis), moved)
    both = b.concat([b.reshape(each, 1, -1, 1, 1) for each in (x, updates)], 1)
    return _picked(b, both, sources)


@rule("ScatterND", "ScatterElements", stage="collapse")
def write_row_by_blending(node: Node, target: Target, b: Builder) -> Tensor | None:
    """x[i] = u is x (1 - h) + u h, where h is the row of an identity matrix that i picks"""
    if node.y.dtype != FLOAT or not (write := row_write(node, b.evaluate)):
        return None
    require(values_of(write.whole).finite and values_of(write.row).finite, "it may not be finite")
    shape, axis = write.whole.shape, write.axis
    affordable(shape[axis], shape[axis])
    along = [size if a == axis else 1 for a, size in enumerate(shape)]
    one_hot = np.eye(shape[axis], dtype=FLOAT)[write.places]
    here, elsewhere = (b.reshape(b.Gather(e, write.offset), *along) for e in (one_hot, 1 - one_hot))
    row = b.reshape(write.row, *shape[:axis], 1, *shape[axis + 1 :])
    return b.Add(b.Mul(write.whole, elsewhere), b.Mul(row, here))


@rule("Concat", stage="simplify")
def merge_constant_parts(node: Node, target: Target, b: Builder) -> Tensor | None:
    """Concat(a, c, d) = Concat(a, [c d]), and an empty part is none"""
    parts, axis = list[Tensor](), node.attrs["axis"]
    for part in (each for each in node.inputs if each.size or not node.y.size):
        if parts and parts[-1].data is not None and part.data is not None:
            part = b.Concat(parts.pop(), part, axis=axis)
        parts.append(part)
    return b.concat(parts, axis) if len(parts) < len(node.inputs) else None
