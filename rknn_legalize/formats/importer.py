"""Builds the graph in one forward pass, which also infers shapes, folds and inlines."""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rknn_legalize.errors import ModelError
from rknn_legalize.formats.calls import Call, inexpressible
from rknn_legalize.formats.contrib import unfused
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.loops import UNROLLERS
from rknn_legalize.formats.opsets import restate
from rknn_legalize.formats.protos import given_names, needed_nodes, reads
from rknn_legalize.formats.tidy import MAX_NODES, opset_of
from rknn_legalize.ir.builder import Builder, Declined
from rknn_legalize.ir.folding import Evaluate, tried
from rknn_legalize.ir.graph import Graph, Node, Tensor
from rknn_legalize.ir.operators import MICROSOFT, attribute_value, schema_of
from rknn_legalize.ir.window import WINDOW_OPS, Window, window_of

Scope = MutableMapping[str, Tensor]


@dataclass
class Imported:
    graph: Graph
    windows: dict[str, Window] = field(default_factory=dict)  # by node name
    converted: list[str] = field(default_factory=list)  # tensors now computed by other operators
    decided: list[str] = field(default_factory=list)  # the control flow that was inlined
    foreign: list[onnx.NodeProto] = field(default_factory=list)  # onnxruntime's own, now plain
    tensors: dict[str, Tensor] = field(default_factory=dict)


def import_graph(source: Source, evaluate: Evaluate) -> Imported:
    return _Importer(source, evaluate).run()


