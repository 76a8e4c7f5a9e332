"""Changes to the toolkit's quantization of one graph: weights, ranges, and 16 bits by layer."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from rknn_legalize.evaluation.scoring import in_decibels
from rknn_legalize.flow.job import Job
from rknn_legalize.flow.references import References
from rknn_legalize.flow.rewriting import Attempt
from rknn_legalize.ir.graph import Graph, Node, Tensor
from rknn_legalize.partition.sharing import multiplications
from rknn_legalize.precision.bench import Bench
from rknn_legalize.precision.blaming import noise_by_cause
from rknn_legalize.precision.emulation import Cause, Emulation
from rknn_legalize.precision.fitting import fitted_weights, with_weights
from rknn_legalize.precision.layers import Layers
from rknn_legalize.precision.ranges import least_error, refined
from rknn_legalize.precision.widening import mix_for
from rknn_legalize.toolkit.calibration import Calibration
from rknn_legalize.toolkit.recipe import Range, Recipe

# The emulation's work is counted in multiplications, so that a run repeats on any machine.
EMULATION_WORK = 1.5e12  # for each of its two jobs; under a minute on two cores
VALUE_WORK, NODE_WORK, RUN_WORK = 30, 2e5, 2e7  # fitted to onnxruntime on four networks
MOST_STEPS = 128  # of one trial
RANGE_TRIALS = 240  # at least, if each then has a few steps
FEWEST_RANGE_STEPS = 4


@dataclass(frozen=True)
class Precision:
    """By our own names, so that it holds for the same plan on other samples."""

    fitted: frozenset[str] = frozenset()  # the nodes whose weights are fitted to the data
    ranges: Mapping[str, Range] | None = None  # by tensor, the share of each end that is kept
    wide: frozenset[str] = frozenset()  # the nodes that have 16 bits


def _work_of(graph: Graph) -> float:
    nodes = graph.nodes()
    return RUN_WORK + sum(multiplications(n) + VALUE_WORK * n.y.size + NODE_WORK for n in nodes)


@dataclass
class Mixer:
    job: Job
    attempt: Attempt
    plain: Recipe
    calibration: Calibration
    noises: dict[Cause, np.ndarray] = field(default_factory=dict)  # for each part of the outputs

    @cached_property
    def bench(self) -> Bench:
        return self.job.bench.behind(self.attempt.parts.head)

    @cached_property
    def layers(self) -> Layers:
        return Layers(self.attempt.graph, self.bench, self.calibration)

    @cached_property
    def fitted(self) -> dict[Node, np.ndarray]:
        return fitted_weights(self.attempt.graph, self.bench)

    def _emulation(self) -> Emulation:
        graph, result = self.attempt.graph, self.attempt.result
        files = result.main, result.chain()
        return Emulation(self.job.runtime, graph, *files, self.layers.ranges, self.fitted)

    @property
    def _runs(self) -> float:
        return EMULATION_WORK / _work_of(self.attempt.graph)

    def measure(self, references: References) -> None:
        self.job.options.announce("Measuring what each layer's rounding costs")
        with self._emulation() as emulation:
            steps = int(np.clip(self._runs / max(len(emulation.causes), 1), 1, MOST_STEPS))
            trials = max(int(self._runs / steps), 1)
            self.noises = noise_by_cause(emulation, references.for_tuning(steps), trials)

    def at_inputs(self, inputs: Collection[Tensor]) -> float:
        """Signal to noise in dB, if only these are rounded."""
        return in_decibels(1, np.max(sum(self.noises.get(tensor, 0) for tensor in inputs)))

    def at_first_layers(self, inputs: Collection[Tensor]) -> float:
        """Likewise for the weights and the results of the layers that read them."""
        layer_of = self.layers.layer_of
        first = {layer_of(node) for tensor in inputs for node in self.layers.sharing(tensor)}
        makers = {c: c.producer if isinstance(c, Tensor) else c for c in self.noises}
        own = (
            self.noises[cause] for cause, node in makers.items() if node and layer_of(node) in first
        )
        return in_decibels(1, np.max(sum(own)))

    def chosen_ranges(self, references: References) -> dict[str, Range]:
        """The noises are then those that are expected in the new ranges."""
        self.job.options.announce("Choosing ranges")
        spans = self.layers.ranges
        found = least_error(self.attempt.graph, self.bench, spans)
        steps = int(np.clip(self._runs / RANGE_TRIALS, FEWEST_RANGE_STEPS, MOST_STEPS))
        with self._emulation() as emulation:
            validation, trials = references.for_tuning(steps), int(self._runs / steps)
            found = refined(emulation, validation, found, self.noises, trials)
        shares = {}
        for tensor, span in spans.items():
            if span in found and tensor in self.noises:
                (low, high), error = found[span]
                shares[tensor.name] = low / (span[0] or 1), high / (span[1] or 1)
                self.noises[tensor] = self.noises[tensor] * error
        return shares

    def recipe(self, precision: Precision) -> Recipe:
        layers, shares, recipe = self.layers, precision.ranges or {}, self.plain
        if precision.fitted:
            weights = {n: array for n, array in self.fitted.items() if n.name in precision.fitted}
            recipe = replace(recipe, source=with_weights(recipe.source, weights))
        changed = {
            (low, high): (low * shares[tensor.name][0], high * shares[tensor.name][1])
            for tensor, (low, high) in layers.ranges.items()
            if tensor.name in shares
        }
        wide = {layers.layer_of(n) for n in self.attempt.graph.nodes() if n.name in precision.wide}
        return recipe.mixed(mix_for(layers, wide, layers.stored_ranges(changed), recipe.target))

    def noisiest_left(self, precision: Precision, part: int, count: int) -> list[str]:
        """Of what is still rounded to int8."""
        left = []
        for cause in sorted(self.noises, key=lambda each: -self.noises[each][part]):
            if isinstance(cause, Tensor):
                nodes, label = self.layers.sharing(cause), f'"{cause.name}"'
            else:
                nodes, label = [cause], f'the weights of "{cause.name}"'
            left += [] if all(node.name in precision.wide for node in nodes) else [label]
        return left[:count]
