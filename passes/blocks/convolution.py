"""A convolution as rules see it: two-dimensional, with its weights as an array."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.quantized import is_constant
from rknn_legalize.ir.window import Axis, Window, window_attributes, window_of
from rknn_legalize.passes.blocks.maps import as_map
from rknn_legalize.passes.blocks.quantization import dequantized, quantized_like, requantized


def planar_axes(node: Node) -> tuple[Axis, ...]:
    """Height and width. A single tap has no dilation, whatever the node says."""
    axes = [replace(a, dilation=1) if a.kernel == 1 else a for a in window_of(node).axes]
    require(len(axes) <= 2, "it is three-dimensional")
    return (Axis(1, transposed=axes[0].transposed), *axes)[-2:]


@dataclass(frozen=True)
class Convolution:
    """Pads may be negative here, which crops. `emit` turns that into Slices."""

    node: Node
    x: Tensor
    weight: np.ndarray
    bias: Tensor | None
    axes: tuple[Axis, ...]
    group: int

    @classmethod
    def of(cls, node: Node, b: Builder) -> Convolution:
        require(all(map(is_constant, node.inputs[1:])), "the weights are not constant")
        axes, weight = planar_axes(node), dequantized(node.inputs[1])
        weight = weight.reshape(*weight.shape[:2], *(axis.kernel for axis in axes))
        x = requantized(b, as_map(b, node.x), node.x)
        return cls(node, x, weight, node.input(2), axes, node.attrs["group"])

    def but(self, **changes: Any) -> Convolution:
        return replace(self, **changes)

    @property
    def channels(self) -> int:
        return self.x.shape[1]

    @property
    def filters(self) -> int:
        return self.weight.shape[1] * self.group if self.axes[0].transposed else len(self.weight)

    @property
    def window(self) -> Window:
        return Window(self.axes, self.channels, self.filters, self.group)

    def taps(self, rows: tuple[int, int], columns: tuple[int, int]) -> Convolution:
        axes = (self.axes[0].taps(*rows), self.axes[1].taps(*columns))
        return self.but(weight=self.weight[:, :, slice(*rows), slice(*columns)], axes=axes)

    def reading(self, x: Tensor, **changes: Any) -> Convolution:
        pairs = zip(self.axes, x.shape[2:], strict=True)
        return self.but(x=x, axes=tuple(replace(a, size=size, **changes) for a, size in pairs))

    def emit(self, b: Builder) -> Tensor:
        weight = quantized_like(
            b, np.ascontiguousarray(self.weight), int(self.axes[0].transposed), self.node
        )
        if self.axes[0].transposed:
            attrs = window_attributes(self.axes)
            return b.ConvTranspose(self.x, weight, self.bias, group=self.group, **attrs)
        crops = [axis.crop for axis in self.axes]
        x = requantized(b, b.pad(self.x, crops), self.x)
        axes = tuple(replace(a, before=max(a.before, 0), after=max(a.after, 0)) for a in self.axes)
        return b.Conv(x, weight, self.bias, group=self.group, **window_attributes(axes))

    def by_groups(self, b: Builder, together: int = 1) -> Tensor:
        """A layer of its own for each run of so many groups."""
        runs = [(at, min(at + together, self.group)) for at in range(0, self.group, together)]
        channels, filters = self.channels // self.group, self.filters // self.group
        parts = b.split(self.x, 1, [(stop - start) * channels for start, stop in runs])
        weights, results = np.split(self.weight, self.group), []
        for x, (start, stop) in zip(parts, runs, strict=True):
            weight = np.concatenate(weights[start:stop])
            bias = self.bias and b.slice(self.bias, 0, start * filters, stop * filters)
            results.append(self.but(x=x, weight=weight, bias=bias, group=stop - start).emit(b))
        return b.concat(results, 1)

    def finish(self, b: Builder, y: Tensor | None = None) -> Tensor:
        """The node's replacement: `y`, or else this layer, in the node's own rank."""
        return b.reshape(y or self.emit(b), *self.node.y.shape)
