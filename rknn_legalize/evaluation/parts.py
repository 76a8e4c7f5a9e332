"""The parts of an output that are judged apart, and how the values themselves reveal them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rknn_legalize.formats.samples import Sample

UNLIKE_SPREAD = 8  # beside values that vary this much more, a part loses 18 dB of its own
FEW_FIELDS = 16  # along an axis this short, each index may mean something else
MOST_FIELDS = 256  # along a longer one, fields come as a run or by turns, or not at all
MOSTLY = 0.9  # of its values that are alike, in a channel that is all but dead
LEAST_MASK, MASK_GAP = 1e3, 100  # a mask is this low, and this much larger than any other value


@dataclass(frozen=True)
class OutputPart:
    """An output, or the indices along one axis that hold one kind of value."""

    output: str
    label: str
    axis: int = 0
    indices: tuple[int, ...] | None = None
    holds_classes: bool = False  # which are right or wrong, and never near
    ranked_axis: int | None = None  # along which a TopK has sorted the output

    def of(self, outputs: Sample) -> np.ndarray:
        whole = np.asarray(outputs[self.output])
        return whole if self.indices is None else whole.take(self.indices, self.axis)

    def stacked(self, rows: Sequence[Sample]) -> np.ndarray:
        return np.stack([self.of(row).ravel() for row in rows], dtype=float)


def mask_level(values: np.ndarray) -> float:
    """Values at or below it only say "not this one", as -1e9 does among logits."""
    finite = values[np.isfinite(values)]
    lowest = finite.min(initial=0)
    is_low = finite < lowest / MASK_GAP
    peak = np.abs(finite[~is_low]).max(initial=0)
    has_gap = lowest <= -LEAST_MASK and 0 < MASK_GAP * peak < -finite[is_low].max()
    is_masked = has_gap or (values == -np.inf).any()
    ordinary_peak = peak if has_gap else np.abs(finite).max(initial=0)
    return float(-2 * ordinary_peak - 1) if is_masked else -np.inf


def unmasked(values: np.ndarray) -> np.ndarray:
    """With NaN for all that is no signal."""
    return np.where(np.isfinite(values) & (values > mask_level(values)), values, np.nan)


def variance_between(values: np.ndarray) -> np.ndarray:
    """Along the first axis, without the NaNs. It is NaN where fewer than two are left."""
    counts = np.isfinite(values).sum(axis=0)
    with np.errstate(all="ignore"):
        deviations = values - np.nansum(values, axis=0) / counts
        return np.where(counts > 1, np.nansum(deviations**2, axis=0) / (counts - 1), np.nan)


def _spreads(values: np.ndarray, axis: int) -> np.ndarray:
    """Of [sample, ...]: how each index varies between samples. 0 if it all but never does."""
    size = values.shape[axis + 1]
    variances = np.moveaxis(np.nan_to_num(variance_between(values)), axis, 0).reshape(size, -1)
    rows = np.moveaxis(values, axis + 1, 0).reshape(size, -1)
    is_dead = (rows == np.median(rows, axis=1, keepdims=True)).mean(axis=1) > MOSTLY
    return np.where(is_dead, 0, np.sqrt(variances.mean(axis=1)))


def _magnitudes(values: np.ndarray, axis: int) -> np.ndarray:
    rows = np.moveaxis(np.nan_to_num(values), axis + 1, 0).reshape(values.shape[axis + 1], -1)
    return np.asarray(np.sqrt(np.square(rows).mean(axis=1)))


def _is_regular(indices: np.ndarray) -> bool:
    """One run of neighbours, or the same few places in each of several records."""
    gaps = np.diff(np.sort(indices))
    periods = range(1, len(gaps) // 2 + 1)
    return bool((gaps == 1).all()) or any((gaps[p:] == gaps[:-p]).all() for p in periods)


def _groups(spreads: np.ndarray) -> list[np.ndarray]:
    """Indices that vary alike, those that vary most first. The dead ones go with these."""
    order = np.argsort(-spreads, kind="stable")
    living, dead = order[spreads[order] > 0], order[spreads[order] == 0]
    starts = [0]
    for place in range(1, len(living)):
        compared = starts[-1] if len(spreads) <= FEW_FIELDS else place - 1
        if spreads[living[compared]] >= UNLIKE_SPREAD * spreads[living[place]]:
            starts.append(place)
    groups = np.split(living, starts[1:])
    if len(spreads) > FEW_FIELDS and not _is_regular(min(groups, key=len)):
        return [order]
    return [np.concatenate([groups[0], dead]), *groups[1:]]


def by_spread(part: OutputPart, exact: Sequence[Sample]) -> list[OutputPart]:
    """As a box in pixels and its score are told apart, although one layer gives both."""
    values = np.stack([part.of(row) for row in exact], dtype=float)
    if part.holds_classes or not values.size:
        return [part]
    values, shape = unmasked(values), values.shape[1:]
    field_axes = {min(1, len(shape) - 1), len(shape) - 1} if part.indices is None else {part.axis}
    for axis in sorted(field_axes - {part.ranked_axis}):
        if axis < 0 or not 1 < shape[axis] <= MOST_FIELDS:
            continue
        is_column = len(shape) == 4 and axis == 3 and shape[3] > shape[1]
        spreads = _spreads(values, axis)
        if shape[axis] > FEW_FIELDS:  # a token or a row that is steady but large is no field
            spreads = np.where(spreads > 0, _magnitudes(values, axis), 0)
        groups = _groups(spreads)
        if len(groups) > 1 and not is_column and not are_probabilities(values):
            return _divided(part, axis, shape[axis], _likely_as_one(groups, values, axis))
    return [part]


def are_probabilities(values: np.ndarray) -> bool:
    """These share one scale by their meaning: a class that is never likely is no field."""
    return not ((values < 0) | (values > 1)).any()


def _likely_as_one(groups: list[np.ndarray], values: np.ndarray, axis: int) -> list[np.ndarray]:
    likely = [each for each in groups if are_probabilities(values.take(each, axis + 1))]
    others = [each for each in groups if not any(each is own for own in likely)]
    return [*others, np.concatenate(likely)] if likely else others


def _divided(part: OutputPart, axis: int, size: int, groups: list[np.ndarray]) -> list[OutputPart]:
    own = np.array(part.indices or range(size))
    chosen = sorted(tuple(sorted(own[group].tolist())) for group in groups)
    return [
        replace(part, label=f"{part.label}, {_named(each)} on axis {axis}", axis=axis, indices=each)
        for each in chosen
    ]


def _named(indices: tuple[int, ...]) -> str:
    if len(indices) > 2 and indices[-1] - indices[0] + 1 == len(indices):
        return f"{indices[0]} to {indices[-1]}"
    return ", ".join(map(str, indices[:4])) + (", ..." if indices[4:] else "")
