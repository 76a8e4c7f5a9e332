"""The forms that the compiler finds fastest."""

import math
from dataclasses import dataclass

from rknn_legalize.flow.candidate import Candidate
from rknn_legalize.rewrite.decisions import Decision
from rknn_legalize.search.changes import other_choices
from rknn_legalize.search.loop import Goal, Progress, Proposals, search
from rknn_legalize.search.repair import regions_of
from rknn_legalize.search.undo import verified_if_it_fits
from rknn_legalize.toolkit.runner import Build

COSTLIEST = 6  # layers whose alternatives are built


class FastestLayers(Goal):
    """Each is built with its neighbours alone."""

    subject = "a faster form"
    origins: set[str]
    least: float

    def _cost(self, candidate: Candidate) -> float:
        regions, compiler = regions_of(candidate), candidate.context.compiler
        if not (nodes := regions.of_origins(self.origins)):
            return 0
        build = regions.build(nodes, "to compare their cost")
        return compiler.cost(build) if build.runs_on(compiler.target) else math.inf

    def proposals(self, progress: Progress) -> Proposals:
        driver, costs = progress.best.rewritten.driver, progress.best.rewritten.cost.layers

        def is_open(decision: Decision) -> bool:
            is_for_speed = (
                not decision.needed and not driver.all_rules[decision.taken.rule].optional
            )
            return bool(decision.alternatives) or is_for_speed

        decisions = {each.taken.origin: each for each in driver.decisions if is_open(each)}
        for origin in sorted(decisions, key=lambda name: -costs.get(name, 0))[:COSTLIEST]:
            regions = regions_of(best := progress.best)
            self.origins = {node.origin for node in regions.around(regions.of_origins([origin]))}
            self.least = self._cost(best)
            changes = other_choices(best.plan, decisions[origin], "the compiler finds it slower")
            yield [plan for _, plan in changes]

    def is_better(self, one: Candidate, other: Candidate) -> bool:
        if one.rewritten.errors or (cost := self._cost(one)) >= self.least:
            return False
        self.least = cost
        return True


@dataclass
class Fastest(Goal):
    """No slower than an original that runs, and with --optimize the fastest in each layer."""

    original: Build | None
    subject = "a faster form"

    def _is_outrun(self, candidate: Candidate) -> bool:
        compiler, original = candidate.context.compiler, self.original
        if not original or not original.runs_on(compiler.target):
            return False
        return compiler.cost(original) < compiler.cost(candidate.build)

    def proposals(self, progress: Progress) -> Proposals:
        optimizes = progress.best.context.job.options.optimize
        if optimizes and (cheapened := search(progress.best, FastestLayers())) is not progress.best:
            yield [cheapened.plan]
        dearer = [each.taken for each in progress.best.rewritten.driver.decisions if each.is_dearer]
        if dearer and self._is_outrun(progress.best):
            yield [progress.best.plan.barring(dearer, "the compiler finds it slower")]
        if optimizes and self._is_outrun(progress.best):
            yield [progress.best.plan.without_extras()]

    def admitted(self, candidate: Candidate) -> Candidate | None:
        return verified_if_it_fits(candidate)

    def is_better(self, one: Candidate, other: Candidate) -> bool:
        cost = one.context.compiler.cost
        return one.runs and cost(one.build) < cost(other.build)
