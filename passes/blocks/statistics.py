"""Reads means, variances and lengths through the ways in which exporters spell them."""

import math
from typing import NamedTuple

from rknn_legalize.ir.graph import Tensor
from rknn_legalize.ir.operators import RESHAPES, reduced_axes
from rknn_legalize.passes.blocks.patterns import affine, bounds_of, near, squared


class Total(NamedTuple):
    """factor x the sum of x over these axes + shift"""

    x: Tensor
    axes: tuple[int, ...]
    factor: float
    shift: float

    @property
    def terms(self) -> int:
        return math.prod(self.x.shape[axis] for axis in self.axes)

    @property
    def is_mean(self) -> bool:
        return near(self.factor * self.terms, 1)

    def lines_up_with(self, tensor: Tensor) -> bool:
        """Whether a tensor of this statistic is broadcast along the axes that it summed."""
        kept = tuple(1 if axis in self.axes else size for axis, size in enumerate(self.x.shape))
        return tensor.shape_at_rank(self.x.rank) == kept


def unexpanded(tensor: Tensor) -> Tensor:
    return expand.x if (expand := tensor.made_by("Expand")) else tensor


def _unreshaped(tensor: Tensor) -> Tensor:
    """Exporters drop the summed axes and put them back."""
    while reshape := tensor.made_by(*RESHAPES):
        tensor = reshape.x
    return tensor


def total_of(tensor: Tensor) -> Total | None:
    view = affine(_unreshaped(tensor))
    node = _unreshaped(view.x).made_by("ReduceMean", "ReduceSum", "GlobalAveragePool")
    if not node or not (axes := reduced_axes(node)):
        return None
    count = 1 if node.op == "ReduceSum" else node.x.size // node.y.size
    return Total(node.x, tuple(axes), view.scale / count, view.shift)


def squares_of(tensor: Tensor) -> Total | None:
    """As total_of, with x the tensor whose squares are summed."""
    view = affine(_unreshaped(tensor))
    if (node := _unreshaped(view.x).made_by("ReduceSumSquare")) and (axes := reduced_axes(node)):
        return Total(node.x, tuple(axes), view.scale, view.shift)
    if not (total := total_of(tensor)) or not (base := squared(total.x)):
        return None
    return total._replace(x=size.x if (size := base.made_by("Abs")) else base)


def mean_of(tensor: Tensor, axes: tuple[int, ...]) -> Tensor | None:
    """x, if the tensor is its mean over these axes."""
    total = total_of(tensor := unexpanded(tensor))
    plain = total and total.axes == axes and total.is_mean and not total.shift
    return total.x if total and plain and total.lines_up_with(tensor) else None


def uncentred(centred: Tensor, axes: tuple[int, ...]) -> Tensor | None:
    node = centred.made_by("Sub")
    return node.x if node and mean_of(node.inputs[1], axes) is node.x else None


def root_of(tensor: Tensor) -> Tensor | None:
    if (node := tensor.made_by("Pow")) and node.inputs[1].scalar == 0.5:
        return node.x
    return node.x if (node := tensor.made_by("Sqrt")) else None


def inverse_of(tensor: Tensor) -> Tensor | None:
    node = tensor.made_by("Reciprocal", "Div")
    return node.inputs[-1] if node and (node.op != "Div" or node.x.scalar == 1) else None


def inverse_root_of(tensor: Tensor) -> Tensor | None:
    if (node := tensor.made_by("Pow")) and node.inputs[1].scalar == -0.5:
        return node.x
    return root_of(inverse) if (inverse := inverse_of(tensor)) else None


def floored(tensor: Tensor) -> tuple[Tensor, float]:
    """(x, floor), for Max(x, floor) in any spelling; the floor is 0 if there is none."""
    node = tensor.made_by("Clip", "Max")
    bounds = node and bounds_of(node)
    if bounds and bounds[1] > 0 and bounds[2] >= 1e38:  # an old Clip's top is the largest float
        return bounds[0], bounds[1]
    return tensor, 0.0
