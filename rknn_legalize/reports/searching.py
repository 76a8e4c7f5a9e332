"""What the report says of accuracy: the search's, a trial build's, and the estimate's."""

from collections.abc import Sequence
from dataclasses import replace

from rknn_legalize.evaluation.comparing import simulated_accuracy
from rknn_legalize.evaluation.parts import OutputPart, by_spread
from rknn_legalize.evaluation.scoring import UNDEFINED, Scorer
from rknn_legalize.evaluation.splitting import FEWEST_UNITS, HELD_OUT, Split
from rknn_legalize.flow.candidate import Candidate
from rknn_legalize.flow.divisions import output_parts
from rknn_legalize.flow.job import Job
from rknn_legalize.flow.judging import Simulation, choices_of, emulation_of
from rknn_legalize.flow.recipes import TRIAL_SAMPLES, behind_head, outputs_of
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.samples import spread
from rknn_legalize.precision.blaming import noisiest
from rknn_legalize.records import Accuracy, AccuracySearch, Finding, Int8Estimate, Noise
from rknn_legalize.search.accuracy import Accurate, suffices
from rknn_legalize.targets import precisions_of
from rknn_legalize.toolkit.runner import Build

OF_LITTLE_USE = 10.0  # dB: the error is a third of the signal
CAUSES = 8


def _limit(best: Candidate) -> str:
    context, recipe = best.context, best.program.recipe
    target, journal = context.target, context.journal
    reasons = [
        f"the search stopped {why}" for why in [journal.stopped.get(Accurate.subject)] if why
    ]
    if context.job.options.plan:
        reasons.append("--plan made the choices")
    if target.quantization:
        reasons.append(f"it is built in {target.quantization}")
    elif not recipe.calibrates:
        is_quantized = recipe.target.precision == "int8"
        reasons.append(
            "it is built in " + ("the file's own quantization" if is_quantized else "float16")
        )
    elif not context.may_widen:
        reasons.append(
            "an option forces int8" if target.wide_type else f"{target.platform} has only int8"
        )
    if journal.noisiest:
        reasons.append(f"most noise comes from rounding {', '.join(journal.noisiest)}")
    if journal.exceeded_memory:
        reasons.append("some candidates need more than --memory")
    return "; ".join(reasons) or "the rounding of 16 bits"


def search_record(best: Candidate, simulation: Simulation) -> AccuracySearch:
    context, wide = best.context, best.plan.precision.wide
    job, tried = context.job, context.journal.simulated
    chosen = tried[repr(best.plan)]
    lowest = min(
        (s.decibels - s.uncertainty for s in simulation.scores.values()), default=simulation.worst
    )
    return AccuracySearch(
        goal=None if job.options.metric else job.options.goal,
        reached=simulation.worst,
        met=suffices(best),
        judged_samples=len(context.references.held_out[0].exact),
        candidates=[replace(row, chosen=row is chosen) for row in tried.values()],
        choices=choices_of(best.rewritten, best.plan, context.target),
        limit="" if suffices(best) else _limit(best),
        wide_type=(wide and context.target.wide_type) or "",
        wide_layers=[node.name for node in best.rewritten.graph.nodes() if node.name in wide],
        uncertainty=simulation.worst - lowest if job.split.is_ample else None,
    )


def too_few_samples(split: Split) -> list[str]:
    basis = (
        f"only {len(set(split.units))} of the samples that judged are distinct"
        if split.is_held_out
        else "it was judged on the samples that set the scales"
    )
    warning = (
        f"The accuracy on other inputs is not known: {basis}. Give at least "
        f"{FEWEST_UNITS * HELD_OUT} that do not repeat each other, and better some dozens."
    )
    return [] if split.is_ample else [warning]


def noise_findings(best: Candidate, simulation: Simulation) -> list[Finding]:
    remedies = ["--deploy", "more samples", "training with quantization"]
    remedies += [] if best.context.target.wide_type else ["a chip with 16-bit layers"]

    def finding(label: str, decibels: float) -> Finding:
        flaw = f"{decibels:.1f} dB against its variation, which is noise"
        if decibels == UNDEFINED:
            flaw = "values that are not finite or far off, unlike the float model"
        message, advice = f"in the simulator it has {flaw}", ", or ".join(remedies)
        return Finding("toolkit.accuracy", "error", "output", label, label, message, advice)

    noisy = ((label, s.decibels) for label, s in simulation.scores.items() if s.is_noise)
    return [] if suffices(best) else [finding(*each) for each in noisy]


def trial_accuracy(
    job: Job, label: str, source: Source, head: Source | None, build: Build | None
) -> list[Accuracy]:
    """Of a build that is not kept, on the samples that set its scales."""
    if not build or not build.simulated:
        return []
    exact = outputs_of(job, source, behind_head(job, head, spread(job.samples, TRIAL_SAMPLES)))
    known = output_parts(job)
    parts = (
        p
        for name in exact[0]
        for p in [e for e in known if e.output == name] or [OutputPart(name, name)]
    )
    scorer = Scorer.of([each for part in parts for each in by_spread(part, exact)], exact)
    return simulated_accuracy(label, scorer, exact, build.simulated)


def int8_estimate(winner: Candidate, tuning: Sequence[Candidate] | None) -> Int8Estimate | None:
    """A tuned result has seen every sample, so its twin from the search stands for it."""
    job, own = winner.context.job, replace(winner.plan.tuning, on_all_samples=False)
    judged = tuning[1] if tuning and tuning[1].plan.tuning == own else winner
    job.options.progress("Estimating the int8 error")
    if not (outputs := judged.estimate.outputs):
        return None
    with emulation_of(job, judged.rewritten) as emulation:
        worst = min(outputs, key=outputs.__getitem__)
        blamed = noisiest(emulation, winner.context.references.for_tuning(1), worst, CAUSES)
    return Int8Estimate(
        outputs=[Noise(*each) for each in outputs.items()],
        causes=[Noise(tensor.name if tensor else "all weights", ratio) for tensor, ratio in blamed],
        untuned=[Noise(*each) for each in tuning[0].estimate.outputs.items()] if tuning else [],
        tuning=own.described() if tuning and own != tuning[0].plan.tuning else [],
    )


def int8_warnings(winner: Candidate, estimate: Int8Estimate) -> list[str]:
    worst = min(estimate.outputs, key=lambda each: each.decibels)
    remedies = {
        "--tune-int8": not winner.context.job.options.tune_int8,
        "--deploy, which searches for an accurate build": True,
        "--precision fp16": "fp16" in precisions_of(winner.context.target.family),
        "training with quantization": True,
    }
    listed = ", or ".join(remedy for remedy, is_open in remedies.items() if is_open)
    warning = (
        f'In int8, "{worst.name}" is estimated at {worst.decibels:.0f} dB signal to noise, '
        f"which is of little use. Try {listed}."
    )
    return [warning] if worst.decibels < OF_LITTLE_USE else []
