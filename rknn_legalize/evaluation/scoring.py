"""How near outputs are to the float model's: each part by itself, against how it varies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rknn_legalize.evaluation.detections import Detector
from rknn_legalize.evaluation.parts import (
    OutputPart,
    are_probabilities,
    mask_level,
    unmasked,
    variance_between,
)
from rknn_legalize.evaluation.rows import RankedRows
from rknn_legalize.formats.samples import Sample

PERFECT = 100.0  # dB, for an output with no error
UNDEFINED = -PERFECT  # dB, for one that is not finite where the float model's is
NOISE = 6.0  # dB: the error is half as large as all that tells one sample from another
DECIBELS_PER_DOUBLING = 10.0  # of the cost, at which a more accurate form is still preferred
UNLIKELY = 1e-3  # a probability below this counts as none
FLOAT_NOISE = 1e-12  # of a part's energy: what float32's own rounding can make a constant vary by
# A few samples seldom show the rare values that a range cuts off. That adds this many dB over
# the root of their number, and at least one. docs/measurements.md checks it on fresh data.
UNSEEN, LEAST_UNSEEN = 8.0, 1.0
# Student's t for 95%, by the degrees of freedom, and the normal distribution's beyond them.
_T_VALUES = {1: 12.7, 2: 4.3, 3: 3.2, 5: 2.6, 10: 2.2, 30: 2.0, 1000: 1.96}


def in_decibels(signal: float, noise: float) -> float:
    ratio = 10 * (np.log10(max(signal, 1e-30)) - np.log10(max(noise, 1e-300)))
    return UNDEFINED if np.isnan(ratio) else float(np.clip(ratio, UNDEFINED, PERFECT))


def _mean(values: np.ndarray) -> float:
    """Of those that are not NaN; 0 if there are none."""
    return float(np.nansum(values) / max((~np.isnan(values)).sum(), 1))


def _squared_errors(want: np.ndarray, got: np.ndarray, level: float) -> np.ndarray:
    """NaN where nothing is wanted, and infinite where a number is wanted but none is given."""
    with np.errstate(all="ignore"):
        is_masked = (want <= level) & (got <= level)
        want, got = np.maximum(want, level), np.maximum(got, level)
        errors = np.where(np.isfinite(got), np.square(want - got), np.inf)
    return np.where(np.isfinite(want) & ~is_masked, errors, np.nan)


def decibels(want: Sequence[np.ndarray], got: Sequence[np.ndarray]) -> float:
    """Plain signal to noise."""
    exact, near = (np.array(each, float) for each in (want, got))
    errors = _squared_errors(exact, near, mask_level(exact))
    return in_decibels(_mean(np.square(unmasked(exact))), _mean(errors))


def _log_odds(probabilities: np.ndarray) -> np.ndarray:
    bounded = probabilities.clip(UNLIKELY, 1 - UNLIKELY)
    return np.asarray(np.log(bounded / (1 - bounded)))


def _variation_by_sample(values: np.ndarray) -> np.ndarray:
    """For [sample, value]: the error power of the best answer that ignores the input.

    Where the samples are all alike, that of the best single number.
    """
    energy, counts = _mean(np.square(values)), np.isfinite(values).sum(axis=0)
    with np.errstate(all="ignore"):
        if _mean(variance_between(values)) > FLOAT_NOISE * energy:
            means = np.nansum(values, axis=0) / counts
            powers = np.square(values - means) * counts / (counts - 1)
        else:
            powers = np.square(values - _mean(values))
    if _mean(powers) <= FLOAT_NOISE * energy:
        powers = np.square(values)
    return _by_sample(powers)


def _by_sample(powers: np.ndarray) -> np.ndarray:
    """Each sample's share of the mean, so that one with few values that count weighs little."""
    counted = max((~np.isnan(powers)).sum(), 1) / len(powers)
    return np.asarray(np.nansum(powers, axis=1) / counted)


def _differences(want: np.ndarray, got: np.ndarray) -> np.ndarray:
    differing = np.where(np.isfinite(got), np.where(want == np.rint(got), 0.0, 1.0), np.inf)
    return np.where(np.isfinite(want), differing, np.nan)


def _changes_by_sample(classes: np.ndarray) -> np.ndarray:
    """How often another sample has another class; where none has, another place in the same."""
    for axis in (0, 1):
        changes = _differences(classes, np.roll(classes, 1, axis))
        if (shares := _by_sample(np.where(np.isinf(changes), np.nan, changes))).any():
            return shares
    return np.full(len(classes), 1 / classes.size)


def _relative_error_of_mean(values: np.ndarray) -> float:
    """For 95% confidence."""
    if len(values) < 2 or not 0 < values.mean() < np.inf:
        return 0.0
    t_value = np.interp(len(values) - 1, list(_T_VALUES), list(_T_VALUES.values()))
    return float(t_value * values.std(ddof=1) / np.sqrt(len(values)) / values.mean())


class Score(NamedTuple):
    decibels: float
    uncertainty: float  # by which it may differ on other samples
    where_found: float | None = None  # dB, of a detector's part, at the candidates that count

    @property
    def is_noise(self) -> bool:
        return (
            max(self.decibels, self.where_found or UNDEFINED) < NOISE or self.decibels == UNDEFINED
        )


