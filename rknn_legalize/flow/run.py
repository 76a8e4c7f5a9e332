"""A whole run: plan, rewrite and verify, build, and describe."""

from dataclasses import replace

from rknn_legalize.flow import board, deploying, int8, memory
from rknn_legalize.flow.approximation import dequantize
from rknn_legalize.flow.checking import predict
from rknn_legalize.flow.confirming import confirm_as_written, confirmed
from rknn_legalize.flow.job import Job
from rknn_legalize.flow.references import References
from rknn_legalize.flow.remainders import add_host_samples, add_remainders
from rknn_legalize.flow.result import Result
from rknn_legalize.flow.rewriting import Attempt
from rknn_legalize.flow.sizes import verified
from rknn_legalize.passes import RULES
from rknn_legalize.passes.blocks.roots import divides_for_roots
from rknn_legalize.precision.streams import has_streams
from rknn_legalize.records import DataRead, Report
from rknn_legalize.reports.advice import still_open
from rknn_legalize.rewrite.decisions import Plan, Share, Tuning
from rknn_legalize.rewrite.driver import Driver
from rknn_legalize.targets import Target
from rknn_legalize.targets.quantized import suited_to


def _drop_spent_advice(job: Job, report: Report) -> None:
    for each in report.findings:
        each.advice = still_open(each.advice, job.options)


def check(job: Job, target: Target) -> Report:
    with job.guarded():
        report = predict(job, target)
        for other in job.others:
            report.findings += [
                e for e in predict(other, target).findings if e not in report.findings
            ]
        report.fits = not report.errors
        if job.options.builds:
            confirm_as_written(job, target, report)
    _drop_spent_advice(job, report)
    return report


def first_plan(job: Job, target: Target) -> Plan:
    options, graph = job.options, job.imported().graph
    target = suited_to(graph, target)
    if options.deploy and not target.quantized_file:
        head = tail = Share.MOST
    else:
        head, tail = (
            Share.NEEDED if wanted or options.deploy else Share.NONE
            for wanted in (options.host_head, options.host_tail)
        )
    # A norm that is made of int8 layers needs a stream with no outlier channel.
    stream = ""
    if target.calibrates and divides_for_roots(target):
        Driver(RULES, target, job.runtime.evaluate).recognize(graph)
        stream = "turned" if has_streams(graph) else ""
    return Plan(tuning=Tuning(stream=stream), head=head, tail=tail, approximate=options.approximate)


def _with_c(job: Job, target: Target, attempt: Attempt) -> Attempt:
    """Where the host's share cannot be written as C, the host gets only what it must."""
    if deploying.why_no_c(job, attempt):
        attempt = verified(job, target, replace(attempt.plan, head=Share.NEEDED, tail=Share.NEEDED))
        if (lacking := deploying.why_no_c(job, attempt)) and attempt.report.fits:
            raise lacking
    return attempt


def legalize(job: Job, target: Target) -> Result:
    options, references = job.options, References(job)
    board.require_calibration(job, target)
    deploying.require_places(job)
    with job.guarded():
        if options.approximate or (options.deploy and options.data is not None):
            dequantize(job, target)
        plan, tuner, final = first_plan(job, target), None, job
        wants_tuning = options.tune_int8 and not options.keeps_build  # which tunes by itself
        if wants_tuning and (tuner := int8.tuned(job, target, references, plan)):
            plan, final = tuner.best.attempt.plan, job.on_all_samples()
        attempt = verified(final, target, memory.planned(final, target, plan))
        if options.deploy:
            attempt = _with_c(job, target, attempt)
        if options.builds:
            attempt = confirmed(final, target, references, attempt)
        result, report = attempt.result, attempt.report
        memory.judge(job, target, attempt, attempt.build)
        if attempt.build and all(each.id == "toolkit.accuracy" for each in report.errors):
            result.rknn = attempt.build.file
        if options.data is not None:
            report.data = DataRead(len(job.samples), job.data.passed_over, job.data.sample_rate)
            if attempt.driver.target.rounds_to_int8 and not options.keeps_build:
                int8.estimate_for(job, references, attempt, tuner)
        board.describe(job, target, attempt)
        add_remainders(job, result)
        if not options.deploy:
            add_host_samples(job, result)
    _drop_spent_advice(job, report)
    result.options, result.name = options, job.name
    return result
