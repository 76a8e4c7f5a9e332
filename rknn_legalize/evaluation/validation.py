"""Samples with the float model's answers, against which any model can be judged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rknn_legalize.evaluation.feedback import Feedback
from rknn_legalize.evaluation.parts import OutputPart
from rknn_legalize.evaluation.scoring import Score, Scorer
from rknn_legalize.evaluation.survey import Run
from rknn_legalize.formats.samples import Sample


@dataclass(frozen=True)
class ValidationSet:
    runs: Sequence[Sequence[Sample]]  # each starts from the float model's state
    feedback: Feedback
    exact: Sequence[Sample]  # the float model's outputs at every step
    scorer: Scorer
    units: Sequence[int] = ()  # for each step; see Scorer.scores
    sources: int = 0

    @property
    def outputs(self) -> list[str]:
        return list(self.exact[0])

    def answers(self, run: Run) -> list[Sample]:
        streams = (self.feedback.streamed(run, steps, {}) for steps in self.runs)
        return [outputs for stream in streams for _, outputs in stream]

    def answers_in_step(self, run_each: Callable[[list[Sample]], list[Sample]]) -> list[Sample]:
        """The same, with one step of each run at a time."""
        found: list[list[Sample]] = [[] for _ in self.runs]
        carried: list[Sample] = [{} for _ in self.runs]
        for step in range(max(map(len, self.runs))):
            going = [n for n, steps in enumerate(self.runs) if step < len(steps)]
            feeds = [self.runs[n][step] | carried[n] for n in going]
            for number, given, outputs in zip(going, feeds, run_each(feeds), strict=True):
                found[number].append(outputs)
                carried[number] = self.feedback.after(given, outputs)
        return [outputs for steps in found for outputs in steps]

    def scores(self, answers: Sequence[Sample]) -> dict[OutputPart, Score]:
        return self.scorer.scores(self.exact, answers, self.units, self.sources)

    def noises(self, answers: Sequence[Sample]) -> np.ndarray:
        """For each part."""
        return self.scorer.noises(self.exact, answers)
