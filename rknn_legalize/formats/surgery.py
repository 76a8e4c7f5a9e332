"""Cuts a part out of a model as it is written, whatever its shapes."""

from collections.abc import Mapping

import onnx
import onnx_graphsurgeon as gs

from rknn_legalize.formats.files import Source
from rknn_legalize.formats.protos import assign, graphs, reads

gs.logger.G_LOGGER.severity = gs.logger.G_LOGGER.CRITICAL  # it would print into a JSON report
Types = Mapping[str, onnx.TypeProto]


def between(source: Source, inputs: Types, outputs: Types) -> Source:
    """What computes `outputs` from `inputs` and the model's own inputs, without the unread ones."""
    model = source.model
    # graphsurgeon sees only the wiring, since it drops metadata and alters rare attributes.
    wires = [
        onnx.NodeProto(name=str(index), input=reads(node), output=filter(None, node.output))
        for index, node in enumerate(model.graph.node)
    ]
    graph = gs.import_onnx(
        onnx.ModelProto(graph=onnx.GraphProto(node=wires), opset_import=model.opset_import)
    )
    tensors = graph.tensors()
    graph.inputs = [tensors[name] for name in inputs if name in tensors]
    graph.outputs = [tensors[name] for name in outputs if name in tensors]
    kept = [model.graph.node[int(node.name)] for node in graph.cleanup().nodes]

    part = source.copy()
    read = {name for node in kept for name in reads(node)} | outputs.keys()
    given = {value.name: value.type for value in model.graph.input} | dict(inputs)
    assign(part.model.graph.node, kept)
    for node in part.model.graph.node:  # another result of the same node may still be needed
        node.output[:] = [f"{name}/unused" if name in inputs else name for name in node.output]
    assign(
        part.model.graph.input,
        [onnx.ValueInfoProto(name=n, type=t) for n, t in given.items() if n in read],
    )
    assign(
        part.model.graph.output, [onnx.ValueInfoProto(name=n, type=t) for n, t in outputs.items()]
    )
    assign(part.model.graph.initializer, [t for t in model.graph.initializer if t.name in read])
    part.weights = {name: array for name, array in source.weights.items() if name in read}
    for scope in graphs(part.model.graph):
        scope.ClearField("value_info")
    return part
