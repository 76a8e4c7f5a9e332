"""Ranges that lose less than the least and greatest value do: rare values are cut off."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from rknn_legalize.ir.graph import Graph, Tensor
from rknn_legalize.precision.bench import Bench
from rknn_legalize.precision.emulation import Cause, Emulation
from rknn_legalize.precision.exam import Exam
from rknn_legalize.toolkit.recipe import Range

BINS = 1024
SHARES = np.geomspace(1, 1 / 16, 33)  # of each end of a range
# What is cut off counts this many times, since new samples reach further than the few seen.
CUT_WEIGHT = 4
SHRINK = 0.6  # a step of the search by the outputs' error
SCAN = (1 / 4, 1 / 16, 1 / 64)
NEGLIGIBLE = 3e-4  # of all the noise
CLEAR_LOSS = 2
CLEAR_GAIN = 0.85  # of the noise, that such a step must leave at most


def by_range(ranges: Mapping[Tensor, Range]) -> dict[Range, list[Tensor]]:
    """The toolkit ties some tensors to one range."""
    tied = defaultdict(list)
    for tensor, span in ranges.items():
        tied[span].append(tensor)
    return {(low, high): tensors for (low, high), tensors in tied.items() if low < high}


def _least_squares(span: Range, counts: np.ndarray) -> Range:
    values = np.linspace(*span, BINS)
    lows, highs = (end * SHARES for end in span)
    below = np.square(np.maximum(lows[:, None] - values, 0)) @ counts
    above = np.square(np.maximum(values - highs[:, None], 0)) @ counts
    steps = (np.maximum(highs, 0) - np.minimum(lows, 0)[:, None]) / 255
    # 0 has a level of its own, and what saturates at an end is not rounded.
    is_rounded = np.abs(values) > (span[1] - span[0]) / BINS
    is_rounded[[0, -1]] = False
    errors = CUT_WEIGHT * (below[:, None] + above) + counts[is_rounded].sum() * steps**2 / 12
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    return min(float(lows[low]), 0), max(float(highs[high]), 0)


def least_error(graph: Graph, bench: Bench, ranges: Mapping[Tensor, Range]) -> dict[Range, Range]:
    """For each range, the one in which its own values lose least."""
    counts = {span: np.zeros(BINS) for span in by_range(ranges)}
    tensors = [tensor for tensor, span in ranges.items() if span in counts]
    for arrays in bench.values(graph, tensors):
        for tensor, array in zip(tensors, arrays, strict=True):
            low, high = ranges[tensor]
            places = (array.ravel().clip(low, high) - low) * ((BINS - 1) / (high - low)) + 0.5
            counts[low, high] += np.bincount(places.astype(np.intp), minlength=BINS)[:BINS]
    return {span: _least_squares(span, seen) for span, seen in counts.items()}


def refined(
    emulation: Emulation,
    exam: Exam,
    start: Mapping[Range, Range],
    noise: Mapping[Cause, float],
    weights: np.ndarray,
    most_trials: int,
) -> dict[Range, Range]:
    """The noisiest ranges, by the error at the outputs: an activation may ignore a whole side."""
    tied, found, trials = by_range(emulation.ranges), dict(start), 0

    def error(tensors: list[Tensor], span: Range) -> float:
        nonlocal trials
        trials += 1
        run = emulation.rounding(tensors, exam.outputs, dict.fromkeys(tensors, span))
        return float(exam.noises(run) @ weights)

    shares = {span: sum(noise[tensor] for tensor in tied[span]) for span in tied}
    for span in sorted(tied, key=lambda each: -shares[each]):
        if trials >= most_trials or shares[span] < NEGLIGIBLE * sum(shares.values()):
            break
        errors = {each: error(tied[span], each) for each in dict.fromkeys((span, start[span]))}
        for share in SCAN:  # behind a saturating activation, nothing shows until the range is small
            limit = share * max(-span[0], span[1])
            cut = max(span[0], -limit), min(span[1], limit)
            errors[cut] = error(tied[span], cut)
            if errors[cut] > CLEAR_LOSS * min(errors.values()):
                break
        best = min(errors, key=errors.__getitem__)
        least = errors[best]
        for factors in ((SHRINK, 1), (1, SHRINK)):
            while True:
                narrower = best[0] * factors[0], best[1] * factors[1]
                gains_levels = narrower[1] - narrower[0] < 0.9 * (best[1] - best[0])
                if not gains_levels or (tried := error(tied[span], narrower)) >= CLEAR_GAIN * least:
                    break
                best, least = narrower, tried
        found[span] = best
    return found
