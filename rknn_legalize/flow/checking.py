"""--check: what does not fit as it is, and what a real run would repair."""

from dataclasses import dataclass

from rknn_legalize.flow.job import Job
from rknn_legalize.ir.graph import Graph
from rknn_legalize.legality.cost import estimate
from rknn_legalize.legality.diagnosis import as_written, diagnose, mark_repairable
from rknn_legalize.legality.placing import Placing, placing_of
from rknn_legalize.passes import RULES
from rknn_legalize.records import Cost, Finding
from rknn_legalize.rewrite.driver import Driver
from rknn_legalize.targets import Target
from rknn_legalize.targets.quantized import suited_to


@dataclass(frozen=True)
class Prediction:
    of_the_file: list[Finding]
    of_the_graph: list[Finding]
    cost: Cost
    placing: Placing
    repaired: Graph
    driver: Driver


def predicted(job: Job, target: Target) -> Prediction:
    job.options.progress(f"Checking for {target.platform}")
    graph = (imported := job.imported()).graph
    target = suited_to(graph, target)
    driver = Driver(RULES, target, job.runtime.evaluate)
    driver.recognize(graph)
    cost, found, placing = (
        estimate(graph, target),
        diagnose(graph, target),
        placing_of(graph, target),
    )
    driver.run(graph)
    mark_repairable(found, diagnose(graph, target, driver.declined))
    of_the_file = as_written(job.source, target, job.symbolic, imported)
    return Prediction(of_the_file, found, cost, placing, graph, driver)
