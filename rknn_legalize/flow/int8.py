"""The int8 error on the user's data by our emulation, and the search for a plan that lowers it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from rknn_legalize.flow.exams import Exams
from rknn_legalize.flow.job import Job
from rknn_legalize.flow.rewriting import Attempt, rewrite
from rknn_legalize.flow.search import Move, improved
from rknn_legalize.precision.blaming import noisiest
from rknn_legalize.precision.channels import GATES
from rknn_legalize.precision.emulation import Emulation
from rknn_legalize.precision.exam import Exam
from rknn_legalize.precision.measure import decibels
from rknn_legalize.precision.rounding import rounded_tensors
from rknn_legalize.precision.streams import has_streams
from rknn_legalize.records import Int8Estimate, Noise
from rknn_legalize.rewrite.decisions import Plan, Share
from rknn_legalize.targets import Target, precisions_of
from rknn_legalize.verify.runtime import RuntimeFailure

OF_LITTLE_USE = 10.0  # dB: the error is a third of the signal
CLEAR_GAIN = 1.0  # dB; the estimate moves by about this much with the samples
DEARER = 1.08  # the most that tuning may add to the estimated cycles
CAUSES = 8


def _emulation(job: Job, attempt: Attempt) -> Emulation:
    graph, result = attempt.graph, attempt.result
    ranges = job.bench.behind(attempt.parts.head).extremes(graph, rounded_tensors(graph))
    return Emulation(job.runtime, graph, result.main, result.chain(), ranges)


@dataclass
class Estimate:
    attempt: Attempt
    worst: float  # dB, of any part of an output against its variation
    outputs: list[Noise]

    @classmethod
    def of(cls, attempt: Attempt, emulation: Emulation, exam: Exam) -> "Estimate":
        answers = exam.answers(emulation.rounding(emulation.causes, exam.outputs))
        outputs = [
            Noise(name, decibels(*([row[name] for row in rows] for rows in (exam.exact, answers))))
            for name, like in exam.exact[0].items()
            if getattr(like, "dtype", "") in ("f", "d", "e") and like.size
        ]
        return cls(attempt, min(exam.scores(answers).values(), default=0), outputs)

    @property
    def cycles(self) -> int:
        return self.attempt.report.cost_after.cycles if self.attempt.report.cost_after else 0


@dataclass
class Tuner:
    job: Job
    target: Target
    exams: Exams
    tried: list[Estimate] = field(default_factory=list)

    def estimate(self, plan: Plan) -> Estimate:
        changes = ", ".join(plan.tuning.described()) or "as it is"
        self.job.options.announce(f"Tuning for int8: {changes}")
        attempt = rewrite(self.job, self.target, plan)
        with _emulation(self.job, attempt) as emulation:
            self.tried.append(Estimate.of(attempt, emulation, self.exams.final))
        return self.tried[-1]

    def is_affordable(self, estimate: Estimate) -> bool:
        first = self.tried[0]
        fits_as_well = len(estimate.attempt.report.errors) <= len(first.attempt.report.errors)
        return fits_as_well and estimate.cycles <= DEARER * first.cycles

    def is_better(self, estimate: Estimate, best: Estimate) -> bool:
        is_clear = estimate.worst > max(best.worst, self.tried[0].worst + CLEAR_GAIN)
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
        ports = min(plan.head, plan.tail) >= Share.CHEAP
        stream = {"stream": "turned"} if has_streams(graph) else {}
        yield self.change(strength=0.75, gates=gates, ports=ports, **stream)
        yield self.change(strength=0.75, gates=(), ports=ports, **stream)
        if stream:
            yield self.change(strength=0.75, stream="")
            yield self.change(split=True)
        for strength in (0.95, 0.5):
            yield self.change(strength=strength, ports=ports)

    def best(self, plan: Plan) -> Estimate:
        return improved(self.estimate(plan), self.moves(plan), self.is_better)


def tuned(job: Job, target: Target, exams: Exams, plan: Plan) -> tuple[Plan, list[Noise]]:
    """The plan whose worst output is best, and the outputs without any tuning."""
    if not job.calibrates_for(target):
        job.notes.append("Nothing was tuned, since this build does not quantize the model to int8.")
        return plan, []
    tuner = Tuner(job, target, exams)
    return tuner.best(plan).attempt.plan, tuner.tried[0].outputs


def estimate_for(job: Job, exams: Exams, attempt: Attempt, untuned: list[Noise]) -> None:
    report = attempt.report
    job.options.progress("Estimating the int8 error")
    try:
        with _emulation(job, attempt) as emulation:
            if not (outputs := Estimate.of(attempt, emulation, exams.final).outputs):
                return
            worst = min(outputs, key=lambda each: each.decibels)
            blamed = noisiest(emulation, job.bench.samples[0], worst.name, CAUSES)
    except RuntimeFailure as failure:  # as with a custom operator
        report.notes.append(f"The int8 error was not estimated: {failure}")
        return
    causes = [Noise(tensor.name if tensor else "all weights", ratio) for tensor, ratio in blamed]
    report.int8 = Int8Estimate(outputs, causes, untuned, attempt.plan.tuning.described())
    if worst.decibels < OF_LITTLE_USE and not report.search:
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
