"""The operators that onnxruntime's optimizer leaves in published files, as plain ONNX."""

from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from rknn_legalize.formats import attention
from rknn_legalize.formats.calls import Call
from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.graph import Tensor
from rknn_legalize.ir.operators import MICROSOFT, schema_of

Results = list[Tensor] | None
_PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}


def rms_normalized(b: Builder, x: Tensor, axis: int, epsilon: float) -> Tensor:
    mean = b.ReduceMean(b.Pow(x, 2.0), list(range(axis % x.rank, x.rank)))
    return b.Div(x, b.Sqrt(b.Add(mean, epsilon)))


def _plus(b: Builder, x: Tensor, other: Tensor | None) -> Tensor:
    return b.Add(x, other) if other else x


def _fused_conv(b: Builder, call: Call) -> Results:
    activation, values = call.attrs.pop("activation", ""), call.attrs.pop("activation_params", [])
    y = _plus(b, b.Conv(*call.inputs[:3], **call.attrs), call.input(3))
    if activation == "Clip":
        return [b.Clip(y, *values)]
    attrs = dict(zip(_PARAMETERS.get(activation, ()), values, strict=False))
    return [b.op(activation, y, **attrs) if activation else y]


def _fused_gemm(b: Builder, call: Call) -> Results:
    activation = call.attrs.pop("activation")
    if not (schema := schema_of(activation)):
        return None
    own = {key: value for key, value in call.attrs.items() if not key.startswith("activation_")}
    given = {key.removeprefix("activation_"): call.attrs[key] for key in call.attrs.keys() - own}
    attrs = {key: value for key, value in given.items() if key in schema.attributes}
    return [b.op(activation, b.Gemm(*call.inputs, **own), **attrs)]


def _fused_matmul(b: Builder, call: Call) -> Results:
    operands = []
    for side, x in zip("AB", call.inputs, strict=True):
        perm = list(range(x.rank))
        if call.attrs.get(f"transBatch{side}"):
            perm = [*perm[1:-1], 0, perm[-1]]
        if call.attrs.get(f"trans{side}"):
            perm[-2:] = perm[-2:][::-1]
        operands.append(b.transpose(x, *perm))
    y, alpha = b.MatMul(*operands), call.attrs.get("alpha", 1.0)
    return [y if alpha == 1 else b.Mul(y, alpha)]


def _gelu(b: Builder, call: Call) -> Results:
    x = _plus(b, call.x, call.input(1))
    return [b.Gelu(x, approximate="tanh" if call.op == "FastGelu" else "none")]


def _quick_gelu(b: Builder, call: Call) -> Results:
    x, alpha = call.x, call.attrs.get("alpha", 1.702)  # the operator's default
    return [b.Swish(x) if alpha == 1 else b.Mul(x, b.Sigmoid(b.Mul(x, alpha)))]


def _skip_norm(b: Builder, call: Call) -> Results:
    """Its second and third results, the mean and deviation, are for training alone."""
    simplified, epsilon = "Simplified" in call.op, call.attrs.get("epsilon", 1e-12)
    total = b.Add(_plus(b, call.x, call.input(3 if simplified else 4)), call.inputs[1])
    if simplified:
        y = b.Mul(rms_normalized(b, total, -1, epsilon), call.inputs[2])
    else:
        y = b.LayerNormalization(total, call.inputs[2], call.input(3), epsilon=epsilon)
    return [y, Tensor.omitted(), Tensor.omitted(), total]


def _widened(b: Builder, ids: Tensor) -> Tensor:
    """The optimizer casts ids to int32 only because its own operator needs that."""
    cast = ids.made_by("Cast")
    return cast.x if cast and cast.x.dtype == np.int64 else ids


def _embed_norm(b: Builder, call: Call) -> Results:
    ids, segments, words, places, kinds, gain, bias, mask, positions = map(call.input, range(9))
    positions = _widened(b, positions) if positions else np.arange(ids.shape[1])
    total = b.Add(b.Gather(words, _widened(b, ids)), b.Gather(places, positions))
    total = _plus(b, total, segments and b.Gather(kinds, _widened(b, segments)))
    y = b.LayerNormalization(total, gain, bias, epsilon=call.attrs.get("epsilon", 1e-12))
    lengths = Tensor.constant(np.zeros(ids.shape[0], np.int32))
    if mask:
        count = b.ReduceSum(b.Cast(_widened(b, mask), to=TensorProto.FLOAT), [1], keepdims=0)
        lengths = b.Cast(count, to=TensorProto.INT32)
    return [y, lengths, total]


def _rotary(b: Builder, call: Call) -> Results:
    """Pairs of channels turn by the angle of their token's position."""
    x, positions, cosines, sines = call.inputs
    if call.attrs.get("scale", 1) != 1 or call.attrs.get("is_packed_batching"):
        return None
    half, interleaved = cosines.shape[1], call.attrs.get("interleaved")
    tokens = x.shape[1 if x.rank == 3 else 2]
    if positions.rank < 2:  # the first position alone
        positions = b.Add(b.reshape(positions, 1, 1), np.arange(tokens)[None])
    heads = call.attrs.get("num_heads") or x.shape[-1] // (2 * half)
    view = x if x.rank == 4 else b.reshape(x, *x.shape[:2], heads, -1)
    index = np.arange(2 * half)
    angle = index // 2 if interleaved else index % half
    partner = index ^ 1 if interleaved else (index + half) % (2 * half)
    sign = np.where(partner > index, -1.0, 1.0)
    shape = (-1, 1, tokens, 2 * half) if x.rank == 4 else (-1, tokens, 1, 2 * half)
    cos = b.reshape(b.Gather(b.Gather(cosines, angle, axis=1), positions), *shape)
    sin = b.reshape(b.Gather(b.Mul(b.Gather(sines, angle, axis=1), sign), positions), *shape)
    turning = b.slice(view, 3, 0, 2 * half)
    parts = [b.Add(b.Mul(turning, cos), b.Mul(b.Gather(turning, partner, axis=3), sin))]
    parts += [b.slice(view, 3, 2 * half, view.shape[3])] if view.shape[3] > 2 * half else []
    return [b.reshape(b.concat(parts, 3), *x.shape)]


def _quantize(b: Builder, call: Call) -> Results:
    types = {tensor.dtype.name for tensor in call.inputs if not tensor.absent}
    return None if types & {"int16", "uint16"} else [b.op(call.op, *call.inputs, **call.attrs)]


_CONVERTERS: dict[str, Callable[[Builder, Call], Results]] = {
    "Attention": attention.projected,
    "EmbedLayerNormalization": _embed_norm,
    "FusedConv": _fused_conv,
    "FusedGemm": _fused_gemm,
    "FusedMatMul": _fused_matmul,
    "MultiHeadAttention": attention.multi_head,
    "QuickGelu": _quick_gelu,
    "RotaryEmbedding": _rotary,
    **dict.fromkeys(("Gelu", "BiasGelu", "FastGelu"), _gelu),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _quantize),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_norm),
}


def unfused(b: Builder, domain: str, call: Call) -> Results:
    """None if the operator has no plain form."""
    convert = _CONVERTERS.get(call.op) if domain == MICROSOFT and call.static else None
    results = convert(b, call) if convert else None
    return results and results[: call.count]
