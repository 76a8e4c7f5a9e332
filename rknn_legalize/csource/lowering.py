"""Writes an operator that has no C kernel in terms of those that have."""

import contextlib

from rknn_legalize.csource import text
from rknn_legalize.csource.kernels import KERNELS, Kernel
from rknn_legalize.csource.pointwise import expression_of, pointwise
from rknn_legalize.csource.rows import ROW_KERNELS, varies
from rknn_legalize.ir.builder import Builder, Declined
from rknn_legalize.ir.copying import Copy
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.ir.graph import Graph, Node, Tensor
from rknn_legalize.passes import (
    activations,
    arithmetic,
    deconvolutions,
    indexing,
    linear,
    recurrent,
    reductions,
    sampling,
    scattering,
    spectra,
)
from rknn_legalize.rewrite.rules import Results
from rknn_legalize.targets import Target
from rknn_legalize.targets.chips import EXAMPLE

# These are algebra alone, and serve the host as well as a chip.
_RULES = (
    activations.spell_activation,
    arithmetic.pair_operands,
    deconvolutions.insert_zeros,
    indexing.depth_to_space_as_shuffle,
    indexing.resize_as_matrices,
    indexing.space_to_depth_as_slices,
    linear.einsum_as_matmul,
    recurrent.unroll_recurrence,
    reductions.reduce_by_definition,
    sampling.sample_by_tents,
    scattering.gather_by_axes,
    scattering.scatter_as_concat,
    spectra.dft_as_matmul,
    spectra.stft_as_conv,
)
ROUNDS = 4  # a definition may use operators that are defined in turn


def kernel_for(node: Node) -> Kernel | None:
    given = [tensor for tensor in (*node.inputs, *node.outputs) if not tensor.absent]
    if not node.static or any(t.dtype not in text.TYPES for t in given):
        return None
    if expression_of(node):
        return pointwise
    if node.kind in ROW_KERNELS and varies(node):
        return ROW_KERNELS[node.kind]
    has_parameters = node.kind in ("Slice", "Pad", "CumSum") or node.kind.startswith("Reduce")
    if has_parameters and any(t.data is None for t in node.inputs[1:] if not t.absent):
        return None
    is_unusual = node.attrs.get("batch_dims") or node.attrs.get("reduction", "none") != "none"
    return (
        None
        if is_unusual or (node.kind == "MaxPool" and node.outputs[1:])
        else KERNELS.get(node.kind)
    )


def _standardized(b: Builder, x: Tensor, axes: list[int], epsilon: float) -> Tensor:
    centred = b.Sub(x, b.ReduceMean(x, axes))
    variance = b.ReduceMean(b.Mul(centred, centred), axes)
    return b.Mul(centred, b.Pow(b.Add(variance, epsilon), -0.5))


def _by_definition(node: Node, b: Builder) -> Tensor | None:
    x, attrs, plane = node.x, node.attrs, list(range(2, node.x.rank))

    def by_channel(values: Tensor) -> Tensor:
        return b.reshape(values, -1, *[1] * len(plane))

    match node.kind:
        case "Softmax":
            powers = b.Exp(b.Sub(x, b.ReduceMax(x, [attrs["axis"]])))
            return b.Mul(powers, b.Reciprocal(b.ReduceSum(powers, [attrs["axis"]])))
        case "LogSoftmax":
            centred = b.Sub(x, b.ReduceMax(x, [attrs["axis"]]))
            return b.Sub(centred, b.Log(b.ReduceSum(b.Exp(centred), [attrs["axis"]])))
        case "GlobalAveragePool":
            return b.ReduceMean(x, plane)
        case "GlobalMaxPool":
            return b.ReduceMax(x, plane)
        case "Gemm":
            left = b.transpose(x, 1, 0) if attrs["transA"] else x
            right = b.transpose(node.inputs[1], 1, 0) if attrs["transB"] else node.inputs[1]
            y = b.Mul(b.MatMul(left, right), attrs["alpha"])
            return b.Add(y, b.Mul(bias, attrs["beta"])) if (bias := node.input(2)) else y
        case "LayerNormalization" if not node.outputs[1:]:
            axes = list(range(attrs["axis"] % x.rank, x.rank))
            y = b.Mul(_standardized(b, x, axes, attrs["epsilon"]), node.inputs[1])
            return b.Add(y, bias) if (bias := node.input(2)) else y
        case "InstanceNormalization":
            gain, bias = map(by_channel, node.inputs[1:])
            return b.Add(b.Mul(_standardized(b, x, plane, attrs["epsilon"]), gain), bias)
        case "BatchNormalization" if not node.outputs[1:]:
            gain, bias, mean, variance = map(by_channel, node.inputs[1:])
            factor = b.Div(gain, b.Sqrt(b.Add(variance, attrs["epsilon"])))
            return b.Add(b.Mul(b.Sub(x, mean), factor), bias)
        case "LpNormalization":
            length = b.op(f"ReduceL{attrs['p']}", x, [attrs["axis"]])
            return b.Where(b.Equal(length, 0.0), 0.0, b.Div(x, length))
    return None


def _defined(node: Node, b: Builder) -> list[Tensor]:
    results: Results = _by_definition(node, b)
    for rule in _RULES:
        if results is None and node.kind in rule.ops:
            with contextlib.suppress(Declined):
                results = rule.rewrite(node, Target.of(EXAMPLE), b, *rule.ways[0])
    return [results] if isinstance(results, Tensor) else list(results or ())


def lowered(graph: Graph, evaluate: Evaluate) -> Graph:
    """What cannot be written otherwise stays."""

    def change(node: Node) -> list[Tensor] | None:
        if kernel_for(node) or not node.static or not node.inputs:
            return None
        results = copy.same(node)
        twin = results[0].producer
        return (twin and _defined(twin, copy.b)) or results

    for _ in range(ROUNDS):
        if not all(kernel_for(node) for node in graph.nodes() if node.static):
            copy = Copy(graph, evaluate)
            graph = copy.finish(change)
    return graph
