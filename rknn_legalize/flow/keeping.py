"""The build that is kept, and what the report says of the search for it."""

import numpy as np

from rknn_legalize.evaluation.comparing import simulated_accuracy
from rknn_legalize.evaluation.scoring import NOISE, UNDEFINED
from rknn_legalize.evaluation.splitting import FEWEST_UNITS, HELD_OUT, Split
from rknn_legalize.flow.accuracy import Pursuit
from rknn_legalize.flow.judging import Judge, Judged
from rknn_legalize.flow.recipes import program_for
from rknn_legalize.flow.rewriting import Attempt
from rknn_legalize.records import AccuracySearch, Candidate, Finding, megabytes
from rknn_legalize.targets import Target
from rknn_legalize.toolkit.runner import Build

NAMED_CAUSES = 3


def _limit(pursuit: Pursuit, best: Judged) -> str:
    target, options = pursuit.judge.compiler.target, pursuit.judge.job.options
    reasons = [pursuit.stopped] if pursuit.stopped else []
    if target.quantization:
        reasons.append(f"it is built in {target.quantization}")
    elif not best.program.recipe.calibrates:
        own = (
            "the file's own quantization"
            if best.program.recipe.target.precision == "int8"
            else "float16"
        )
        reasons.append(f"it is built in {own}")
    elif not pursuit.may_widen:
        reasons.append(
            "an option forces int8" if target.wide_type else f"{target.platform} has only int8"
        )
    figures = [
        best.scores[each].decibels for each in pursuit.judge.references.held_out[0].scorer.parts
    ]
    part = int(np.argmin([*figures, np.inf]))
    if pursuit.mixer and (
        causes := pursuit.mixer.noisiest_left(best.precision, part, NAMED_CAUSES)
    ):
        reasons.append(f"most noise comes from rounding {', '.join(causes)}")
    if options.memory and not all(map(pursuit.judge.fits_memory, pursuit.judge.tried)):
        reasons.append("some candidates need more than --memory")
    return "; ".join(reasons) or "the rounding of 16 bits"


def _record(pursuit: Pursuit, best: Judged) -> AccuracySearch:
    judge = pursuit.judge
    candidates = [
        Candidate(e.label, e.worst if e.runs else None, e.build.cycles, e.host_cycles, e is best)
        for e in judge.tried
    ]
    goal = None if judge.job.options.metric else judge.goal
    choices = [f"{what}: {gain}" for what, gain in pursuit.choices.items()]
    found = AccuracySearch(goal, best.worst, best.suffices, len(best.answers), candidates, choices)
    found.limit = "" if best.suffices else _limit(pursuit, best)
    if best.precision.wide:
        found.wide_type = judge.compiler.target.wide_type or ""
        found.wide_layers = [
            n.name for n in best.attempt.graph.nodes() if n.name in best.precision.wide
        ]
    return found


def kept(judge: Judge, attempt: Attempt) -> tuple[Attempt, Build]:
    """The build to keep, from an attempt that builds. Without data there is nothing to judge."""
    job = judge.job
    if job.options.data is None:
        attempt.result.program = program_for(job, judge.compiler.target, attempt, job.samples)
        return attempt, judge.compiler.build(attempt.result.program.recipe, "the result", keep=True)
    known = [each for each in judge.tried if each.attempt is attempt]
    first = known[0] if known else judge.of_attempt(attempt.report.precision, attempt)
    if not first.runs:
        return attempt, first.build
    others = [each for each in judge.tried if each is not first]
    pursuit = Pursuit(judge, first, others)
    if others:
        compared = "; ".join(f"{each.label}: {_outcome(each)}" for each in others)
        pursuit.choices[first.label] = f"{_outcome(first)} ({compared})"
    best = pursuit.best()
    final = pursuit.on_all_samples(best)
    report, validation = final.attempt.report, judge.references.held_out[0]
    if final.program.recipe.target.precision == "fp16" and not final.program.recipe.calibrates:
        report.precision = "fp16"
    report.search = _record(pursuit, best)
    report.accuracy += simulated_accuracy(
        "legalized", validation.scorer, validation.exact, best.answers
    )
    report.findings += _noise_findings(best, judge.compiler.target)
    if job.split.is_ample:
        lowest = min((s.decibels - s.uncertainty for s in best.scores.values()), default=best.worst)
        report.search.uncertainty = best.worst - lowest
    else:
        report.warnings.append(_too_few(job.split))
    final.attempt.result.program = final.program
    return final.attempt, final.build


def _outcome(judged: Judged) -> str:
    if not judged.runs:
        return "it does not run"
    build = judged.build
    return f"{judged.worst:.1f} dB, {build.cycles:,} cycles, {megabytes(build.file_bytes)}"


def _too_few(split: Split) -> str:
    basis = (
        f"only {len(set(split.units))} of the samples that judged are distinct"
        if split.is_held_out
        else "it was judged on the samples that set the scales"
    )
    return (
        f"The accuracy on other inputs is not known: {basis}. Give at least "
        f"{FEWEST_UNITS * HELD_OUT} that do not repeat each other, and better some dozens."
    )


def _noise_findings(best: Judged, target: Target) -> list[Finding]:
    remedies = ["--deploy", "more samples", "training with quantization"]
    remedies += [] if target.wide_type else ["a chip with 16-bit layers"]

    def flaw(decibels: float) -> str:
        if decibels == UNDEFINED:
            return "it has values that are not finite or far off, unlike the float model"
        return f"it has {decibels:.1f} dB against its variation, which is noise"

    return [
        Finding(
            "toolkit.accuracy",
            "error",
            "output",
            part.label,
            part.label,
            f"in the simulator {flaw(score.decibels)}",
            ", or ".join(remedies),
        )
        for part, score in best.scores.items()
        if score.decibels < NOISE and not best.suffices
    ]
