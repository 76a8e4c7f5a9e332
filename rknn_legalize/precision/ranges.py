"""Ranges that lose less on new inputs than the samples' least and greatest value do."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rknn_legalize.evaluation.validation import ValidationSet
from rknn_legalize.ir.graph import Graph, Tensor
from rknn_legalize.precision.bench import Bench
from rknn_legalize.precision.emulation import Cause, Emulation
from rknn_legalize.toolkit.recipe import Range

BINS = 1024
MOST_REACH = 2  # times its peak, that a tensor is expected to reach on other inputs
SHARES = np.geomspace(MOST_REACH, 1 / 16, 41)  # of each end of a range
CUT_WEIGHT = 4  # a value that is cut off is a large one, and those matter more
SCAN = (1 / 2, 1 / 4, 1 / 16, 1 / 64)  # shares of a peak, tried at the outputs
SHRINK = 0.5  # a step of one side alone
CLEAR_GAIN, CLEAR_LOSS = 0.6, 2  # of the noise; on so few samples, less is chance
NEGLIGIBLE = 0.003  # of all the noise


class Chosen(NamedTuple):
    span: Range
    error: float  # expected in it, relative to the rounding of the usual range


def by_range(ranges: Mapping[Tensor, Range]) -> dict[Range, list[Tensor]]:
    """The toolkit ties some tensors to one range."""
    tied = defaultdict(list)
    for tensor, span in ranges.items():
        tied[span].append(tensor)
    return {(low, high): tensors for (low, high), tensors in tied.items() if low < high}


def _reach(peaks: np.ndarray) -> float:
    """How far the greatest of the samples' peaks is past the third: another may be as far again."""
    third, greatest = np.sort(peaks)[[max(len(peaks) - 3, 0), -1]]
    return float(np.clip(greatest / third, 1, MOST_REACH)) if third > 0 else MOST_REACH


def _least_squares(span: Range, counts: np.ndarray, peaks: np.ndarray) -> Chosen:
    """For values like those counted, and as many that reach further."""
    seen = np.linspace(*span, BINS)
    further = seen * np.where(seen < 0, _reach(-peaks[:, 0]), _reach(peaks[:, 1]))
    values, weights = np.concatenate([seen, further]), np.tile(counts, 2) / 2
    lows, highs = (end * SHARES for end in span)
    below = np.square(np.maximum(lows[:, None] - values, 0)) @ weights
    above = np.square(np.maximum(values - highs[:, None], 0)) @ weights
    steps = (np.maximum(highs, 0) - np.minimum(lows, 0)[:, None]) / 255
    # 0 has a level of its own, and what saturates at an end is not rounded.
    is_rounded = np.abs(seen) > (span[1] - span[0]) / BINS
    is_rounded[[0, -1]] = False
    rounded = max(counts[is_rounded].sum(), 1)
    errors = CUT_WEIGHT * (below[:, None] + above) + rounded * steps**2 / 12
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    usual = rounded * ((span[1] - span[0]) / 255) ** 2 / 12
    return Chosen((min(float(lows[low]), 0), max(float(highs[high]), 0)), errors.min() / usual)


def least_error(graph: Graph, bench: Bench, ranges: Mapping[Tensor, Range]) -> dict[Range, Chosen]:
    """For each range, the one in which its own values lose least."""
    counts = {span: np.zeros(BINS) for span in by_range(ranges)}
    peaks = {span: np.zeros((len(bench.samples), 2)) for span in counts}
    tensors = [tensor for tensor, span in ranges.items() if span in counts]
    for number, arrays in enumerate(bench.values(graph, tensors)):
        for tensor, array in zip(tensors, arrays, strict=True):
            low, high = span = ranges[tensor]
            values, own = (
                np.nan_to_num(array.ravel().clip(low, high), copy=False),
                peaks[span][number],
            )
            own[:] = min(own[0], values.min()), max(own[1], values.max())
            places = (values - low) * ((BINS - 1) / (high - low)) + 0.5
            counts[span] += np.bincount(places.astype(np.intp), minlength=BINS)[:BINS]
    return {span: _least_squares(span, counts[span], peaks[span]) for span in counts}


def refined(
    emulation: Emulation,
    validation: ValidationSet,
    start: Mapping[Range, Chosen],
    noises: Mapping[Cause, np.ndarray],
    most_trials: int,
) -> dict[Range, Chosen]:
    """The noisiest ranges, by the error at the outputs: an activation may ignore most of one."""
    tied, found, trials = by_range(emulation.ranges), dict(start), 0
    total = np.sum(list(noises.values()), axis=0)
    shares = {span: sum(noises[tensor] @ total for tensor in tied[span]) for span in tied}

    def error(tensors: list[Tensor], span: Range) -> float:
        nonlocal trials
        trials += 1
        return float(emulation.noises(validation, tensors, dict.fromkeys(tensors, span)) @ total)

    for span in sorted(tied, key=lambda each: -shares[each]):
        if trials >= most_trials or shares[span] < NEGLIGIBLE * (total @ total):
            break
        best, least = start[span].span, (first := error(tied[span], start[span].span))
        for share in SCAN:  # behind a saturating activation, little shows until the range is small
            limit = share * max(-span[0], span[1])
            cut = max(span[0], -limit), min(span[1], limit)
            if (tried := error(tied[span], cut)) > CLEAR_LOSS * least:
                break
            best, least = (cut, tried) if tried < CLEAR_GAIN * least else (best, least)
        for low, high in ((SHRINK, 1), (1, SHRINK)):
            while abs((cut := (best[0] * low, best[1] * high))[1] - cut[0]) < 0.8 * (
                best[1] - best[0]
            ):
                if (tried := error(tied[span], cut)) >= CLEAR_GAIN * least:
                    break
                best, least = cut, tried
        found[span] = Chosen(best, start[span].error * (least / first if first else 1))
    return found
