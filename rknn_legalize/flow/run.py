"""load -> rewrite -> verify -> confirm"""

from rknn_legalize.flow.checking import predict
from rknn_legalize.flow.job import Job
from rknn_legalize.flow.remainders import add_remainders
from rknn_legalize.flow.verifying import verified
from rknn_legalize.formats.result import Result
from rknn_legalize.records import Report
from rknn_legalize.rewrite.decisions import Plan
from rknn_legalize.targets import Target
from rknn_legalize.toolkit.confirm import confirm


def check(job: Job, target: Target) -> Report:
    with job.guarded():
        report = predict(job, target)
    if job.options.confirm:
        confirm(report, job.source, None, target, job.options, job.runtime, list(job.samples))
    return report


def legalize(job: Job, target: Target) -> Result:
    with job.guarded():
        result = verified(job, target, Plan()).result
    if job.options.confirm:
        confirm(
            result.report, job.source, result, target, job.options, job.runtime, list(job.samples)
        )
    add_remainders(job, result)
    return result
