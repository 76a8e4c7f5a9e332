"""Weights rounded so that their errors cancel on the data (GPTQ, arXiv 2210.17323).

Each weight is put on a level of its filter, whose least and greatest value stay. The toolkit then
finds the same levels, and rounds nothing further. The mean error, a bias, cancels with the rest.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from rknn_legalize.formats.files import Source
from rknn_legalize.ir.graph import FLOAT, Graph, Node
from rknn_legalize.ir.integers import even_parts
from rknn_legalize.ir.window import window_of
from rknn_legalize.precision.bench import Bench
from rknn_legalize.precision.levels import scale_and_zero_point

POSITIONS = 1024  # of a map, that are read on each sample
BLOCK = 512  # weights of a filter that make up for each other; the work grows with its square
DAMPING = 0.01  # of the mean power of the inputs, as in the paper


def _has_weights(node: Node) -> bool:
    weight = node.input(1)
    if not weight or weight.data is None or weight.dtype != FLOAT:
        return False
    is_matrix = (
        node.kind in ("MatMul", "Gemm") and weight.rank == 2 and not node.attrs.get("transA")
    )
    return (
        node.static and (node.kind == "Conv" or is_matrix) and bool(np.isfinite(weight.data).all())
    )


def _filters(node: Node) -> np.ndarray:
    """[groups, filters in each, weights of each], as a view where it can be."""
    weight = node.inputs[1].array
    rows = weight if node.kind == "Conv" or node.attrs.get("transB") else weight.T
    group = node.attrs.get("group", 1)
    return rows.reshape(group, len(rows) // group, -1)


def _patches(node: Node, x: np.ndarray) -> np.ndarray:
    """[groups, positions, values that a filter sees there]"""
    random = np.random.default_rng(0)
    if node.kind != "Conv":
        rows = x.reshape(-1, x.shape[-1])
        return rows[None, random.permutation(len(rows))[:POSITIONS]]
    window = window_of(node)
    padded = np.pad(x, [(0, 0), (0, 0), *((axis.before, axis.after) for axis in window.axes)])
    spans = [axis.span for axis in window.axes]
    views = np.lib.stride_tricks.sliding_window_view(padded, spans, tuple(range(2, x.ndim)))
    grid = (len(x), *window.out)
    batch, *places = np.unravel_index(random.permutation(np.prod(grid))[:POSITIONS], grid)
    starts = [place * axis.stride for place, axis in zip(places, window.axes, strict=True)]
    taps = [slice(None, None, axis.dilation) for axis in window.axes]
    index: tuple[Any, ...] = (batch, slice(None), *starts, *taps)
    seen = views[index]
    return np.asarray(seen.reshape(len(seen), window.group, -1).swapaxes(0, 1))


def _rounded(filters: np.ndarray, powers: list[np.ndarray]) -> np.ndarray:
    low, high = filters.min(-1, keepdims=True), filters.max(-1, keepdims=True)
    scale = scale_and_zero_point(low, high)[0].astype("f")
    is_end = (filters == low) | (filters == high)
    nearest, lowest, highest = (np.rint(each / scale) for each in (filters, low, high))
    wanted = filters / scale
    for (start, stop), power in zip(even_parts(filters.shape[-1], BLOCK), powers, strict=True):
        size = stop - start
        mean_power = np.trace(power, axis1=1, axis2=2)[:, None, None] / size
        damped = power.astype(float) + np.where(mean_power, DAMPING * mean_power, 1) * np.eye(size)
        shares = np.linalg.cholesky(np.linalg.inv(damped)).astype("f")
        shares /= np.diagonal(shares, axis1=1, axis2=2)[:, None].copy()
        errors = np.zeros((*filters.shape[:2], size), "f")
        for step, column in enumerate(range(start, stop)):
            owed = errors[..., :step] @ shares[:, step, :step, None]
            value = wanted[..., column] - owed[..., 0]
            level = np.rint(value).clip(lowest[..., 0], highest[..., 0])
            wanted[..., column] = np.where(is_end[..., column], nearest[..., column], level)
            errors[..., step] = value - wanted[..., column]
    return np.where(is_end, filters, (wanted * scale).clip(low, high))


def fitted_weights(graph: Graph, bench: Bench, nodes: Collection[Node]) -> dict[Node, np.ndarray]:
    reads = Counter(tensor for node in graph.nodes() for tensor in node.inputs)
    layers = [
        node
        for node in graph.nodes()
        if node in nodes and _has_weights(node) and reads[node.inputs[1]] == 1
    ]
    inputs = list(dict.fromkeys(node.x for node in layers))
    powers: dict[Node, list[np.ndarray]] = {}  # the sums of products of what a filter sees
    for arrays in bench.values(graph, inputs) if layers else ():
        given = dict(zip(inputs, arrays, strict=True))
        for node in layers:
            patches = _patches(node, given[node.x])
            blocks = (patches[..., slice(*part)] for part in even_parts(patches.shape[-1], BLOCK))
            sums = [block.swapaxes(1, 2) @ block for block in blocks]
            powers[node] = list(map(np.add, powers[node], sums)) if node in powers else sums
    found = {}
    for node in (node for node in layers if all(np.isfinite(each).all() for each in powers[node])):
        rows, shape = _rounded(_filters(node), powers[node]), node.inputs[1].shape
        by_rows = node.kind == "Conv" or node.attrs.get("transB")
        found[node] = np.ascontiguousarray(rows.reshape(shape) if by_rows else rows[0].T)
    return found


def with_weights(source: Source, weights: Mapping[Node, np.ndarray]) -> Source:
    named = {node.inputs[1].name: array for node, array in weights.items()}
    return replace(source, weights=source.weights | named)
