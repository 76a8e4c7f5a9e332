"""A second opinion on equality, which shares no code with the product's verifier."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from sketches.sketch import evaluate, feeds_for

TOLERANCE = 1e-3  # of an output's peak
NUDGES = 6
ROUNDING = """Conv ConvTranspose MatMul Gemm Resize Sigmoid Tanh Softplus Elu Selu Celu Mish Gelu
    LayerNormalization InstanceNormalization BatchNormalization LpNormalization GlobalAveragePool
    Softmax ReduceMean ReduceL2 Exp Erf LSTM GRU RNN""".split()


def hard_feeds(model, seed):
    """Signed, negative, zeros, 0 to 255, int16 scale, ties, and ones with a padded end."""
    random, plain = np.random.default_rng(seed), feeds_for(model, seed)
    kinds = {
        "signed": lambda a: a,
        "negative": lambda a: -np.abs(a),
        "zeros": np.zeros_like,
        "bytes": lambda a: random.integers(0, 256, a.shape),
        "int16": lambda a: random.integers(-32768, 32768, a.shape),
        "ties": np.round,
        "padded": lambda a: (np.arange(a.size) < 0.6 * a.size).reshape(a.shape),
    }
    for kind, make in kinds.items():
        yield (
            kind,
            {
                n: np.asarray(make(a)).astype(a.dtype) if a.dtype.kind == "f" else a
                for n, a in plain.items()
            },
        )


def _nudged(model, seed):
    """With each layer's result off in its last places, except for counts and copies."""
    copy = onnx.shape_inference.infer_shapes(model)
    graph, random = copy.graph, np.random.default_rng(seed)
    types = {v.name: v.type.tensor_type for v in (*graph.value_info, *graph.output)}
    for node in list(graph.node):
        name = node.output[0]
        if node.op_type in ROUNDING and name in types and types[name].elem_type == 1:
            if not _counts(node, graph):
                shape = [dim.dim_value or 1 for dim in types[name].shape.dim]
                noise = random.uniform(-1, 1, shape).astype("f")
                node.output[0] = f"{name}#clean"
                _add_noise(graph, name, noise)
    return copy


def _counts(node, graph):
    weights = [numpy_helper.to_array(t) for t in graph.initializer if t.name in node.input[1:2]]
    return node.op_type == "Conv" and bool(weights) and (weights[0] == 1).all()


def _add_noise(graph, name, noise):
    """Some in proportion, and some not: near 0, a sum or a Sigmoid is still off by 1e-7."""
    for label, values in (("factor", 1 + noise * 4e-6), ("offset", noise * 2e-7)):
        graph.initializer.append(numpy_helper.from_array(np.float32(values), f"{name}#{label}"))
    scaled = helper.make_node("Mul", [f"{name}#clean", f"{name}#factor"], [f"{name}#scaled"])
    graph.node.extend(
        [scaled, helper.make_node("Add", [f"{name}#scaled", f"{name}#offset"], [name])]
    )


def _error(want, got):
    return np.abs(want.astype(float) - got.astype(float)).max(initial=0)


def wrong_outputs(original, result, seed):
    """Those that differ on a kind of input on which the original is finite and well-conditioned."""
    wrong = []
    for kind, feeds in hard_feeds(original, seed):
        wanted = evaluate(original, feeds)
        if not all(np.isfinite(want).all() for want in wanted):
            continue
        for index, (want, got) in enumerate(zip(wanted, evaluate(result, feeds), strict=True)):
            error = _error(want, got)
            if not error <= TOLERANCE * np.abs(want.astype(float)).max(initial=0):
                sways = (
                    _error(want, evaluate(_nudged(original, n), feeds)[index])
                    for n in range(NUDGES)
                )
                if not any(not sway < error / 10 for sway in sways) or np.isnan(error):
                    wrong.append((kind, original.graph.output[index].name, error))
    return wrong
