"""Which roundings make an output's noise."""

import heapq
from collections.abc import Sequence

import numpy as np

from rknn_legalize.evaluation.scoring import decibels
from rknn_legalize.evaluation.validation import ValidationSet
from rknn_legalize.ir.graph import Tensor
from rknn_legalize.ir.integers import ceil_div
from rknn_legalize.precision.emulation import Cause, Emulation

BISECTIONS = 24  # each takes two runs of the model


def noise_by_cause(
    emulation: Emulation, validation: ValidationSet, causes: Sequence[Cause], most_trials: int
) -> list[np.ndarray]:
    """Of each part of the outputs, if that alone is rounded.

    Too many are tried in groups of neighbours, of which the noisiest are then halved.
    """

    floor = emulation.noises(validation, ())

    def noises(span: range) -> np.ndarray:
        return np.asarray(np.abs(emulation.noises(validation, [causes[n] for n in span]) - floor))

    size = 1 if len(causes) <= most_trials else ceil_div(2 * len(causes), most_trials)
    spans = (range(start, min(start + size, len(causes))) for start in range(0, len(causes), size))
    groups = {span: noises(span) for span in spans}
    for _ in range((most_trials - len(groups)) // 2):
        total = sum(groups.values())
        if not (divisible := [span for span in groups if len(span) > 1]):
            break
        span = max(divisible, key=lambda each: groups[each] @ total)
        del groups[span]
        for half in (span[: len(span) // 2], span[len(span) // 2 :]):
            groups[half] = noises(half)
    shares = {each: noise / len(span) for span, noise in groups.items() for each in span}
    return [shares[each] for each in range(len(causes))]


def noisiest(
    emulation: Emulation, samples: ValidationSet, output: str, count: int
) -> list[tuple[Tensor | None, float]]:
    """Signal to noise if one tensor alone is rounded, for the worst. None is all the weights.

    Halves of the noisiest group are tried in turn.
    """
    tensors = list(emulation.ranges)
    exact = [each[output] for each in emulation.answers(samples, ())]

    def ratio(group: Sequence[Cause]) -> float:
        return decibels(exact, [each[output] for each in emulation.answers(samples, group)])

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
