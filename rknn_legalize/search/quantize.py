"""--accuracy: float16, tuning, weights and ranges, with the likeliest first."""

import contextlib
from dataclasses import dataclass

import numpy as np

from rknn_legalize.evaluation.scoring import in_decibels
from rknn_legalize.flow.candidate import Candidate
from rknn_legalize.flow.judging import emulation_of
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.precision.emulation import Cause
from rknn_legalize.precision.equalizing import scalable_inputs
from rknn_legalize.precision.rounding import KEEP_THEIR_SCALE, is_fused
from rknn_legalize.rewrite.decisions import Plan, Share
from rknn_legalize.search.accuracy import TRIFLE, Accurate, merit_of, suffices
from rknn_legalize.search.loop import Progress, Proposals, search
from rknn_legalize.search.tune import LeastError
from rknn_legalize.search.undo import verified_if_it_fits
from rknn_legalize.search.widen import FewestWide
from rknn_legalize.verify.runtime import RuntimeFailure

HARMLESS = 0.5  # dB
PORT_MARGIN = 6.0  # dB: the ports may make a quarter of the noise that is allowed
WITHIN_REACH = 6.0  # dB; weights and ranges gained less on FastestDet and YOLOX
HOPELESS = 18.0  # dB below the goal, where float16 suffices: a guess, to save minutes of tuning
SAFELY = 2.0  # dB beyond the goal, at which the estimate is trusted
NAMED_CAUSES = 3


def _first_layers(tensor: Tensor) -> list[Cause]:
    """The layers that read it, and their results."""
    found: list[Cause] = []
    for node in tensor.readers:
        if node.kind in KEEP_THEIR_SCALE:
            found += _first_layers(node.y)
        elif node.outputs:
            result = node.y
            while is_fused(result):
                result = result.readers[0].y
            found += [node, result]
    return found


def _with_finer_ports(candidate: Candidate) -> Plan:
    """Where the ports are int8, they and the layers behind them may alone miss the goal."""
    context, plan, own = candidate.context, candidate.plan, candidate.rewritten
    if not context.target.has_int8_ports:
        return plan
    signals = scalable_inputs(own.graph, context.job.pixels)
    pictures = [tensor for tensor in own.graph.inputs if tensor not in signals]
    first = [cause for tensor in pictures for cause in _first_layers(tensor)]

    def measured() -> list[float]:
        held_out = context.references.held_out[0]
        fitted = candidate.quantizer.fitted_for([each for each in first if isinstance(each, Node)])
        with emulation_of(context.job, own, fitted) as emulation:
            noises = [emulation.noises(held_out, each) for each in (signals, first)]
        return [in_decibels(1, each.max(initial=0)) for each in noises]

    at_signals, at_pictures = context.remembered(("ports", own.fingerprint), measured)
    enough = context.job.options.goal + PORT_MARGIN
    if signals and plan.head >= Share.CHEAP and at_signals < enough:
        in_planes = candidate.trying(plan.tuned(planes=True))
        plan = plan if in_planes.rewritten.outline == own.outline else in_planes.plan
    if pictures and context.may_widen and at_pictures < enough:
        plan = plan.tuned(picture_barriers=True)
    return plan


def _tuned(first: Candidate) -> Candidate:
    context, options = first.context, first.context.job.options
    if options.tune_int8:  # which came first
        return first
    goal = LeastError(first, options.goal + SAFELY, is_thorough=not context.may_widen)
    return context.kept("tuned", first.plan, lambda: search(first, goal))


def tune_during_build(first: Candidate) -> None:
    """On another core, where the estimate shows that it will be asked for."""
    context, options = first.context, first.context.job.options
    is_judged = options.keeps_build and options.data is not None and not options.metric
    is_int8_first = context.target.wide_type != "float16" and not context.target.quantization
    if not (is_judged and is_int8_first and first.fits and context.compiler.pool.size > 1):
        return
    _ = first.building
    with contextlib.suppress(RuntimeFailure):  # the search meets it again, and says so
        if first.program.recipe.calibrates and first.estimate.worst < options.goal:
            _tuned(first)


