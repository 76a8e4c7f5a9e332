"""Repairs what exporters leave untidy, and refuses what is malformed.

This happens before the reference for verification is taken, so it changes no computation.
"""

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper

from rknn_legalize.errors import ModelError
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.protos import MAX_NESTING, Names, assign, graphs, stored_tensors
from rknn_legalize.ir.operators import schema_of

OLDEST_OPSET = 7
MAX_NODES = 1_000_000
HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def opset_of(model: onnx.ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if not entry.domain), 0)


def tidy(source: Source, notes: list[str]) -> None:
    if source.model.functions:
        _check_expansion(source.model)
        source.model = onnx.inliner.inline_local_functions(source.model)
        notes.append("Local functions were inlined.")
    model, graph = source.model, source.model.graph
    for entry in model.opset_import:
        entry.domain = "" if entry.domain == "ai.onnx" else entry.domain
    if not OLDEST_OPSET <= (opset := opset_of(model)) <= 1000:
        raise ModelError(f"the model has opset {opset}; export it at {OLDEST_OPSET} or later")
    stored = source.weights.keys() | {tensor.name for tensor in graph.initializer}
    if any(value.name in stored for value in graph.input):
        assign(graph.input, [value for value in graph.input if value.name not in stored])
        notes.append("Initializers that were also listed as inputs are now constants.")
    for kind, values in (("input", graph.input), ("output", graph.output)):
        if len({value.name for value in values} - {""}) < len(values):
            raise ModelError(f"the model has an {kind} with an empty or repeated name")
    names = Names()
    for scope in graphs(graph):
        for node in scope.node:
            if not all(isinstance(s, str) for s in (node.name, node.op_type, *node.output)):
                raise ModelError("a node has a name that is not UTF-8: the file is damaged")
            node.domain = "" if node.domain == "ai.onnx" else node.domain
            node.name = names.fresh(node.name or next(iter(node.output), "") or node.op_type)
            if not node.domain and node.op_type != "SimplifiedLayerNormalization":
                # onnxruntime's optimizer writes both norms at any opset.
                _check_node(node, max(opset, 17) if node.op_type == "LayerNormalization" else opset)
        _put_time_first(scope, names)
    if _computes_in_half(source):
        _widen(source)
        notes.append(
            "16-bit weights and arithmetic were widened to float32, here and in the reference "
            "for verification. Inputs and outputs keep their types."
        )


def _check_expansion(model: onnx.ModelProto) -> None:
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    sizes: dict[tuple[str, str, str], int] = {}

    def size(graph: onnx.GraphProto, depth: int) -> int:
        if depth > 4 * MAX_NESTING:
            raise ModelError(f"local functions call each other more than {4 * MAX_NESTING} deep")
        keys = [(n.domain, n.op_type, n.overload) for scope in graphs(graph) for n in scope.node]
        for key in keys:
            if key in functions and key not in sizes:
                sizes[key] = size(onnx.GraphProto(node=functions[key].node), depth + 1)
        return sum(sizes.get(key, 1) for key in keys)

    if size(model.graph, 0) > MAX_NODES:
        raise ModelError(
            f"local functions expand to more than {MAX_NODES} nodes, which is the limit"
        )


def _check_node(node: onnx.NodeProto, opset: int) -> None:
    subject = f'{node.op_type} "{node.name}"'
    if not (schema := schema_of(node.op_type, opset)):
        raise ModelError(f"{subject} is not an ONNX operator at opset {opset}")
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise ModelError(f"{subject} cannot have {len(node.input)} inputs")
    optional = [each.option == each.option.Optional for each in schema.inputs]
    if not all(name or free for name, free in zip(node.input, optional, strict=False)):
        raise ModelError(f"{subject} lacks a required input")
    if not schema.min_output <= len(node.output) <= schema.max_output:
        raise ModelError(f"{subject} cannot have {len(node.output)} outputs")
    given, declared = {a.name: a.type for a in node.attribute}, schema.attributes
    for name in sorted(given.keys() | declared.keys(), key=str):
        if name not in given and declared[name].required:
            raise ModelError(f"{subject} lacks the attribute {name}")
        if name in given and (name not in declared or int(declared[name].type) != given[name]):
            raise ModelError(f"{subject} has an unknown or wrongly typed attribute {name}")


