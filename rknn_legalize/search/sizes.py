"""The goal of one model for all of the job's sizes."""

from collections.abc import Callable
from dataclasses import dataclass

from rknn_legalize.flow.candidate import Candidate
from rknn_legalize.rewrite.decisions import Choice
from rknn_legalize.search.loop import Goal, Progress, Proposals

ONE_SIZE_ONLY = "it holds for one size only"
MOST_ROUNDS = 7


def _culprits(candidate: Candidate) -> list[Choice]:
    """At each node that is bound to a size, the choices that only some sizes made, or else all."""
    sizes = (candidate, *candidate.others)
    made = [[each.taken for each in size.rewritten.driver.decisions] for size in sizes]
    found = []
    for origin in candidate.merged.bound:
        own = [choice for choices in made for choice in choices if choice.origin == origin]
        found += [each for each in own if not all(each in choices for choices in made)] or own
    return found


@dataclass
class OneModel(Goal):
    equal: Callable[[Candidate], Candidate]

    def is_met(self, candidate: Candidate) -> bool:
        return not candidate.merged.bound

    def admitted(self, candidate: Candidate) -> Candidate:
        return self.equal(candidate)

    def is_better(self, one: Candidate, other: Candidate) -> bool:
        return True  # each has one obstacle fewer

    def proposals(self, progress: Progress) -> Proposals:
        for _ in range(MOST_ROUNDS):
            if not (culprits := _culprits(progress.best)):
                return
            yield [progress.best.plan.barring(culprits, ONE_SIZE_ONLY)]
