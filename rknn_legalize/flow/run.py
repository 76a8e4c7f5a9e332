"""tune -> rewrite -> verify -> confirm -> describe"""

from pathlib import Path

from rknn_legalize.flow import board, int8, memory
from rknn_legalize.flow.approximation import dequantize
from rknn_legalize.flow.checking import predict
from rknn_legalize.flow.confirming import confirm_as_written, confirmed
from rknn_legalize.flow.job import Job
from rknn_legalize.flow.remainders import add_host_samples, add_remainders
from rknn_legalize.flow.result import Result
from rknn_legalize.flow.verifying import verified
from rknn_legalize.passes.blocks.roots import divides_for_roots
from rknn_legalize.records import DataRead, Noise, Report
from rknn_legalize.rewrite.decisions import Plan, Tuning
from rknn_legalize.targets import Target


def check(job: Job, target: Target) -> Report:
    with job.guarded():
        report = predict(job, target)
        if job.options.builds:
            confirm_as_written(job, target, report)
    return report


def legalize(job: Job, target: Target) -> Result:
    board.require_calibration(job, target)
    with job.guarded():
        if job.options.approximate:
            dequantize(job, target)
        plan, untuned = (
            Plan(tuning=Tuning(stream="turned" if divides_for_roots(target) else "")),
            list[Noise](),
        )
        if job.options.tune_int8:
            plan, untuned = int8.tuned(job, target, plan)
        attempt = verified(job, target, memory.planned(job, target, plan))
        if job.options.builds:
            attempt = confirmed(job, target, attempt)
        else:
            memory.judge(job, target, attempt, None)
        int8.report_on(job, target, attempt, untuned)
        board.describe(job, target, attempt)
        add_remainders(job, attempt.result)
        add_host_samples(job, attempt.result)
        if job.options.data is not None:
            attempt.report.data = DataRead(len(job.samples), job.data.passed_over)
    attempt.result.rknn_path = (
        job.options.rknn if isinstance(job.options.rknn, str | Path) else None
    )
    return attempt.result
