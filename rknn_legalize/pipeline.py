"""A whole run: the goals in their order, and then the report on the candidate that won."""

from dataclasses import replace
from pathlib import Path

from rknn_legalize.errors import UsageError
from rknn_legalize.flow import deploying
from rknn_legalize.flow.approximation import dequantize
from rknn_legalize.flow.candidate import Candidate
from rknn_legalize.flow.checking import predicted
from rknn_legalize.flow.context import Context, opened
from rknn_legalize.flow.ending import set_end_apart
from rknn_legalize.flow.job import Job
from rknn_legalize.flow.masking import soften_masks
from rknn_legalize.flow.original import built_as_written, locate_failure
from rknn_legalize.flow.remainders import host_parts, host_samples
from rknn_legalize.flow.replaying import replayed
from rknn_legalize.flow.trials import SPOT_CHECKS, faint_output
from rknn_legalize.flow.verifying import sequence_error
from rknn_legalize.passes import RULES
from rknn_legalize.passes.blocks.roots import divides_for_roots
from rknn_legalize.precision.streams import NORMS, has_streams
from rknn_legalize.records import Report
from rknn_legalize.reports.assemble import Outcome, report_of_check, report_on
from rknn_legalize.result import Result
from rknn_legalize.rewrite.decisions import Plan, Share, Tuning
from rknn_legalize.rewrite.driver import Driver
from rknn_legalize.search.loop import search
from rknn_legalize.search.memory import BuildWithin, within_estimate
from rknn_legalize.search.quantize import OnAllSamples, accurate, tune_during_build
from rknn_legalize.search.repair import Running
from rknn_legalize.search.share import CheapestCut, CutThatRuns, SmallestTables, WritableInC
from rknn_legalize.search.speed import Fastest
from rknn_legalize.search.tune import LeastError
from rknn_legalize.search.undo import verified
from rknn_legalize.targets import Target
from rknn_legalize.targets.quantized import suited_to
from rknn_legalize.toolkit.runner import Build

PATIENCE, LEAST_PATIENCE = 5, 60  # for the original: times the result's build, and seconds


def check(job: Job, target: Target) -> Report:
    with job.explaining_faults(), opened(job, target) as context:
        predictions = [predicted(size, target) for size in (job, *job.others)]
        build = built_as_written(context, "the model") if job.options.builds else None
        if build:
            locate_failure(context, build)
        return report_of_check(context, predictions, build)


def first_plan(job: Job, target: Target) -> Plan:
    options, target = job.options, suited_to(job.graph, target)
    if options.deploy and not target.quantized_file:
        head = tail = Share.MOST
    else:
        head, tail = (
            Share.NEEDED if wanted or options.deploy else Share.NONE
            for wanted in (options.host_head, options.host_tail)
        )
        tail = Share.MOST if options.nms and not target.quantized_file else tail
    # A norm that is made of int8 layers needs a stream with no outlier channel.
    stream = ""
    may_have_norms = any(node.kind in (*NORMS, "Sqrt", "Pow") for node in job.graph.nodes())
    if target.calibrates and divides_for_roots(target) and may_have_norms:
        Driver(RULES, target, job.runtime.evaluate).recognize(graph := job.imported().graph)
        stream = "turned" if has_streams(graph) else ""
    plan = Plan(tuning=Tuning(stream=stream), head=head, tail=tail, approximate=options.approximate)
    if not (faint := faint_output(job)):
        return plan
    return plan.without_extras(
        f'on some random inputs "{faint}" is so near 0 that mere rounding shows'
    )


def _original(best: Candidate) -> Build | None:
    """Waiting long for it would only delay a comparison."""
    if best.context.job.options.deploy:
        return None
    patience = max(LEAST_PATIENCE, PATIENCE * best.build.seconds)
    timeout = patience if best.build.outcome == "built" else None
    return built_as_written(best.context, "the original, to compare,", timeout)


def _searched(context: Context) -> Outcome:
    job, options = context.job, context.job.options
    context.spot_checks = options.keeps_build and len(job.samples) > SPOT_CHECKS
    start = Candidate(context, first_plan(job, context.target))
    tuning = None
    if options.tune_int8 and job.calibrates_for(context.target) and not context.target.quantization:
        tuning = start, search(start, LeastError(start))
        is_final = tuning[1] is not start and not options.keeps_build
        start = tuning[1].trying(tuning[1].plan.tuned(on_all_samples=is_final))
    if options.memory and not options.builds:
        start = within_estimate(start)
    best = verified(start)
    if options.deploy and deploying.why_no_c(best):
        best = search(best, WritableInC())
        if best.fits and (lacking := deploying.why_no_c(best)):
            raise lacking
    if not options.builds:
        return Outcome(best, best, tuning=tuning)
    chooses_cut = options.deploy and options.data is not None
    if job.decoder:  # now, and not only after the builds
        sequence_error(job, best.exact)
    if chooses_cut:
        best = search(best, SmallestTables())
    tune_during_build(best)
    if chooses_cut:
        best = search(best, CutThatRuns(best))
    best = search(best, Running())
    original = _original(best)
    if best.runs:
        best = search(best, Fastest(original))
    if options.memory and best.runs:
        best = search(best, BuildWithin())
    if best.runs and best.simulation:
        best = accurate(best)
        best = search(best, CheapestCut(best)) if chooses_cut else best
    if context.spot_checks:
        context.spot_checks = False
        best = verified(Candidate(context, best.plan))
    return Outcome(best, best, original, tuning)


def _replayed(context: Context, path: Path) -> Outcome:
    plan = replayed(context.job, context.target, path).quantized(on_all_samples=False)
    is_judged = context.job.options.keeps_build
    best = verified(Candidate(context, plan.tuned(on_all_samples=False) if is_judged else plan))
    return Outcome(best, best)


def _require_calibration(job: Job, target: Target) -> None:
    options = job.options
    if options.keeps_build and options.data is None and not options.calibrate_on_noise:
        if job.calibrates_for(target):
            raise UsageError(
                "a build that is kept needs --data to calibrate int8 on: pictures, sounds or "
                "arrays. For a trial, --calibrate-on-noise builds a file of no use"
            )


def result_of(outcome: Outcome) -> Result:
    winner = outcome.winner
    job, own = winner.context.job, winner.rewritten
    options, parts = job.options, host_parts(job, own)
    is_kept = options.keeps_build and winner.runs
    is_whole = winner.merged.model or not job.others
    deployment = deploying.deployed(winner) if is_kept and options.deploy and is_whole else None
    over_sequence = sequence_error(job, winner.exact) if job.decoder else None
    report, gives_file = report_on(outcome, parts, deployment, over_sequence)
    return Result(
        report,
        own.main,
        parts.head,
        parts.tail,
        rknn=winner.build.file if gives_file else b"",
        region=winner.context.journal.failing_region,
        flexible=winner.merged.model,
        options=options,
        name=job.name,
        board=deployment.files if deployment else {},
        host_samples={} if options.deploy else host_samples(job, own.main, parts),
        program=winner.program if is_kept else None,
    )


def legalize(job: Job, target: Target) -> Result:
    options = job.options
    _require_calibration(job, target)
    deploying.require_places(job)
    with job.explaining_faults(), opened(job, target) as context:
        set_end_apart(job)
        if options.approximate or (options.deploy and options.data is not None):
            dequantize(job, target)
        soften_masks(job)
        outcome = _replayed(context, Path(options.plan)) if options.plan else _searched(context)
        if options.builds and outcome.judged.runs and outcome.judged.simulation:
            outcome = replace(outcome, winner=search(outcome.judged, OnAllSamples()))
        return result_of(outcome)
