"""The int8 error on the user's data by our emulation, and the search for a plan that lowers it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from rknn_legalize.evaluation.scoring import DECIBELS_PER_DOUBLING, decibels, merit
from rknn_legalize.evaluation.validation import ValidationSet
from rknn_legalize.flow.job import Job
from rknn_legalize.flow.references import References
from rknn_legalize.flow.rewriting import Attempt, rewrite
from rknn_legalize.flow.search import Move, improved
from rknn_legalize.precision.blaming import noisiest
from rknn_legalize.precision.channels import GATES
from rknn_legalize.precision.emulation import Emulation
from rknn_legalize.precision.equalizing import scalable_inputs
from rknn_legalize.precision.rounding import rounded_tensors
from rknn_legalize.precision.streams import has_streams
from rknn_legalize.records import Int8Estimate, Noise
from rknn_legalize.rewrite.decisions import Plan, Share
from rknn_legalize.targets import Target, precisions_of
from rknn_legalize.verify.runtime import RuntimeFailure

OF_LITTLE_USE = 10.0  # dB: the error is a third of the signal
CLEAR_GAIN = 1.0  # dB; the estimate moves by about this much with the samples
DEARER = 1.2  # what any gain may add to the estimated cycles; PP-OCR's gates take 1.17 on rv1103b
SMALL_COST = 100_000  # cycles, a tenth of a millisecond, that --deploy may add besides
CAUSES = 8


def _emulation(job: Job, attempt: Attempt) -> Emulation:
    graph, result = attempt.graph, attempt.result
    ranges = job.bench.behind(attempt.parts.head).extremes(graph, rounded_tensors(graph))
    return Emulation(job.runtime, graph, result.main, result.chain(), ranges)


@dataclass
class Estimate:
    attempt: Attempt
    score: float  # dB, to compare by
    outputs: list[Noise]

    @classmethod
    def of(cls, attempt: Attempt, emulation: Emulation, validation: ValidationSet) -> "Estimate":
        answers = validation.answers(emulation.rounding(emulation.causes, validation.outputs))
        outputs = [
            Noise(
                name,
                decibels(*([row[name] for row in rows] for rows in (validation.exact, answers))),
            )
            for name, like in validation.exact[0].items()
            if getattr(like, "dtype", "") in ("f", "d", "e") and like.size
        ]
        return cls(attempt, merit(validation.noises(answers)), outputs)

    @property
    def cycles(self) -> int:
        return self.attempt.report.cost_after.cycles if self.attempt.report.cost_after else 0


@dataclass
class Tuner:
    job: Job
    target: Target
    references: References
    tried: list[Estimate] = field(default_factory=list)
    best: Estimate = field(init=False)

    def estimate(self, plan: Plan) -> Estimate:
        changes = ", ".join(plan.tuning.described()) or "as it is"
        self.job.options.announce(f"Tuning for int8: {changes}")
        attempt = rewrite(self.job, self.target, plan)
        with _emulation(self.job, attempt) as emulation:
            self.tried.append(Estimate.of(attempt, emulation, self.references.held_out[0]))
        return self.tried[-1]

    def is_affordable(self, estimate: Estimate) -> bool:
        first = self.tried[0]
        fits_as_well = len(estimate.attempt.report.errors) <= len(first.attempt.report.errors)
        allowance = SMALL_COST if self.job.options.deploy else 0
        doublings = math.log2(max(estimate.cycles, 1) / max(first.cycles, 1))
        pays = estimate.score - first.score > DECIBELS_PER_DOUBLING * doublings
        is_cheap = estimate.cycles <= DEARER * first.cycles + allowance
        return fits_as_well and (is_cheap or (pays and self.job.options.tune_int8))

    def is_better(self, estimate: Estimate, best: Estimate) -> bool:
        bolder = best.attempt.plan.tuning.margins and not estimate.attempt.plan.tuning.margins
        needed = CLEAR_GAIN if best is self.tried[0] or bolder else 0
        is_clear = estimate.score > best.score + needed
        return is_clear and self.is_affordable(estimate)

    def change(self, **changes: object) -> Move[Estimate]:
        def move(best: Estimate) -> Iterator[Estimate]:
            plan = best.attempt.plan.tuned(fold=True, **changes)
            if all(plan != each.attempt.plan for each in self.tried):
                yield self.estimate(plan)

        return move

    def moves(self, plan: Plan) -> Iterator[Move[Estimate]]:
        graph = self.job.imported().graph
        self.tried[0].attempt.driver.recognize(graph)
        kinds = {node.kind for node in (*graph.nodes(), *self.tried[0].attempt.graph.nodes())}
        gates = tuple(gate for gate in GATES if gate in kinds)
        ports = min(plan.head, plan.tail) >= Share.CHEAP and not self.job.others
        stream = {"stream": "turned"} if has_streams(graph) else {}
        yield self.change(strength=0.85, gates=gates, ports=ports, **stream)
        if gates:
            yield self.change(strength=0.85, gates=(), ports=ports, **stream)
        if stream and not self.job.others:
            yield self.change(strength=0.85, split=True, ports=ports, **stream)
        for strength in (0.75, 0.95):
            yield self.change(strength=strength, margins=False, gates=gates, ports=ports)
        if ports and self.target.has_int8_ports and scalable_inputs(graph, self.job.pixels):
            yield self.change(planes=True)
        if plan.tail >= Share.CHEAP and not self.job.others:
            yield self.change(output_scales=True)

    def search(self, plan: Plan) -> None:
        self.best = improved(self.estimate(plan), self.moves(plan), self.is_better)


def tuned(job: Job, target: Target, references: References, plan: Plan) -> Tuner | None:
    if not job.calibrates_for(target) or target.quantization:
        job.notes.append("Nothing was tuned, since this build does not quantize the model to int8.")
        return None
    tuner = Tuner(job, target, references)
    tuner.search(plan)
    return tuner


def estimate_for(job: Job, references: References, attempt: Attempt, tuner: Tuner | None) -> None:
    """A tuned result has seen every sample, so its twin from the search stands for it."""
    report, judged = attempt.report, attempt
    if tuner and tuner.best.attempt.plan.tuning == attempt.plan.tuning:
        judged = tuner.best.attempt
    job.options.progress("Estimating the int8 error")
    try:
        with _emulation(job, judged) as emulation:
            if not (outputs := Estimate.of(judged, emulation, references.held_out[0]).outputs):
                return
            worst = min(outputs, key=lambda each: each.decibels)
            blamed = noisiest(emulation, job.bench.samples[0], worst.name, CAUSES)
    except RuntimeFailure as failure:  # as with a custom operator
        report.notes.append(f"The int8 error was not estimated: {failure}")
        return
    causes = [Noise(tensor.name if tensor else "all weights", ratio) for tensor, ratio in blamed]
    is_tuned = tuner and attempt.plan.tuning != tuner.tried[0].attempt.plan.tuning
    changes = attempt.plan.tuning.described() if is_tuned else []
    report.int8 = Int8Estimate(outputs, causes, tuner.tried[0].outputs if tuner else [], changes)
    if worst.decibels < OF_LITTLE_USE:
        remedies = {
            "--tune-int8": not job.options.tune_int8,
            "--deploy, which searches for an accurate build": True,
            "--precision fp16": "fp16" in precisions_of(attempt.driver.target.family),
            "training with quantization": True,
        }
        listed = ", or ".join(remedy for remedy, is_open in remedies.items() if is_open)
        report.warnings.append(
            f'In int8, "{worst.name}" is estimated at {worst.decibels:.0f} dB signal to noise, '
            f"which is of little use. Try {listed}."
        )
