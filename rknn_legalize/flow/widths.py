"""The search among ever larger sets of 16-bit layers, for the cheapest that is good enough."""

import contextlib
from dataclasses import dataclass, field, replace

import numpy as np

from rknn_legalize.evaluation.scoring import in_decibels
from rknn_legalize.flow.judging import Judge, Judged
from rknn_legalize.flow.mixing import Mixer
from rknn_legalize.ir.graph import Node
from rknn_legalize.precision.widening import Widening, must_stay_int8, widenings
from rknn_legalize.toolkit.compiler import BudgetSpent

BISECTIONS = 5  # which leave 3% of the cost in doubt
SLACK = 1.0  # dB below the best that can be had, if the goal cannot
MOST_RETREATS = 6
HARMLESS = 9.0  # dB beyond the goal: such a noise costs it half a decibel


@dataclass
class Widths:
    judge: Judge
    mixer: Mixer
    start: Judged  # in int8
    tried: list[Judged] = field(default_factory=list)

    def _built(self, step: Widening) -> Judged:
        """Fitted weights stay where they do no harm, since others need a new calibration."""
        judge, mixer = self.judge, self.mixer
        judge.compiler.spend()
        nodes = mixer.attempt.graph.nodes()
        wide = frozenset(n.name for n in nodes if mixer.layers.layer_of(n) in step.layers)
        precision = replace(self.start.precision, wide=wide)
        of_weights = sum(n for cause, n in mixer.noises.items() if isinstance(cause, Node))
        if in_decibels(1, np.max(of_weights)) < judge.goal + HARMLESS:
            precision = replace(precision, fitted=precision.fitted - wide)
        label = f"{len(step.layers)} layers in {judge.compiler.target.wide_type}"
        self.tried.append(judge.of_precision(label, self.start, mixer, precision))
        return self.tried[-1]

    def _at_fault(self, built: Judged) -> set[Node]:
        """The layers that the log's errors name, and those that left the NPU or fail off it."""
        layers, log = self.mixer.layers, built.build.log
        known = {layer.name for layer in self.start.build.log.cpu_layers}
        suspects = [each for each in log.cpu_layers if each.name not in known]
        suspects += [each for each, _ in built.build.refused_layers(self.judge.compiler.target)]
        moved = (layers.named(each.name) for each in suspects)
        words = (
            word.strip("'\"(),:") for line in log.errors for word in line.replace(":", " ").split()
        )
        return {layer for layer in (*moved, *map(layers.named, words)) if layer}

    def _steps(self) -> list[Widening]:
        """The largest is built, and what fails in it stays int8."""
        layers, target = self.mixer.layers, self.judge.compiler.target
        barred = must_stay_int8(layers, target)
        for _ in range(MOST_RETREATS):
            steps = widenings(layers, self.mixer.noises, barred, target)
            if not steps[1:] or not (
                faulty := self._at_fault(self._built(steps[-1])) & steps[-1].layers
            ):
                break
            barred |= faulty
        return steps

    def _good_enough(self) -> list[Judged]:
        """Those that suffice, or else those that are nearly as good as the best."""
        usable = [each for each in self.tried if each.runs and self.judge.fits_memory(each)]
        usable.insert(0, self.start)
        top = max(each.worst for each in usable)
        return [e for e in usable if e.suffices] or [e for e in usable if e.worst >= top - SLACK]

    def best(self) -> Judged:
        with contextlib.suppress(BudgetSpent):
            steps = self._steps()
            low, high = 0, len(steps) - 1
            for _ in range(BISECTIONS):
                if high - low < 2:
                    break
                half = (steps[low].cycles + steps[high].cycles) / 2
                middle = min(range(low + 1, high), key=lambda each: abs(steps[each].cycles - half))
                built = self._built(steps[middle])
                is_too_much = not built.runs or not self.judge.fits_memory(built)
                if is_too_much or built in self._good_enough():
                    high = middle
                else:
                    low = middle
        return min(self._good_enough(), key=lambda each: (each.build.cycles, each.cost))
