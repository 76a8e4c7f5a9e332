"""The goal of the fewest 16-bit layers. The measured noises predict, and builds correct that."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rknn_legalize.evaluation.scoring import in_decibels
from rknn_legalize.flow.candidate import Candidate
from rknn_legalize.ir.graph import Node
from rknn_legalize.precision.widening import Widening, must_stay_int8, widenings
from rknn_legalize.rewrite.decisions import Plan
from rknn_legalize.search.accuracy import TRIFLE, Accurate, suffices, worst_of
from rknn_legalize.search.loop import Progress, Proposals
from rknn_legalize.search.memory import fits_memory

ROUNDS, MOST_RETREATS = 3, 6
AIMS = (0.3, 2.0)  # dB beyond the goal, for the two builds of a round
NEARLY = 0.7  # dB beyond the goal, with which the search ends
SLACK = 1.0  # dB below the best that can be had, if the goal cannot
HARMLESS = 9.0  # dB beyond the goal: such a noise costs it half a decibel
MOST_BESIDE_FLOAT16 = 0.6  # of the cycles; with more, the conversions make a mix the dearer


class _Point(NamedTuple):
    step: Widening
    built: Candidate


@dataclass
class FewestWide(Accurate):
    base: Candidate  # in int8, and built
    plan: Plan  # that the layers are widened in
    points: list[_Point] = field(default_factory=list)
    top: float = -np.inf  # dB, the most that any has reached

    def _plan_for(self, step: Widening) -> Plan:
        """Fitted weights stay where they do no harm, since others need a new calibration."""
        quantizer, goal = self.base.quantizer, self.base.context.job.options.goal
        layers, noises = quantizer.layers, quantizer.noises(self.plan.precision)
        wide = frozenset(n.name for n in layers.graph.nodes() if layers.layer_of(n) in step.layers)
        of_weights = sum(noise for cause, noise in noises.items() if isinstance(cause, Node))
        do_harm = (
            self.plan.precision.fitted and in_decibels(1, np.max(of_weights)) < goal + HARMLESS
        )
        return self.plan.quantized(wide=wide, unfitted=wide if do_harm else frozenset())

    def _at_fault(self, point: _Point) -> set[Node]:
        """The layers that the log's errors name, and those that left the NPU or fail off it."""
        layers, build = self.base.quantizer.layers, point.built.build
        known = {layer.name for layer in self.base.build.log.cpu_layers}
        suspects = [each.name for each in build.log.cpu_layers if each.name not in known]
        suspects += [each.name for each, _ in build.refused_layers(self.base.context.target)]
        words = (word for line in build.log.errors for word in line.replace(":", " ").split())
        suspects += [word.strip("'\"(),") for word in words]
        return {layer for name in suspects if (layer := layers.named(name))} & point.step.layers

    def is_better(self, one: Candidate, other: Candidate) -> bool:
        """Where the goal is out of reach, the cheapest that is nearly as good as the best."""
        usable = [worst_of(each) for each in (one, other) if fits_memory(each)]
        self.top = max([self.top, *usable])
        are_near = len(usable) == 2 and min(usable) >= self.top - SLACK
        if are_near and not suffices(one) and not suffices(other):
            return one.cost < other.cost
        return super().is_better(one, other)

    def _aim(self) -> float:
        goal = self.base.context.job.options.goal
        return self.top - SLACK if self.points and self.top < goal else goal

    def _is_enough(self, built: Candidate) -> bool:
        if any(suffices(point.built) for point in self.points):
            return suffices(built)
        return worst_of(built) >= self._aim()

    @property
    def _running(self) -> list[_Point]:
        return sorted((p for p in self.points if p.built.runs), key=lambda p: p.step.cycles)

    def _in_doubt(self) -> tuple[float, float] | None:
        """The cycles of the most that is too little, and of the least that is enough."""
        enough = [p for p in self._running if self._is_enough(p.built) or not fits_memory(p.built)]
        failing = [p.step.cycles for p in self.points if not p.built.runs]
        high = enough[0].step.cycles if enough else min(failing, default=np.inf)
        too_little = [p for p in self._running if p.step.cycles < high]
        if enough:
            upper, lower = enough[0].built, too_little[-1].built if too_little else self.base
            is_just_enough = suffices(upper) and worst_of(upper) < self._aim() + NEARLY
            if is_just_enough or upper.build.cycles < TRIFLE * lower.build.cycles:
                return None
        return too_little[-1].step.cycles if too_little else 0, high

    def _expected(self, steps: list[Widening]) -> np.ndarray:
        """In dB: what the noises predict, corrected by the builds on either side."""
        known = [point.step.cycles for point in self._running] or [0]
        errors = [worst_of(point.built) - point.step.decibels for point in self._running] or [0]
        corrections = np.interp([step.cycles for step in steps], known, errors)
        return np.asarray(np.maximum.accumulate([step.decibels for step in steps] + corrections))

    def _guesses(self, steps: list[Widening]) -> list[Widening]:
        low, high = self._in_doubt() or (0, 0)
        if not (between := [step for step in steps if low < step.cycles < high]):
            return []
        expected, last = self._expected(between), len(between) - 1
        bold, safe = (int(np.searchsorted(expected, self._aim() + margin)) for margin in AIMS)
        if high == np.inf:  # the largest shows what can be had, and what fails
            places = min(safe, last), last
        elif safe > last or safe == bold:
            places = min(bold, 2 * len(between) // 3), len(between) // 2
        else:
            places = bold, safe
        return [between[place] for place in dict.fromkeys(places)]

    def proposals(self, progress: Progress) -> Proposals:
        context, quantizer = self.base.context, self.base.quantizer
        context.compiler.spend()
        noises, rounds = quantizer.noises(self.plan.precision), 0
        barred = must_stay_int8(quantizer.layers, context.target)
        for _ in range(ROUNDS + MOST_RETREATS if noises else 0):
            steps = widenings(quantizer.layers, noises, barred, context.target)
            guesses = self._guesses(steps)
            if progress.best.plan.precision.float16 and suffices(progress.best):
                guesses = [e for e in guesses if e.cycles < MOST_BESIDE_FLOAT16 * steps[-1].cycles]
            if not guesses or rounds == ROUNDS:
                break
            yield (plans := [self._plan_for(step) for step in guesses])
            built = {each.plan.precision.wide: each for each in progress.latest}
            pairs = zip(guesses, (built.get(plan.precision.wide) for plan in plans), strict=True)
            points = [_Point(step, each) for step, each in pairs if each]
            faults = [self._at_fault(point) for point in points]
            self.points += [point for point, own in zip(points, faults, strict=True) if not own]
            barred = barred.union(*faults)
            rounds += 0 if any(faults) else 1
        if not any(point.built.runs for point in self.points) and not suffices(progress.best):
            yield [self.plan]
