"""A decoder whose cache has a fixed length already, and is written at an input's offset."""

from collections.abc import Iterator

from rknn_legalize.decoders.decoder import Cache, Decoder, resized
from rknn_legalize.errors import UsageError
from rknn_legalize.formats.export import export
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.importer import import_graph
from rknn_legalize.ir.copying import Copy
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.ir.graph import Graph, Tensor
from rknn_legalize.ir.writes import RowWrite, row_write
from rknn_legalize.verify.reference import reference_of


def _written_caches(graph: Graph, evaluate: Evaluate) -> Iterator[tuple[Cache, RowWrite]]:
    for name, tensor in zip(graph.output_names, graph.outputs, strict=True):
        write = (node := tensor.producer) and row_write(node, evaluate)
        if write and (whole := write.whole.behind("Cast")) in graph.inputs:
            if write.places == list(range(whole.shape[write.axis])):
                yield Cache(whole.name, name, write.axis), write


def with_rows_as_outputs(source: Source, length: int, evaluate: Evaluate) -> tuple[Source, Decoder]:
    imported = import_graph(source, evaluate)
    graph, writes = imported.graph, dict(_written_caches(imported.graph, evaluate))
    if len(offsets := {write.offset for write in writes.values()}) != 1:
        raise UsageError(
            "--max-length is for a decoder, and no output of this model is an input with a row "
            "joined to it, or written at an offset"
        )
    if (lengths := {len(write.places) for write in writes.values()}) != {length}:
        raise UsageError(f"the cache has {max(lengths)} rows, so give that as --max-length")
    (copy := Copy(graph, evaluate)).altered.update(write.result for write in writes.values())
    copy.run(lambda node: None)
    outputs: dict[str, Tensor] = dict(
        zip(graph.output_names, map(copy.__getitem__, graph.outputs), strict=True)
    )
    for cache, write in writes.items():
        shape = resized(write.whole.shape, cache.axis, 1)
        outputs[cache.output] = copy.b.reshape(copy[write.row], *shape)
    inputs = {tensor.name: tensor.twin() for tensor in graph.inputs}
    original = reference_of(source, imported.windows, [])
    decoder = Decoder(original, length, list(writes), {}, offsets.pop().name, inputs, {}, {}, False)
    return export(copy.graph(outputs), source), decoder
