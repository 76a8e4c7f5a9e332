"""The original model, in a form that onnxruntime runs correctly."""

from collections.abc import Mapping, Sequence

import onnx
from onnx import helper

from rknn_legalize.formats.files import Source
from rknn_legalize.formats.protos import assign, given_names, graphs, needed_nodes
from rknn_legalize.formats.tidy import opset_of
from rknn_legalize.ir.integers import ceil_div
from rknn_legalize.ir.operators import schema_of
from rknn_legalize.ir.window import Axis, Window, window_attributes
from rknn_legalize.verify.padding import pad_input

SETTLED_OPSET = 21


def reference_of(original: Source, windows: Mapping[str, Window], notes: list[str]) -> Source:
    source = original.copy()
    model, graph = source.model, source.model.graph
    assign(graph.node, needed_nodes(graph, [*given_names(graph), *source.weights]))
    model.ir_version = min(max(model.ir_version, 4), 10)
    graph.ClearField("value_info")  # stale shapes would be believed
    for value in graph.output:
        value.ClearField("type")
    # onnxruntime lags behind the newest opset, and most nodes need nothing that is new in it.
    opset = opset_of(model)
    nodes = [
        n
        for scope in graphs(graph)
        for n in scope.node
        if not n.domain and schema_of(n.op_type, opset)
    ]
    needed = max(
        (schema_of(n.op_type, opset).since_version for n in nodes if _is_new(n)), default=0
    )
    for entry in model.opset_import:
        entry.version = entry.version if entry.domain else min(opset, max(needed, SETTLED_OPSET))
    for scope in list(graphs(graph)):
        nodes = []
        for node in scope.node:
            nodes += (
                _restated(node, windows[node.name], opset, notes)
                if node.name in windows
                else [node]
            )
        if len(nodes) != len(scope.node):
            assign(scope.node, nodes)
    return source


def _restated(
    node: onnx.NodeProto, window: Window, opset: int, notes: list[str]
) -> list[onnx.NodeProto]:
    mode = next((a.s for a in node.attribute if a.name == "auto_pad"), b"")
    attrs, axes, subject = (
        window_attributes(window.axes),
        window.axes,
        f'{node.op_type} "{node.name}"',
    )
    transposed = node.op_type == "ConvTranspose"
    shape: Sequence[int] = next((a.ints for a in node.attribute if a.name == "output_shape"), [])
    dilation = max(next((a.ints for a in node.attribute if a.name == "dilations"), None) or [1])
    if transposed and mode.startswith(b"SAME") and not shape:
        if any(axis.out != axis.size * axis.stride for axis in axes):
            notes.append(f"The output size of {subject} is ambiguous; onnxruntime's is used.")
    overlong = transposed and any(axis.extra >= axis.stride for axis in axes)
    unresolved = mode.startswith(b"SAME") and dilation > 1 and not transposed
    counted = any(a.name == "count_include_pad" and a.i for a in node.attribute)
    # Older releases miscount padding under dilation, and count what ceil_mode adds.
    miscounted = counted and (window.dilated or any(axis.extra for axis in axes))
    # Below opset 22, onnx infers a last window that starts past the input, which is never run.
    ceiled = any(a.name == "ceil_mode" and a.i for a in node.attribute)
    misinferred = ceiled and not (miscounted or window.dilated) and any(map(_drops_a_window, axes))
    if not (overlong or unresolved or miscounted or misinferred or len(shape) > len(axes)):
        return [node]
    notes.append(f"onnxruntime may get {subject} wrong as written; it ran with explicit padding.")
    padding, rank = [], len(axes)
    if overlong:
        # Zeros after the input lengthen the output by whole strides, and pads trim the rest.
        added = [ceil_div(axis.extra, axis.stride) for axis in axes]
        trimmed = [a.after + n * a.stride - a.extra for a, n in zip(axes, added, strict=True)]
        attrs["pads"][rank:] = trimmed
        del attrs["output_padding"]
        padding = pad_input(node, [0] * rank, added, opset)
    if misinferred:
        attrs["pads"][rank:] = [axis.after + axis.extra for axis in axes]
        attrs["ceil_mode"] = 0
    if miscounted:
        padding = pad_input(node, attrs["pads"][:rank], attrs["pads"][rank:], opset)
        attrs |= {"pads": [0] * 2 * rank, "count_include_pad": 0}
    replaced = {*attrs, "auto_pad", "output_shape", "output_padding"}
    if not window.dilated:
        del attrs["dilations"]  # an older pool does not have the attribute
    kept = [attribute for attribute in node.attribute if attribute.name not in replaced]
    assign(node.attribute, kept + [helper.make_attribute(*item) for item in attrs.items()])
    return [*padding, node]


def _drops_a_window(axis: Axis) -> bool:
    return bool((axis.size + axis.before + axis.after + axis.extra - axis.span) % axis.stride)


def _is_new(node: onnx.NodeProto) -> bool:
    schema = schema_of(node.op_type, SETTLED_OPSET)
    if not schema or len(node.input) > schema.max_input:
        return True
    return any(attribute.name not in schema.attributes for attribute in node.attribute)
