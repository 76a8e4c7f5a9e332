"""The float model's answers, which every candidate is judged against."""

from dataclasses import dataclass
from functools import cached_property

from rknn_legalize.flow.divisions import output_parts
from rknn_legalize.flow.job import Job
from rknn_legalize.formats.samples import Sample
from rknn_legalize.precision.exam import Exam
from rknn_legalize.precision.measure import Yardstick

RUN_LENGTH = 8  # steps of a rehearsal, over which a state's error reaches the outputs


@dataclass
class Exams:
    job: Job

    def _exact(self, samples: list[Sample]) -> list[Sample]:
        with self.job.original() as run:
            return list(map(run, samples))

    @cached_property
    def _yardstick(self) -> Yardstick:
        """A state is judged by what it does to the other outputs."""
        job = self.job
        parts = [p for p in output_parts(job) if p.output not in job.options.states.values()]
        judged = [job.samples[step] for run in job.division.judging for step in run]
        calibrating = job.bench.samples if job.division.is_honest else ()
        return Yardstick.of(parts, self._exact([*calibrating, *judged]))

    def _on(self, runs: list[range]) -> Exam:
        steps = [[self.job.samples[step] for step in run] for run in runs]
        exact = self._exact([sample for run in steps for sample in run])
        return Exam(steps, self.job.options.states, exact, self._yardstick)

    @cached_property
    def final(self) -> Exam:
        """On the samples that set no scale."""
        return self._on(self.job.division.judging)

    def rehearsal(self, steps: int) -> Exam:
        """On about this many of the others."""
        length = min(RUN_LENGTH, steps) if self.job.options.states else 1
        return self._on(self.job.division.short_runs(steps // length, length))
