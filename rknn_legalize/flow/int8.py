"""The int8 error on the user's data, and --tune-int8's search for a plan that lowers it."""

from dataclasses import dataclass, field, replace

from rknn_legalize.flow.job import Job
from rknn_legalize.flow.rewriting import Attempt, legalized_graph
from rknn_legalize.formats.samples import Sample
from rknn_legalize.ir.graph import Graph
from rknn_legalize.legality.cost import estimate
from rknn_legalize.legality.diagnosis import diagnose
from rknn_legalize.passes import RULES
from rknn_legalize.precision.channels import GATES
from rknn_legalize.precision.emulation import Emulation
from rknn_legalize.precision.streams import has_streams
from rknn_legalize.records import Int8Estimate, Noise
from rknn_legalize.rewrite.decisions import Plan
from rknn_legalize.rewrite.driver import Driver
from rknn_legalize.targets import Target, precisions_of
from rknn_legalize.targets.quantized import suited_to
from rknn_legalize.verify.runtime import RuntimeFailure
from rknn_legalize.verify.slots import Slot

OF_LITTLE_USE = 10.0  # dB: the error is a third of the signal
CLEAR_GAIN = 0.5  # dB; the estimate moves by about this much with the samples
DEARER = 1.08  # the most that tuning may add to the estimated cycles
CAUSES = 8


def _applies(job: Job, target: Target) -> bool:
    return job.options.data is not None and suited_to(job.imported().graph, target).calibrates


@dataclass
class Trial:
    plan: Plan
    outputs: dict[str, float]
    cycles: int
    errors: int

    @property
    def worst(self) -> float:
        return min(self.outputs.values(), default=0)


@dataclass
class Tuner:
    job: Job
    target: Target
    exact: list[Sample] = field(default_factory=list)

    def graph(self, plan: Plan) -> Graph:
        # The odd samples judge, so they must not set any channel's factor either.
        return legalized_graph(
            self.job, self.target, plan, self.job.bench.on(self.job.bench.samples[::2])
        )

    def tried(self, plan: Plan, graph: Graph | None = None) -> Trial:
        self.job.options.announce(
            f"Tuning for int8: {', '.join(plan.tuning.described()) or 'as it is'}"
        )
        graph = graph or self.graph(plan)
        self.exact = self.exact or self.job.bench.outputs(graph)
        outputs = Emulation.of(graph, self.job.bench, calibrating=slice(0, None, 2)).held_out(
            self.exact
        )
        errors = sum(each.severity == "error" for each in diagnose(graph, self.target))
        return Trial(plan, outputs, estimate(graph, self.target).cycles, errors)


def tuned(job: Job, target: Target, plan: Plan) -> tuple[Plan, list[Noise]]:
    """The plan whose worst output is best, and the outputs without any tuning."""
    if not _applies(job, target):
        job.notes.append("Nothing was tuned, since this build does not quantize the model to int8.")
        return plan, []
    tuner, graph = Tuner(job, target), job.imported().graph
    Driver(RULES, target, job.runtime.evaluate).recognize(graph)
    present = {node.kind for node in graph.nodes()} | {
        "HardSwish" for n in graph.nodes() if n.kind in ("Clip", "HardSigmoid")
    }
    first = best = tuner.tried(plan)

    def consider(**changes: object) -> None:
        nonlocal best
        tuning = replace(best.plan.tuning, **changes)  # type: ignore[arg-type]
        if tuning not in seen:
            seen.add(tuning)
            trial = tuner.tried(replace(plan, tuning=tuning))
            affordable = trial.cycles <= DEARER * first.cycles and trial.errors <= first.errors
            if affordable and trial.worst > max(best.worst, first.worst + CLEAR_GAIN):
                best = trial

    seen = {plan.tuning}
    gates = tuple(gate for gate in GATES if gate in present)
    consider(fold=True, strength=0.75, gates=gates)
    consider(fold=True, strength=0.75, gates=())
    if has_streams(graph):
        consider(fold=True, stream="turned", strength=0.75)
        if not best.plan.tuning.stream and not gates:
            consider(fold=True, stream="centred", strength=0.75)
        consider(fold=True, split=True)
    for strength in (0.95, 0.5):
        consider(fold=True, strength=strength)
    return best.plan, [Noise(*pair) for pair in first.outputs.items()]


def report_on(job: Job, target: Target, attempt: Attempt, untuned: list[Noise]) -> None:
    if _applies(job, target):
        try:
            _estimate(job, target, attempt, untuned)
        except RuntimeFailure as failure:  # as with a custom operator
            attempt.report.notes.append(f"The int8 error was not estimated: {failure}")


def _estimate(job: Job, target: Target, attempt: Attempt, untuned: list[Noise]) -> None:
    report, graph, bench = attempt.report, attempt.graph, job.bench
    job.options.progress("Estimating the int8 error")
    if head := attempt.result.before:
        names = [value.name for value in head.model.graph.output]
        with Slot(job.runtime, [head]) as slot:
            bench = bench.on([sample | slot.run(sample).fetch(names) for sample in bench.samples])
    exact = bench.outputs(graph)
    emulation = Emulation.of(graph, bench)
    if not (outputs := emulation.held_out(exact, folds=2)):
        return
    worst = min(outputs, key=outputs.__getitem__)
    causes = [
        Noise(t.name if t else "all weights", ratio)
        for t, ratio in emulation.blame(exact[0], worst, CAUSES)
    ]
    tuning = attempt.plan.tuning.described()
    noises = [Noise(*pair) for pair in outputs.items()]
    if untuned and not tuning:  # the search judged on fewer samples, which would look like a gain
        untuned = noises
    report.int8 = Int8Estimate(noises, causes, untuned, tuning)
    if outputs[worst] < OF_LITTLE_USE:
        remedies = ["--tune-int8"] * (not job.options.tune_int8) + ["--precision fp16"] * (
            "fp16" in precisions_of(target.family)
        )
        remedies += [
            "--outputs with --host-tail, to end before its noisiest tensors",
            "training with quantization",
        ]
        report.warnings.append(
            f'In int8, "{worst}" is estimated at {outputs[worst]:.0f} dB signal to noise, which is '
            f"of little use. Try {', or '.join(remedies)}."
        )