@dataclass
class InInt8(Accurate):
    """Afterwards, `base` is the best start for 16-bit layers."""

    base: Candidate
    for_widening: Plan | None = None  # if that has more than was built
    skips_builds: bool = False  # since 16 bits are bound to follow

    def admitted(self, candidate: Candidate) -> Candidate | None:
        if not self.skips_builds or not (equal := verified_if_it_fits(candidate)):
            return super().admitted(candidate)
        if equal.context.compiler.calibration(equal.program.recipe) and equal.quantizer.sets_scales:
            _ = equal.building, equal.quantizer.chosen_ranges  # the one during the other
        return equal

    def is_met(self, candidate: Candidate) -> bool:
        if candidate.plan.precision.float16:
            return suffices(candidate) and candidate.cost / TRIFLE <= self.base.cost
        return suffices(candidate)

    def _tuned_unless_hopeless(self, best: Candidate) -> Candidate:
        is_hopeless = merit_of(self.base) < best.context.job.options.goal - HOPELESS
        if suffices(best) and is_hopeless:
            return self.base
        best.context.compiler.spend()
        return _tuned(self.base)

    def _note_base(self, progress: Progress) -> None:
        """The later ones help on most models, so a few samples must speak clearly against them."""
        running = [each for each in progress.latest if each.runs]
        for each in running:
            is_first = each.rewritten is not self.base.rewritten and each is running[0]
            if is_first or merit_of(each) > merit_of(self.base) - HARMLESS:
                self.base = each

    def proposals(self, progress: Progress) -> Proposals:
        first, context = self.base, self.base.context
        options, target = context.job.options, context.target
        if context.may_widen and target.wide_type == "float16":
            yield [first.plan.quantized(float16=True)]
        tuned, barriers = (
            self._tuned_unless_hopeless(progress.best),
            context.may_widen and target.has_int8_ports,
        )
        if first.program.recipe.mix is None:  # its layers cannot have a scale or a type each
            yield [tuned.plan.tuned(port_barriers=barriers)]
            return
        may_fit = {"quantized_algorithm", "quantized_method"}.isdisjoint(options.config)
        is_far = tuned.estimate.worst < options.goal - WITHIN_REACH and not options.metric
        self.skips_builds = skips_builds = is_far and context.may_widen
        finer = _with_finer_ports(tuned)
        forms = [finer] if skips_builds or finer == tuned.plan else [tuned.plan, finer]
        for plan in (each.tuned(port_barriers=barriers) for each in forms):
            fitted = [plan.quantized(fitted=True)] if may_fit and not skips_builds else []
            yield [each for each in (plan, *fitted) if each != first.plan]
            self._note_base(progress)
        quantizer, plan = self.base.quantizer, self.base.plan
        plan = plan.quantized(ranges=quantizer.chosen_ranges if quantizer.sets_scales else {})
        if skips_builds:
            self.for_widening = plan
        elif plan.precision.ranges:
            yield [plan]
            self._note_base(progress)


class OnAllSamples(Accurate):
    """The same choices, with scales that the judging samples set too, unless that does harm."""

    def proposals(self, progress: Progress) -> Proposals:
        best = progress.best
        if best.program.recipe.calibrates and best.context.job.split.is_held_out:
            yield [best.plan.quantized(on_all_samples=True)]

    def is_better(self, one: Candidate, other: Candidate) -> bool:
        is_no_worse = not suffices(other) and merit_of(one) > merit_of(other) - HARMLESS
        return one.runs and (suffices(one) or is_no_worse)


def _noisiest(best: Candidate) -> list[str]:
    """In the part of the outputs that is worst."""
    context, simulation = best.context, best.simulation
    is_stopped = Accurate.subject in context.journal.stopped
    if not simulation or best.program.recipe.mix is None or is_stopped:
        return []
    parts = context.references.held_out[0].scorer.parts
    worst = int(np.argmin([simulation.scores[each.label].decibels for each in parts] or [0]))
    return best.quantizer.noisiest_left(best.plan.precision, worst, NAMED_CAUSES) if parts else []


def accurate(first: Candidate) -> Candidate:
    """The cheapest that suffices, from one that runs in the toolkit's own int8."""
    recipe, context = first.program.recipe, first.context
    if suffices(first) or not recipe.calibrates or recipe.target.quantization:
        return first
    best = search(first, in_int8 := InInt8(first))
    if not in_int8.is_met(best) and context.may_widen and recipe.mix is not None:
        best = search(best, FewestWide(in_int8.base, in_int8.for_widening or in_int8.base.plan))
    if not suffices(best):
        context.journal.noisiest = _noisiest(best)
    return best
