"""Which samples set the scales and which judge, and the judging of any model on the latter."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rknn_legalize.formats.samples import Sample
from rknn_legalize.precision.measure import OutputPart, Yardstick

Run = Callable[[Sample], Sample]  # from the original's inputs to its outputs
HELD_OUT = 3  # one sample in this many judges


def evenly(items: Sequence[int], most: int) -> list[int]:
    """At most this many, from all over."""
    places = np.linspace(0, len(items) - 1, min(most, len(items))).round()
    return [items[int(place)] for place in places]


def _shortened(runs: list[range], steps: int) -> list[range]:
    kept = [runs[index] for index in evenly(range(len(runs)), steps)]
    return [run[: max(steps // len(kept), 1)] for run in kept]


@dataclass(frozen=True)
class Division:
    """Of the samples, as runs of steps. Without a state, each sample is a run."""

    calibrating: list[range]
    judging: list[range]

    @classmethod
    def of(cls, clips: Sequence[range], most_judged: int) -> "Division":
        """Whole clips judge if there are enough, and otherwise their ends. One sample does both."""
        if len(clips) < HELD_OUT and min(map(len, clips)) >= HELD_OUT:
            ends = [len(clip) - len(clip) // HELD_OUT for clip in clips]
            starts = [clip[:end] for clip, end in zip(clips, ends, strict=True)]
            rests = [clip[end:] for clip, end in zip(clips, ends, strict=True)]
            return cls(starts, _shortened(rests, most_judged))
        held = list(clips[1::HELD_OUT]) or list(clips)
        longest = max(map(len, held))
        judging = _shortened(held, most_judged) if longest > 1 else held
        judging = [judging[index] for index in evenly(range(len(judging)), most_judged)]
        apart = {run.start for run in judging}
        return cls([clip for clip in clips if clip.start not in apart] or list(clips), judging)

    @property
    def is_honest(self) -> bool:
        """Whether the samples that judge set no scale."""
        return self.calibrating != self.judging

    def calibrating_steps(self, most: int) -> list[int]:
        return evenly([step for run in self.calibrating for step in run], most)

    def short_runs(self, count: int, length: int) -> list[range]:
        """Among the calibrating samples."""
        pieces = [
            run[start : start + length]
            for run in self.calibrating
            for start in range(0, len(run), length)
        ]
        return [pieces[index] for index in evenly(range(len(pieces)), count)]


def streamed(
    run: Run, steps: Iterable[Sample], states: Mapping[str, str], first: Sample
) -> Iterator[tuple[Sample, Sample]]:
    """Each step's inputs and outputs. After the first, a state is what the last step gave."""
    carried = first
    for step in steps:
        outputs = run(feeds := step | carried)
        carried = {name: outputs[source] for name, source in states.items()}
        yield feeds, outputs


@dataclass(frozen=True)
class Exam:
    runs: Sequence[Sequence[Sample]]  # each starts from the float model's state
    states: Mapping[str, str]
    exact: Sequence[Sample]  # the float model's outputs at every step
    yardstick: Yardstick

    @property
    def outputs(self) -> list[str]:
        return list(self.exact[0])

    def answers(self, run: Run) -> list[Sample]:
        return [
            outputs for steps in self.runs for _, outputs in streamed(run, steps, self.states, {})
        ]

    def scores(self, answers: Sequence[Sample]) -> dict[OutputPart, float]:
        return self.yardstick.scores(self.exact, answers)

    def steady_score(self, answers: Sequence[Sample]) -> float:
        return self.yardstick.steady_score(self.exact, answers)

    def noises(self, run: Run) -> np.ndarray:
        """For each part."""
        return self.yardstick.steady_noises(self.exact, self.answers(run))
