"""Changes to the toolkit's quantization of one graph: its ranges, and 16 bits by layer."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from rknn_legalize.flow.judging import Judge, Judged
from rknn_legalize.ir.graph import Graph, Node, Tensor
from rknn_legalize.partition.sharing import multiplications
from rknn_legalize.precision import ranges, widening
from rknn_legalize.precision.blaming import noise_by_cause
from rknn_legalize.precision.emulation import Cause, Emulation
from rknn_legalize.precision.layers import Layers
from rknn_legalize.precision.widening import Widening
from rknn_legalize.toolkit.calibration import Calibration
from rknn_legalize.toolkit.compiler import BudgetSpent
from rknn_legalize.toolkit.recipe import Mix, Range

# The emulation's work is counted in multiplications, so that a run repeats on any machine.
EMULATION_WORK = 2e12  # for each of its two jobs; about a minute on two cores
VALUE_WORK, NODE_WORK, RUN_WORK = 30, 2e5, 2e7  # fitted to onnxruntime on four networks
MOST_STEPS = 128
RANGE_TRIALS = 160
BISECTIONS = 5  # which leave 3% of the cost in doubt
SLACK = 1.0  # dB below the best that can be had, if the goal cannot
MOST_RETREATS = 6


def _work_of(graph: Graph) -> float:
    nodes = graph.nodes()
    return RUN_WORK + sum(multiplications(n) + VALUE_WORK * n.y.size + NODE_WORK for n in nodes)


@dataclass
class Mixer:
    judge: Judge
    base: Judged
    layers: Layers
    noises: dict[Cause, np.ndarray] = field(default_factory=dict)
    narrowed: dict[Range, Range] = field(default_factory=dict)
    barred: set[Node] = field(default_factory=set)

    @classmethod
    def of(cls, judge: Judge, base: Judged, narrows: bool) -> "Mixer":
        job, attempt = judge.job, base.attempt
        calibration = judge.compiler.toolkit.calibrate(base.program.recipe)
        assert isinstance(calibration, Calibration)
        job.options.announce("Measuring what each layer's rounding costs")
        bench = job.bench.behind(attempt.parts.head)
        mixer = cls(judge, base, layers := Layers(attempt.graph, bench, calibration))
        mixer.barred = widening.must_stay_int8(layers, judge.compiler.target, job.pixels)
        if narrows:
            mixer.narrowed = ranges.least_error(attempt.graph, bench, layers.ranges)
        files = attempt.result.main, attempt.result.chain()
        with Emulation(job.runtime, attempt.graph, *files, layers.ranges) as emulation:
            mixer._measure(emulation, narrows)
        return mixer

    def _measure(self, emulation: Emulation, narrows: bool) -> None:
        runs = EMULATION_WORK / _work_of(self.layers.graph)
        exams, causes = self.judge.exams, max(len(emulation.causes), 1)
        steps = int(np.clip(runs / causes, 1, MOST_STEPS))
        self.noises = noise_by_cause(emulation, exams.rehearsal(steps), max(int(runs / steps), 1))
        if narrows and self.noises:
            self.judge.job.options.announce("Choosing ranges")
            total = sum(self.noises.values())
            weighed = {cause: float(noise @ total) for cause, noise in self.noises.items()}
            steps = int(np.clip(runs / RANGE_TRIALS, 4, MOST_STEPS))
            exam, trials = exams.rehearsal(steps), int(min(runs / steps, RANGE_TRIALS))
            self.narrowed = ranges.refined(
                emulation, exam, self.narrowed, weighed, lambda noise: float(noise @ total), trials
            )

    def with_ranges(self, _: Judged) -> Iterator[Judged]:
        if self.narrowed:
            mix = Mix(ranges=self.layers.stored_ranges(self.narrowed))
            yield self.judge.of_mix("with narrower ranges", self.base, mix)

    def _widened(self, best: Judged, step: Widening) -> Judged:
        self.judge.compiler.spend()
        target, own = self.judge.compiler.target, best.program.recipe.mix or Mix()
        mix = widening.mix_for(self.layers, step.layers, own.ranges, target)
        return self.judge.of_mix(f"{len(step.layers)} layers in {target.wide_type}", self.base, mix)

    def _at_fault(self, failed: Judged, wide: frozenset[Node]) -> set[Node]:
        """Those that the log names, with all of their kind."""
        known = {layer.name for layer in self.base.build.log.cpu_layers}
        moved = [each.name for each in failed.build.log.cpu_layers if each.name not in known]
        named = {self.layers.named(name) for name in moved}
        errors = " ".join(failed.build.log.errors)
        named |= {self.layers.layer_of(n) for n in self.layers.graph.nodes() if n.name in errors}
        return set(wide) & named

    def _widest(self, best: Judged) -> tuple[list[Widening], Judged]:
        """Without the layers that fail in 16 bits, or that leave the NPU."""
        for _ in range(MOST_RETREATS):
            steps = widening.widenings(
                self.layers, self.noises, self.barred, self.judge.compiler.target
            )
            widest = self._widened(best, steps[-1]) if steps[1:] else best
            if not (faulty := self._at_fault(widest, steps[-1].layers)):
                break
            self.barred |= faulty
        return steps, widest

    def with_wide_layers(self, best: Judged) -> Judged:
        """The cheapest that suffices, or else that is nearly as good as the widest."""
        tried = [best]
        with contextlib.suppress(BudgetSpent):
            steps, widest = self._widest(best)
            tried.append(widest)
            low, high = 0, len(steps) - 1
            for _ in range(BISECTIONS):
                if high - low < 2:
                    break
                half = (steps[low].cycles + steps[high].cycles) / 2
                middle = min(range(low + 1, high), key=lambda each: abs(steps[each].cycles - half))
                tried.append(candidate := self._widened(best, steps[middle]))
                is_too_much = not candidate.runs or not self.judge.fits_memory(candidate)
                if is_too_much or candidate in self._good_enough(tried):
                    high = middle
                else:
                    low = middle
        return min(self._good_enough(tried), key=lambda each: each.cost)

    def _good_enough(self, tried: list[Judged]) -> list[Judged]:
        usable = [each for each in tried if each.runs and self.judge.fits_memory(each)] or tried[:1]
        top = max(each.worst for each in usable)
        return [e for e in usable if e.suffices] or [e for e in usable if e.worst >= top - SLACK]

    def wide_nodes(self, judged: Judged) -> list[str]:
        types = (judged.program.recipe.mix or Mix()).types
        operators = self.layers.calibration.operators
        wide = {self.layers.named(o.name) for o in operators if any(n in types for n in o.outputs)}
        return [
            node.name for node in self.layers.graph.nodes() if self.layers.layer_of(node) in wide
        ]

    def noisiest_left(self, judged: Judged, count: int) -> list[str]:
        """What is still rounded to int8, for the worst part of an output."""
        wide, part = set(self.wide_nodes(judged)), int(np.argmin(list(judged.scores.values())))
        left = []
        for cause in sorted(self.noises, key=lambda each: -self.noises[each][part]):
            is_tensor = isinstance(cause, Tensor)
            nodes = self.layers.sharing(cause) if isinstance(cause, Tensor) else [cause]
            if any(node.name not in wide for node in nodes):
                left.append(f'"{cause.name}"' if is_tensor else f'the weights of "{cause.name}"')
        return left[:count]
