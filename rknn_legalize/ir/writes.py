"""A row that is written into a tensor, at a place that one number among the inputs decides."""

from typing import NamedTuple

import numpy as np

from rknn_legalize.errors import ModelError
from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.ir.graph import Node, Tensor, ancestors


class RowWrite(NamedTuple):
    """result = whole, but result[..., places[offset], ...] = row"""

    result: Tensor
    whole: Tensor
    row: Tensor
    axis: int
    offset: Tensor
    places: list[int]


def _given(tensor: Tensor, offset: Tensor, value: int, evaluate: Evaluate) -> np.ndarray | None:
    """What it is for this offset."""
    b = Builder(evaluate)
    known = {offset: Tensor.constant(np.full(offset.shape, value, offset.dtype))}
    try:
        for node in ancestors([tensor], [offset]):
            results = b.copy(node, *(known.get(x, x) for x in node.inputs))
            known.update(zip(node.outputs, results, strict=True))
    except (IndexError, ModelError):
        return None
    finally:
        for node in reversed(b.nodes):
            node.release()
    return known[tensor].data


def _only_variable(tensor: Tensor) -> Tensor | None:
    read = {x for node in ancestors([tensor]) for x in node.inputs} | {tensor}
    variables = [x for x in read if not x.producer and x.data is None and not x.absent]
    is_one_number = len(variables) == 1 and variables[0].size == 1
    return variables[0] if is_one_number and variables[0].dtype.kind in "iu" else None


def _coordinates(node: Node, indices: np.ndarray) -> np.ndarray:
    """[update, axis], for the axes that the indices decide."""
    if node.kind == "ScatterND":
        return indices.reshape(-1, indices.shape[-1])
    grid = np.indices(indices.shape)
    grid[node.attrs["axis"]] = indices
    return grid.reshape(indices.ndim, -1).T


def _place(coordinates: np.ndarray, shape: tuple[int, ...], axis: int) -> int | None:
    """If they are one whole row on this axis, in order."""
    sizes = [1 if a == axis else size for a, size in enumerate(shape[: coordinates.shape[1]])]
    wanted = np.indices(sizes).reshape(len(sizes), -1).T
    wanted[:, axis] = place = int(coordinates[0, axis])
    return place % shape[axis] if np.array_equal(wanted, coordinates) else None


def row_write(node: Node, evaluate: Evaluate) -> RowWrite | None:
    if node.kind not in ("ScatterND", "ScatterElements") or node.attrs["reduction"] != "none":
        return None
    whole, indices, row = node.inputs
    if not node.static or not (offset := _only_variable(indices)):
        return None

    def at(value: int) -> np.ndarray | None:
        found = _given(indices, offset, value, evaluate)
        return None if found is None else _coordinates(node, found)

    if (first := at(0)) is None or (second := at(1)) is None:
        return None
    axis = int((first != second).any(axis=0).argmax())
    if row.size * whole.shape[axis] != whole.size:
        return None
    every = map(at, range(whole.shape[axis]))
    places = [None if each is None else _place(each, whole.shape, axis) for each in every]
    known = [place for place in places if place is not None]
    return RowWrite(node.y, whole, row, axis, offset, known) if known == places else None
