"""One pass from the original to a model for the chip, by one plan. It is not yet verified."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from rknn_legalize.flow import stages
from rknn_legalize.flow.divisions import divisions_of
from rknn_legalize.flow.job import Job
from rknn_legalize.formats.export import export
from rknn_legalize.formats.files import Source
from rknn_legalize.ir.copying import Copy
from rknn_legalize.ir.graph import Graph
from rknn_legalize.legality.cost import estimate
from rknn_legalize.legality.diagnosis import diagnose
from rknn_legalize.partition import outputs
from rknn_legalize.partition.parts import Parts
from rknn_legalize.passes import RULES
from rknn_legalize.records import Approximation, Cost, Finding, SplitOutput
from rknn_legalize.rewrite.decisions import Plan
from rknn_legalize.rewrite.driver import Driver
from rknn_legalize.targets import Target
from rknn_legalize.targets.quantized import suited_to
from rknn_legalize.toolkit.recipe import fingerprint


@dataclass(frozen=True, eq=False)
class Rewritten:
    like: Source  # the original
    parts: Parts
    driver: Driver  # with its decisions
    converted: Sequence[str]  # the tensors that loading restated
    cost_before: Cost
    unlike: Sequence[outputs.Division]  # the outputs that join parts of unlike range
    splits: Sequence[SplitOutput]
    approximations: Sequence[Approximation] = ()

    @property
    def graph(self) -> Graph:
        """Of the part for the chip."""
        return self.parts.main

    @property
    def target(self) -> Target:
        return self.driver.target

    @cached_property
    def findings(self) -> list[Finding]:
        return diagnose(self.graph, self.target, self.driver.declined)

    @property
    def errors(self) -> list[Finding]:
        return [each for each in self.findings if each.severity == "error"]

    @cached_property
    def cost(self) -> Cost:
        return estimate(self.graph, self.target)

    @cached_property
    def outline(self) -> tuple[object, ...]:
        """Enough of the chip's part to tell whether another plan changed it."""
        nodes = self.graph.nodes()
        return tuple((n.op, repr(n.attrs), *(t.shape for t in (*n.inputs, n.y))) for n in nodes)

    @cached_property
    def main(self) -> Source:
        return export(self.graph, self.like)

    @cached_property
    def head(self) -> Source | None:
        return export(self.parts.head, self.like) if self.parts.head else None

    @cached_property
    def tail(self) -> Source | None:
        return export(self.parts.tail, self.like) if self.parts.tail else None

    @cached_property
    def chain(self) -> list[Source]:
        """The models that, run in turn, give the original's outputs."""
        parts = [part for part in (self.head, self.main, self.tail) if part]
        return [*parts, outputs.joining(self.splits, parts)] if self.splits else parts

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.chain, [])


def legalized(job: Job, target: Target, plan: Plan) -> Rewritten:
    """The first half of a pass, which reads only `plan.for_legalizing`."""
    job.options.progress("Rewriting")
    graph = (imported := job.imported()).graph
    target, whole = suited_to(graph, target), Parts.whole(graph)
    lenient = target.approximating() if plan.approximate else target
    driver = Driver(RULES, lenient, job.runtime.evaluate, job.options.optimize, plan)
    driver.recognize(graph)
    cost_before, splits = estimate(graph, lenient), list[SplitOutput]()
    unlike = [each for each in divisions_of(job, graph) if each.is_unlike]
    if job.options.split_outputs and not job.options.deploy:  # whose host joins the parts
        declared, splits = outputs.split_outputs(graph, unlike, driver.evaluate)
        driver.redeclare(graph, declared)
    parts = replace(whole, outputs=list(graph.output_names))
    for stage in stages.LEGALIZING:
        parts = stage(job, parts, driver)
    return Rewritten(job.source, parts, driver, imported.converted, cost_before, unlike, splits)


def copied(legal: Rewritten) -> Rewritten:
    """For a second half that is to leave the first as it is."""
    main = Copy(legal.graph, legal.driver.evaluate).finish()
    return replace(legal, parts=replace(legal.parts, main=main))


def finished(job: Job, legal: Rewritten, plan: Plan, exact: bool) -> Rewritten:
    """It changes `legal`. With `exact`, nothing is approximated, as if the chip had it all."""
    parts, driver, approximations = legal.parts, legal.driver.going_on(plan), list[Approximation]()
    for stage in stages.TUNING:
        parts = stage(job, parts, driver)
    if plan.approximate and not exact:
        parts, approximations = stages.with_approximations(job, parts, driver)
    stages.finished(parts, driver)
    return replace(legal, parts=parts, driver=driver, approximations=approximations)
