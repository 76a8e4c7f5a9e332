"""What the samples contain: which show much, and which repeat each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rknn_legalize.evaluation.parts import LEAST_MASK, unmasked
from rknn_legalize.formats.samples import Sample

Run = Callable[[Sample], Sample]  # from the original's inputs to its outputs
SKETCH = 128  # values that stand for an array
_SCATTERED = np.random.default_rng(0).random(SKETCH)
_EVEN = np.arange(SKETCH) / SKETCH
# Two samples repeat each other if the power of their difference is below both of these shares:
OF_ITS_CONTRAST, OF_THE_USUAL_DIFFERENCE = 0.01, 0.05


def _numbers(sample: Sample) -> list[np.ndarray]:
    arrays = (each for each in sample.values() if isinstance(each, np.ndarray))
    return [each.ravel() for each in arrays if each.dtype.kind in "fiub"]


def _picked(values: np.ndarray) -> np.ndarray:
    picked = values[(_SCATTERED * values.size).astype(int)] if values.size else values
    return np.where(np.isfinite(picked), picked, 0).astype(float)


def _pooled(values: np.ndarray) -> np.ndarray:
    """Maxima too, since one small object must show."""
    signal = values.astype(float) if values.size else np.zeros(1)
    if not np.abs(signal).max() < LEAST_MASK:
        signal = np.nan_to_num(unmasked(signal))
    starts = (_EVEN * signal.size).astype(int)
    means = np.add.reduceat(signal, starts) / max(signal.size / SKETCH, 1)
    return np.concatenate([means, np.maximum.reduceat(signal, starts)])


@dataclass(frozen=True)
class Survey:
    inputs: np.ndarray  # [sample, value]
    answers: np.ndarray  # [sample, value], from the median, and each output to the same scale
    peaks: np.ndarray  # of each sample's inputs

    @classmethod
    def of(cls, samples: Sequence[Sample], original: Run) -> "Survey":
        inputs, answers, peaks = [], [], []
        for sample in samples:
            given = _numbers(sample)
            inputs.append(np.concatenate([np.zeros(0), *map(_picked, given)]))
            answers.append([_pooled(each) for each in _numbers(original(sample)) or given])
            peaks.append(
                max((np.abs(each, dtype=float).max(initial=0) for each in given), default=0)
            )
        deviations = answers - np.median(answers, axis=0)
        sizes = np.sqrt(np.square(deviations).mean(axis=(0, 2), keepdims=True))
        scaled = deviations / np.where(sizes, sizes, 1)
        return cls(np.array(inputs), scaled.reshape(len(samples), -1), np.array(peaks))

    @property
    def activity(self) -> np.ndarray:
        """How far each sample's answers are from the usual ones."""
        return np.asarray(np.square(self.answers).mean(axis=1))

    def scenes(self) -> list[list[int]]:
        """The samples, with those together that all but repeat each other."""
        usual = 2 * self.inputs.var(axis=0).mean() if self.inputs.size else 0
        leaders, found = np.empty_like(self.inputs), list[list[int]]()
        for index, values in enumerate(self.inputs):
            near = min(OF_ITS_CONTRAST * values.var(), OF_THE_USUAL_DIFFERENCE * usual)
            gaps = np.square(leaders[: len(found)] - values).mean(axis=1)
            if gaps.size and gaps.min() <= near:
                found[gaps.argmin()].append(index)
            else:
                leaders[len(found)] = values
                found.append([index])
        return found

    def contrasting_pair(self) -> list[int]:
        """The sample that shows most, and the one whose answers are least like its own."""
        first = int(self.activity.argmax())
        gaps = np.square(self.answers - self.answers[first]).sum(axis=1)
        gaps[first] = -1
        return list(dict.fromkeys([first, int(gaps.argmax())]))

    def liveliest(self, clips: Sequence[range], steps: int) -> range:
        """The run of so many steps in which the answers change most."""
        runs = [clip[start : start + steps] for clip in clips for start in range(0, len(clip), 4)]
        return max(runs, key=lambda run: len(run) * self.answers[run].var(axis=0).sum())

    def extreme(self, count: int) -> list[int]:
        """The faintest and the strongest, on which a float16 layer fails first."""
        order = np.argsort(self.peaks, kind="stable").tolist()
        return sorted({*order[: count // 2], *order[-count // 2 :]})
