"""Roots of sums of squares, for runtimes that have no Pow.

A norm does not change if its input is scaled, so any rough factor may come first. The mean square
is then within known bounds on any input, and a few ramps and a Newton step give its inverse root.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.graph import Tensor
from rknn_legalize.passes.blocks.maps import pointwise
from rknn_legalize.targets import Target, forms

KNOT_RATIO = 1.12  # ramps are then too high by 0.12% at most
CENTRING = 0.9994  # which halves that, and the Newton step leaves 6e-7
TINY = 1e-30  # keeps the root of zeros from being 0 / 0
ROTATIONS = 10  # they leave an angle of 90 / 2^10 degrees, whose cosine is 1 - 1.2e-6
Transform = Callable[[Tensor], Tensor]


def _as_plane(b: Builder, x: Tensor) -> Tensor:
    width = next((size for size in reversed(x.shape) if size > 1), 1)
    return b.reshape(x, 1, 1, -1, width)


def ramps(b: Builder, value: Tensor, x: np.ndarray, y: np.ndarray) -> Tensor:
    """The broken line through these points. It is constant outside them."""
    if abs(y[-1]) < abs(y[0]):  # from the smaller end, int8 weights disturb it least
        x, y = x[::-1], y[::-1]
    slopes, shape = 1 / np.diff(x), value.shape
    image = value if value.rank == 4 and shape[1] == 1 else _as_plane(b, value)
    hidden = b.Clip(b.Conv(image, slopes.reshape(-1, 1, 1, 1), -x[:-1] * slopes), 0.0, 1.0)
    return b.reshape(b.Conv(hidden, np.diff(y).reshape(1, -1, 1, 1), y[:1]), *shape)


def _inverse_root(b: Builder, v: Tensor, low: float, high: float) -> Tensor:
    """r (3 - v r r) / 2 = t (v t t + 3 / (2 k)), where r is near v^-0.5, t = k r, k^3 = -1 / 2

    Of a scale and a shift the toolkit would make a BatchNormalization, which can crash it.
    """
    count = math.ceil(math.log(high / low, KNOT_RATIO))
    knots = np.geomspace(low, high, count + 1)
    k = -(0.5 ** (1 / 3))
    t = ramps(b, v, knots, k * CENTRING * knots**-0.5)
    return b.Mul(t, b.Add(b.Mul(b.Mul(v, t), t), 1.5 / k))


def divides_for_roots(target: Target) -> bool:
    """Whether the chip's norms are made of other layers, with a Div on its CPU."""
    return forms.decomposes_norms(target) and target.placement(forms.DIV) == "cpu"


def whole_power(b: Builder, x: Tensor, exponent: int) -> Tensor:
    """By repeated squaring, for an exponent of 1 or more."""
    y = x
    for bit in f"{exponent:b}"[1:]:
        y = b.Mul(y, y)
        y = b.Mul(y, x) if bit == "1" else y
    return y


@dataclass(frozen=True)
class Averaging:
    """The means that a norm takes."""

    b: Builder
    terms: int  # of each mean
    mean: Transform
    spread: Transform = lambda statistic: statistic  # where broadcasting does not reach the terms

    @classmethod
    def of_channels(cls, b: Builder, image: Tensor) -> "Averaging":
        channels = image.shape[1]
        return cls(b, channels, lambda x: pointwise(b, x, np.full((1, channels), 1 / channels)))

    @classmethod
    def of_axes(cls, b: Builder, x: Tensor, axes: list[int]) -> "Averaging":
        terms = math.prod(x.shape[axis] for axis in axes)
        if x.rank == 4 and axes == [2, 3]:
            return cls(b, terms, b.GlobalAveragePool)
        return cls(b, terms, lambda values: b.ReduceMean(values, axes))

    def _roughly_scaled(self, x: Tensor, size: Tensor, floor: float) -> tuple[Tensor, Tensor]:
        """x / size and (floor / size)^2, where size = mean |x| + floor"""
        b = self.b
        factor = b.Div(1.0, size)
        share = b.Mul(factor, floor)
        return b.Mul(x, self.spread(factor)), b.Mul(share, share)

    def normalized(self, x: Tensor, epsilon: float, target: Target, op: str = "Add") -> Tensor:
        """x op(mean(x x), epsilon)^-0.5, where op is Add or Max"""
        b = self.b
        if not divides_for_roots(target):
            variance = b.op(op, self.mean(b.Mul(x, x)), epsilon)
            return b.Mul(x, self.spread(b.Pow(variance, -0.5)))
        floor, magnitude = math.sqrt(epsilon), self.mean(b.Abs(x))
        size = b.Add(magnitude, floor) if epsilon else magnitude
        u, guard = self._roughly_scaled(x, size, floor)
        v = self.mean(b.Mul(u, u))
        v = b.op(op, v, guard) if epsilon else v
        least = 0.5 if op == "Add" else 0.25
        return b.Mul(u, self.spread(_inverse_root(b, v, least, self.terms)))

    def root_mean_square(self, x: Tensor, epsilon: float) -> Tensor:
        """(mean(x x) + epsilon)^0.5, for a chip that divides for its roots"""
        b = self.b
        floor, magnitude = math.sqrt(epsilon), self.mean(b.Abs(x))
        size = b.Add(magnitude, max(floor, TINY))
        u, guard = self._roughly_scaled(x, size, floor)
        v = self.mean(b.Mul(u, u))
        # The Clip changes nothing in floats. In int8 it saves a factor that was rounded to 0.
        v = b.Clip(b.Add(v, guard) if epsilon else v, 0.5, float(self.terms))
        return b.Mul(size if epsilon else magnitude, b.Mul(v, _inverse_root(b, v, 0.5, self.terms)))


def hypotenuse(b: Builder, one: Tensor, other: Tensor) -> Tensor:
    """The point is turned and mirrored towards the first axis, by ever smaller angles (CORDIC)."""
    point = b.concat([_as_plane(b, one), _as_plane(b, other)], 1)
    for step in range(ROTATIONS):
        angle = math.pi / 4 / 2**step
        turn = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
        point = pointwise(b, b.Abs(point), turn if step < ROTATIONS - 1 else turn[:1])
    return b.reshape(point, *one.shape)
