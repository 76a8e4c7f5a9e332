"""--accuracy: the search for the cheapest build whose answers are good enough."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from rknn_legalize.errors import VerificationError
from rknn_legalize.flow.int8 import Tuner
from rknn_legalize.flow.judging import Judge, Judged
from rknn_legalize.flow.mixing import Mixer
from rknn_legalize.flow.recipes import program_for
from rknn_legalize.flow.rewriting import Attempt
from rknn_legalize.flow.search import improved
from rknn_legalize.flow.verifying import verified
from rknn_legalize.formats.samples import spread
from rknn_legalize.precision.comparing import simulated_accuracy
from rknn_legalize.precision.measure import NOISE
from rknn_legalize.records import AccuracySearch, Candidate, Finding, megabytes
from rknn_legalize.rewrite.decisions import Plan
from rknn_legalize.toolkit.compiler import BudgetSpent
from rknn_legalize.toolkit.recipe import Mix
from rknn_legalize.toolkit.runner import Build
from rknn_legalize.verify.runtime import RuntimeFailure

SHORTLIST = 2  # of the emulation's best tunings, which the simulator then judges
MOST_CALIBRATING = 1000  # samples; Rockchip's guide asks for 20 to 100
HARMLESS = 0.5  # dB
NAMED_CAUSES = 3


@dataclass
class Pursuit:
    judge: Judge
    choices: list[str] = field(default_factory=list)
    mixer: Mixer | None = None
    stopped: str = ""

    @property
    def may_widen(self) -> bool:
        options = self.judge.job.options
        return bool(self.judge.compiler.target.wide_type and not options.precision)

    def _of_plan(self, label: str, plan: Plan) -> Iterator[Judged]:
        compiler = self.judge.compiler
        compiler.spend()
        with contextlib.suppress(VerificationError):
            if (attempt := verified(self.judge.job, compiler.target, plan)).report.fits:
                yield self.judge.of_attempt(label, attempt)

    def _guarded(self, plan: Plan) -> Plan:
        return plan.tuned(guards=self.may_widen and self.judge.compiler.target.has_int8_ports)

    def _tunings(self, best: Judged) -> Iterator[Judged]:
        judge = self.judge
        judge.compiler.spend()
        tuner = Tuner(judge.job, judge.compiler.target, judge.exams)
        first = tuner.best(best.attempt.plan)
        others = sorted(filter(tuner.is_affordable, tuner.tried[1:]), key=lambda each: -each.worst)
        promising = [each for each in others if each.worst > tuner.tried[0].worst]
        for estimate in promising[: 1 if first is not tuner.tried[0] else SHORTLIST]:
            yield from self._of_plan("tuned", self._guarded(estimate.attempt.plan))

    def _noting(self, before: Judged, after: Judged, what: str) -> Judged:
        if after is not before:
            self.choices.append(f"{what}: {before.worst:.1f} to {after.worst:.1f} dB")
        return after

    def _steps(self, best: Judged) -> Iterator[Judged]:
        """The best so far, after each."""
        judge, config = self.judge, self.judge.job.options.config
        if judge.job.options.tune_int8:  # which asks for the least error, whatever suffices
            tuned = improved(best, [self._tunings], lambda one, other: one.worst > other.worst)
        else:
            tuned = improved(best, [self._tunings], judge.is_better, lambda each: each.suffices)
        yield (best := self._noting(best, tuned, ", ".join(tuned.attempt.plan.tuning.described())))
        narrows = "quantized_algorithm" not in config
        if best.suffices or not (narrows or self.may_widen):
            return
        judge.compiler.spend()
        base, guarded = best, self._guarded(best.attempt.plan)
        if guarded != best.attempt.plan:
            base = next((e for e in self._of_plan("with int8 ports", guarded) if e.runs), best)
        self.mixer = mixer = Mixer.of(judge, base, narrows)
        narrowed = improved(base, [mixer.with_ranges], judge.is_better)
        yield self._noting(base, narrowed, "ranges narrowed") if narrowed is not base else best
        if self.may_widen and not narrowed.suffices:
            mixed = mixer.with_wide_layers(narrowed)
            if mixed is not narrowed:
                yield self._noting(narrowed, mixed, mixed.label)

    def best_from(self, first: Judged) -> Judged:
        best = first
        if first.program.recipe.mix is not None:
            try:
                for best in self._steps(first):  # noqa: B007
                    pass
            except BudgetSpent as spent:
                self.stopped = f"the search stopped after {spent}"
            except RuntimeFailure as failure:
                self.stopped = f"onnxruntime cannot emulate the build: {failure}"
        return best

    def on_all_samples(self, best: Judged) -> Judged:
        """The samples that judged may then set scales too. The figures stay the held-out ones."""
        judge, job = self.judge, self.judge.job
        if not best.program.recipe.calibrates or not job.division.is_honest:
            return best
        samples = spread(job.samples, MOST_CALIBRATING)
        program = program_for(job, judge.compiler.target, best.attempt.result, samples)
        if (mix := best.program.recipe.mix) is not None:
            program = replace(program, recipe=program.recipe.mixed(mix))
        whole = judge.of_program("calibrated on all samples", best.attempt, program)
        judge.tried.pop()
        is_as_good = whole.suffices or (not best.suffices and whole.worst > best.worst - HARMLESS)
        return replace(best, program=program, build=whole.build) if is_as_good else best

    def _limit(self, best: Judged) -> str:
        target, options = self.judge.compiler.target, self.judge.job.options
        reasons = [self.stopped] if self.stopped else []
        if not best.program.recipe.calibrates:
            own = "the file's own quantization" if target.precision == "int8" else "float16"
            reasons.append(f"it is built in {own}")
        elif not self.may_widen:
            reasons.append(
                "--precision forces int8"
                if target.wide_type
                else f"{target.platform} has only int8"
            )
        if self.mixer and (causes := self.mixer.noisiest_left(best, NAMED_CAUSES)):
            reasons.append(f"most noise comes from rounding {', '.join(causes)}")
        if options.memory and not all(map(self.judge.fits_memory, self.judge.tried)):
            reasons.append("some candidates need more than --memory")
        return "; ".join(reasons) or "the rounding of 16 bits"

    def record(self, best: Judged) -> AccuracySearch:
        judge = self.judge
        candidates = [
            Candidate(
                e.label, e.worst if e.runs else None, e.build.cycles, e.host_cycles, e is best
            )
            for e in judge.tried
        ]
        goal = None if judge.job.options.metric else judge.goal
        found = AccuracySearch(
            goal, best.worst, best.suffices, len(best.answers), candidates, self.choices
        )
        found.limit = "" if best.suffices else self._limit(best)
        if self.mixer and (best.program.recipe.mix or Mix()).types:
            found.wide_type = judge.compiler.target.wide_type or ""
            found.wide_layers = self.mixer.wide_nodes(best)
        return found


def kept(judge: Judge, attempt: Attempt) -> tuple[Attempt, Build]:
    """The build to keep, from an attempt that builds. Without data there is nothing to judge."""
    job = judge.job
    if job.options.data is None:
        attempt.result.program = program_for(
            job, judge.compiler.target, attempt.result, job.samples
        )
        return attempt, judge.compiler.build(attempt.result.program.recipe, "the result", keep=True)
    pursuit, known = Pursuit(judge), [each for each in judge.tried if each.attempt is attempt]
    first = known[0] if known else judge.of_attempt(attempt.report.precision, attempt)
    if not first.runs:
        return attempt, first.build
    if others := [each for each in judge.tried if each is not first]:
        compared = "; ".join(f"{each.label}: {_outcome(each)}" for each in others)
        pursuit.choices.append(f"{first.label}: {_outcome(first)} ({compared})")
    best = pursuit.best_from(first)
    report, exam = best.attempt.report, judge.exams.final
    report.search, parts = pursuit.record(best), list(best.scores)
    report.accuracy += simulated_accuracy("legalized", exam.exact, best.answers, parts, best.scores)
    report.findings += _noise_findings(best)
    if not job.division.is_honest:
        report.warnings.append("The accuracy was judged on the one sample that set the scales.")
    final = pursuit.on_all_samples(best)
    final.attempt.result.program = final.program
    return final.attempt, final.build


def _outcome(judged: Judged) -> str:
    if not judged.runs:
        return "it does not run"
    build = judged.build
    return f"{judged.worst:.1f} dB, {build.cycles:,} cycles, {megabytes(build.file_bytes)}"


def _noise_findings(best: Judged) -> list[Finding]:
    advice = "--deploy, more samples, a chip with 16-bit layers, or training with quantization"
    return [
        Finding(
            "toolkit.accuracy",
            "error",
            "output",
            part.label,
            part.label,
            f"in the simulator it has {score:.1f} dB against its variation, which is noise",
            advice,
        )
        for part, score in best.scores.items()
        if score < NOISE and not best.suffices
    ]
