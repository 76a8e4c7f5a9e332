"""Quotients and powers, for a runtime whose CPU has only a Div of two maps."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.facts import values_of
from rknn_legalize.ir.graph import FLOAT, Node, Tensor
from rknn_legalize.passes.blocks.maps import as_map, barrier
from rknn_legalize.passes.blocks.roots import whole_power
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target, forms
from rknn_legalize.targets.traps.operators import is_written_by_the_npu

HIGHEST_ROOT = 8
LEAST_FLOOR = 0.01  # less is an epsilon, far below the values, which int8 would lose on the way
NARROW_RANGE = 1 << 16  # of a base with a lower floor; its values then stay as near to it
CONVERGED = 1 + 1e-6  # the ratio of the bounds at which float32 has no more to gain
WIDEST_BENT = 64  # at about this ratio of the bounds, a halving gains as much as a bend
SLACK = 1.001  # for float32's rounding where a factor is steepest


@rule("Div", "Reciprocal")
def divide_computed_ones(node: Node, target: Target, b: Builder) -> Tensor | None:
    """c / x = c (Clip(x, 1, 1) / x), since the runtime divides no constant"""
    x = node.inputs[-1]
    has_constant = node.op == "Reciprocal" or node.x.data is not None
    if not has_constant or x.dtype != FLOAT or target.placement(forms.DIV) != "cpu":
        return None
    inverse = b.Div(b.Clip(x, 1.0, 1.0), x)
    is_plain = node.op == "Reciprocal" or (node.x.scalar == 1 and x.shape == node.y.shape)
    return inverse if is_plain else b.Mul(inverse, node.x)


@rule("Div", repairs="optimizer.pattern")
def divide_layers_results(node: Node, target: Target, b: Builder) -> Tensor:
    """a / b = (1 a) / (1 b), so that the NPU writes both in its own layout"""
    return b.Div(*(x if is_written_by_the_npu(x) else barrier(b, x) for x in node.inputs))


class _Factor(NamedTuple):
    """Clip(start - slope t, least, 1)"""

    start: float
    slope: float
    least: float


def _halving(low: float, high: float, root: int) -> tuple[_Factor, float, float]:
    """It is 1 in the lower half of the octaves, and takes the upper half down onto them."""
    middle = math.sqrt(low * high / 2)
    least = (low / (2 * middle)) ** (1 / root)
    slope = (1 - least) / middle
    return _Factor(1 + slope * middle, slope, least), low / SLACK, middle * SLACK


def _bending(low: float, high: float, root: int) -> tuple[_Factor, float, float]:
    """The line with which both bounds end equally low: a scaled step of Goldschmidt's."""
    least = (low / high) ** (1 / root)
    slope = (1 - least) / (high - low)
    start = 1 + slope * low
    summit = start / (slope * (root + 1))
    return _Factor(start, slope, least), low, summit * (start - slope * summit) ** root


def _factors(low: float, high: float, root: int) -> Iterator[tuple[_Factor, float]]:
    """Each narrows the range of t, which becomes t factor^root. Gives that range's middle."""
    while high / low > CONVERGED:
        step = _halving if high > WIDEST_BENT * low else _bending
        factor, low, high = step(low, high, root)
        yield factor, math.sqrt(low * high)


@rule("Pow")
def power_by_iteration(node: Node, target: Target, b: Builder) -> Tensor | None:
    """t^(-1/n) = q1 q2 .., where each q is a ramp of t that takes t q^n nearer to a constant"""
    exponent, values = node.inputs[1].scalar, values_of(node.x)
    if not exponent or exponent % 1 == 0 or node.x.shape != node.y.shape or node.tested:
        return None
    fraction = Fraction(exponent).limit_denominator(HIGHEST_ROOT)
    require(math.isclose(fraction, exponent, rel_tol=1e-7), "the exponent is no small fraction")
    is_near_its_floor = values.low >= LEAST_FLOOR or values.high < NARROW_RANGE * values.low
    require(is_near_its_floor, "its base may be near 0")
    whole, root = max(math.ceil(fraction), 0), fraction.denominator
    count = int((whole - fraction) * root)  # t^exponent = t^whole (t^(-1/root))^count
    t = base = as_map(b, node.x)
    channels, product, settled = t.shape[1], None, values.low
    high = min(max(values.high, 2 * values.low), float(np.finfo("f").max))
    for factor, middle in _factors(values.low, high, root):
        weight = np.full((channels, 1, 1, 1), -factor.slope)
        line = b.Conv(t, weight, np.full(channels, factor.start), group=channels)
        q = b.Clip(line, factor.least, 1.0)
        t, settled = b.Mul(t, whole_power(b, q, root)), middle
        product = b.Mul(product, q) if product else q
    assert product
    y = b.Mul(whole_power(b, product, count), settled ** (-count / root))
    return b.reshape(b.Mul(y, whole_power(b, base, whole)) if whole else y, *node.y.shape)
