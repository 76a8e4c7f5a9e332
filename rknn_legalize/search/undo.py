"""Goals of equality: the rewrites that change the result are taken back."""

import contextlib
from collections import Counter
from dataclasses import dataclass, replace

from rknn_legalize.errors import VerificationError
from rknn_legalize.flow.candidate import Candidate
from rknn_legalize.rewrite.decisions import Decision, Tuning, Undoing
from rknn_legalize.search.loop import Goal, Progress, Proposals, search
from rknn_legalize.search.sizes import OneModel
from rknn_legalize.verify.examiner import Fault

MAX_UNDOINGS = 12
STRIKES = 3  # a rule that is at fault this often is undone everywhere


def _culprits(fault: Fault, decisions: list[Decision]) -> list[Decision]:
    """In the first tier that has any: all that no limit asked for, or else the nearest."""
    by_tensor = {name: each for each in decisions for name in each.tensors}
    for names in fault.suspects:
        if suspects := [by_tensor[name] for name in names if name in by_tensor]:
            return [each for each in suspects if not each.needed] or suspects[:1]
    return []


def _rewrites(decisions: list[Decision]) -> tuple[tuple[str, str], ...]:
    return tuple(dict.fromkeys((each.taken.origin, each.taken.rule) for each in decisions))


class Equality(Goal):
    def __init__(self) -> None:
        self.faults: list[Fault] = []

    def is_met(self, candidate: Candidate) -> bool:
        return not candidate.at_fault

    def proposals(self, progress: Progress) -> Proposals:
        latest, strikes = progress.best, Counter[str]()
        while len(self.faults) < MAX_UNDOINGS and latest.at_fault:
            size, fault = latest.at_fault
            if latest.plan.tuning != Tuning() and not self.faults:  # it spans the whole graph
                yield [replace(latest.plan, tuning=Tuning(), why_no_tuning=fault.message)]
            self.faults.append(fault)
            decisions = size.exact.driver.decisions
            if not (culprits := _culprits(fault, decisions)):
                return
            strikes.update({each.taken.rule for each in culprits})
            culprits += [each for each in decisions if strikes[each.taken.rule] >= STRIKES]
            yield [latest.plan.undoing(Undoing(_rewrites(culprits), fault.message))]
            latest = progress.latest[0]


@dataclass
class FewestUndone(Goal):
    """The fault may have lain further back than was first suspected."""

    suspicions: tuple[Undoing, ...]

    def is_better(self, one: Candidate, other: Candidate) -> bool:
        return not one.at_fault

    def proposals(self, progress: Progress) -> Proposals:
        for suspicion in self.suspicions:
            plan = progress.best.plan
            yield [replace(plan, undone=tuple(e for e in plan.undone if e is not suspicion))]


class FewestWaivers(Goal):
    """Where mere rounding shows at an output, what no limit asks for is left out, if that helps."""

    def is_met(self, candidate: Candidate) -> bool:
        return not candidate.verdict.tipped_ordinarily

    def is_better(self, one: Candidate, other: Candidate) -> bool:
        waived = [len(each.verdict.verification.waived) for each in (one, other)]
        fits_as_well = bool(other.exact.errors) or not one.exact.errors
        return not one.at_fault and waived[0] < waived[1] and fits_as_well

    def proposals(self, progress: Progress) -> Proposals:
        best = progress.best
        output = best.verdict.verification.waived[0].output
        reason = f'mere rounding moves "{output}" past the tolerance'
        if optional := [each for each in best.exact.driver.decisions if not each.needed]:
            undoing = Undoing(_rewrites(optional), reason, is_fault=False)
            yield [best.plan.undoing(undoing).without_extras(reason)]


def _equal(start: Candidate) -> Candidate:
    best = search(start, equality := Equality())
    if best.at_fault:
        raise VerificationError(equality.faults[0].message)
    best = search(best, FewestUndone(best.plan.undone[len(start.plan.undone) : -1]))
    reasons = {each.reason for each in best.plan.undone}
    gross = [each for each in equality.faults if each.gross and each.message in reasons]
    if gross and best.exact.errors and not start.exact.errors:
        raise VerificationError(gross[0].message)
    return search(best, FewestWaivers())


def verified(start: Candidate) -> Candidate:
    """At every size. Raises VerificationError if no undoing gives an equal model."""
    best = search(_equal(start), OneModel(_equal))
    for size in (best, *best.others):
        _ = size.approximation_error
    return best


def verified_if_it_fits(candidate: Candidate) -> Candidate | None:
    with contextlib.suppress(VerificationError):
        if not candidate.rewritten.errors and (equal := verified(candidate)).fits:
            return equal
    return None
