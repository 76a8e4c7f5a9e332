"""Builds a candidate, and judges it in the vendor's simulator on samples that set no scale."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from rknn_legalize.deploy.program import Program
from rknn_legalize.evaluation.parts import OutputPart
from rknn_legalize.evaluation.scoring import DECIBELS_PER_DOUBLING, PERFECT, UNDEFINED, Score, merit
from rknn_legalize.flow.job import Job
from rknn_legalize.flow.mixing import Mixer, Precision
from rknn_legalize.flow.recipes import program_for
from rknn_legalize.flow.references import References
from rknn_legalize.flow.rewriting import Attempt
from rknn_legalize.formats.samples import Sample
from rknn_legalize.options import DEFAULT_ACCURACY
from rknn_legalize.partition.sharing import host_cycles
from rknn_legalize.toolkit.compiler import Compiler
from rknn_legalize.toolkit.log import Log
from rknn_legalize.toolkit.runner import Build, SimulatorFailure

SMALL_COST = 5_000_000  # cycles, some milliseconds: below this, little accuracy is traded for time
CYCLES_PER_COMMAND_BYTE = 0.25  # a guess: the NPU reads its register commands on every run
INT8 = Precision()  # as the toolkit quantizes by itself


@dataclass(frozen=True, eq=False)
class Judged:
    label: str
    attempt: Attempt
    program: Program
    build: Build
    cost: float
    host_cycles: int
    answers: list[Sample] = field(default_factory=list)  # none, if it does not run
    scores: dict[OutputPart, Score] = field(default_factory=dict)
    merit: float = -math.inf  # dB, to compare by
    suffices: bool = False
    precision: Precision = INT8

    @property
    def runs(self) -> bool:
        return bool(self.answers)

    @property
    def worst(self) -> float:
        figures = (score.decibels for score in self.scores.values())
        return min(figures, default=PERFECT) if self.runs else -math.inf


@dataclass
class Judge:
    job: Job
    compiler: Compiler
    references: References
    tried: list[Judged] = field(default_factory=list)

    @property
    def goal(self) -> float:
        """With a metric, candidates are still ranked by decibels."""
        return (
            math.inf if self.job.options.metric else self.job.options.accuracy or DEFAULT_ACCURACY
        )

    def of_attempt(self, label: str, attempt: Attempt) -> Judged:
        program = program_for(self.job, self.compiler.target, attempt, self.job.bench.samples)
        return self.of_program(label, attempt, program)

    def of_precision(self, label: str, base: Judged, mixer: Mixer, precision: Precision) -> Judged:
        program = replace(base.program, recipe=mixer.recipe(precision))
        return self.of_program(label, base.attempt, program, precision)

    def of_program(
        self, label: str, attempt: Attempt, program: Program, precision: Precision = INT8
    ) -> Judged:
        job, compiler = self.job, self.compiler
        build = compiler.build(program.recipe, f"the result ({label})", keep=True)
        on_host = host_cycles(attempt.parts, job.pixels)
        cost = on_host + compiler.cost(build)
        cost += CYCLES_PER_COMMAND_BYTE * build.command_bytes
        judged = Judged(label, attempt, program, build, cost, on_host, precision=precision)
        if build.runs_on(compiler.target):
            try:
                judged = self._simulated(judged)
                job.options.announce(f"  {judged.worst:.1f} dB, {build.cycles:,} cycles")
            except SimulatorFailure as failure:
                judged = replace(judged, build=Build("refused", Log(errors=[str(failure)])))
        self.tried.append(judged)
        return judged

    def _simulated(self, judged: Judged) -> Judged:
        sets, metric = self.references.held_out, self.job.options.metric
        with judged.program.simulated(self.compiler.toolkit, self.job.runtime) as run:
            answers = [each.answers(run) for each in sets]
            pairs = list(zip(sets, answers, strict=True))
            scores = {p: score for each, got in pairs for p, score in each.scores(got).items()}
            noises = np.concatenate([each.noises(got) for each, got in pairs])
            if any(layer.dtype == "float16" for layer in judged.build.log.layers):
                extremes = self.references.extremes
                found = extremes.scores(extremes.answers(run))
                scores |= {p: score for p, score in found.items() if score.decibels == UNDEFINED}
            judged = replace(judged, answers=answers[0], scores=scores, merit=merit(noises))
            if judged.worst == UNDEFINED:
                return replace(judged, merit=UNDEFINED)
            return replace(
                judged, suffices=bool(metric(run)) if metric else judged.worst >= self.goal
            )

    def fits_memory(self, judged: Judged) -> bool:
        build, limit = judged.build, self.job.options.memory_bytes
        return not limit or build.file_bytes + build.memory_bytes <= limit

    def is_better(self, one: Judged, other: Judged) -> bool:
        """Of two that suffice, the cheaper. Otherwise accuracy is traded against cost."""

        def rank(judged: Judged) -> tuple[object, ...]:
            accuracy = 0 if judged.suffices else judged.merit
            value = accuracy - DECIBELS_PER_DOUBLING * math.log2(SMALL_COST + judged.cost)
            return judged.runs, self.fits_memory(judged), judged.suffices, value

        return one.runs and rank(one) > rank(other)