@dataclass(frozen=True)
class _Signal:
    """What the float model gives in one part."""

    part: OutputPart
    powers: np.ndarray  # of its variation, for each sample
    mask: float
    log_odds_power: float | None  # if it holds probabilities

    @classmethod
    def of(cls, part: OutputPart, values: np.ndarray) -> "_Signal":
        if part.holds_classes:
            return cls(part, _changes_by_sample(values), -np.inf, None)
        signal = unmasked(values)
        of_odds = (
            _variation_by_sample(_log_odds(signal)).mean() if are_probabilities(signal) else None
        )
        return cls(part, _variation_by_sample(signal), mask_level(values), of_odds)

    @property
    def power(self) -> float:
        return max(float(self.powers.mean()), 1e-30)

    def errors(self, want: np.ndarray, got: np.ndarray) -> np.ndarray:
        if self.part.holds_classes:
            return _by_sample(_differences(want, got))
        return _by_sample(_squared_errors(want, got, self.mask))

    def as_set(self, sure: Sequence[Sample], others: Sequence[Sample]) -> "_Signal":
        """A set varies only by how far its rows are from the nearest in another sample's."""
        if self.part.ranked_axis is None or self.part.holds_classes:
            return self
        powers = self.errors(self.part.stacked(sure), self.part.stacked(others)) / 2
        return replace(self, powers=powers) if 0 < powers.mean() < self.power else self

    def noise(self, want: np.ndarray, got: np.ndarray) -> float:
        """A few near ties decide the error of a probability, so its log odds count as much."""
        plain = float(self.errors(want, got).mean()) / self.power
        if not self.log_odds_power or not np.isfinite(plain):
            return min(plain, 10 ** (-UNDEFINED / 10))
        soft = _mean(np.square(_log_odds(want) - _log_odds(got))) / self.log_odds_power
        return float(np.sqrt(plain * soft))


@dataclass(frozen=True)
class Scorer:
    signals: Sequence[_Signal]
    rankings: Sequence[RankedRows]
    detectors: Sequence[Detector] = ()

    @classmethod
    def of(cls, parts: Sequence[OutputPart], exact: Sequence[Sample]) -> "Scorer":
        rankings = RankedRows.among(parts, exact)
        sure, others = cls([], rankings).aligned(exact, [*exact[1:], exact[0]])
        stacks = ((part, part.stacked(sure)) for part in parts)
        signals = [_Signal.of(*pair) for pair in stacks if np.isfinite(pair[1]).any()]
        detectors = Detector.among([each.part for each in signals], exact)
        return cls([each.as_set(sure, others) for each in signals], rankings, detectors)

    def detector_of(self, part: OutputPart) -> Detector | None:
        """If the part counts only where that finds something."""
        return next((each for each in self.detectors if each.is_conditional(part)), None)

    def _noise_where_found(
        self, signal: _Signal, want: Sequence[Sample], got: Sequence[Sample]
    ) -> float | None:
        """The box of an empty cell can be all noise, at no harm. A set has dropped those."""
        if not (detector := self.detector_of(signal.part)) or signal.part.ranked_axis is not None:
            return None
        exact, near = detector.where_found(signal.part, want, got)
        if len(exact) < 2 or not np.isfinite(near).all():
            return None
        power = signal.power if signal.part == detector.boxes else exact.var(axis=0).mean()
        return float(np.square(exact - near).mean() / max(power, signal.power))

    @property
    def parts(self) -> list[OutputPart]:
        return [signal.part for signal in self.signals]

    def aligned(
        self, want: Sequence[Sample], got: Sequence[Sample]
    ) -> tuple[Sequence[Sample], Sequence[Sample]]:
        """So that they can be compared place by place."""
        for ranking in self.rankings:
            want = list(map(ranking.sure, want))
            got = list(map(ranking.matched, want, got))
        return want, got

    def scores(
        self,
        want: Sequence[Sample],
        got: Sequence[Sample],
        units: Sequence[int] = (),
        sources: int = 0,
    ) -> dict[OutputPart, Score]:
        """`units` gives the same number to samples that depend on each other.

        `sources` counts the scenes or recordings, which may be fewer still.
        """
        want, got = self.aligned(want, got)
        _, unit_of = np.unique(units or range(len(want)), return_inverse=True)
        found = {}
        for signal in self.signals:
            errors = signal.errors(signal.part.stacked(want), signal.part.stacked(got))
            by_unit = np.bincount(unit_of, errors) / np.bincount(unit_of)
            doubt = np.hypot(
                _relative_error_of_mean(by_unit), _relative_error_of_mean(signal.powers)
            )
            unseen = max(UNSEEN / np.sqrt(sources or len(by_unit)), LEAST_UNSEEN)
            uncertainty = float(np.hypot(unseen, 10 * np.log10(np.e) * doubt))
            noise = self._noise_where_found(signal, want, got)
            where_found = None if noise is None else in_decibels(1, noise)
            found[signal.part] = Score(
                in_decibels(signal.power, errors.mean()), uncertainty, where_found
            )
        return found

    def noises(self, want: Sequence[Sample], got: Sequence[Sample]) -> np.ndarray:
        """Each part's error power as a share of its variation, in a form that ranks steadily."""
        want, got = self.aligned(want, got)
        noises = []
        for signal in self.signals:
            noise = signal.noise(signal.part.stacked(want), signal.part.stacked(got))
            where_found = self._noise_where_found(signal, want, got)
            noises.append(noise if where_found is None else np.sqrt(noise * where_found))
        return np.array(noises)


def merit(noises: np.ndarray) -> float:
    """In dB, to rank by. Of the parts' mean noise, so the worst part counts most."""
    return in_decibels(1, noises.mean()) if noises.size else PERFECT
