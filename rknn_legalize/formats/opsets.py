"""Restates one node of any opset at opset 19."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from rknn_legalize.formats import attention, sequences
from rknn_legalize.formats.calls import Call, inexpressible, static_input
from rknn_legalize.formats.contrib import rms_normalized
from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.graph import OPSET, Tensor
from rknn_legalize.ir.integers import ceil_div
from rknn_legalize.ir.operators import RESHAPES, defaults_of, schema_of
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


Converter = Callable[
    [Builder, Call], Tensor | list[Tensor] | None
]  # None: it changed or left the call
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
        return [result] if isinstance(result, Tensor) else result[: call.count]
    if not (schema := schema_of(call.op)):
        return None
    for name in call.attrs.keys() - schema.attributes.keys():
        if call.attrs.pop(name) != own_defaults.get(name):
            raise inexpressible(b, call, f" with this {name}")
    # An older runtime may take a mode that it does not know for its default.
    own = schema_of(call.op, call.opset) if call.opset > OPSET else None
    for name, mode in call.attrs.items():
        if own and isinstance(mode, str) and name in own.attributes:
            then, now = (each.attributes[name].description for each in (schema, own))
            if mode in now and mode not in then:
                raise inexpressible(b, call, f' with the {name} "{mode}"')
    return b.add(call.op, call.inputs, call.attrs, call.count)


def _counted_from(tensor: Tensor) -> tuple[Tensor, int]:
    """As another tensor of one number, plus a constant."""
    added = 0
    while node := (tensor := tensor.behind(*RESHAPES, "Cast")).made_by("Add"):
        computed, constant = node.inputs if node.x.data is None else node.inputs[::-1]
        if constant.scalar is None:
            break
        tensor, added = computed, added + int(constant.scalar)
    return tensor, added


@converts("Slice")
def _slice_at_offset(b: Builder, call: Call) -> Tensor | None:
    """x[i : i + n] = x[i + (0 .. n - 1)], whose shape is known, where that lies within x"""
    x, start, stop = call.inputs[:3]
    if not isinstance(start, Tensor) or start.data is not None or start.shape != (1,):
        return None
    given = {n: each for n, each in enumerate(call.inputs[3:]) if not each.absent}
    axis, step = (given[n].scalar if n in given else usual for n, usual in enumerate((0, 1)))
    (first, low), (second, high) = _counted_from(start), _counted_from(stop)
    if not x.static or axis is None or step != 1 or first is not second or high <= low:
        return None
    places = b.Add(start, np.arange(high - low, dtype=start.dtype)) if high - low > 1 else start
    return b.Gather(x, places, axis=int(axis))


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
    if call.input(1) is None:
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
    if (x := static_input(b, call)).shape[axis] == math.prod(x.shape[axis:]):
        return None
    return b.reshape(b.op(call.op, b.reshape(x, *x.shape[:axis], -1), axis=-1), *x.shape)


@converts("Upsample", "Resize")
def _resize(b: Builder, call: Call) -> None:
    if call.op == "Upsample" or call.opset < 11:
        scales: Any = np.array(call.attrs.pop("scales"), "f") if call.opset < 9 else call.inputs[1]
        shrinks = call.opset == 10 and scales.data is not None and (scales.data < 1).any()
        x, call.attrs["mode"] = call.x, call.attrs["mode"].replace("bilinear", "linear")
        call.attrs["coordinate_transformation_mode"] = "asymmetric"
        if shrinks and call.attrs["mode"] == "nearest" and (scales.data > 1).any():
            # It rounds up on the axes that shrink, and down on those that grow.
            x = b.Resize(x, None, np.minimum(scales.data, 1), nearest_mode="ceil", **call.attrs)
            scales, shrinks = np.maximum(scales.data, 1), False
        call.op, call.inputs = "Resize", [x, None, scales]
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


@converts("Conv", "MaxPool", "AveragePool", "LpPool")
def _surplus_input(b: Builder, call: Call) -> Tensor | None:
    """Where SAME needs less than the input, onnxruntime skips some of the rest at the start."""
    mode, x = call.attrs["auto_pad"], call.x
    if not mode.startswith("SAME") or call.count > 1 or max(call.attrs.get("strides", [1])) < 3:
        return None
    layer = b.op(call.op, *call.inputs, **call.attrs).producer
    if not layer or not layer.static or (window := window_of(layer)).dilated:
        return layer.y if layer else None
    lag = (1 if mode == "SAME_LOWER" else 0) + (1 if call.op == "Conv" else 0)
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
        if static_input(b, call).rank != 4:
            raise inexpressible(b, call, " on a volume")
        call.attrs["mode"] = {"linear": "bilinear", "cubic": "bicubic"}.get(
            call.attrs["mode"], "nearest"
        )


@converts("DFT")
def _dft(b: Builder, call: Call) -> None:
    if call.opset >= 20:
        if (axis := call.input(2).scalar if call.input(2) else -2) is None:
            raise inexpressible(b, call, " with a variable axis")
        call.inputs, call.attrs["axis"] = call.inputs[:2], int(axis) % static_input(b, call).rank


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
    x, groups = static_input(b, call), call.attrs["num_groups"]
    grouped = b.reshape(x, x.shape[0], groups, -1)
    y = b.InstanceNormalization(
        grouped, np.ones(groups), np.zeros(groups), epsilon=call.attrs["epsilon"]
    )
    y = b.reshape(y, *x.shape)
    for op, factor in zip(("Mul", "Add"), call.inputs[1:], strict=True):
        factor = b.Gather(factor, np.arange(x.shape[1]) * factor.size // x.shape[1])
        y = b.op(op, y, b.reshape(factor, -1, *[1] * (x.rank - 2)))
    return y


@converts("RMSNormalization", "SimplifiedLayerNormalization")
def _rms_norm(b: Builder, call: Call) -> Tensor:
    axis, epsilon = call.attrs.get("axis", -1), call.attrs.get("epsilon", 1e-5)
    return b.Mul(rms_normalized(b, static_input(b, call), axis, epsilon), call.inputs[1])


@converts("Attention")
def _attention(b: Builder, call: Call) -> list[Tensor] | None:
    return attention.standard(b, call)


@converts("STFT")
def _stft(b: Builder, call: Call) -> None:
    """torch leaves out the last axis of a real signal, and onnxruntime takes that."""
    if call.x.static and call.x.rank == 2:
        call.inputs[0] = b.reshape(call.x, *call.x.shape, 1)


@converts("AffineGrid")
def _affine_grid(b: Builder, call: Call) -> Tensor:
    """grid = [x y 1] theta', over coordinates from -1 to 1"""
    theta, size = static_input(b, call), call.inputs[1].data
    if size is None:
        raise inexpressible(b, call, " of a variable size")
    extents = size[2:].tolist()
    edges = [1 if call.attrs["align_corners"] else 1 - 1 / extent for extent in extents]
    axes = (np.linspace(-edge, edge, extent) for edge, extent in zip(edges, extents, strict=True))
    points = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(extents)])
    grid = b.MatMul(theta, points.reshape(len(points), -1))
    return b.reshape(b.transpose(grid, 0, 2, 1), theta.shape[0], *extents, -1)


@converts("SequenceAt", "SequenceLength", "ConcatFromSequence")
def _from_sequence(b: Builder, call: Call) -> Tensor | None:
    """torch writes `split`, `unbind` and `stack` through a sequence."""
    if (items := sequences.items_of(b, call.x)) is None:
        return None
    if call.op == "SequenceLength":
        return Tensor.constant(np.array(len(items), np.int64))
    if call.op == "SequenceAt":
        return None if (index := call.inputs[1].scalar) is None else items[int(index)]
    axis = call.attrs["axis"]
    return b.concat([b.Unsqueeze(t, [axis]) if call.attrs["new_axis"] else t for t in items], axis)
