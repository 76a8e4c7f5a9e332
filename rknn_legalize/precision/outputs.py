"""A scale and an offset for each channel of an output, which the host then undoes."""

import numpy as np

from rknn_legalize.formats.protos import Names
from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.copying import Copy
from rknn_legalize.ir.graph import FLOAT, Graph, Node, Tensor
from rknn_legalize.partition.parts import Parts
from rknn_legalize.passes.blocks.patterns import with_constant
from rknn_legalize.precision.bench import Bench, overall
from rknn_legalize.precision.channels import channel_axes
from rknn_legalize.precision.equalizing import scaled_weights

# A channel keeps this much room beyond what the samples show, unless it is among the widest.
ROOM = 2
LEAST_GAIN = 4  # two bits, for the channel that gains most; the host pays for every value


def channel_axis_of_output(output: Tensor) -> int | None:
    """If a layer with weights gives it, whose weights and bias can then take the change."""
    bias = output.only_from("Add")
    pair = with_constant(bias) if bias else None
    layer = (pair[0] if pair else output).only_from("Conv", "ConvTranspose", "MatMul", "Gemm")
    axes = channel_axes(layer) if layer and output.dtype == FLOAT else None
    return axes[1] if axes else None


def _changes(graph: Graph, bench: Bench) -> dict[Tensor, tuple[np.ndarray, np.ndarray]]:
    """The offset and the scale of each channel, for the outputs that gain by them."""
    axes = {
        tensor: [axis]
        for tensor in graph.outputs
        if (axis := channel_axis_of_output(tensor)) is not None
    }
    found = {}
    for tensor, (low, high) in overall(bench.ranges(graph, axes)).items() if axes else ():
        spans, whole = high - low, max(high.max(), 0) - min(low.min(), 0)
        if np.isfinite(whole) and spans.max() > 0:
            scales = np.where(spans > 0, np.minimum(ROOM * spans / spans.max(), 1), 1)
            if whole > LEAST_GAIN * spans.max() * scales.min():
                found[tensor] = (low + high) / 2, scales
    return found


def _with_channels_changed(
    copy: Copy, node: Node, offsets: np.ndarray, scales: np.ndarray
) -> Tensor:
    b = copy.b
    if pair := node.kind == "Add" and with_constant(node):
        layer = pair[0].producer
        assert layer
        bare = _with_channels_changed(copy, layer, np.zeros_like(offsets), scales)
        return b.Add(bare, (pair[1].array - offsets) / scales)
    weight, divisors = node.inputs[1].array, scales.ravel()
    if node.kind == "MatMul":
        product = b.MatMul(copy[node.x], weight / divisors)
        return b.Add(product, -offsets.ravel() / divisors) if offsets.any() else product
    bias = (node.inputs[2].array if node.input(2) else 0) * node.attrs.get("beta", 1)
    operands = scaled_weights(node, np.ones(1), divisors)[0], (bias - offsets.ravel()) / divisors
    attrs = node.attrs | ({"beta": 1.0} if node.kind == "Gemm" else {})
    return b.op(node.op, copy[node.x], *(each.astype(FLOAT) for each in operands), **attrs)


def with_outputs_scaled(parts: Parts, bench: Bench) -> Parts:
    """x W + b = s (x W / s + (b - c) / s) + c"""
    graph, evaluate = parts.main, bench.runtime.evaluate
    if not (changes := _changes(graph, bench)):
        return parts
    copy, b = Copy(graph, evaluate), Builder(evaluate, "port")
    copy.altered = set(changes)
    main = copy.finish(
        lambda node: (
            [_with_channels_changed(copy, node, *changes[node.y])] if node.y in changes else None
        )
    )
    names = Names([*parts.taken_names, *(t.name for t in main.inputs), *main.output_names])
    received, restored = [], {}
    for index, (name, tensor) in enumerate(zip(graph.output_names, graph.outputs, strict=True)):
        if tensor in changes:
            offsets, scales = changes[tensor]
            received.append(port := tensor.twin())
            port.name = main.output_names[index] = names.fresh(f"{name}/centred")
            restored[name] = b.Add(b.Mul(port, scales), offsets)
    return parts.around(None, main, Graph(received, list(restored.values()), restored), evaluate)
