"""Attention operators, as the MatMuls and the Softmax that the toolkit knows."""

import numpy as np
from onnx import TensorProto, defs

from rknn_legalize.formats.calls import Call
from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.graph import Tensor

LOWEST = float(np.finfo("f").min)
_STANDARD = {
    "scale",
    "is_causal",
    "q_num_heads",
    "kv_num_heads",
    "softcap",
    "qk_matmul_output_mode",
}


def _masks_first() -> bool:
    """Older releases of onnx add the mask before the softcap, and only the description tells."""
    text = defs.get_schema("Attention").attributes["qk_matmul_output_mode"].description
    return text.index("mask") < text.index("softcap")


def _heads(b: Builder, x: Tensor, count: int) -> Tensor:
    """[batch, heads, tokens, depth]"""
    return x if x.rank == 4 else b.transpose(b.reshape(x, *x.shape[:2], count, -1), 0, 2, 1, 3)


def _tokens(b: Builder, y: Tensor) -> Tensor:
    return b.reshape(b.transpose(y, 0, 2, 1, 3), y.shape[0], y.shape[2], -1)


def _scores(b: Builder, q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    return b.MatMul(b.Mul(q, scale or q.shape[3] ** -0.5), b.transpose(k, 0, 1, 3, 2))


def _future(scores: Tensor, past: int, fill: float) -> np.ndarray:
    return np.triu(np.full(scores.shape[2:], fill), 1 + past)


def _weights(b: Builder, scores: Tensor, bias: Tensor) -> Tensor:
    """Softmax(scores + bias), but 0 in a row that is masked throughout, as in onnxruntime."""
    alive = b.Clip(b.Sub(b.ReduceMax(bias, [-1]), LOWEST), 0.0, 1.0)
    if alive.scalar == 1:
        return b.Softmax(b.Add(scores, bias), axis=-1)
    return b.Mul(b.Softmax(b.Add(scores, b.Clip(bias, LOWEST)), axis=-1), alive)


def standard(b: Builder, call: Call) -> list[Tensor] | None:
    """ONNX's Attention. None leaves a rare form to the operator's own definition."""
    attrs, (q, k, v), mask = call.attrs, call.inputs[:3], call.input(3)
    rare = any(
        value not in (-1, 0, TensorProto.FLOAT)
        for key, value in attrs.items()
        if key not in _STANDARD
    )
    if rare or call.input(6) or not call.static or q.dtype != "f":
        return None
    packed = q.rank == 3
    q = _heads(b, q, attrs.get("q_num_heads", 0))
    k, v = (_heads(b, each, attrs.get("kv_num_heads", 0)) for each in (k, v))
    past = call.inputs[4].shape[2] if call.input(4) else 0
    if call.input(4):
        k, v = b.concat([call.inputs[4], k], 2), b.concat([call.inputs[5], v], 2)
    if mask and mask.shape[-1:] != k.shape[2:3]:
        return None
    present = [k, v]
    if q.shape[1] != k.shape[1]:
        shared = np.arange(q.shape[1]) * k.shape[1] // q.shape[1]
        k, v = b.Gather(k, shared, axis=1), b.Gather(v, shared, axis=1)
    raw = _scores(b, q, k, attrs.get("scale"))
    bias = b.Where(mask, 0.0, -np.inf) if mask and mask.dtype == bool else mask
    if attrs["is_causal"]:
        future = Tensor.constant(_future(raw, past, -np.inf).astype("f"))
        bias = b.Add(bias, future) if bias else future
    cap, masks_first = attrs["softcap"], _masks_first()
    early = b.Add(raw, bias) if bias and masks_first else raw
    capped = b.Mul(b.Tanh(b.Div(early, cap)), cap) if cap else early
    late = b.Add(capped, bias) if bias and not masks_first else capped
    if bias and not (cap and masks_first):
        weights = _weights(b, capped if cap else raw, bias)
    else:
        weights = b.Softmax(capped, axis=-1)
    y = b.MatMul(weights, v)
    stages = [raw, early, capped, weights] if masks_first else [raw, capped, late, weights]
    return [_tokens(b, y) if packed else y, *present, stages[attrs["qk_matmul_output_mode"]]]


def _kept(b: Builder, mask: Tensor, keys: int) -> Tensor | None:
    """1 for the keys that count and 0 for padding, from onnxruntime's lengths or masks."""
    cast = mask.made_by("Cast")
    real = cast.x if cast and cast.x.dtype == "f" and cast.x.made_by("ReduceSum") else None
    real = real or b.Cast(mask, to=TensorProto.FLOAT)
    if mask.rank == 1:
        return b.Clip(b.Sub(b.reshape(real, -1, 1, 1, 1), np.arange(float(keys))), 0.0, 1.0)
    if mask.rank > 3 or mask.shape[-1] != keys:
        return None
    return b.reshape(b.Clip(real, 0.0, 1.0), mask.shape[0], 1, -1, keys)


def _attend(
    b: Builder, call: Call, qkv: list[Tensor], past: int, mask: Tensor | None, bias: Tensor | None
) -> Tensor | None:
    (q, k, v), attrs = qkv, call.attrs
    scores = _scores(b, q, k, attrs.get("scale"))
    scores = b.Add(scores, bias) if bias else scores
    if mask:
        if mask.shape[0] != q.shape[0] or not (kept := _kept(b, mask, k.shape[2])):
            return None
        fill = attrs.get("mask_filter_value", -10000.0)  # the operators' default
        scores = b.Add(scores, b.Mul(b.Sub(kept, 1.0), -fill))
    if attrs.get("unidirectional") and q.shape[2] > 1:
        scores = b.Add(scores, _future(scores, past, LOWEST))
    return _tokens(b, b.MatMul(b.Softmax(scores, axis=-1), v))


def projected(b: Builder, call: Call) -> list[Tensor] | None:
    """onnxruntime's Attention, which also holds the three projections."""
    attrs, weight, bias, past = call.attrs, call.inputs[1], call.input(2), call.input(4)
    if attrs.get("do_rotary") or attrs.get("past_present_share_buffer"):
        return None
    widths = attrs.get("qkv_hidden_sizes") or [weight.shape[1] // 3] * 3
    parts = [b.MatMul(call.x, block) for block in b.split(weight, 1, widths)]
    if bias:
        parts = [b.Add(*pair) for pair in zip(parts, b.split(bias, 0, widths), strict=True)]
    q, k, v = (_heads(b, part, attrs["num_heads"]) for part in parts)
    if past:
        earlier = [b.reshape(each, *past.shape[1:]) for each in b.split(past, 0, [1, 1])]
        k, v = b.concat([earlier[0], k], 2), b.concat([earlier[1], v], 2)
    y = _attend(b, call, [q, k, v], past.shape[3] if past else 0, call.input(3), call.input(5))
    if not y or call.count == 1:
        return y and [y]
    return [y, b.reshape(b.concat([k, v], 0), 2, *k.shape)]


def multi_head(b: Builder, call: Call) -> list[Tensor] | None:
    """onnxruntime's MultiHeadAttention, on separate queries, keys and values."""
    parts, bias = [call.input(index) for index in range(3)], call.input(3)
    if not all(parts) or call.count > 3 or any(map(call.input, (8, 9))):
        return None
    if bias and parts[1].rank == 3:
        shifts = b.split(bias, 0, [part.shape[-1] for part in parts])
        parts = [b.Add(*pair) for pair in zip(parts, shifts, strict=True)]
    elif bias:
        parts[0] = b.Add(parts[0], b.slice(bias, 0, 0, parts[0].shape[-1]))
    q, k, v = (_heads(b, part, call.attrs["num_heads"]) for part in parts)
    if past := call.input(6):
        k, v = b.concat([past, k], 2), b.concat([call.inputs[7], v], 2)
    y = _attend(b, call, [q, k, v], past.shape[2] if past else 0, call.input(4), call.input(5))
    return y and [y, k, v]
