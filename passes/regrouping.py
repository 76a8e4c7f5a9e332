"""Tokens regrouped into windows or patches, on chips whose compiler overflows on that."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.operators import RESHAPES, permutation_of, slices_of
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target, traps

MOVES = (*RESHAPES, "Transpose", "Slice", "Concat")
MAX_MOVES = 24
MAX_BATCH = 64  # of a 4-D Transpose that is left to the compiler
BATCH_TO_ROWS = [2, 1, 0, 3]  # in the rule's own result, so it must not match again


def _chain(node: Node) -> tuple[Tensor, list[Node]] | None:
    """The one tensor that a run of moves rearranges into the node's result, and those moves."""
    moves: dict[Node, None] = {}
    sources: set[Tensor] = set()

    def visit(tensor: Tensor, depth: int) -> None:
        if depth > MAX_MOVES or not (move := tensor.made_by(*MOVES)):
            sources.add(tensor)
        elif move not in moves:
            for part in move.inputs if move.op == "Concat" else move.inputs[:1]:
                visit(part, depth + 1)
            moves[move] = None

    visit(node.y, 0)
    return (sources.pop(), list(moves)) if len(sources) == 1 else None


def _traced(source: Tensor, moves: list[Node]) -> np.ndarray | None:
    """For each value of the result, its index in the flattened source."""
    indices = {source: np.arange(source.size, dtype=np.int32).reshape(source.shape)}
    for move in moves:
        x = indices[move.x]
        if move.op == "Transpose":
            x = x.transpose(permutation_of(move))
        elif move.op == "Concat":
            x = np.concatenate([indices[part] for part in move.inputs], move.attrs["axis"])
        elif move.op == "Slice":
            if not (kept := slices_of(move)):
                return None
            x = x[np.ix_(*kept)]
        indices[move.y] = x.reshape(move.y.shape)
    return indices[moves[-1].y]


def _regroups(move: Node) -> bool:
    if move.op != "Transpose" or permutation_of(move) == BATCH_TO_ROWS:
        return False
    return move.x.rank > 5 or move.x.shape[0] > MAX_BATCH


class _Gathering(NamedTuple):
    source: Tensor
    order: np.ndarray  # for each token of the result, its place in the source
    before: int  # the axis of the channels, in the source
    after: int  # and in the result


def _gathering(node: Node, target: Target) -> _Gathering | None:
    if not (chain := _chain(node)) or not any(map(_regroups, chain[1])):
        return None
    source, y = chain[0], node.y
    if source.dtype.kind != "f" or (indices := _traced(*chain)) is None:
        return None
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
    """The longest run of moves that keeps each token's channels together is one Gather."""
    if not target.has_trap(traps.REGROUPED_TOKENS) or not (found := _gathering(node, target)):
        return None
    if any(_gathering(move, target) for move in _later_moves(node)):
        return None
    row = b.Gather(_as_row(b, found.source, found.before), found.order, axis=3)
    return _from_row(b, row, node.y, found.after)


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
