"""The limits on Conv, ConvTranspose and pools."""

from collections.abc import Iterator

from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.integers import round_up
from rknn_legalize.ir.operators import RESHAPES
from rknn_legalize.ir.window import CONVOLUTIONS, Window, window_of
from rknn_legalize.targets import Target, chips, traps
from rknn_legalize.targets.violation import Violation, at_most


def limit_prefix(op: str, window: Window) -> str:
    plain = "depthwise" if window.depthwise else "conv"
    return {"Conv": plain, "ConvTranspose": "deconv"}.get(op, "pool")


def window_violations(node: Node, target: Target) -> Iterator[Violation]:
    if node.kind not in (*CONVOLUTIONS, "MaxPool", "AveragePool"):
        return
    window = window_of(node)
    mode, dilated = node.attrs["auto_pad"], any(axis.dilation > 1 for axis in window.axes)
    understood = (
        node.op == "Conv" and mode != "SAME_LOWER" and len(window.axes) == 2 and not dilated
    )
    if (mode != "NOTSET" and not understood) or "output_shape" in node.attrs:
        yield Violation("window.padding", "the pads are implied by auto_pad or output_shape")
    if any(axis.kernel == 1 < axis.dilation for axis in window.axes) and node.op != "Conv":
        yield Violation("window.padding", "it has a dilation on an axis whose kernel is 1")
    if node.op == "ConvTranspose":
        yield from _transposed(window, target)
    yield from geometry_violations(node.op, window, target)
    if node.op in CONVOLUTIONS:
        yield from _first_layer(node, window, target)
    planar_conv = node.op == "Conv" and len(window.axes) == 2
    if planar_conv and target.has_trap(traps.PADDED_ROWS) and traps.pads.has_padded_rows(node):
        yield Violation("conv.padded_rows", "a row of its output sees nothing but padding")
    if node.attrs.get("ceil_mode"):
        yield Violation("pool.ceil_mode", "it has ceil_mode")
    if node.attrs.get("count_include_pad") == 0 and window.padded:
        yield Violation("pool.counted_padding", "it leaves its padding out of the average")


def geometry_violations(op: str, window: Window, target: Target) -> Iterator[Violation]:
    kind = limit_prefix(op, window)
    names = ("depth", "height", "width")[-len(window.axes) :]
    axes = list(zip(names, window.axes, strict=False))
    for name, axis in axes:
        yield from at_most(target, f"{kind}.stride", f"stride {name}", axis.stride)
    for name, axis in axes:
        yield from at_most(target, f"{kind}.kernel", f"kernel {name}", axis.kernel)
        if axis.kernel > 1 or op == "Conv":
            yield from at_most(target, f"{kind}.dilation", f"dilation {name}", axis.dilation)
    if kind == "depthwise" and window.filters != window.channels:  # the compiler makes it dense
        for name, axis in axes:
            yield from at_most(target, "conv.dilation", f"dilation {name}", axis.dilation)
    if op == "Conv" and window.dilated:
        footprint = window.area + chips.FOOTPRINT_PER_TAP * window.taps
        yield from at_most(target, f"{kind}.footprint", "the dilated kernel's footprint", footprint)
        plain_depthwise = window.depthwise and window.filters == window.channels
        if window.channels > chips.CHANNEL_BLOCK and not plain_depthwise:
            volume = window.area * round_up(window.channels, chips.CHANNEL_BLOCK)
            yield from at_most(target, "conv.buffer", "dilated kernel area x channels", volume)
    for name, axis in axes:
        yield from at_most(target, f"{kind}.pad", f"pad {name}", max(axis.before, axis.after))


def _transposed(window: Window, target: Target) -> Iterator[Violation]:
    if window.group > 1 and not window.group == window.channels == window.filters:
        yield Violation("deconv.group", f"group is {window.group}, and must be 1 or depthwise")
    for axis in window.axes:
        if axis.extra >= axis.stride:
            yield Violation("deconv.stride", f"output_padding {axis.extra} is not below the stride")
        if target.deconv_strides_are_powers_of_two and axis.stride.bit_count() > 1:
            yield Violation("deconv.stride", f"stride is {axis.stride}, and must be 1, 2, 4 or 8")
        if (pad := max(axis.before, axis.after)) >= axis.span:
            yield Violation(
                "deconv.pad", f"pad is {pad}, and must be below the kernel, {axis.span}"
            )
        yield from at_most(target, "deconv.lead", "kernel - 1 - pad", axis.span - 1 - axis.before)
        if axis.out > (most := axis.stride * (axis.size - 1) - axis.before + 1):
            yield Violation("deconv.output_size", f"output is {axis.out}, the limit is {most}")


def reads_model_input(x: Tensor) -> bool:
    """Whether the compiler will see no layer between `x` and an input of the model."""
    while node := x.made_by("Pad", "Cast", "QuantizeLinear", "DequantizeLinear", *RESHAPES):
        if node.x.shape[1:2] != x.shape[1:2]:
            break
        x = node.x
    return x.producer is None and x.data is None


def _first_layer(node: Node, window: Window, target: Target) -> Iterator[Violation]:
    if (
        window.channels in chips.PICTURE_CHANNELS
        and len(window.axes) < 3
        and reads_model_input(node.x)
    ):
        height = window.axes[0].span if len(window.axes) == 2 else 1
        most = target.first_layer_width(window.depthwise, height, window.area)
        if (width := window.axes[-1].size) > most:
            yield Violation(
                "conv.first_layer", f"the input's width is {width}, the limit is {most}"
            )
