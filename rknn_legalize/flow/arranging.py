"""--deploy: which start and end the host takes, by the simulator and the cost."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from rknn_legalize.errors import VerificationError
from rknn_legalize.flow.deploying import why_no_c
from rknn_legalize.flow.judging import Judge, Judged
from rknn_legalize.flow.rewriting import Attempt, rewrite
from rknn_legalize.flow.search import Move, improved
from rknn_legalize.flow.sizes import verified
from rknn_legalize.rewrite.decisions import Share
from rknn_legalize.toolkit.compiler import BudgetSpent


def _label(attempt: Attempt) -> str:
    counts = [f"{part.role} ({part.operators} operators)" for part in attempt.report.host_parts]
    label = f"{' and '.join(counts)} on the host" if counts else "all on the chip"
    return f"{label}, approximated" if attempt.report.approximations else label


@dataclass
class Arranger:
    judge: Judge
    seen: set[tuple[object, ...]] = field(default_factory=set)

    def _change(self, **changes: Share | bool) -> Move[Judged]:
        job, compiler = self.judge.job, self.judge.compiler

        def move(best: Judged) -> Iterator[Judged]:
            plan = replace(best.attempt.plan, **changes)  # type: ignore[arg-type]
            with contextlib.suppress(VerificationError, BudgetSpent):
                compiler.spend()
                draft = rewrite(job, compiler.target, plan)
                if draft.report.fits and (outline := draft.outline) not in self.seen:
                    self.seen.add(outline)
                    attempt = verified(job, compiler.target, plan)
                    if attempt.report.fits and not why_no_c(job, attempt):
                        yield self.judge.of_attempt(_label(attempt), attempt)

        return move

    def _unless_it_runs(self, move: Move[Judged]) -> Move[Judged]:
        return lambda best: () if best.runs else move(best)

    def _is_better(self, one: Judged, other: Judged) -> bool:
        return self.judge.is_better(one, other) or (one.runs and not other.attempt.report.fits)

    def best(self, first: Attempt) -> Judged:
        """From the plan that gives the host most."""
        self.seen.add(first.outline)
        start = self.judge.of_attempt(_label(first), first)
        moves = [self._change(tail=Share.CHEAP), self._change(head=Share.CHEAP)]
        moves.append(self._change(head=Share.CHEAP, approximate=True))
        moves.append(self._change(head=Share.CHEAP, tail=Share.CHEAP, approximate=True))
        moves.append(self._unless_it_runs(self._change(head=Share.NEEDED, tail=Share.NEEDED)))
        return improved(start, moves, self._is_better)
