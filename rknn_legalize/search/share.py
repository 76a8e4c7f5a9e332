"""--deploy: which start and end the host takes."""

from dataclasses import replace

from rknn_legalize.flow.candidate import Candidate
from rknn_legalize.flow.deploying import why_no_c
from rknn_legalize.rewrite.decisions import Share
from rknn_legalize.search.accuracy import Accurate
from rknn_legalize.search.loop import Goal, Progress, Proposals
from rknn_legalize.search.undo import verified, verified_if_it_fits

WORTH_A_BUILD = 0.97  # of the estimated cycles on both sides, that another cut must leave at most


class WritableInC(Goal):
    """Where the host's share cannot be written as C, the host gets only what it must."""

    def is_met(self, candidate: Candidate) -> bool:
        return not why_no_c(candidate)

    def admitted(self, candidate: Candidate) -> Candidate:
        return verified(candidate)

    def is_better(self, one: Candidate, other: Candidate) -> bool:
        return True

    def proposals(self, progress: Progress) -> Proposals:
        yield [replace(progress.best.plan, head=Share.NEEDED, tail=Share.NEEDED)]


def _estimated_cost(candidate: Candidate) -> int:
    return candidate.rewritten.cost.cycles + candidate.host_cycles


class BestCut(Accurate):
    """From the plan that gives the host most. The chip is never more accurate than the host."""

    def __init__(self, first: Candidate) -> None:
        self.best, self.seen = first, {first.rewritten.outline}
        self.must_be_cheaper = first.fits
        _ = first.building

    def admitted(self, candidate: Candidate) -> Candidate | None:
        if candidate.rewritten.errors or candidate.rewritten.outline in self.seen:
            return None
        is_cheaper = _estimated_cost(candidate) < WORTH_A_BUILD * _estimated_cost(self.best)
        if self.must_be_cheaper and not is_cheaper:
            return None
        self.seen.add(candidate.rewritten.outline)
        if not (equal := verified_if_it_fits(candidate)) or why_no_c(equal):
            return None
        _ = equal.building
        return equal

    def is_better(self, one: Candidate, other: Candidate) -> bool:
        _ = other.simulation  # first, while the toolkit still holds that build
        return super().is_better(one, other)

    def _cuts(self, progress: Progress) -> Proposals:
        self.best = best = progress.best
        if best.rewritten.parts.tail:
            yield [replace(best.plan, tail=Share.CHEAP)]
        self.best = best = progress.best
        if best.rewritten.parts.head or not best.fits:
            yield [replace(best.plan, head=Share.CHEAP)]
            yield [replace(progress.best.plan, head=Share.CHEAP, approximate=True)]
        if (
            not best.fits
            or best.rewritten.cost.cpu_instructions
            or best.host_cycles > best.rewritten.cost.cycles
        ):
            yield [
                replace(progress.best.plan, head=Share.CHEAP, tail=Share.CHEAP, approximate=True)
            ]

    def proposals(self, progress: Progress) -> Proposals:
        yield from self._cuts(progress)
        if not progress.best.runs:
            self.must_be_cheaper = False
            yield from self._cuts(progress)
        if not progress.best.runs:
            yield [replace(progress.best.plan, head=Share.NEEDED, tail=Share.NEEDED)]
