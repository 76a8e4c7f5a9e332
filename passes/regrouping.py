"""Tokens regrouped into windows or patches, on chips whose compiler overflows on that."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.moves import as_transpose, frontings
from rknn_legalize.ir.operators import RESHAPES, permutation_of
from rknn_legalize.passes.blocks.maps import MAX_PIECES
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target, traps

MOVES = (*RESHAPES, "Transpose")
MAX_MOVES = 24
MAX_BATCH = 64  # of a 4-D Transpose that is left to the compiler
BATCH_TO_ROWS = [2, 1, 0, 3]  # in the rule's own result, so it must not match again


def _chain(node: Node) -> list[Node]:
    """The run of moves that ends in this one."""
    moves = [node]
    while len(moves) < MAX_MOVES and (earlier := moves[0].x.made_by(*MOVES)):
        moves.insert(0, earlier)
    return moves


def _traced(moves: list[Node]) -> np.ndarray:
    """For each value of the result, its index in the flattened source."""
    indices = np.arange(moves[0].x.size, dtype=np.int32).reshape(moves[0].x.shape)
    for move in moves:
        turned = indices.transpose(permutation_of(move)) if move.op == "Transpose" else indices
        indices = turned.reshape(move.y.shape)
    return indices


def _regroups(move: Node) -> bool:
    if move.op != "Transpose" or permutation_of(move) == BATCH_TO_ROWS:
        return False
    return move.x.rank > 5 or move.x.shape[0] > MAX_BATCH


class Cut(NamedTuple):
    """Of a map into equal pieces along one axis, which are then joined along the other."""

    rows: int
    pieces: int
    axis: int


class _Gathering(NamedTuple):
    source: Tensor
    order: np.ndarray  # for each token of the result, its place in the source
    before: int  # the axis of the channels, in the source
    after: int  # and in the result


def _gathering(node: Node, target: Target) -> _Gathering | None:
    chain = _chain(node)
    source, y = chain[0].x, node.y
    if source.dtype.kind != "f" or not any(map(_regroups, chain)):
        return None
    indices = _traced(chain)
    for before, after in ((1, 1), (1, -1), (-1, 1), (-1, -1)):
        if (before == 1 and source.rank != 4) or (after == 1 and y.rank != 4):
            continue
        channels = source.shape[before]
        too_many = source.size // channels > target.bound("tensor.pool_width")
        if y.shape[after] != channels or too_many:
            continue
        places = np.arange(source.size).reshape(source.shape)
        tokens = np.moveaxis(places, before, -1).reshape(-1, channels)
        wanted = np.moveaxis(indices, after, -1).reshape(-1, channels)
        order = np.searchsorted(tokens[:, 0], wanted[:, 0]).clip(max=len(tokens) - 1)
        if (tokens[order] == wanted).all():
            return _Gathering(source, order, before, after)
    return None


def _later_moves(node: Node) -> Iterator[Node]:
    moves = [node]
    for _ in range(MAX_MOVES):
        readers = (reader for move in moves for reader in move.y.readers)
        moves = [reader for reader in dict.fromkeys(readers) if reader.kind in MOVES]
        yield from moves


@rule(*MOVES, stage="simplify")
def gather_tokens(node: Node, target: Target, b: Builder) -> Tensor | None:
    """moves(x) = x[:, order of tokens], for the longest run that keeps their channels together"""
    if not target.has_trap(traps.REGROUPED_TOKENS) or not (found := _gathering(node, target)):
        return None
    if any(_gathering(move, target) for move in _later_moves(node)):
        return None
    row = _reordered(b, _as_row(b, found.source, found.before), found.order)
    return _from_row(b, row, node.y, found.after)


def _reordered(b: Builder, row: Tensor, order: np.ndarray) -> Tensor:
    """By the fewest slices: those of the Transpose itself, or those of its inverse, undone."""
    ways = []
    if transpose := as_transpose(order):
        sizes, perm = transpose
        inverse = frontings([sizes[axis] for axis in perm], np.argsort(perm).tolist())
        ways.append([Cut(passed, count, 3) for passed, count in frontings(sizes, perm)])
        ways.append([Cut(passed * count, count, 2) for passed, count in inverse][::-1])
    ways = [cuts for cuts in ways if all(cut.pieces <= MAX_PIECES for cut in cuts)]
    if not ways:
        return b.Gather(row, order, axis=3)
    y = row
    for rows, count, axis in min(ways, key=lambda cuts: sum(cut.pieces for cut in cuts)):
        view = b.reshape(y, *row.shape[:2], rows, -1)
        pieces = b.split(view, axis, [view.shape[axis] // count] * count)
        y = b.concat(pieces, 2 if axis == 3 else 3)
    return b.reshape(y, *row.shape)


def _as_row(b: Builder, x: Tensor, axis: int) -> Tensor:
    """[1, C, 1, tokens]"""
    if axis == -1:
        return b.transpose(b.reshape(x, 1, -1, 1, x.shape[-1]), 0, 3, 2, 1)
    x = b.transpose(b.reshape(x, *x.shape[:2], 1, -1), *BATCH_TO_ROWS)
    return b.reshape(x, 1, x.shape[1], 1, -1)


def _from_row(b: Builder, row: Tensor, like: Tensor, axis: int) -> Tensor:
    if axis == -1:
        return b.reshape(b.transpose(row, 0, 3, 2, 1), *like.shape)
    y = b.transpose(b.reshape(row, 1, like.shape[1], like.shape[0], -1), *BATCH_TO_ROWS)
    return b.reshape(y, *like.shape)
