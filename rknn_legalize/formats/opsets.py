"""Restates one node of any opset at opset 19."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from rknn_legalize.errors import ModelError
from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.graph import OPSET, Tensor
from rknn_legalize.ir.integers import ceil_div
from rknn_legalize.ir.operators import defaults_of, schema_of
from rknn_legalize.ir.window import window_attributes, window_of

# Attributes that became inputs: the opset at which they did, and their order.
_MOVED: dict[str, tuple[int, tuple[str, ...]]] = {
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads", "value")),
    "Slice": (10, ("starts", "ends", "axes")),
    "TopK": (10, ("k",)),
    "Split": (13, ("split",)),
    "Squeeze": (13, ("axes",)),
    "Unsqueeze": (13, ("axes",)),
    "ReduceSum": (13, ("axes",)),
} | {
    f"Reduce{kind}": (18, ("axes",))
    for kind in "Mean Max Min Prod SumSquare L1 L2 LogSum LogSumExp".split()
}


@dataclass
class Call:
    op: str
    opset: int
    inputs: list[Any]
    attrs: dict[str, Any]
    count: int

    @property
    def x(self) -> Tensor:
        return self.inputs[0]

    def input(self, index: int) -> Any:
        return self.inputs[index] if self.inputs[index:] and not self.inputs[index].absent else None


Converter = Callable[[Builder, Call], Tensor | None]  # None: it changed the call, or left it
_CONVERTERS: dict[str, Converter] = {}


def converts(*ops: str) -> Callable[[Converter], Converter]:
    def register(function: Converter) -> Converter:
        _CONVERTERS.update(dict.fromkeys(ops, function))
        return function

    return register


def restate(b: Builder, call: Call) -> list[Tensor] | None:
    """None if opset 19 lacks the operator."""
    own_defaults = defaults_of(call.op, call.opset)
    call.attrs = own_defaults | call.attrs
    since, names = _MOVED.get(call.op, (0, ()))
    if call.opset < since:
        moved = [call.attrs.pop(name, None) for name in names]
        moved = [[value] for value in moved] if call.op == "TopK" else moved
        call.inputs += [None if value == [] else value for value in moved]
    if (convert := _CONVERTERS.get(call.op)) and (result := convert(b, call)):
        return [result]
    if not (schema := schema_of(call.op)):
        return None
    for name in call.attrs.keys() - schema.attributes.keys():
        if call.attrs.pop(name) != own_defaults.get(name):
            raise inexpressible(b, call, f" with this {name}")
    return b.add(call.op, call.inputs, call.attrs, call.count)


def inexpressible(b: Builder, call: Call, detail: str = "") -> ModelError:
    return ModelError(
        f'{call.op} "{b.origin}"{detail} has no form at opset {OPSET}, the newest that the '
        "toolkit reads: cut it off with --outputs, or export the model without it"
    )


def _static(b: Builder, call: Call) -> Tensor:
    if not call.x.static:
        raise inexpressible(b, call, " on a tensor of unknown shape")
    return call.x


@converts("Identity")
def _identity(b: Builder, call: Call) -> Tensor:
    return call.x


@converts("Dropout")
def _dropout(b: Builder, call: Call) -> Tensor | None:
    training = call.input(2) and call.input(2).scalar != 0
    if call.count == 1 and not training:
        return call.x
    call.attrs.pop("ratio", None)
    return None


@converts("Cast", "CastLike")
def _cast(b: Builder, call: Call) -> Tensor | None:
    if call.op == "CastLike":
        call.op, call.attrs["to"] = "Cast", call.inputs.pop().type_proto().tensor_type.elem_type
    return call.x if call.x.type_proto().tensor_type.elem_type == call.attrs["to"] else None


@converts("Split")
def _split(b: Builder, call: Call) -> None:
    if not call.inputs[1:] or call.inputs[1] is None or getattr(call.inputs[1], "absent", False):
        call.inputs, call.attrs["num_outputs"] = [call.x], call.count
        if call.x.static and -call.x.rank <= call.attrs["axis"] < call.x.rank:
            size = call.x.shape[call.attrs["axis"]]
            step = ceil_div(size, call.attrs.pop("num_outputs"))
            call.inputs.append([min(step, size - i * step) for i in range(call.count)])


@converts("Softmax", "LogSoftmax", "Hardmax")
def _flattening(b: Builder, call: Call) -> Tensor | None:
    """Before opset 13 these ran over everything from `axis` on."""
    if call.opset >= 13 or (axis := call.attrs["axis"]) == -1:
        return None
    if (x := _static(b, call)).shape[axis] == math.prod(x.shape[axis:]):
        return None
    return b.reshape(b.op(call.op, b.reshape(x, *x.shape[:axis], -1), axis=-1), *x.shape)


@converts("Upsample", "Resize")
def _resize(b: Builder, call: Call) -> None:
    if call.op == "Upsample" or call.opset < 11:
        scales: Any = np.array(call.attrs.pop("scales"), "f") if call.opset < 9 else call.inputs[1]
        shrinks = call.opset == 10 and scales.data is not None and (scales.data < 1).any()
        call.op, call.inputs = "Resize", [call.x, None, scales]
        call.attrs["mode"] = call.attrs["mode"].replace("bilinear", "linear")
        call.attrs["coordinate_transformation_mode"] = "asymmetric"
        call.attrs["nearest_mode"] = "ceil" if shrinks else "floor"
    empty = [isinstance(t, Tensor) and t.shape == (0,) for t in call.inputs]
    call.inputs = [None if gone else t for t, gone in zip(call.inputs, empty, strict=True)]


@converts("Pad")
def _pad(b: Builder, call: Call) -> None:
    if call.inputs[3:] and call.input(3):
        call.inputs[3] = b.Cast(call.inputs[3], to=TensorProto.INT64)


@converts("Range")
def _range(b: Builder, call: Call) -> None:
    """Exporters pass vectors of one element, which onnxruntime takes and inference does not."""
    call.inputs = [b.reshape(t) if t.static and t.size == 1 else t for t in call.inputs]


@converts("EyeLike")
def _eye_like(b: Builder, call: Call) -> None:
    if call.x.static:  # only its type matters, so the node folds
        call.inputs = [np.zeros(call.x.shape, call.x.dtype)]


@converts("Conv", "MaxPool", "AveragePool")
def _surplus_input(b: Builder, call: Call) -> Tensor | None:
    """Where SAME needs less than the input, onnxruntime skips some of the rest at the start."""
    mode, x = call.attrs["auto_pad"], call.x
    if not mode.startswith("SAME") or call.count > 1 or max(call.attrs.get("strides", [1])) < 3:
        return None
    layer = b.op(call.op, *call.inputs, **call.attrs).producer
    if not layer or not layer.static or (window := window_of(layer)).dilated:
        return layer.y if layer else None
    lag = (mode == "SAME_LOWER") + (call.op == "Conv")
    skips = [max((-axis.giving(axis.out).after - lag) // 2, 0) for axis in window.axes]
    if not any(skips):
        return layer.y
    x = b.pad(x, [(-skip, 0) for skip in skips])
    return b.copy(layer, x, auto_pad="NOTSET", **window_attributes(window.axes))[0]


@converts("Scatter")
def _scatter(b: Builder, call: Call) -> None:
    call.op = "ScatterElements"


@converts("RoiAlign")
def _roi_align(b: Builder, call: Call) -> None:
    call.attrs.setdefault("coordinate_transformation_mode", "output_half_pixel")


@converts("GridSample")
def _grid_sample(b: Builder, call: Call) -> None:
    if call.opset >= 20:
        if _static(b, call).rank != 4:
            raise inexpressible(b, call, " on a volume")
        call.attrs["mode"] = {"linear": "bilinear", "cubic": "bicubic"}.get(
            call.attrs["mode"], "nearest"
        )


@converts("DFT")
def _dft(b: Builder, call: Call) -> None:
    if call.opset >= 20:
        if (axis := call.input(2).scalar if call.input(2) else -2) is None:
            raise inexpressible(b, call, " with a variable axis")
        call.inputs, call.attrs["axis"] = call.inputs[:2], int(axis) % _static(b, call).rank


@converts("QuantizeLinear", "DequantizeLinear")
def _quantize(b: Builder, call: Call) -> None:
    kind = call.attrs.pop("output_dtype", 0)
    if kind and call.op == "QuantizeLinear" and not call.input(2):
        zero = np.zeros(call.inputs[1].shape, helper.tensor_dtype_to_np_dtype(kind))
        call.inputs[2:] = [zero]


@converts("ReduceMax", "ReduceMin")
def _reduce_booleans(b: Builder, call: Call) -> Tensor | None:
    if call.x.dtype != bool:
        return None
    counted = b.Cast(call.x, to=TensorProto.INT32)
    return b.Cast(b.op(call.op, counted, *call.inputs[1:], **call.attrs), to=TensorProto.BOOL)


@converts("Gelu")
def _gelu(b: Builder, call: Call) -> Tensor:
    return b.Gelu(call.x, approximate=call.attrs["approximate"])


@converts("Swish")
def _swish(b: Builder, call: Call) -> Tensor:
    alpha = call.attrs["alpha"]
    return b.Swish(call.x) if alpha == 1 else b.Mul(call.x, b.Sigmoid(b.Mul(call.x, alpha)))


@converts("GroupNormalization")
def _group_norm(b: Builder, call: Call) -> Tensor:
    """Scale and bias are per group at opset 18 and per channel later; their length tells."""
    x, groups = _static(b, call), call.attrs["num_groups"]
    grouped = b.reshape(x, x.shape[0], groups, -1)
    y = b.InstanceNormalization(
        grouped, np.ones(groups), np.zeros(groups), epsilon=call.attrs["epsilon"]
    )
    y = b.reshape(y, *x.shape)
    for op, factor in zip(("Mul", "Add"), call.inputs[1:], strict=True):
        factor = b.Gather(factor, np.arange(x.shape[1]) * factor.size // x.shape[1])
        y = b.op(op, y, b.reshape(factor, -1, *[1] * (x.rank - 2)))
    return y


@converts("RMSNormalization")
def _rms_norm(b: Builder, call: Call) -> Tensor:
    x = _static(b, call)
    mean = b.ReduceMean(b.Pow(x, 2.0), list(range(call.attrs["axis"] % x.rank, x.rank)))
    return b.Mul(b.Div(x, b.Sqrt(b.Add(mean, call.attrs["epsilon"]))), call.inputs[1])


@converts("Attention")
def _attention(b: Builder, call: Call) -> Tensor | None:
    """The everyday form, as the toolkit knows it. The rest goes by the operator's definition."""
    attrs, (q, k, v), mask = call.attrs, call.inputs[:3], call.input(3)
    known = {"scale", "is_causal", "q_num_heads", "kv_num_heads"}
    usual = all(
        k in known or v == defaults_of(call.op, call.opset).get(k) for k, v in attrs.items()
    )
    if call.count > 1 or call.inputs[4:] or not usual or not (q.static and k.static and v.static):
        return None
    if mask and (mask.dtype == bool or mask.shape[-1:] != k.shape[-2:-1]):
        return None
    if packed := q.rank == 3:
        heads = (attrs["q_num_heads"], attrs["kv_num_heads"], attrs["kv_num_heads"])
        q, k, v = (
            b.transpose(b.reshape(t, *t.shape[:2], count, -1), 0, 2, 1, 3)
            for t, count in zip((q, k, v), heads, strict=True)
        )
    if q.shape[1] != k.shape[1]:
        shared = np.arange(q.shape[1]) * k.shape[1] // q.shape[1]
        k, v = b.Gather(k, shared, axis=1), b.Gather(v, shared, axis=1)
    scale = attrs.get("scale", q.shape[3] ** -0.5)
    scores = b.MatMul(b.Mul(q, scale), b.transpose(k, 0, 1, 3, 2))
    if attrs["is_causal"]:
        scores = b.Add(scores, np.triu(np.full(scores.shape[2:], -np.inf), 1))
    y = b.MatMul(b.Softmax(b.Add(scores, mask) if mask else scores, axis=-1), v)
    return b.reshape(b.transpose(y, 0, 2, 1, 3), y.shape[0], y.shape[2], -1) if packed else y


@converts("SequenceAt")
def _sequence_at(b: Builder, call: Call) -> Tensor | None:
    """torch writes `split` and `unbind` through a sequence."""
    maker, index = call.x.producer, call.inputs[1].scalar
    if not maker or index is None:
        return None
    if maker.op == "SequenceConstruct":
        return maker.inputs[int(index)]
    sizes = maker.data(1)
    if maker.op != "SplitToSequence" or not maker.x.static or (maker.input(1) and sizes is None):
        return None
    axis = maker.attrs["axis"]
    if sizes is None or sizes.ndim == 0:
        edges = [*range(0, maker.x.shape[axis], int(sizes or 1)), maker.x.shape[axis]]
    else:
        edges = [0, *np.cumsum(sizes).tolist()]
    part = b.slice(maker.x, axis, edges[:-1][int(index)], edges[1:][int(index)])
    return part if sizes is not None or maker.attrs["keepdims"] else b.Squeeze(part, [axis])
