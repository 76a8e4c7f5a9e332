"""--check: what does not fit as it is, and what a real run would repair."""

from rknn_legalize.flow import memory
from rknn_legalize.flow.job import Job
from rknn_legalize.flow.rewriting import describe, start, suggest_approximation
from rknn_legalize.legality.diagnosis import as_written, diagnose, mark_repairable
from rknn_legalize.partition import host
from rknn_legalize.passes import RULES
from rknn_legalize.records import Report
from rknn_legalize.rewrite.driver import Driver
from rknn_legalize.targets import Target
from rknn_legalize.targets.quantized import suited_to


def predict(job: Job, target: Target) -> Report:
    job.options.progress(f"Checking for {target.platform}")
    imported = job.imported()
    target = suited_to(imported.graph, target)
    driver = Driver(RULES, target, job.runtime.evaluate)
    report = start(job, graph := imported.graph, driver)
    found = diagnose(graph, target)
    describe(report, graph, target)
    driver.run(graph)
    mark_repairable(found, diagnose(graph, target, driver.declined))
    host.suggest(found, graph, target)
    suggest_approximation(found, graph, driver)
    report.findings = as_written(job.source, target, job.symbolic, imported) + found
    report.fits = not report.errors
    assert report.cost_before
    memory.report_on(report, graph, target, job.options.memory_bytes, report.cost_before)
    return report
