"""A decoder whose cache has a fixed length already, and is written at an input's offset."""

import math
from typing import NamedTuple

from rknn_legalize.decoders.decoder import Cache, Decoder, resized
from rknn_legalize.errors import UsageError
from rknn_legalize.formats.export import export
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.importer import import_graph
from rknn_legalize.ir.copying import Copy
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.ir.graph import Tensor
from rknn_legalize.ir.operators import MOVES, RESHAPES, permutation_of
from rknn_legalize.ir.writes import RowWrite, row_write
from rknn_legalize.verify.reference import reference_of


class _Row(NamedTuple):
    """What a step adds to a tensor, which may be several caches, stacked or turned."""

    values: Tensor  # in the copy
    axis: int
    writes: list[RowWrite]


def _row_of(tensor: Tensor, copy: Copy) -> _Row | None:
    b, node = copy.b, tensor.producer
    if node and (write := row_write(node, b.evaluate)):
        values = b.reshape(copy[write.row], *resized(tensor.shape, write.axis, 1))
        is_in_order = write.places == list(range(len(write.places)))
        return _Row(values, write.axis, [write]) if is_in_order else None
    if not node or not tensor.made_by("Concat", "Transpose", *RESHAPES):
        return None
    parts = node.inputs if node.kind == "Concat" else [node.x]
    rows = [row for part in parts if (row := _row_of(part, copy))]
    if len(rows) < len(parts):
        return None
    values, axis, writes = rows[0]
    if node.kind == "Concat":
        joined = b.concat([each.values for each in rows], node.attrs["axis"])
        return _Row(joined, axis, [write for each in rows for write in each.writes])
    if node.kind == "Transpose":
        perm = permutation_of(node)
        return _Row(b.transpose(values, *perm), perm.index(axis), writes)
    before = node.x.shape[axis], math.prod(node.x.shape[axis + 1 :])
    after = [(size, math.prod(tensor.shape[a + 1 :])) for a, size in enumerate(tensor.shape)]
    if before not in after:
        return None
    axis = after.index(before)
    return _Row(b.reshape(values, *resized(tensor.shape, axis, 1)), axis, writes)


def with_rows_as_outputs(source: Source, length: int, evaluate: Evaluate) -> tuple[Source, Decoder]:
    imported = import_graph(source, evaluate)
    graph, caches, writes = imported.graph, list[Cache](), list[RowWrite]()
    (copy := Copy(graph, evaluate)).altered.update(graph.outputs)
    copy.run(lambda node: None)
    outputs = {}
    for name, tensor in zip(graph.output_names, graph.outputs, strict=True):
        outputs[name], row = copy[tensor], _row_of(tensor, copy)
        wholes = {write.whole.behind(*MOVES) for write in row.writes} if row else set()
        if row and len(wholes) == 1 and (whole := wholes.pop()) in graph.inputs:
            caches.append(Cache(whole.name, name, row.axis))
            outputs[name], writes = row.values, writes + row.writes
    if len(offsets := {write.offset for write in writes}) != 1:
        raise UsageError(
            "--max-length is for a decoder, and no output of this model is an input with a row "
            "joined to it, or written at an offset"
        )
    if (lengths := {len(write.places) for write in writes}) != {length}:
        raise UsageError(f"the cache has {max(lengths)} rows, so give that as --max-length")
    inputs = {tensor.name: tensor.twin() for tensor in graph.inputs}
    original = reference_of(source, imported.windows, [])
    decoder = Decoder(original, length, caches, {}, offsets.pop().name, inputs, {}, {}, grows=False)
    return export(copy.graph(outputs), source), decoder
