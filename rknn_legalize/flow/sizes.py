"""A result that is verified at each of the job's sizes, and is one model for them all."""

from collections import defaultdict
from collections.abc import Sequence

from rknn_legalize.errors import VerificationError
from rknn_legalize.flow.job import Job
from rknn_legalize.flow.rewriting import Attempt
from rknn_legalize.flow.trials import Trials
from rknn_legalize.flow.verifying import verified_at_one_size
from rknn_legalize.formats.sizes import SizeBound, with_symbolic_sizes
from rknn_legalize.legality.diagnosis import finding
from rknn_legalize.rewrite.decisions import Choice, Plan
from rknn_legalize.targets import Target
from rknn_legalize.targets.violation import Violation
from rknn_legalize.verify.pair import Pair
from rknn_legalize.verify.verifier import verify

ONE_SIZE_ONLY = "it holds for one size only"
MOST_ROUNDS = 8


def _outlines(attempt: Attempt) -> dict[str, list[object]]:
    """What each of the original's nodes became, without what Shape nodes could work out."""
    found = defaultdict[str, list[object]](list)
    for node in attempt.graph.nodes():
        weights = [t.shape for t in node.inputs if t.data is not None and t.dtype.kind == "f"]
        found[node.origin].append((node.op, repr(sorted(node.attrs.items())), weights))
    return dict(found)


def _differing(attempts: Sequence[Attempt]) -> list[str]:
    outlines = list(map(_outlines, attempts))
    origins = dict.fromkeys(origin for each in outlines for origin in each)
    return [o for o in origins if any(each.get(o) != outlines[0].get(o) for each in outlines)]


def _culprits(attempts: Sequence[Attempt], origins: Sequence[str]) -> list[Choice]:
    """At each node, the choices that only some sizes made, or else all."""
    made = [[each.taken for each in attempt.decisions] for attempt in attempts]
    found = []
    for origin in origins:
        own = [choice for choices in made for choice in choices if choice.origin == origin]
        found += [each for each in own if not all(each in choices for choices in made)] or own
    return found


def _require_equal(jobs: Sequence[Job], attempts: Sequence[Attempt]) -> None:
    flexible = attempts[0].result.flexible
    assert flexible
    for job, result in zip(jobs, (each.result for each in attempts), strict=True):
        chain = [flexible if part is result.main else part for part in result.chain()]
        pair = Pair(job.reference, chain, job.types, {})
        if fault := verify(pair, job.runtime, Trials(job), job.options.tolerance).fault:
            raise VerificationError(f"at {job.size_label}, {fault.message}")


def verified(job: Job, target: Target, plan: Plan) -> Attempt:
    """Raises VerificationError if no undoing gives an equal model."""
    jobs, origins = [job, *job.others], list[str]()
    for _ in range(MOST_ROUNDS):
        attempt = verified_at_one_size(job, target, plan)
        if not job.others:
            return attempt
        attempt.others = [verified_at_one_size(each, target, attempt.plan) for each in job.others]
        attempts = [attempt, *attempt.others]
        try:
            if not (origins := _differing(attempts)):
                mains, tuned = [each.result.main for each in attempts], bool(plan.tuning.strength)
                attempt.result.flexible = with_symbolic_sizes(
                    mains, job.whole, job.runtime.evaluate, tuned
                )
                _require_equal(jobs, attempts)
                break
        except SizeBound as bound:
            origins = [n.origin for n in attempt.graph.nodes() if bound.node.startswith(n.name)][
                -1:
            ]
        if not (culprits := _culprits(attempts, origins)):
            break
        plan = attempt.plan.barring(culprits, ONE_SIZE_ONLY)
    report = attempt.report
    for other, own in zip(job.others, attempt.others, strict=True):
        known = {(each.id, each.origin) for each in report.errors}
        for each in (each for each in own.report.errors if (each.id, each.origin) not in known):
            each.message += f", at {other.size_label}"
            report.findings.append(each)
    if not attempt.result.flexible:
        ops = {node.origin: node.op for each in attempts for node in each.graph.nodes()}
        violation = Violation("model.sizes", "its form or its constants hold for one size only")
        report.findings += [
            finding(violation, ops.get(name, "model"), name) for name in origins or [""]
        ]
    report.fits = not report.errors
    return attempt
