"""What --inputs and --outputs cut away, as models for the host. Their shapes stay as they were."""

from collections.abc import Iterable, Sequence

import onnx

from rknn_legalize.formats.files import Source
from rknn_legalize.formats.surgery import Types, between


def _of_any_size(values: Iterable[onnx.ValueInfoProto], names: Sequence[str]) -> Types:
    types = {}
    for value in (value for value in values if value.name in names):
        kind = value.type.tensor_type
        types[value.name] = onnx.helper.make_tensor_type_proto(
            kind.elem_type, [None] * len(kind.shape.dim)
        )
    return types


def head_of(whole: Source, main: Source, inputs: Sequence[str]) -> Source:
    return between(whole, {}, _of_any_size(main.model.graph.input, inputs))


def tail_of(
    whole: Source, main: Source, inputs: Sequence[str], outputs: Sequence[str]
) -> Source | None:
    graph = main.model.graph
    known = {**_of_any_size(graph.input, inputs), **_of_any_size(graph.output, outputs)}
    wanted = {
        value.name: value.type for value in whole.model.graph.output if value.name not in known
    }
    return between(whole, known, wanted) if wanted else None
