"""How near outputs are to the float model's: each part by itself, against how it varies."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rknn_legalize.formats.samples import Sample

PERFECT = 100.0  # dB, for an output with no error
NOISE = 6.0  # dB: the error is half as large as all that tells one sample from another
DECIBELS_PER_DOUBLING = 10.0  # of the cost, at which a more accurate form is still preferred
UNLIKELY = 1e-3  # a probability below this counts as none
STEADY = 1e-5  # of a part's energy: the least that counts as its variation; float16 has 1e-7


@dataclass(frozen=True)
class OutputPart:
    """An output, or the indices along one axis that hold one kind of value."""

    output: str
    label: str
    axis: int = 0
    indices: tuple[int, ...] | None = None

    def of(self, outputs: Sample) -> np.ndarray:
        whole = np.asarray(outputs[self.output])
        return whole if self.indices is None else whole.take(self.indices, self.axis)

    def stacked(self, rows: Sequence[Sample]) -> np.ndarray:
        return np.stack([self.of(row).ravel() for row in rows])


def in_decibels(signal: float, noise: float) -> float:
    return min(float(10 * (np.log10(max(signal, 1e-30)) - np.log10(max(noise, 1e-300)))), PERFECT)


def _finite(values: np.ndarray) -> np.ndarray:
    """A mask's infinity is no signal."""
    return np.asarray(np.nan_to_num(values.astype(float), posinf=0, neginf=0))


def error_power(want: np.ndarray, got: np.ndarray) -> float:
    """The mean square error. Between classes or ids, the share that differ."""
    if want.dtype.kind != "f":
        return float(np.mean(want != np.rint(got)))
    with np.errstate(all="ignore"):
        power = float(np.square(want - got, dtype=float).mean())
    if np.isfinite(power):
        return power
    return float(np.square(np.where(np.isfinite(want), _finite(want) - _finite(got), 0)).mean())


def variation(want: np.ndarray) -> float:
    """For [sample, value]: the error power of the best answer that ignores the input.

    Where the samples are all alike, that of the best single number.
    """
    if (want == want[0]).all():
        want = want.reshape(-1, 1)
    if want.dtype.kind != "f":
        others = np.roll(want, 1, axis=0)
        return max(float(np.mean(want != others)), 1 / want.size)
    values = _finite(want)
    spread = values.var(axis=0, ddof=min(len(values) - 1, 1)).mean()
    energy = np.square(values).mean()
    return float(max(spread, STEADY * energy) if spread else energy)


def decibels(want: Sequence[np.ndarray], got: Sequence[np.ndarray]) -> float:
    """Plain signal to noise."""
    exact, near = (np.array(each, float) for each in (want, got))
    return in_decibels(np.square(_finite(exact)).mean(), error_power(exact, near))


def _log_odds(probabilities: np.ndarray) -> np.ndarray:
    bounded = np.nan_to_num(probabilities.astype("f")).clip(UNLIKELY, 1 - UNLIKELY)
    return np.asarray(np.log(bounded / (1 - bounded)))


@dataclass(frozen=True)
class Yardstick:
    variations: dict[OutputPart, float]
    of_log_odds: dict[OutputPart, float]  # for the parts that are probabilities

    @classmethod
    def of(cls, parts: Sequence[OutputPart], exact: Sequence[Sample]) -> "Yardstick":
        values = {part: each for part in parts if (each := part.stacked(exact)).size}
        likely = {
            p: v for p, v in values.items() if v.dtype.kind == "f" and v.min() >= 0 and v.max() <= 1
        }
        return cls(
            {part: max(variation(each), 1e-30) for part, each in values.items()},
            {part: max(variation(_log_odds(each)), 1e-30) for part, each in likely.items()},
        )

    def scores(self, want: Sequence[Sample], got: Sequence[Sample]) -> dict[OutputPart, float]:
        return {
            part: in_decibels(signal, error_power(part.stacked(want), part.stacked(got)))
            for part, signal in self.variations.items()
        }

    def steady_noises(self, want: Sequence[Sample], got: Sequence[Sample]) -> np.ndarray:
        """Each part's error power as a share of its variation, for ranking.

        A few near ties decide the error of a probability, so its log odds count as much.
        """
        noises = []
        for part, signal in self.variations.items():
            exact, near = part.stacked(want), part.stacked(got)
            noises.append(error_power(exact, near) / signal)
            if part in self.of_log_odds:
                soft = error_power(_log_odds(exact), _log_odds(near)) / self.of_log_odds[part]
                noises[-1] = np.sqrt(noises[-1] * soft)
        return np.array(noises)

    def steady_score(self, want: Sequence[Sample], got: Sequence[Sample]) -> float:
        """In dB, of the parts' mean noise: the worst part counts most."""
        noises = self.steady_noises(want, got)
        return in_decibels(1, noises.mean()) if noises.size else PERFECT
