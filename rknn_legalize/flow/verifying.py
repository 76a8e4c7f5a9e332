"""Verifies an attempt, and undoes the rewrites that change the result."""

from collections import Counter
from dataclasses import replace

from rknn_legalize.errors import VerificationError
from rknn_legalize.flow.approximation import hold_to_bound
from rknn_legalize.flow.job import Job
from rknn_legalize.flow.rewriting import Attempt, rewrite
from rknn_legalize.flow.trials import Trials, faint_output
from rknn_legalize.passes import RULES
from rknn_legalize.precision import float16
from rknn_legalize.records import Report, Undone, Verification
from rknn_legalize.rewrite.decisions import Choice, Decision, Plan, Tuning
from rknn_legalize.targets import Target
from rknn_legalize.verify.examiner import Fault
from rknn_legalize.verify.pair import Pair
from rknn_legalize.verify.verifier import Verdict, verify

Round = tuple[Fault, list[Decision]]  # and what was undone for it
MAX_UNDOINGS = 12
STRIKES = 3  # a rule that is at fault this often is undone everywhere


def judge(job: Job, target: Target, attempt: Attempt) -> Verdict:
    job.options.progress("Verifying in onnxruntime")
    rewritten = dict.fromkeys(attempt.converted, "opset conversion")
    rewritten |= {name: each.taken.rule for each in attempt.decisions for name in each.tensors}
    pair = Pair(job.reference, attempt.result.chain(), job.types, rewritten)
    watched = float16.watched(attempt.graph, target)
    return verify(pair, job.runtime, Trials(job), job.options.tolerance, watched)


def verified_at_one_size(job: Job, target: Target, plan: Plan) -> Attempt:
    """Raises VerificationError if no undoing gives an equal model."""
    undone: list[Undone] = []
    plan = plan.without_extras() if (faint := faint_output(job)) else plan
    attempt, verdict = _undo_faults(job, target, rewrite(job, target, plan, exact=True), undone)
    attempt, verdict = _undo_rounding(job, target, attempt, verdict, undone)
    if plan.approximate or job.quantized:  # all else has been verified exactly
        attempt, notes = rewrite(job, target, attempt.plan), attempt.report.notes
        attempt.report.notes = notes
        hold_to_bound(job, attempt)
    report = attempt.report
    report.verification, report.undone = verdict.verification, undone
    if faint:
        _note_no_extras(
            job, report, f'on some random inputs "{faint}" is so near 0 that mere rounding shows'
        )
    report.warnings += _waiver_warnings(verdict.verification)
    report.warnings += float16.overflow_warnings(verdict.peaks)
    return attempt


def _undo_faults(
    job: Job, target: Target, attempt: Attempt, undone: list[Undone]
) -> tuple[Attempt, Verdict]:
    first, rounds, strikes = attempt, list[Round](), Counter[str]()

    def replayed(kept: list[Round], record: list[Undone]) -> Plan:
        plan = first.plan
        for fault, culprits in kept:
            plan = _without(plan, culprits, fault.message, record)
        return plan

    while fault := (verdict := judge(job, target, attempt)).fault:
        culprits = _culprits(fault, attempt.decisions)
        if first.plan.tuning != Tuning() and not rounds:  # it spans the graph, so it goes first
            untuned = rewrite(job, target, replace(first.plan, tuning=Tuning()), exact=True)
            if not (plain := judge(job, target, untuned)).fault:
                said = untuned.report.warnings if job.options.tune_int8 else untuned.report.notes
                said.append(f"The rewrites for int8 were left out, since {fault.message}.")
                return untuned, plain
        if not culprits or len(rounds) >= MAX_UNDOINGS:
            raise VerificationError((rounds[0][0] if rounds else fault).message)
        strikes.update({each.taken.rule for each in culprits})
        culprits += [each for each in attempt.decisions if strikes[each.taken.rule] >= STRIKES]
        rounds.append((fault, culprits))
        attempt = rewrite(job, target, replayed(rounds, []), exact=True)
    for suspected in rounds[:-1]:  # the fault may have lain further back
        fewer = [each for each in rounds if each is not suspected]
        retried = rewrite(job, target, replayed(fewer, []), exact=True)
        if not (again := judge(job, target, retried)).fault:
            rounds, attempt, verdict = fewer, retried, again
    gross = [fault for fault, _ in rounds if fault.gross]
    if gross and first.report.fits and not attempt.report.fits:
        raise VerificationError(gross[0].message)
    replayed(rounds, undone)
    attempt.report.notes += [f"A rewrite was undone, since {each.message}." for each, _ in rounds]
    return attempt, verdict


def _culprits(fault: Fault, decisions: list[Decision]) -> list[Decision]:
    """In the first tier that has any: all that no limit asked for, or else the nearest."""
    by_tensor = {name: each for each in decisions for name in each.tensors}
    for names in fault.suspects:
        if suspects := [by_tensor[name] for name in names if name in by_tensor]:
            return [each for each in suspects if not each.needed] or suspects[:1]
    return []


def _without(plan: Plan, decisions: list[Decision], reason: str, undone: list[Undone]) -> Plan:
    pairs = dict.fromkeys((each.taken.origin, each.taken.rule) for each in decisions)
    undone += [Undone(rule, origin, reason) for origin, rule in pairs]
    choices = (
        Choice(origin, rule, way) for origin, rule in pairs for way in range(len(RULES[rule].ways))
    )
    return plan.barring(choices, reason)


def _undo_rounding(
    job: Job, target: Target, attempt: Attempt, verdict: Verdict, undone: list[Undone]
) -> tuple[Attempt, Verdict]:
    """Where mere rounding shows at an output, leaves out what no limit asks for, if that helps."""
    optional = [each for each in attempt.decisions if not each.needed]
    if not optional or not verdict.tipped_ordinarily:
        return attempt, verdict
    output = verdict.verification.waived[0].output
    reason, more = f'mere rounding moves "{output}" past the tolerance', list[Undone]()
    plain = rewrite(
        job, target, _without(attempt.plan, optional, reason, more).without_extras(), exact=True
    )
    again = judge(job, target, plain)
    fewer = len(again.verification.waived) < len(verdict.verification.waived)
    if again.fault or not fewer or (attempt.report.fits and not plain.report.fits):
        return attempt, verdict
    undone += more
    _note_no_extras(job, plain.report, reason)
    return plain, again


def _note_no_extras(job: Job, report: Report, reason: str) -> None:
    hint = " Real inputs (--data) may lift this." if job.options.data is None else ""
    report.notes.append(f"Nothing was folded or fused, since {reason}.{hint}")
    if job.options.optimize:
        report.warnings.append(f"--optimize was left out, since {reason}.{hint}")


def _waiver_warnings(verification: Verification) -> list[str]:
    warnings = []
    for output in dict.fromkeys(each.output for each in verification.waived):
        own = [each for each in verification.waived if each.output == output]
        ties = sum(each.ties for each in own)
        cause = (
            f"rounding tipped {ties} near ties"
            if ties
            else "the original is as sensitive to rounding"
        )
        kinds = ", ".join(dict.fromkeys(each.sample for each in own))
        warnings.append(
            f'The output "{output}" differs on {len(own)} of the samples ({kinds}). '
            f"That was waived, since {cause}."
        )
    return warnings
