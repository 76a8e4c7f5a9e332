"""The sliding window that Conv, ConvTranspose and the pools share, parsed once."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from rknn_legalize.errors import ModelError
from rknn_legalize.ir.graph import Node
from rknn_legalize.ir.integers import ceil_div

CONVOLUTIONS = ("Conv", "ConvTranspose")
POOLS = ("MaxPool", "AveragePool", "LpPool")
WINDOW_OPS = CONVOLUTIONS + POOLS


@dataclass(frozen=True)
class Axis:
    """One spatial axis. `extra` is output_padding when transposed, else what ceil_mode adds."""

    size: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    extra: int = 0
    transposed: bool = False

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def out(self) -> int:
        if self.transposed:
            return self.stride * (self.size - 1) + self.span + self.extra - self.before - self.after
        return (self.size + self.before + self.after + self.extra - self.span) // self.stride + 1

    @property
    def crop(self) -> tuple[int, int]:
        """The negative pads that need a Slice. The stride drops a shorter trailing one."""
        return min(self.before, 0), self.after if self.after <= -self.stride else 0

    def giving(self, out: int) -> Axis:
        """With the trailing pad that gives exactly `out` positions. A negative pad is a crop."""
        end = (out - 1) * self.stride + self.span
        return replace(self, after=end - self.size - self.before, extra=0)

    def taps(self, start: int, stop: int) -> Axis:
        """The window of these taps alone, over the same output positions."""
        moved = replace(self, kernel=stop - start, before=self.before - start * self.dilation)
        return moved.giving(self.out)

    def live_taps(self) -> range:
        """From the first to the last tap that ever reads the input and not only its padding."""
        first = ceil_div(self.before - (self.out - 1) * self.stride, self.dilation)
        last = (self.size - 1 + self.before) // self.dilation
        return range(max(first, 0), min(last + 1, self.kernel))


@dataclass(frozen=True)
class Window:
    axes: tuple[Axis, ...]
    channels: int
    filters: int
    group: int

    @property
    def depthwise(self) -> bool:
        return self.group == self.channels > 1

    @property
    def out(self) -> tuple[int, ...]:
        return tuple(axis.out for axis in self.axes)

    @property
    def taps(self) -> int:
        return math.prod(axis.kernel for axis in self.axes)

    @property
    def area(self) -> int:
        return math.prod(axis.span for axis in self.axes)

    @property
    def padded(self) -> bool:
        return any(axis.before or axis.after for axis in self.axes)

    @property
    def dilated(self) -> bool:
        return self.area > self.taps


def window_attributes(axes: tuple[Axis, ...]) -> dict[str, Any]:
    attributes = {
        "kernel_shape": [axis.kernel for axis in axes],
        "strides": [axis.stride for axis in axes],
        "dilations": [axis.dilation if axis.kernel > 1 else 1 for axis in axes],
        "pads": [axis.before for axis in axes] + [axis.after for axis in axes],
    }
    if axes[0].transposed and any(axis.extra for axis in axes):
        attributes["output_padding"] = [axis.extra for axis in axes]
    return attributes


def window_of(node: Node) -> Window:
    node.window = node.window or _parse(node)
    return node.window


def _parse(node: Node) -> Window:
    """Where the specification is ambiguous, this follows onnxruntime."""
    attrs, sizes = node.attrs, node.x.shape[2:]
    rank, transposed = len(sizes), node.op == "ConvTranspose"

    def check(condition: bool, problem: str) -> None:
        if not condition:
            raise ModelError(f'{node.op} "{node.origin}": {problem}')

    def listed(name: str, least: int, count: int = rank) -> list[int]:
        values = list(attrs.get(name) or [least] * count)
        check(len(values) == count, f"{name} has {len(values)} entries, and needs {count}")
        check(min(values) >= least, f"{name} is {values}, and must be at least {least}")
        return values

    check(rank > 0, "the input needs a batch, channels and at least one more axis")
    channels = filters = group = node.x.shape[1]
    kernel = listed("kernel_shape", 1)
    if node.op in CONVOLUTIONS:
        weight, group = node.inputs[1].shape, attrs.get("group", 1)
        check(len(weight) == rank + 2 and min(weight) > 0, f"the weights have shape {weight}")
        check(group > 0 and weight[0] % group == 0, f"group {group} does not divide {weight[0]}")
        check(tuple(attrs.get("kernel_shape") or weight[2:]) == weight[2:], "kernel_shape is wrong")
        kernel, pair = list(weight[2:]), (weight[1] * group, weight[0])
        expected, filters = pair[::-1] if transposed else pair
        check(expected == channels, f"the weights take {expected} channels, not {channels}")
        bias = node.input(2)
        check(not bias or not bias.static or bias.shape == (filters,), "the bias has a wrong shape")
    pads, mode = listed("pads", 0, 2 * rank), attrs.get("auto_pad") or "NOTSET"
    check(mode in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), f"auto_pad is {mode}")
    pads = pads if mode == "NOTSET" else [0] * 2 * rank
    wanted = list(attrs.get("output_shape") or [None] * rank)[-rank:]
    check(len(wanted) == rank, f"output_shape needs {rank} entries")
    columns = (sizes, kernel, listed("strides", 1), listed("dilations", 1), pads, pads[rank:])
    axes = tuple(
        _resolve(Axis(*values, transposed), mode, out, attrs.get("ceil_mode", 0))  # type: ignore[call-arg]
        for *values, out in zip(*columns, listed("output_padding", 0), wanted, strict=False)
    )
    check(all(axis.out > 0 for axis in axes), "the window is larger than its padded input")
    return Window(axes, channels, filters, group)


def _resolve(axis: Axis, mode: str, out: int | None, ceil: int) -> Axis:
    if out is not None or mode.startswith("SAME"):
        axis = replace(axis, before=0, after=0)
        if not axis.transposed:
            total = axis.giving(ceil_div(axis.size, axis.stride)).after
        elif out is None:
            total = axis.out - axis.size * axis.stride
        else:
            total = axis.out - out
            axis = replace(axis, extra=axis.extra + max(-total, 0))
        total = max(total, 0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        axis = replace(axis, before=before, after=total - before)
    if ceil:
        overhang = -(axis.size + axis.before + axis.after - axis.span) % axis.stride
        if axis.out * axis.stride < axis.size + axis.before:  # the window must start in the input
            axis = replace(axis, extra=overhang)
    return axis
