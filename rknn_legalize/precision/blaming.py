"""Which roundings make an output's noise."""

import heapq
from collections.abc import Sequence

import numpy as np

from rknn_legalize.evaluation.scoring import decibels
from rknn_legalize.evaluation.validation import ValidationSet
from rknn_legalize.formats.samples import Sample
from rknn_legalize.ir.graph import Tensor
from rknn_legalize.ir.integers import ceil_div
from rknn_legalize.precision.emulation import Cause, Emulation

BISECTIONS = 24  # each takes two runs of the model


def noise_by_cause(
    emulation: Emulation, validation: ValidationSet, most_trials: int
) -> dict[Cause, np.ndarray]:
    """Of each part of the outputs, if that alone is rounded. Too many are tried in groups."""
    causes, found = emulation.causes, dict[Cause, np.ndarray]()
    floor = validation.noises(validation.answers(emulation.rounding((), validation.outputs)))
    size = max(ceil_div(len(causes), most_trials), 1)
    for start in range(0, len(causes), size):
        group = causes[start : start + size]
        noises = validation.noises(
            validation.answers(emulation.rounding(group, validation.outputs))
        )
        found |= dict.fromkeys(group, np.abs(noises - floor) / len(group))
    return found


def noisiest(
    emulation: Emulation, sample: Sample, output: str, count: int
) -> list[tuple[Tensor | None, float]]:
    """Signal to noise if one tensor alone is rounded, for the worst. None is all the weights.

    Halves of the noisiest group are tried in turn.
    """
    tensors = list(emulation.ranges)
    exact = emulation.rounding((), [output])(sample)[output]

    def ratio(group: Sequence[Cause]) -> float:
        return decibels([exact], [emulation.rounding(group, [output])(sample)[output]])

    found: list[tuple[Tensor | None, float]] = [(None, ratio(emulation.causes[len(tensors) :]))]
    groups = [(ratio(tensors), 0, len(tensors))]
    for _ in range(BISECTIONS):
        while groups and groups[0][2] - groups[0][1] < 2:
            alone, start, stop = heapq.heappop(groups)
            found += [(tensor, alone) for tensor in tensors[start:stop]]
        if groups:
            _, start, stop = heapq.heappop(groups)
            middle = (start + stop) // 2
            for first, last in ((start, middle), (middle, stop)):
                heapq.heappush(
                    groups, (ratio(tensors[first:last]) + _spread(last - first), first, last)
                )
    found += [(tensors[start], alone) for alone, start, stop in groups if stop - start == 1]
    return sorted(found, key=lambda pair: pair[1])[:count]


def _spread(members: int) -> float:
    """A group's noise is shared among its tensors; taken as their root, since a few make most."""
    return float(5 * np.log10(members))
