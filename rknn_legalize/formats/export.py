"""Turns the graph back into ONNX, naming what is new after the node that it comes from."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper

from rknn_legalize.formats.files import Source
from rknn_legalize.formats.protos import Names
from rknn_legalize.ir.graph import OPSET, Graph, Node, Tensor
from rknn_legalize.ir.operators import FORMULAS, attribute_proto
from rknn_legalize.targets import spelling

IR_VERSION = 9  # the one that goes with opset 19
_MODEL_FIELDS = ("producer_name", "producer_version", "domain", "model_version", "doc_string")


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes():
        yield node
        for value in node.attrs.values():
            if isinstance(value, Graph):
                yield from _all_nodes(value)


def name_everything(graph: Graph, taken: Iterable[str] = ()) -> None:
    """After this, every node and every tensor has a name of its own."""
    nodes = list(_all_nodes(graph))
    tensors = [*graph.inputs, *(t for node in nodes for t in (*node.inputs, *node.outputs))]
    tensor_names = Names([*taken, *graph.output_names, *(tensor.name for tensor in tensors)])
    node_names, seen = Names(node.name for node in nodes), set()
    for node in nodes:
        if not node.name or node.name in seen:
            node.name = node_names.fresh(f"{node.origin}/{node.op}")
        seen.add(node.name)
        for index, tensor in enumerate(node.inputs):
            if not tensor.name and not tensor.absent:
                tensor.name = tensor_names.fresh(f"{node.name}/input{index}")
        for tensor in node.outputs:
            tensor.name = tensor.name or tensor_names.fresh(f"{node.name}/output")


def export(graph: Graph, original: Source) -> Source:
    name_everything(graph)
    like, writer = original.model, _Writer(graph)
    model = onnx.ModelProto(ir_version=IR_VERSION, metadata_props=like.metadata_props)
    for field in _MODEL_FIELDS:
        if like.HasField(field):
            setattr(model, field, getattr(like, field))
    model.graph.name = like.graph.name or "main"
    if like.graph.doc_string:
        model.graph.doc_string = like.graph.doc_string
    model.graph.metadata_props.extend(like.graph.metadata_props)
    writer.write(graph, model.graph, {}, graph.output_names)
    declared = {value.name: value for value in (*like.graph.input, *like.graph.output)}
    for value in (*model.graph.input, *model.graph.output):
        if value.name in declared:
            _annotate(value, declared[value.name])
    model.opset_import.append(helper.make_opsetid("", OPSET))
    model.opset_import.extend(e for e in like.opset_import if e.domain in writer.domains - {""})
    return Source(model, writer.weights, original.external, files=original.files)


def _annotate(value: onnx.ValueInfoProto, declared: onnx.ValueInfoProto) -> None:
    if not value.type.tensor_type.HasField("shape") and declared.HasField("type"):
        value.type.CopyFrom(declared.type)
    value.metadata_props.extend(declared.metadata_props)
    if declared.doc_string:
        value.doc_string = declared.doc_string
    if declared.type.denotation:
        value.type.denotation = declared.type.denotation
    dims = (each.type.tensor_type.shape.dim for each in (value, declared))
    for dim, original in zip(*dims, strict=False):
        if original.denotation:
            dim.denotation = original.denotation


class _Writer:
    def __init__(self, graph: Graph) -> None:
        nodes = list(_all_nodes(graph))
        tensors = [*graph.inputs, *(t for node in nodes for t in (*node.inputs, *node.outputs))]
        self.names = Names([*graph.output_names, *(each.name for each in (*nodes, *tensors))])
        self.weights: dict[str, np.ndarray] = {}
        self.domains: set[str] = set()

    def name(self, tensor: Tensor, renamed: dict[Tensor, str]) -> str:
        if tensor.data is not None:
            tensor.name = tensor.name or self.names.fresh("constant")
            self.weights[tensor.name] = tensor.data
        return renamed.get(tensor, tensor.name)

    def write(
        self, graph: Graph, proto: onnx.GraphProto, renamed: dict[Tensor, str], outputs: list[str]
    ) -> None:
        for tensor in graph.inputs:
            tensor.name = tensor.name or self.names.fresh("input")
            proto.input.append(helper.make_value_info(tensor.name, tensor.type_proto()))
        for name, tensor in zip(outputs, graph.outputs, strict=True):
            if tensor.producer and (tensor.name == name or tensor.name not in outputs):
                renamed.setdefault(tensor, name)
        for node in graph.nodes():
            self.write_node(node, proto, renamed, outputs)
        for name, tensor in zip(outputs, graph.outputs, strict=True):
            if (current := self.name(tensor, renamed)) != name:
                copy = self.names.fresh(f"{name}/Identity")
                proto.node.append(helper.make_node("Identity", [current], [name], copy))
            proto.output.append(helper.make_value_info(name, tensor.type_proto()))

    def write_node(
        self, node: Node, proto: onnx.GraphProto, renamed: dict[Tensor, str], declared: list[str]
    ) -> None:
        inputs = [self.name(tensor, renamed) for tensor in node.inputs]
        outputs = [self.name(tensor, renamed) for tensor in node.outputs]
        if node.kind in FORMULAS:
            return self.spell(node, inputs[0], outputs[0], proto)
        own = len(inputs) - node.captured
        written = proto.node.add(
            op_type=node.op, name=node.name, input=inputs[:own], output=outputs
        )
        for key, value in sorted(node.attrs.items()):
            if isinstance(value, Graph):
                inner = written.attribute.add(name=key, type=onnx.AttributeProto.GRAPH).g
                inner.name = key
                names = [self.names.fresh(f"{node.name}/{key}") for _ in value.outputs]
                self.write(
                    value, inner, dict(zip(value.captures, inputs[own:], strict=True)), names
                )
            elif node.domain and node.source:
                written.attribute.extend(a for a in node.source.attribute if a.name == key)
            elif not spelling.omits(key, value):
                written.attribute.append(attribute_proto(node.op, key, value))
        if node.source:
            written.metadata_props.extend(node.source.metadata_props)
            if node.source.doc_string:
                written.doc_string = node.source.doc_string
        if node.domain:
            written.domain = node.domain
            self.domains.add(node.domain)
            for name, tensor in zip(outputs, node.outputs, strict=True):
                if tensor.static and name not in declared:  # nothing can infer these
                    proto.value_info.append(helper.make_value_info(name, tensor.type_proto()))

    def spell(self, node: Node, x: str, y: str, proto: onnx.GraphProto) -> None:
        def op(kind: str, *operands: Any) -> str:
            name, inputs = self.names.fresh(f"{node.name}/{kind}"), []
            for operand in operands:
                if not isinstance(operand, str):
                    value, operand = operand, self.names.fresh(f"{name}/factor")
                    self.weights[operand] = np.asarray(value, getattr(value, "dtype", node.x.dtype))
                inputs.append(operand)
            result = self.names.fresh(f"{name}/output")
            proto.node.add(op_type=kind, name=name, input=inputs, output=[result])
            return result

        spelling.spell_formula(node, x, op)
        proto.node[-1].name, proto.node[-1].output[0] = node.name, y
