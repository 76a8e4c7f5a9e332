"""Copies of a model that show its inner tensors, or take values in their place."""

from collections.abc import Mapping, Sequence

import onnx
from onnx import helper

from rknn_legalize.formats.files import Source
from rknn_legalize.formats.protos import assign, graphs
from rknn_legalize.ir.graph import Tensor


def produced(source: Source) -> set[str]:
    return {name for node in source.model.graph.node for name in node.output}


def without_custom_operators(
    source: Source, stand_ins: Mapping[str, Tensor], lost: set[str]
) -> Source:
    source, made = source.copy(), produced(source)
    graph = source.model.graph
    nodes = [node for node in graph.node if not node.domain and not lost.intersection(node.input)]
    assign(graph.node, nodes)
    assign(graph.output, [v for v in graph.output if v.name not in lost | stand_ins.keys()])
    for name in sorted(stand_ins.keys() & made):
        graph.input.append(helper.make_value_info(name, stand_ins[name].type_proto()))
    return source


def with_probes(
    source: Source, probes: Sequence[str], forced: Mapping[str, Tensor], watched: Sequence[str]
) -> Source:
    """With the probes as outputs, and with the readers of `forced` reading new inputs."""
    source, made = source.copy(), produced(source)
    graph = source.model.graph
    for scope in graphs(graph) if forced else ():
        for node in scope.node:
            node.input[:] = [f"{name}/forced" if name in forced else name for name in node.input]
    for name, tensor in forced.items():
        graph.input.append(helper.make_value_info(f"{name}/forced", tensor.type_proto()))
    declared = {value.name for value in graph.output}
    extra = [name for name in probes if name in made and name not in declared]
    for name in (name for name in watched if name in made):
        graph.node.append(helper.make_node("Abs", [name], [f"{name}/magnitude"]))
        graph.node.append(
            helper.make_node("ReduceMax", [f"{name}/magnitude"], [f"{name}/peak"], keepdims=0)
        )
        extra.append(f"{name}/peak")
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in extra)
    return source
