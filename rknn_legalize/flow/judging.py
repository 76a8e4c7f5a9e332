"""How accurate a candidate is: in the vendor's simulator, and sooner by our emulation of int8."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from rknn_legalize.deploy.program import Program
from rknn_legalize.evaluation.comparing import simulated_accuracy
from rknn_legalize.evaluation.scoring import PERFECT, UNDEFINED, Score, decibels, merit
from rknn_legalize.evaluation.survey import Run
from rknn_legalize.flow.context import Context
from rknn_legalize.flow.job import Job
from rknn_legalize.flow.rewriting import Rewritten
from rknn_legalize.formats.files import Source
from rknn_legalize.ir.graph import Node
from rknn_legalize.precision.emulation import Emulation
from rknn_legalize.precision.rounding import rounded_tensors
from rknn_legalize.records import Accuracy, Agreement, Noise
from rknn_legalize.rewrite.decisions import Plan
from rknn_legalize.targets import Target
from rknn_legalize.toolkit.runner import Build, SimulatorFailure
from rknn_legalize.verify.slots import Slot


def choices_of(rewritten: Rewritten, plan: Plan, target: Target) -> list[str]:
    """Exactly what this candidate has, of all that a search can choose."""
    shares = (("head", rewritten.parts.head), ("tail", rewritten.parts.tail))
    on_host = [f"{role} ({len(part.nodes())} operators)" for role, part in shares if part]
    precision = plan.precision
    has = {
        f"{' and '.join(on_host)} on the host": bool(on_host),
        "approximated": bool(rewritten.approximations),
        **dict.fromkeys(plan.tuning.described(), True),
        "pictures through a barrier": plan.tuning.picture_barriers,
        f"the host's tables in {precision.tables}": bool(precision.tables),
        "all in float16": precision.float16,
        "weights fitted": precision.fitted,
        "ranges fitted": bool(precision.ranges),
        f"{len(precision.wide)} nodes in {target.wide_type}": bool(precision.wide),
    }
    return [choice for choice, is_made in has.items() if is_made]


def label_of(rewritten: Rewritten, plan: Plan, target: Target) -> str:
    """By the latest two of its choices."""
    tuning, plan = plan.tuning.described(), plan.quantized(tables="")
    short = ("tuned" if each in tuning else each for each in choices_of(rewritten, plan, target))
    return ", ".join(list(dict.fromkeys(short))[-2:]) or target.quantization or target.precision


@dataclass(frozen=True)
class Simulation:
    scores: Mapping[str, Score] = field(default_factory=dict)  # by the label of each part
    merit: float = -math.inf  # dB, to rank by
    outputs: Sequence[Accuracy] = ()
    passes_metric: bool = False
    failure: str = ""  # of the simulator itself

    @property
    def worst(self) -> float:
        return min((each.decibels for each in self.scores.values()), default=PERFECT)

    @classmethod
    def restored(cls, facts: dict[str, Any]) -> "Simulation":
        for each in facts["outputs"]:
            each["parts"] = [Noise(**part) for part in each["parts"]]
            each["agreements"] = [Agreement(**figure) for figure in each["agreements"]]
        scores = {label: Score(*score) for label, score in facts["scores"].items()}
        return cls(scores, facts["merit"], [Accuracy(**each) for each in facts["outputs"]])


def _judged(context: Context, program: Program, run: Run, has_float16: bool) -> Simulation:
    sets, metric = context.references.held_out, context.job.options.metric
    answered = [(each, each.answers(run)) for each in sets]
    scores = {p.label: score for each, got in answered for p, score in each.scores(got).items()}
    if has_float16:
        extremes = context.references.extremes
        found = extremes.scores(extremes.answers(run))
        scores |= {p.label: score for p, score in found.items() if score.decibels == UNDEFINED}
    outputs = simulated_accuracy("legalized", sets[0].scorer, sets[0].exact, answered[0][1])
    if any(score.decibels == UNDEFINED for score in scores.values()):
        return Simulation(scores, UNDEFINED, outputs)
    noises = np.concatenate([each.noises(got) for each, got in answered])
    if not metric:
        return Simulation(scores, merit(noises), outputs)
    with program.as_original(run, context.job.runtime) as whole:
        return Simulation(scores, merit(noises), outputs, bool(metric(whole)))


def simulated(context: Context, rewritten: Rewritten, program: Program, build: Build) -> Simulation:
    """On the samples that set no scale."""
    job, compiler, recipe = context.job, context.compiler, program.recipe

    def measured() -> Simulation:
        with program.simulated(compiler.pool.free_for(recipe), job.runtime) as run:
            return _judged(
                context, program, run, any(e.dtype == "float16" for e in build.log.layers)
            )

    key = (
        "simulated",
        compiler.toolkit.version,
        rewritten.fingerprint,
        recipe.fingerprint,
        recipe.mix,
        program.tables,
    )
    try:
        if job.options.metric:  # which no key can stand for
            found = measured()
        else:
            found = Simulation.restored(context.remembered(key, lambda: asdict(measured())))
    except SimulatorFailure as failure:
        return Simulation(failure=str(failure))
    job.options.announce(f"  {found.worst:.1f} dB, {build.cycles:,} cycles")
    return found


@dataclass(frozen=True)
class Estimate:
    merit: float  # dB, to rank by
    worst: float  # dB, by the measure of the search
    outputs: Mapping[str, float]  # plain signal to noise of each


def emulation_of(
    job: Job, rewritten: Rewritten, fitted: Mapping[Node, np.ndarray] = {}
) -> Emulation:
    """With the ranges that the samples give, which takes no toolkit."""
    graph = rewritten.graph
    ranges = job.bench.behind(rewritten.parts.head).extremes(graph, rounded_tensors(graph))
    return Emulation(job.runtime, graph, rewritten.main, rewritten.chain, ranges, fitted)


def estimated(context: Context, rewritten: Rewritten) -> Estimate:
    def measured() -> dict[str, Any]:
        held_out = context.references.held_out[0]
        with emulation_of(context.job, rewritten) as emulation:
            answers = emulation.answers(held_out, emulation.causes)
        outputs = {
            name: decibels([row[name] for row in held_out.exact], [row[name] for row in answers])
            for name, like in held_out.exact[0].items()
            if getattr(like, "dtype", "") in ("f", "d", "e") and like.size
        }
        worst = min((each.decibels for each in held_out.scores(answers).values()), default=PERFECT)
        return asdict(Estimate(merit(held_out.noises(answers)), worst, outputs))

    return Estimate(**context.remembered(("estimate", rewritten.fingerprint), measured))


def worst_in_floats(context: Context, chain: Sequence[Source]) -> float:
    """In dB, of parts that onnxruntime runs in turn."""
    held_out = context.references.held_out[0]
    with Slot(context.job.runtime, chain) as slot:
        answers = held_out.answers(lambda sample: slot.run(sample).fetch(held_out.outputs))
    return min((each.decibels for each in held_out.scores(answers).values()), default=PERFECT)
