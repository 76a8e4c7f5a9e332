"""The tensors in a sequence whose length is known."""

import numpy as np

from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.graph import Node, Tensor


def items_of(b: Builder, sequence: Tensor) -> list[Tensor] | None:
    edits = []
    while (maker := sequence.producer) and maker.kind in ("SequenceInsert", "SequenceErase"):
        edits.append(maker)
        sequence = maker.x
    if not maker or (items := _first_items(b, maker)) is None:
        return None
    for edit in reversed(edits):
        inserts = edit.kind == "SequenceInsert"
        given = edit.input(2 if inserts else 1)
        end = len(items) if inserts else len(items) - 1
        if (position := given.scalar if given else end) is None:
            return None
        if inserts:
            items.insert(int(position), edit.inputs[1])
        else:
            del items[int(position)]
    return items


def _first_items(b: Builder, maker: Node) -> list[Tensor] | None:
    if maker.kind in ("SequenceConstruct", "SequenceEmpty"):
        return list(maker.inputs)
    sizes = maker.data(1)
    if maker.kind != "SplitToSequence" or not maker.x.static or (maker.input(1) and sizes is None):
        return None
    axis = maker.attrs["axis"]
    if sizes is None or sizes.ndim == 0:
        edges = [*range(0, maker.x.shape[axis], int(sizes or 1)), maker.x.shape[axis]]
    else:
        edges = [0, *np.cumsum(sizes).tolist()]
    parts = [b.slice(maker.x, axis, *pair) for pair in zip(edges, edges[1:], strict=False)]
    keeps_axis = sizes is not None or maker.attrs["keepdims"]
    return parts if keeps_axis else [b.Squeeze(part, [axis]) for part in parts]