class _Importer:
    def __init__(self, source: Source, evaluate: Evaluate) -> None:
        self.source, self.b = source, Builder(evaluate, budget=2 * MAX_NODES)
        self.declared = {value.name: value.type for value in source.model.graph.value_info}
        self.declared |= {value.name: value.type for value in source.model.graph.output}
        self.result = Imported(Graph([], []))

    def run(self) -> Imported:
        proto, scope = self.source.model.graph, self.result.tensors
        scope |= {name: Tensor.constant(array) for name, array in self.source.weights.items()}
        scope |= {value.name: Tensor.of_type(value.type) for value in proto.input}
        outputs = self.body(proto, scope, opset_of(self.source.model))
        # Where several names denote one tensor, an output's wins over the first.
        interface = [value.name for value in (*proto.input, *proto.output)]
        for name in (*interface, *scope):
            scope[name].name = scope[name].name or name
        inputs = [scope[value.name] for value in proto.input]
        self.result.graph = Graph(inputs, outputs, (value.name for value in proto.output))
        for node in reversed(self.b.nodes):
            node.release()
        return self.result

    def body(self, graph: onnx.GraphProto, scope: Scope, opset: int) -> list[Tensor]:
        for tensor in graph.initializer:
            scope[tensor.name] = self.constant(tensor)
        local = {name for node in graph.node for name in node.output} - given_names(graph)
        nodes = needed_nodes(graph, (name for name in scope if name not in local))
        wanted = {name for node in nodes for name in reads(node)} | {v.name for v in graph.output}
        for node in nodes:
            names = list(node.output)
            while node.op_type.endswith(("Dropout", "MaxPool", "LayerNormalization")) and names[1:]:
                if names[-1] in wanted:
                    break
                names.pop()
            results = self.node(node, len(names), scope, opset)
            scope.update((name, t) for name, t in zip(names, results, strict=True) if name)
        return [scope[value.name] for value in graph.output]

    def constant(self, tensor: onnx.TensorProto) -> Tensor:
        array = numpy_helper.to_array(tensor)
        if array.dtype.kind in "fiub" and array.dtype.isbuiltin == 1:
            return Tensor.constant(array)
        return self.b.Constant(value=helper.make_attribute("value", tensor))

    def node(self, node: onnx.NodeProto, count: int, scope: Scope, opset: int) -> list[Tensor]:
        b, op = self.b, "" if node.domain else node.op_type
        b.origin = node.name or b.origin
        inputs = [scope[name] if name else Tensor.omitted() for name in node.input]
        attrs = {attribute.name: attribute_value(attribute) for attribute in node.attribute}
        if op == "Constant":
            return [self.literal(attrs)]
        if op == "If" and inputs[0].scalar is not None:
            self.result.decided.append(node.name)
            branch = attrs["then_branch" if inputs[0].scalar else "else_branch"].g
            return self.body(branch, ChainMap({}, scope), opset)
        captured = list(dict.fromkeys(reads(node)[sum(map(bool, node.input)) :]))
        captured = [name for name in captured if scope[name].data is None]
        nested = [attribute for attribute in node.attribute if attribute.HasField("g")]
        for attribute in nested:
            attrs[attribute.name] = self.subgraph(attribute.g, captured, scope, opset)
        b.origin, before = node.name or b.origin, len(b.nodes)
        if plain := unfused(b, node.domain, Call(node.op_type, 1, inputs, dict(attrs), count)):
            self.result.converted += filter(None, node.output)
            self.result.foreign.append(node)
            return plain
        if nested or node.domain:
            operands = inputs + [scope[name] for name in captured]
            results = b.add(node.op_type, operands, attrs, count, node.domain)
            b.nodes[-1].captured = len(captured)
            self.describe(node, results, attrs)
            if op in UNROLLERS and (unrolled := self.unrolled(b.nodes[-1])):
                self.result.decided.append(node.name)
                self.result.converted += node.output
                return unrolled
        else:
            call = Call(op, opset, list(inputs), attrs, count)
            results = restate(b, call) or self.expand(node, call)[:count]
        made = b.nodes[before : before + 1 if nested else None]
        if len(made) == 1 and results[0].producer is made[0]:
            made[0].name, made[0].source = node.name, node
            if op in WINDOW_OPS and made[0].static:
                self.result.windows[node.name] = window_of(made[0])
        if made and (len(made) > 1 or made[0].op != node.op_type or op == "Gelu"):
            self.result.converted += node.output
        return results

    def unrolled(self, loop: Node) -> list[Tensor] | None:
        b = Builder(self.b.evaluate, loop.origin)
        try:
            return UNROLLERS[loop.op](loop, b)
        except Declined:
            return None
        finally:
            self.b.nodes += b.nodes

    def literal(self, attrs: Mapping[str, onnx.AttributeProto]) -> Tensor:
        for name, value in attrs.items():
            if name == "value":
                return self.constant(value.t)
            if name.startswith(("value_float", "value_int")):
                return Tensor.constant(np.array(value, "f" if "float" in name else np.int64))
        return self.b.Constant(**attrs)

    def subgraph(
        self, graph: onnx.GraphProto, captured: list[str], outer: Scope, opset: int
    ) -> Graph:
        stand_ins = {name: outer[name].twin() for name in captured}
        inputs = {value.name: Tensor.of_type(value.type) for value in graph.input}
        outputs = self.body(graph, ChainMap({}, inputs, stand_ins, outer), opset)
        result = Graph(list(inputs.values()), outputs)
        result.captures = list(stand_ins.values())
        return result

    def describe(self, node: onnx.NodeProto, results: list[Tensor], attrs: dict) -> None:
        """Types an opaque node's results by its branches or by a run, or else as declared."""
        added = self.b.nodes[-1]
        runnable = node.domain.startswith(MICROSOFT) and all(
            t.static or t.absent for t in added.inputs
        )
        examples = tried(added, self.b.evaluate) if runnable else None
        for index, (name, result) in enumerate(zip(node.output, results, strict=True)):
            known = Tensor.of_type(self.declared.get(name, onnx.TypeProto()))
            if node.op_type == "If" and not node.domain:
                one, other = (attrs[key].outputs[index] for key in ("then_branch", "else_branch"))
                agreed = one.static and other.static and one.shape == other.shape
                known = one.twin() if agreed else Tensor(one.dtype)
            elif examples:
                known = Tensor(examples[index].dtype, examples[index].shape)
            result.dtype, result.shape, result.static = known.dtype, known.shape, known.static

    def expand(self, node: onnx.NodeProto, call: Call) -> list[Tensor]:
        """An operator newer than opset 19, by the function that defines it."""
        schema = schema_of(call.op, call.opset)
        if schema.has_context_dependent_function:
            types = [tensor.type_proto().SerializeToString() for tensor in call.inputs]
            versions = schema.context_dependent_function_opset_versions
            version = max(v for v in versions if v <= call.opset)
            encoded = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), types
            )
            function = onnx.FunctionProto.FromString(encoded)
        elif schema.has_function:
            function = schema.function_body
        else:
            raise inexpressible(self.b, call)
        if not function.node:
            raise ModelError(f'{call.op} "{node.name}" has inputs that its definition rejects')
        given = {name: attribute.default_value for name, attribute in schema.attributes.items()}
        given |= {attribute.name: attribute for attribute in node.attribute}
        for inner in function.node:
            inner.name = ""
            for attribute in [each for each in inner.attribute if each.ref_attr_name]:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
                if not attribute.type:
                    inner.attribute.remove(attribute)
        scope = {name: Tensor.omitted() for name in function.input}
        scope.update(zip(function.input, call.inputs, strict=False))
        used = [formal for formal, name in zip(function.output, node.output, strict=False) if name]
        graph = onnx.GraphProto(node=function.node, output=[{"name": name} for name in used])
        results = iter(self.body(graph, scope, call.opset))
        return [next(results) if name else Tensor.omitted() for name in node.output]