def _put_time_first(graph: onnx.GraphProto, names: Names) -> None:
    """Neither onnxruntime nor the toolkit has a batch-first recurrent layer."""
    for node in [node for node in graph.node if node.op_type in ("LSTM", "GRU", "RNN")]:
        layout = next((each for each in node.attribute if each.name == "layout" and each.i), None)
        if node.domain or not layout:
            continue
        layout.i = 0
        for index, name in enumerate(node.input):
            if name and index in (0, 5, 6):  # the sequence, and the first states
                node.input[index] = turned = names.fresh(f"{node.name}/time_first")
                graph.node.append(
                    helper.make_node("Transpose", [name], [turned], turned, perm=[1, 0, 2])
                )
        for index, name in enumerate(node.output):
            if name:
                node.output[index] = turned = names.fresh(f"{node.name}/time_first")
                perm = [1, 0, 2] if index else [2, 0, 1, 3]
                graph.node.append(
                    helper.make_node("Transpose", [turned], [name], turned, perm=perm)
                )


def _casts(graph: onnx.GraphProto) -> list[tuple[onnx.NodeProto, onnx.AttributeProto]]:
    nodes = (node for scope in graphs(graph) for node in scope.node if not node.domain)
    pairs = ((node, a) for node in nodes for a in node.attribute if a.name in ("to", "dtype"))
    return [(node, attribute) for node, attribute in pairs if attribute.i in HALVES]


def _computes_in_half(source: Source) -> bool:
    """Whether anything is 16 bits wide, besides a Cast at an input or an output."""
    graph = source.model.graph
    half = {value.name for value in graph.input if value.type.tensor_type.elem_type in HALVES}
    half.update(node.output[0] for node, _ in _casts(graph))
    return (
        any(array.dtype == np.float16 for array in source.weights.values())
        or any(tensor.data_type in HALVES for tensor in stored_tensors(graph))
        or any(n.op_type != "Cast" and half.intersection(n.input) for n in graph.node if half)
    )


def _widen(source: Source) -> None:
    """Folding into 16-bit weights would round them, and the toolkit widens them anyway."""
    graph = source.model.graph
    for name, array in source.weights.items():
        source.weights[name] = array.astype("f") if array.dtype == np.float16 else array
    for tensor in stored_tensors(graph):
        if tensor.data_type in HALVES:
            values = numpy_helper.to_array(tensor)
            if tensor.data_type == TensorProto.BFLOAT16:
                values = (values.view(np.uint16).astype(np.uint32) << 16).view("f")
            tensor.CopyFrom(numpy_helper.from_array(values.astype("f"), tensor.name))
    for _, attribute in _casts(graph):
        attribute.i = TensorProto.FLOAT
    scopes, wide = list(graphs(graph)), {}
    inner = [value for scope in scopes[1:] for value in (*scope.input, *scope.output)]
    for value in inner + [value for scope in scopes for value in scope.value_info]:
        if value.type.tensor_type.elem_type in HALVES:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    names = Names(name for scope in scopes for n in scope.node for name in (n.name, *n.output))
    ends = [v for v in (*graph.input, *graph.output) if v.type.tensor_type.elem_type in HALVES]
    wide = {value.name: names.fresh(f"{value.name}/float32") for value in ends}
    for node in (node for scope in scopes for node in scope.node):
        node.input[:] = [wide.get(name, name) for name in node.input]
        node.output[:] = [wide.get(name, name) for name in node.output]
    inputs = {value.name for value in graph.input}
    for name, kind in {v.name: v.type.tensor_type.elem_type for v in ends}.items():
        pair, to = ((name, wide[name]), 1) if name in inputs else ((wide[name], name), kind)
        graph.node.append(helper.make_node("Cast", pair[:1], pair[1:], names.fresh("Cast"), to=to))
