"""What a change of precision means for the toolkit, and what each rounding costs in one graph."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rknn_legalize.deploy.program import Program
from rknn_legalize.evaluation.validation import ValidationSet
from rknn_legalize.flow.context import Context
from rknn_legalize.flow.recipes import as_the_toolkit_takes, behind_head
from rknn_legalize.flow.rewriting import Rewritten
from rknn_legalize.ir.graph import Graph, Node, Tensor
from rknn_legalize.partition.sharing import multiplications
from rknn_legalize.precision.bench import Bench
from rknn_legalize.precision.blaming import noise_by_cause
from rknn_legalize.precision.emulation import Cause, Emulation
from rknn_legalize.precision.fitting import fitted_weights, with_weights
from rknn_legalize.precision.matching import Layers
from rknn_legalize.precision.ranges import least_error, refined
from rknn_legalize.precision.widening import mix_for
from rknn_legalize.rewrite.decisions import Precision
from rknn_legalize.toolkit.recipe import Range, Recipe
from rknn_legalize.toolkit.runner import SimulatorFailure

# The emulation's work is counted in multiplications, so that a run repeats on any machine.
EMULATION_WORK = 1.5e11  # for one measurement; about 3 s on two cores
WORK_FOR_RANGES_ALONE = 8  # times that, on a chip that has nothing but ranges to offer
VALUE_WORK, NODE_WORK, RUN_WORK = 30, 2e5, 2e7  # fitted to onnxruntime on four networks
MOST_STEPS = 128  # of one trial
FEWEST_TRIALS, FEWEST_STEPS = 96, 2  # to find the noisiest causes among any number
RANGE_TRIALS, FEWEST_RANGE_STEPS = 80, 4


def _affordable_runs(graph: Graph) -> float:
    work = sum(multiplications(n) + VALUE_WORK * n.y.size + NODE_WORK for n in graph.nodes())
    return EMULATION_WORK / (RUN_WORK + work)


def measured_noises(
    context: Context, graph: Graph, emulation: Emulation, causes: Sequence[Cause], effort: float = 1
) -> list[list[float]]:
    """For each cause and each part of the outputs."""
    runs = effort * _affordable_runs(graph)
    steps = int(np.clip(runs / max(len(causes), 1), FEWEST_STEPS, MOST_STEPS))
    trials = int(max(runs / steps, effort * FEWEST_TRIALS))
    with emulation:
        found = noise_by_cause(emulation, context.references.for_tuning(steps), causes, trials)
    return [each.tolist() for each in found]


@dataclass(frozen=True, eq=False)
class Quantizer:
    context: Context
    rewritten: Rewritten
    plain: Program  # as the toolkit quantizes by itself
    fits_weights: bool

    @cached_property
    def _bench(self) -> Bench:
        return self.context.job.bench.behind(self.rewritten.parts.head)

    @property
    def sets_scales(self) -> bool:
        """Whether the toolkit takes ranges from us, and no option has chosen them."""
        is_chosen = "quantized_algorithm" in self.context.job.options.config
        return self.plain.recipe.mix is not None and not is_chosen

    @cached_property
    def layers(self) -> Layers:
        if not (calibration := self.context.compiler.calibration(self.plain.recipe)):
            raise SimulatorFailure("the toolkit cannot calibrate it")
        return Layers(self.rewritten.graph, self._bench, calibration)

    @cached_property
    def fitted(self) -> dict[Node, np.ndarray]:
        return self.fitted_for(set(self.rewritten.graph.nodes())) if self.fits_weights else {}

    def fitted_for(self, nodes: Collection[Node]) -> dict[Node, np.ndarray]:
        return fitted_weights(self.rewritten.graph, self._bench, nodes)

    def _emulation(self) -> Emulation:
        own, runtime = self.rewritten, self.context.job.runtime
        return Emulation(runtime, own.graph, own.main, own.chain, self.layers.ranges, self.fitted)

    @property
    def _key(self) -> tuple[object, ...]:
        version = self.context.compiler.toolkit.version
        return version, self.rewritten.fingerprint, self.plain.recipe.fingerprint, self.fits_weights

    @cached_property
    def _plain_noises(self) -> dict[Cause, np.ndarray]:
        emulation, graph = self._emulation(), self.rewritten.graph

        def measured() -> list[list[float]]:
            self.context.job.options.announce("Measuring what each layer's rounding costs")
            return measured_noises(self.context, graph, emulation, emulation.causes)

        found = self.context.remembered(("noises", *self._key), measured)
        return dict(zip(emulation.causes, map(np.array, found), strict=True))

    def _measured_ranges(self) -> dict[str, tuple[float, float, float]]:
        self.context.job.options.announce("Choosing ranges")
        spans, noises, graph = self.layers.ranges, self._plain_noises, self.rewritten.graph
        runs = _affordable_runs(graph) * (1 if self.context.may_widen else WORK_FOR_RANGES_ALONE)
        steps = int(np.clip(runs / RANGE_TRIALS, FEWEST_RANGE_STEPS, MOST_STEPS))
        samples: ValidationSet = self.context.references.for_tuning(steps)
        found = least_error(graph, self._bench, spans)
        with self._emulation() as emulation:
            found = refined(
                emulation, samples, found, noises, max(int(runs / steps), FEWEST_TRIALS // 4)
            )
        chosen = {
            t: (span, found[span]) for t, span in spans.items() if span in found and t in noises
        }
        return {
            tensor.name: (own.span[0] / (low or 1), own.span[1] / (high or 1), float(own.error))
            for tensor, ((low, high), own) in chosen.items()
        }

    @cached_property
    def _ranges(self) -> dict[str, list[float]]:
        """By tensor: the share of each end, and the error that is expected then."""
        if not self._plain_noises:
            return {}
        return dict(self.context.remembered(("ranges", *self._key), self._measured_ranges))

    @property
    def chosen_ranges(self) -> dict[str, Range]:
        return {name: (low, high) for name, (low, high, _) in self._ranges.items()}

    def noises(self, precision: Precision) -> dict[Cause, np.ndarray]:
        """For each part of the outputs, if that alone is rounded to int8."""
        changed = self._ranges if precision.ranges else {}
        return {
            cause: noise * changed[cause.name][2]
            if isinstance(cause, Tensor) and cause.name in changed
            else noise
            for cause, noise in self._plain_noises.items()
        }

    def _spans(self, precision: Precision) -> dict[Range, Range]:
        """The new range for each old one. An end that was narrowed on purpose stays so."""
        layers, changed = self.layers, dict[Range, Range]()
        whole = self.context.job.whole_bench
        seen = (
            whole.behind(self.rewritten.parts.head).extremes(layers.graph, layers.ranges)
            if precision.on_all_samples
            else {}
        )
        for tensor, span in layers.ranges.items():
            shares = np.array(precision.ranges.get(tensor.name, (1, 1)))
            ends = np.array(changed.get(span, shares * span))
            if tensor in seen and np.isfinite(seen[tensor]).all():
                is_open = (shares >= 1) & np.isclose(span, layers.extremes[tensor], rtol=1e-3)
                wider = min(ends[0], seen[tensor][0]), max(ends[1], seen[tensor][1])
                ends = np.where(is_open, wider, ends)
            changed[span] = float(ends[0]), float(ends[1])
        return {old: new for old, new in changed.items() if new != old}

    def recipe(self, precision: Precision) -> Recipe:
        job, recipe = self.context.job, self.plain.recipe
        if precision.float16:
            return replace(recipe, target=replace(recipe.target, precision="fp16"), mix=None)
        if precision.fitted:
            weights = {n: w for n, w in self.fitted.items() if n.name not in precision.unfitted}
            recipe = replace(recipe, source=with_weights(recipe.source, weights))
        if precision.on_all_samples and not self.sets_scales:
            samples = behind_head(job, self.rewritten.head, job.whole_bench.samples)
            recipe = replace(
                recipe, samples=as_the_toolkit_takes(job, self.rewritten.main, samples)
            )
            precision = replace(precision, on_all_samples=False)
        if not (precision.ranges or precision.wide or precision.on_all_samples):
            return recipe
        layers = self.layers
        wide = {layers.layer_of(n) for n in layers.graph.nodes() if n.name in precision.wide}
        ranges = layers.stored_ranges(self._spans(precision))
        return recipe.mixed(mix_for(layers, wide, ranges, recipe.target))

    def noisiest_left(self, precision: Precision, part: int, count: int) -> list[str]:
        """Of what is still rounded to int8."""
        noises, left = self.noises(precision), []
        for cause in sorted(noises, key=lambda each: -noises[each][part]):
            if isinstance(cause, Tensor):
                nodes, label = self.layers.sharing(cause), f'"{cause.name}"'
            else:
                nodes, label = [cause], f'the weights of "{cause.name}"'
            left += [] if all(node.name in precision.wide for node in nodes) else [label]
        return left[:count]
