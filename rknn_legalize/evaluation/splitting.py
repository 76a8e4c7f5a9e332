"""Which samples set the scales, and which are held out to judge. Each gets its share of events."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from rknn_legalize.evaluation.survey import Survey

Item = TypeVar("Item")
Unit = list[range]  # runs of steps that depend on each other: a scene, or a clip
HELD_OUT = 3  # one unit in this many judges
FEWEST_UNITS = 3  # that must judge, to say anything of other samples
RUNS = 8  # that judge a recurrent model, if they can have these lengths:
SHORTEST_RUN, LONGEST_RUN = 4, 75


def evenly(items: Sequence[Item], most: int) -> list[Item]:
    """At most this many, from all over."""
    places = np.linspace(0, len(items) - 1, min(most, len(items))).round()
    return [items[int(place)] for place in places]


def pieces(run: range, length: int) -> list[range]:
    return [run[start : start + length] for start in range(0, len(run), length)]


def _divided(units: list[Unit], activity: np.ndarray, most_runs: int) -> tuple[Unit, Unit]:
    """The runs that set the scales, and those that judge."""

    def by_activity(runs: Sequence[range]) -> list[range]:
        return sorted(runs, key=lambda run: -activity[run].mean())

    ranked = sorted(units, key=lambda unit: -activity[[i for run in unit for i in run]].mean())
    held = ranked[1::HELD_OUT] or ranked
    judging = evenly(by_activity([run for unit in held for run in unit]), most_runs)
    apart = {run for unit in held if not set(judging).isdisjoint(unit) for run in unit}
    rest = [run for unit in ranked for run in unit if run not in apart]
    return by_activity(rest) or judging, judging


def _joined(runs: list[range], clips: Sequence[range]) -> list[range]:
    """Neighbours in a clip run as one, since a state's error may grow."""
    starts, joined = {clip.start for clip in clips}, list[range]()
    for run in runs:
        goes_on = joined and joined[-1].stop == run.start and run.start not in starts
        joined.append(range(joined.pop().start if goes_on else run.start, run.stop))
    return joined


@dataclass(frozen=True)
class Split:
    """Of the samples, as runs of steps. With no state, each sample is a run."""

    calibration: list[range]
    validation: list[range]
    units: list[int]  # for each step that judges; those with one number are no separate evidence
    sources: int  # the scenes or clips that those come from
    activity: np.ndarray  # of each sample

    @classmethod
    def of_samples(cls, survey: Survey, most_judged: int) -> "Split":
        scenes = [[range(index, index + 1) for index in scene] for scene in survey.scenes()]
        calibration, validation = _divided(scenes, survey.activity, most_judged)
        scene_of = {run: number for number, scene in enumerate(scenes) for run in scene}
        units = [scene_of[run] for run in validation]
        return cls(calibration, validation, units, len(set(units)), survey.activity)

    @classmethod
    def of_clips(cls, survey: Survey, clips: Sequence[range], most_judged: int) -> "Split":
        """Whole clips are held out if there are enough, and otherwise pieces of them."""
        length = int(np.clip(most_judged // RUNS, SHORTEST_RUN, LONGEST_RUN))
        length = max(min(length, sum(map(len, clips)) // (HELD_OUT * FEWEST_UNITS)), 1)
        units = [pieces(clip, length) for clip in clips]
        if len(clips) < HELD_OUT:
            units = [[run] for unit in units for run in unit]
        calibration, judging = _divided(units, survey.activity, max(most_judged // length, 1))
        judging = sorted(judging, key=lambda run: run.start)
        numbers = [number for number, run in enumerate(judging) for _ in run]
        sources = sum(any(run.start in clip for run in judging) for clip in clips)
        validation = _joined(judging, clips)
        calibration = validation if set(calibration) == set(judging) else calibration
        return cls(calibration, validation, numbers, sources, survey.activity)

    @property
    def is_held_out(self) -> bool:
        """Whether the samples that judge set no scale."""
        return self.calibration != self.validation

    @property
    def is_ample(self) -> bool:
        return self.is_held_out and len(set(self.units)) >= FEWEST_UNITS

    def _drawn(self, runs: Sequence[range], most: int) -> list[int]:
        steps = sorted({step for run in runs for step in run}, key=lambda s: (-self.activity[s], s))
        return sorted(evenly(steps, most))

    def calibration_steps(self, most: int) -> list[int]:
        return self._drawn(self.calibration, most)

    def all_steps(self, most: int) -> list[int]:
        return self._drawn([range(len(self.activity))], most)

    def short_runs(self, count: int, length: int) -> list[range]:
        """Among those for calibration."""
        return evenly([piece for run in self.calibration for piece in pieces(run, length)], count)
