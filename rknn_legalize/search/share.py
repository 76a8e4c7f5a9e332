"""--deploy: which start and end the host takes."""

from dataclasses import replace

from rknn_legalize.flow.candidate import Candidate
from rknn_legalize.flow.deploying import why_no_c
from rknn_legalize.flow.judging import worst_in_floats
from rknn_legalize.ir.graph import Graph
from rknn_legalize.partition.sharing import part_instructions
from rknn_legalize.precision.tables import TABLE_TYPES, is_large_lookup
from rknn_legalize.rewrite.decisions import Share
from rknn_legalize.search.accuracy import Accurate, worst_of
from rknn_legalize.search.loop import Goal, Progress, Proposals
from rknn_legalize.search.undo import verified, verified_if_it_fits
from rknn_legalize.targets.runtimes import INSTRUCTIONS_PER_CYCLE

UNNOTICED = 12.0  # dB beyond the goal: such a noise costs it a quarter of a decibel
HIGHEST_GOAL = 60.0  # dB, which stands for a metric; float16 reaches no more
SPARE = 3.0  # dB beyond the goal; a spectrum in int8 cost Silero 13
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


class SmallestTables(Goal):
    """The fewest bits for the host's tables whose error, all else in floats, hardly counts."""

    def proposals(self, progress: Progress) -> Proposals:
        head = progress.best.rewritten.parts.head
        for dtype in TABLE_TYPES if head and any(map(is_large_lookup, head.nodes())) else ():
            yield [progress.best.plan.quantized(tables=dtype)]

    def is_met(self, candidate: Candidate) -> bool:
        if not candidate.plan.precision.tables:
            return False
        context, head = candidate.context, candidate.deployed_head
        chain = [*filter(None, [head]), *candidate.rewritten.chain[1:]]
        goal = min(context.job.options.goal, HIGHEST_GOAL)
        return worst_in_floats(context, chain) >= goal + UNNOTICED


def _estimated_cost(candidate: Candidate) -> int:
    return candidate.rewritten.cost.cycles + candidate.host_cycles


class _Cuts(Accurate):
    def __init__(self, first: Candidate) -> None:
        self.seen = {first.rewritten.outline}

    def admitted(self, candidate: Candidate) -> Candidate | None:
        if candidate.rewritten.errors or candidate.rewritten.outline in self.seen:
            return None
        self.seen.add(candidate.rewritten.outline)
        equal = verified_if_it_fits(candidate)
        return equal if equal and not why_no_c(equal) else None


class CutThatRuns(_Cuts):
    """From the plan that gives the host most, which is the most accurate."""

    def is_met(self, candidate: Candidate) -> bool:
        return candidate.fits and candidate.runs

    def proposals(self, progress: Progress) -> Proposals:
        plan = progress.best.plan
        yield [replace(plan, tail=Share.CHEAP)]
        yield [replace(plan, head=Share.CHEAP)]
        yield [replace(plan, head=Share.CHEAP, approximate=True)]
        yield [replace(plan, head=Share.CHEAP, tail=Share.CHEAP, approximate=True)]
        yield [replace(plan, head=Share.NEEDED, tail=Share.NEEDED)]


def _is_dear(candidate: Candidate, part: Graph | None) -> bool:
    return part_instructions(part) / INSTRUCTIONS_PER_CYCLE > (1 - WORTH_A_BUILD) * candidate.cost


class CheapestCut(_Cuts):
    """Last, since only an accurate build shows what moving a step to the chip costs it."""

    def admitted(self, candidate: Candidate) -> Candidate | None:
        is_cheaper = _estimated_cost(candidate) < WORTH_A_BUILD * _estimated_cost(self.best)
        return super().admitted(candidate) if is_cheaper else None

    def proposals(self, progress: Progress) -> Proposals:
        self.best = best = progress.best
        decodes_few = best.context.job.detector  # of its anchors
        if not decodes_few and _is_dear(best, best.rewritten.parts.tail):
            yield [replace(best.plan, tail=Share.CHEAP)]
        self.best = best = progress.best
        has_spare = (
            best.context.job.options.metric
            or worst_of(best) > best.context.job.options.goal + SPARE
        )
        if has_spare and _is_dear(best, best.rewritten.parts.head):
            yield [replace(best.plan, head=Share.CHEAP, approximate=True)]
