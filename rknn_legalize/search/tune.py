"""The goal of a low int8 error by exact rewrites, as our emulation estimates it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rknn_legalize.evaluation.scoring import DECIBELS_PER_DOUBLING, in_decibels
from rknn_legalize.flow.candidate import Candidate
from rknn_legalize.flow.judging import emulation_of
from rknn_legalize.flow.quantizing import measured_noises
from rknn_legalize.ir.graph import Tensor
from rknn_legalize.precision.attention import has_attention
from rknn_legalize.precision.channels import GATES
from rknn_legalize.precision.equalizing import scalable_inputs
from rknn_legalize.precision.grouping import branches_of
from rknn_legalize.precision.outputs import channel_axis_of_output
from rknn_legalize.precision.streams import has_streams
from rknn_legalize.rewrite.decisions import Plan, Share
from rknn_legalize.search.loop import Goal, Progress, Proposals

CLEAR_GAIN = 1.0  # dB; the estimate moves by about this much with the samples
DEARER = 1.2  # what any gain may add to the estimated cycles; PP-OCR's gates take 1.17 on rv1103b
SMALL_COST = 100_000  # cycles, a tenth of a millisecond, that --deploy may add besides
MOST_REMEDIES = 8
BLAMED = 0.05  # of the noise, that a tensor must make to get a remedy
BLAMED_BESIDE_16_BITS = 0.25  # where those can do the same for it
BLAMING_EFFORT = 1 / 3  # of a whole measurement, since only the few worst matter
GROUPS = (2, 4)
Remedy = Callable[[Plan], list[Plan]]


@dataclass
class LeastError(Goal):
    untuned: Candidate
    enough: float = math.inf  # dB
    is_thorough: bool = True  # otherwise 16 bits will take over, so only the likeliest is tried
    subject = "an accurate build"

    def is_met(self, candidate: Candidate) -> bool:
        return candidate is not self.untuned and candidate.estimate.worst >= self.enough

    def _is_affordable(self, candidate: Candidate) -> bool:
        own, first, options = (
            candidate.rewritten,
            self.untuned.rewritten,
            candidate.context.job.options,
        )
        allowance = SMALL_COST if options.deploy else 0
        doublings = math.log2(max(own.cost.cycles, 1) / max(first.cost.cycles, 1))
        gain = candidate.estimate.merit - self.untuned.estimate.merit
        pays = options.tune_int8 and gain > DECIBELS_PER_DOUBLING * doublings
        is_cheap = own.cost.cycles <= DEARER * first.cost.cycles + allowance
        return len(own.errors) <= len(first.errors) and (is_cheap or pays)

    def admitted(self, candidate: Candidate) -> Candidate:
        changes = ", ".join(candidate.plan.tuning.described())
        candidate.context.job.options.announce(f"Tuning for int8: {changes}")
        return candidate

    def is_better(self, one: Candidate, other: Candidate) -> bool:
        is_bolder = other.plan.tuning.margins and not one.plan.tuning.margins
        doublings = math.log2(
            max(one.rewritten.cost.cycles, 1) / max(other.rewritten.cost.cycles, 1)
        )
        needed = CLEAR_GAIN if other is self.untuned or is_bolder else 0
        if one.plan.tuning.groups != other.plan.tuning.groups:
            needed = max(DECIBELS_PER_DOUBLING * doublings, CLEAR_GAIN / 4)
        if self.is_thorough and one.plan.tuning.centred and not other.plan.tuning.centred:
            needed = -CLEAR_GAIN  # the simulator's Softmax errs more than ours, so it gains more
        return one.estimate.merit > other.estimate.merit + needed and self._is_affordable(one)

    def _of_the_whole(self) -> list[dict[str, Any]]:
        """The changes to try, each on the best so far."""
        context, plan, own = self.untuned.context, self.untuned.plan, self.untuned.rewritten
        own.driver.recognize(graph := context.job.imported().graph)
        kinds = {node.kind for node in (*graph.nodes(), *own.graph.nodes())}
        gates = tuple(gate for gate in GATES if gate in kinds)
        ports = min(plan.head, plan.tail) >= Share.CHEAP and not context.others
        stream = {"stream": "turned"} if has_streams(graph) else {}
        centres = not context.others and has_attention(own.graph, own.driver.evaluate)
        usual = {"strength": 0.85, "ports": ports, **stream}
        usual["centred"] = centres and not self.is_thorough  # or else on the best, so it sways none
        changes: list[dict[str, Any]] = [usual | {"gates": gates}]
        changes += [usual | {"gates": ()}] if gates else []
        changes += [usual | {"split": True}] if stream and not context.others else []
        for strength in (0.75, 0.95) if self.is_thorough else ():
            changes.append({"strength": strength, "margins": False, "gates": gates, "ports": ports})
        changes += [{"centred": True}] if centres and self.is_thorough else []
        if ports and context.target.has_int8_ports and scalable_inputs(graph, context.job.pixels):
            changes.append({"planes": True})
        return changes

    def proposals(self, progress: Progress) -> Proposals:
        for changes in self._of_the_whole():
            yield [progress.best.plan.tuned(fold=True, **changes)]
        share = BLAMED if self.is_thorough else BLAMED_BESIDE_16_BITS
        for decibels, remedy in _blamed(progress.best)[:MOST_REMEDIES]:
            if decibels > progress.best.estimate.merit + in_decibels(1, share):
                return
            yield remedy(progress.best.plan.tuned(fold=True))


def _in_groups(origin: str, plan: Plan) -> list[Plan]:
    return [plan.tuned(groups=(*plan.tuning.groups, (origin, count))) for count in GROUPS]


def _suspects(candidate: Candidate) -> list[tuple[list[Tensor], Remedy]]:
    """The tensors that have an exact remedy."""
    graph = candidate.rewritten.graph
    found: list[tuple[list[Tensor], Remedy]] = [
        (each.rounded, partial(_in_groups, each.nodes[-1].origin)) for each in branches_of(graph)
    ]
    outputs = [each for each in graph.outputs if channel_axis_of_output(each) is not None]
    if outputs and candidate.plan.tail >= Share.CHEAP:
        found.append((outputs, lambda plan: [plan.tuned(output_scales=True)]))
    return [] if candidate.others else found


def _blamed(candidate: Candidate) -> list[tuple[float, Remedy]]:
    """The worst first, each with the dB that are left if it alone is rounded."""
    context, own, suspects = candidate.context, candidate.rewritten, _suspects(candidate)

    def measured() -> list[float]:
        emulation = emulation_of(context.job, own)
        tensors = [t for each, _ in suspects for t in each if t in emulation.ranges]
        found = measured_noises(context, own.graph, emulation, tensors, BLAMING_EFFORT)
        noises = dict(zip(tensors, map(np.mean, found), strict=True))
        return [in_decibels(1, sum(noises.get(t, 0) for t in each)) for each, _ in suspects]

    key = "blamed", own.fingerprint, len(suspects)
    figures = context.remembered(key, measured) if suspects else []
    remedies = (remedy for _, remedy in suspects)
    return sorted(zip(figures, remedies, strict=True), key=lambda pair: pair[0])
