"""The float model's answers, which every candidate is judged against."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

from rknn_legalize.evaluation.parts import by_spread
from rknn_legalize.evaluation.scoring import Scorer
from rknn_legalize.evaluation.validation import ValidationSet
from rknn_legalize.flow.divisions import output_parts
from rknn_legalize.flow.job import Job
from rknn_legalize.formats.data import cut_to
from rknn_legalize.formats.samples import Sample
from rknn_legalize.toolkit.recipe import fingerprint

RUN_LENGTH = 8  # steps, over which a state's error reaches the outputs
EXTREME_SAMPLES = 12


@dataclass
class References:
    job: Job

    def _exact(self, size: Job, samples: Sequence[Sample]) -> list[Sample]:
        with size.original() as run:
            return [run(cut_to(sample, size.input_types)) for sample in samples]

    def _steps(self, runs: Sequence[range], size: Job) -> list[list[Sample]]:
        return [[cut_to(self.job.samples[step], size.input_types) for step in run] for run in runs]

    def _held_out_at(self, size: Job) -> ValidationSet:
        """A state is judged by what it does to the other outputs."""
        job, split, feedback = self.job, self.job.split, self.job.feedback
        runs = self._steps(split.validation, size)
        exact = self._exact(size, [sample for run in runs for sample in run])
        seen = exact + self._exact(size, job.bench.samples if split.is_held_out else ())
        known = (part for part in output_parts(size) if part.output not in feedback.pairs.values())
        parts = [each for part in known for each in by_spread(part, seen)]
        if size is not job:
            parts = [replace(part, label=f"{part.label}, at {size.size_label}") for part in parts]
        return ValidationSet(
            runs, feedback, exact, Scorer.of(parts, seen), split.units, split.sources
        )

    @cached_property
    def held_out(self) -> list[ValidationSet]:
        """On the samples that set no scale: at each size, the largest first."""
        return [self._held_out_at(size) for size in (self.job, *self.job.others)]

    @cached_property
    def fingerprint(self) -> str:
        """Of all that a measurement depends on, besides the candidate."""
        job = self.job
        judged = (sample for each in self.held_out for run in each.runs for sample in run)
        settings = job.split.calibration, job.split.units, job.feedback.pairs, job.pixels
        return fingerprint([job.reference], chain(job.whole_bench.samples, judged), settings)

    def _on(self, runs: Sequence[range]) -> ValidationSet:
        steps = self._steps(runs, self.job)
        exact = self._exact(self.job, [sample for run in steps for sample in run])
        return replace(self.held_out[0], runs=steps, exact=exact, units=())

    def for_tuning(self, steps: int) -> ValidationSet:
        """On about this many of the others."""
        length = min(RUN_LENGTH, steps) if self.job.feedback.pairs else 1
        return self._on(self.job.split.short_runs(steps // length, length))

    @cached_property
    def extremes(self) -> ValidationSet:
        """Those on which float16 is likeliest to give no number."""
        return self._on(
            [range(step, step + 1) for step in self.job.survey.extreme(EXTREME_SAMPLES)]
        )
