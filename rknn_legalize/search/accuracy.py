"""What all goals of accuracy share: the cheapest build that the simulator finds good enough."""

import math

from rknn_legalize.evaluation.scoring import DECIBELS_PER_DOUBLING
from rknn_legalize.flow.candidate import Candidate
from rknn_legalize.search.loop import Goal
from rknn_legalize.search.memory import fits_memory
from rknn_legalize.search.undo import verified_if_it_fits

SMALL_COST = 5_000_000  # cycles, some milliseconds: below this, little accuracy is traded for time
TRIFLE = 1.03  # a saving below this is not worth the error of a mix, or a doubt about the goal


def merit_of(candidate: Candidate) -> float:
    return candidate.simulation.merit if candidate.simulation else -math.inf


def worst_of(candidate: Candidate) -> float:
    return candidate.simulation.worst if candidate.runs and candidate.simulation else -math.inf


def suffices(candidate: Candidate) -> bool:
    passes = candidate.simulation and candidate.simulation.passes_metric
    return bool(passes) or worst_of(candidate) >= candidate.context.job.options.goal


def _discounted_cost(candidate: Candidate) -> float:
    if candidate.plan.precision.float16:
        return candidate.cost / TRIFLE
    simulation, goal = candidate.simulation, candidate.context.job.options.goal
    scores = simulation.scores.values() if simulation else ()
    is_beyond_doubt = all(each.decibels - each.uncertainty >= goal for each in scores)
    return candidate.cost - ((TRIFLE - 1) * candidate.build.cycles if is_beyond_doubt else 0)


def _rank(candidate: Candidate) -> tuple[object, ...]:
    """Of two that suffice, the cheaper. Otherwise accuracy is traded against cost."""
    accuracy = 0 if suffices(candidate) else merit_of(candidate)
    value = accuracy - DECIBELS_PER_DOUBLING * math.log2(SMALL_COST + _discounted_cost(candidate))
    is_usable = candidate.runs, candidate.fits, fits_memory(candidate)
    return *is_usable, suffices(candidate), value, merit_of(candidate)


class Accurate(Goal):
    subject = "an accurate build"

    def admitted(self, candidate: Candidate) -> Candidate | None:
        if equal := verified_if_it_fits(candidate):
            _ = equal.building
        return equal

    def is_better(self, one: Candidate, other: Candidate) -> bool:
        one.context.journal.exceeded_memory |= one.runs and not fits_memory(one)
        return one.runs and _rank(one) > _rank(other)
