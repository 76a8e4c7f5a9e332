"""The one loop of every search. A goal proposes plans, and says which candidates are better."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rknn_legalize.flow.candidate import Candidate
from rknn_legalize.rewrite.decisions import Plan
from rknn_legalize.toolkit.compiler import BudgetSpent
from rknn_legalize.toolkit.runner import SimulatorFailure
from rknn_legalize.verify.runtime import RuntimeFailure

Proposals = Iterator[Sequence[Plan]]  # each batch is tried side by side, before the next is asked


@dataclass
class Progress:
    best: Candidate
    latest: list[Candidate] = field(default_factory=list)  # those admitted of the last batch


class Goal:
    subject = ""  # what is searched for, if the budget bounds it and a failure only ends it

    def proposals(self, progress: Progress) -> Proposals:
        raise NotImplementedError

    def admitted(self, candidate: Candidate) -> Candidate | None:
        """None to pass it over. It may be mended first, and its build may be started."""
        return candidate

    def is_better(self, one: Candidate, other: Candidate) -> bool:
        return self.is_met(one)

    def is_met(self, candidate: Candidate) -> bool:
        """Whether to look no further."""
        return False


def _try(progress: Progress, goal: Goal, plans: Sequence[Plan]) -> None:
    context, progress.latest = progress.best.context, []
    at_once = context.toolkits.pool.size if context.toolkits else 1
    for first in range(0, len(plans), at_once):
        if goal.subject and context.toolkits:
            context.toolkits.spend()
        proposed = map(progress.best.trying, plans[first : first + at_once])
        for candidate in list(filter(None, map(goal.admitted, proposed))):
            progress.latest.append(candidate)
            if goal.is_better(candidate, progress.best):
                progress.best = candidate


def search(start: Candidate, goal: Goal) -> Candidate:
    progress, stopped = Progress(start), start.context.journal.stopped
    batches = goal.proposals(progress)
    try:
        while not goal.is_met(progress.best) and (plans := next(batches, None)) is not None:
            _try(progress, goal, plans)
    except (BudgetSpent, RuntimeFailure, SimulatorFailure) as cause:
        if not goal.subject:
            raise
        is_spent = isinstance(cause, BudgetSpent)
        stopped[goal.subject] = (
            f"after {cause}" if is_spent else f"since a measurement failed: {cause}"
        )
    return progress.best
