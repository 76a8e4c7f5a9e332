"""Samples with the float model's answers, against which any model can be judged."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rknn_legalize.evaluation.parts import OutputPart
from rknn_legalize.evaluation.scoring import Score, Scorer
from rknn_legalize.evaluation.survey import Run
from rknn_legalize.formats.samples import Sample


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
class ValidationSet:
    runs: Sequence[Sequence[Sample]]  # each starts from the float model's state
    states: Mapping[str, str]
    exact: Sequence[Sample]  # the float model's outputs at every step
    scorer: Scorer
    units: Sequence[int] = ()  # for each step; see Scorer.scores
    sources: int = 0

    @property
    def outputs(self) -> list[str]:
        return list(self.exact[0])

    def answers(self, run: Run) -> list[Sample]:
        return [
            outputs for steps in self.runs for _, outputs in streamed(run, steps, self.states, {})
        ]

    def answers_in_step(self, run_each: Callable[[list[Sample]], list[Sample]]) -> list[Sample]:
        """The same, with one step of each run at a time."""
        found: list[list[Sample]] = [[] for _ in self.runs]
        for step in range(max(map(len, self.runs))):
            going = [n for n, steps in enumerate(self.runs) if step < len(steps)]
            carried = (
                {name: found[n][-1][source] for name, source in self.states.items() if step}
                for n in going
            )
            feeds = [self.runs[n][step] | state for n, state in zip(going, carried, strict=True)]
            for number, outputs in zip(going, run_each(feeds), strict=True):
                found[number].append(outputs)
        return [outputs for steps in found for outputs in steps]

    def scores(self, answers: Sequence[Sample]) -> dict[OutputPart, Score]:
        return self.scorer.scores(self.exact, answers, self.units, self.sources)

    def noises(self, answers: Sequence[Sample]) -> np.ndarray:
        """For each part."""
        return self.scorer.noises(self.exact, answers)
