"""--accuracy: the search for the cheapest build whose answers are good enough."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from rknn_legalize.errors import VerificationError
from rknn_legalize.flow.int8 import Tuner
from rknn_legalize.flow.job import Job
from rknn_legalize.flow.judging import INT8, Judge, Judged
from rknn_legalize.flow.mixing import Mixer, Precision
from rknn_legalize.flow.recipes import program_for
from rknn_legalize.flow.rewriting import Attempt
from rknn_legalize.flow.search import improved
from rknn_legalize.flow.sizes import verified
from rknn_legalize.flow.widths import Widths
from rknn_legalize.precision.equalizing import scalable_inputs
from rknn_legalize.rewrite.decisions import Plan, Share
from rknn_legalize.toolkit.calibration import Calibration
from rknn_legalize.toolkit.compiler import BudgetSpent
from rknn_legalize.toolkit.recipe import Recipe
from rknn_legalize.verify.runtime import RuntimeFailure

HARMLESS = 0.5  # dB
PORT_MARGIN = 6.0  # dB: the ports may make a quarter of the noise that is allowed
FLOAT16_COST = 2.0  # times that of int8: the most that was measured
TRIFLE = 1.03  # a mix that saves less is not worth its error; the bisection doubts as much


@dataclass
class Pursuit:
    judge: Judge
    first: Judged
    rivals: list[Judged]  # its other arrangements, in plain int8 like it
    choices: dict[str, str] = field(default_factory=dict)  # each with what it gained
    mixer: Mixer | None = None
    stopped: str = ""

    @property
    def may_widen(self) -> bool:
        options = self.judge.job.options
        return bool(
            self.judge.compiler.target.wide_type
            and not options.precision
            and "quantized_dtype" not in options.config
        )

    def _of_plan(self, label: str, plan: Plan, *known: object) -> Iterator[Judged]:
        compiler = self.judge.compiler
        compiler.spend()
        with contextlib.suppress(VerificationError):
            attempt = verified(self.judge.job, compiler.target, plan)
            if attempt.report.fits and attempt.outline not in known:
                yield self.judge.of_attempt(label, attempt)

    def _guarded(self, plan: Plan) -> Plan:
        return plan.tuned(guards=self.may_widen and self.judge.compiler.target.has_int8_ports)

    def _tunings(self, best: Judged) -> Iterator[Judged]:
        judge = self.judge
        judge.compiler.spend()
        tuner = Tuner(judge.job, judge.compiler.target, judge.references)
        tuner.search(best.attempt.plan)
        if tuner.best is not tuner.tried[0]:
            yield from self._of_plan("tuned", self._guarded(tuner.best.attempt.plan))

    def _noting(self, before: Judged, after: Judged, what: str) -> Judged:
        if after is not before:
            self.choices[what] = f"{before.worst:.1f} to {after.worst:.1f} dB"
        return after

    def _tuned(self, best: Judged) -> Judged:
        judge = self.judge
        if judge.job.options.tune_int8:  # which asks for the least error, whatever suffices
            tuned = improved(best, [self._tunings], lambda one, other: one.merit > other.merit)
        else:
            tuned = improved(best, [self._tunings], judge.is_better, lambda each: each.suffices)
        return self._noting(best, tuned, ", ".join(tuned.attempt.plan.tuning.described()))

    def _mixer_for(self, job: Job, attempt: Attempt, recipe: Recipe) -> Mixer | None:
        calibration = self.judge.compiler.toolkit.calibrate(recipe)
        return (
            Mixer(job, attempt, recipe, calibration)
            if isinstance(calibration, Calibration)
            else None
        )

    def _tried(self, label: str, best: Judged, precision: Precision) -> Judged:
        judge = self.judge
        assert self.mixer
        judge.compiler.spend()
        other = judge.of_precision(label, best, self.mixer, precision)
        # These help on most models, so a few samples have to speak clearly against them.
        is_kept = other.runs and (other.suffices or other.merit > best.merit - HARMLESS)
        return self._noting(best, other if is_kept else best, label)

    @property
    def _leanest(self) -> Judged:
        """Of the ways to share it with the host, the cheapest that is dearer on neither side."""
        first = self.first
        rivals = (
            each
            for each in self.rivals
            if each.runs
            and each.attempt.report.fits
            and each.build.cycles <= first.build.cycles
            and each.host_cycles <= first.host_cycles
        )
        return min([first, *rivals], key=lambda each: each.cost)

    @cached_property
    def _in_float16(self) -> Judged | None:
        """The whole, which then needs no tuning and no conversions."""
        plain = self._leanest
        recipe = plain.program.recipe
        if not self.may_widen or recipe.target.wide_type != "float16":
            return None
        recipe = replace(recipe, target=replace(recipe.target, precision="fp16"), mix=None)
        program = replace(plain.program, recipe=recipe)
        return self.judge.of_program("all in float16", plain.attempt, program)

    def _or_float16(self, best: Judged) -> Judged:
        wide = self._in_float16
        if wide and self.judge.is_better(replace(wide, cost=wide.cost / TRIFLE), best):
            return self._noting(best, wide, wide.label)
        return best

    def _measured(self, plain: Judged) -> Iterator[Judged]:
        """Gives it with fitted weights, and then measures what noise is left."""
        job, best = self.judge.job, plain
        if not (mixer := self._mixer_for(job, plain.attempt, plain.program.recipe)):
            return
        self.mixer = mixer
        is_ours = {"quantized_algorithm", "quantized_method"}.isdisjoint(job.options.config)
        if is_ours and (fitted := frozenset(node.name for node in mixer.fitted)):
            best = self._tried("weights fitted", plain, Precision(fitted))
        yield best
        mixer.measure(self.judge.references)

    def _for_the_ports(self, mixer: Mixer) -> Plan:
        """Where the ports are int8, they and the layers behind them may alone miss the goal."""
        job, plan, graph = self.judge.job, mixer.attempt.plan, mixer.attempt.graph
        if not self.judge.compiler.target.has_int8_ports:
            return plan
        signals = scalable_inputs(graph, job.pixels)
        pictures = [tensor for tensor in graph.inputs if tensor not in signals]
        enough = self.judge.goal + PORT_MARGIN
        if plan.head >= Share.CHEAP and mixer.at_inputs(signals) < enough:
            plan = plan.tuned(planes=True)
        if self.may_widen and mixer.at_first_layers(pictures) < enough:
            plan = plan.tuned(picture_guards=True)
        return plan

    def _steps(self) -> Iterator[Judged]:
        """The best so far, after each. The caller stops at the first that suffices."""
        judge, best = self.judge, self.first
        if not best.suffices and FLOAT16_COST * self._leanest.cost <= best.cost:
            if self._in_float16 and self._in_float16.suffices:
                yield self._or_float16(best)
        yield (best := self._tuned(best))
        if (guarded := self._guarded(best.attempt.plan)) != best.attempt.plan:
            best = next((e for e in self._of_plan("with int8 ports", guarded) if e.runs), best)
        if best.program.recipe.mix is None:  # its layers cannot have a type each
            yield self._or_float16(best)
            return
        plain = best
        for best in self._measured(plain):
            yield best
        if self.mixer and (plan := self._for_the_ports(self.mixer)) != best.attempt.plan:
            for other in self._of_plan("with finer inputs", plan, best.attempt.outline):
                for best in self._measured(other) if other.runs else ():
                    yield best
        if not (mixer := self.mixer):
            return
        if mixer.noises and "quantized_algorithm" not in judge.job.options.config:
            ranges = replace(best.precision, ranges=mixer.chosen_ranges(judge.references))
            yield (best := self._tried("ranges fitted", best, ranges))
        if mixer.noises and self.may_widen:
            widened = Widths(judge, mixer, best).best()
            yield self._or_float16(self._noting(best, widened, widened.label))

    def best(self) -> Judged:
        best, recipe = self.first, self.first.program.recipe
        is_int8 = recipe.calibrates and not recipe.target.quantization
        try:
            for best in self._steps() if is_int8 else ():
                if best.suffices:
                    break
        except BudgetSpent as spent:
            self.stopped = f"the search stopped after {spent}"
        except RuntimeFailure as failure:
            self.stopped = f"onnxruntime cannot emulate the build: {failure}"
        return best

    def _repeated(self, best: Judged) -> Judged | None:
        judge, target, plan = self.judge, self.judge.compiler.target, best.attempt.plan
        job, attempt, precision = judge.job.on_all_samples(), best.attempt, best.precision
        if plan.tuning.strength or plan.tuning.output_scales:
            attempt = verified(job, target, plan)
        program = program_for(job, target, attempt, job.bench.samples)
        if precision != INT8:
            if not (mixer := self._mixer_for(job, attempt, program.recipe)):
                return None
            recipe = mixer.recipe(replace(precision, fitted=precision.fitted - precision.wide))
            program = replace(program, recipe=recipe)
        judged = judge.of_program("on all samples", attempt, program, precision)
        judge.tried.remove(judged)
        return judged if attempt.report.fits else None

    def on_all_samples(self, best: Judged) -> Judged:
        """The same choices, with scales that the judging samples set too, unless that does harm."""
        if not best.program.recipe.calibrates or not self.judge.job.split.is_held_out:
            return best
        try:
            whole = self._repeated(best)
        except (VerificationError, RuntimeFailure):
            return best
        if whole and (
            whole.suffices or (not best.suffices and whole.merit > best.merit - HARMLESS)
        ):
            return whole
        return best
