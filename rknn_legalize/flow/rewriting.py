"""One pass from the original to a candidate result, by one plan."""

from dataclasses import dataclass, field

from rknn_legalize.flow import stages
from rknn_legalize.flow.divisions import divisions_of
from rknn_legalize.flow.job import Job
from rknn_legalize.flow.result import Result
from rknn_legalize.formats.export import export
from rknn_legalize.ir.graph import Graph
from rknn_legalize.legality.cost import estimate
from rknn_legalize.legality.diagnosis import diagnose
from rknn_legalize.legality.fusion import fused_groups
from rknn_legalize.legality.nodes import violations
from rknn_legalize.legality.releases import runtime_warnings
from rknn_legalize.partition import host, outputs
from rknn_legalize.partition.parts import Parts
from rknn_legalize.passes import RULES
from rknn_legalize.precision import float16
from rknn_legalize.records import Finding, HostPart, Report
from rknn_legalize.reports.advice import still_open
from rknn_legalize.rewrite.decisions import Decision, Plan
from rknn_legalize.rewrite.driver import Driver
from rknn_legalize.targets import Target
from rknn_legalize.targets.forms import placement_of
from rknn_legalize.targets.quantized import suited_to
from rknn_legalize.toolkit.runner import Build

SLOW_TO_BUILD = 1500  # operators; unrolled networks of 1,800 and 3,700 took 1 and 4 minutes


@dataclass
class Attempt:
    """Not yet verified."""

    plan: Plan
    result: Result
    parts: Parts
    driver: Driver
    converted: list[str]  # the tensors that loading restated
    build: Build | None = None  # once confirmed
    others: list["Attempt"] = field(default_factory=list)  # at the other sizes

    @property
    def graph(self) -> Graph:
        """Of the part for the chip."""
        return self.parts.main

    @property
    def outline(self) -> tuple[object, ...]:
        """Enough of the chip's part to tell whether another plan changed it."""
        nodes = self.graph.nodes()
        return tuple((n.op, repr(n.attrs), *(t.shape for t in (*n.inputs, n.y))) for n in nodes)

    @property
    def decisions(self) -> list[Decision]:
        return self.driver.decisions

    @property
    def report(self) -> Report:
        return self.result.report


def start(job: Job, graph: Graph, driver: Driver) -> Report:
    driver.recognize(graph)
    target = driver.target
    report = Report(
        target.platform,
        target.quantization or target.precision,
        notes=list(job.notes),
        toolkit=target.toolkit,
    )
    report.cost_before = estimate(graph, target)
    return report


def rewrite(job: Job, target: Target, plan: Plan, exact: bool = False) -> Attempt:
    """With `exact`, what the plan would approximate is left, as if the chip had it."""
    job.options.progress("Rewriting")
    imported = job.imported()
    target = suited_to(imported.graph, target)
    lenient = target.approximating() if plan.approximate else target
    driver = Driver(RULES, lenient, job.runtime.evaluate, job.options.optimize, plan)
    report = start(job, imported.graph, driver)
    joined = _split_or_warn(job, imported.graph, driver, report)
    parts = Parts.whole(imported.graph)
    for stage in stages.EXACT:
        parts = stage(job, parts, driver)
    if plan.approximate and not exact:
        parts, report.approximations = stages.with_approximations(job, parts, driver)
    main, target = stages.finished(parts, driver), driver.target
    report.warnings += [joined[name] for name in main.output_names if name in joined]
    report.findings = diagnose(main, target, driver.declined)
    if not job.options.deploy:
        host.suggest(report.findings, main, target)
    if not plan.approximate:
        suggest_approximation(report.findings, main, driver)
    report.fits, report.rewrites = not report.errors, driver.log
    report.warnings += driver.trips + float16.constant_warnings(main, target)
    report.cost_after = estimate(main, target)
    describe(report, main, target)
    return Attempt(plan, _exported(job, parts, report), parts, driver, imported.converted)


def suggest_approximation(findings: list[Finding], graph: Graph, driver: Driver) -> None:
    """For the findings that stem from a node of which all that is stuck would then fit."""
    lenient = Driver(RULES, driver.target.approximating(), driver.evaluate)
    origins = {each.origin for each in findings if each.severity == "error"}
    by_kind: dict[tuple[object, ...], bool] = {}  # one of each kind is tried
    helped: dict[str, bool] = {}
    for node in graph.nodes():
        found = violations(node, driver.target) if node.origin in origins and node.static else []
        if errors := [each for each in found if each.severity == "error"]:
            if (kind := (node.kind, *errors)) not in by_kind:
                by_kind[kind] = lenient.would_fit(node)
            helped[node.origin] = helped.get(node.origin, True) and by_kind[kind]
    for each in findings:
        if each.severity == "error" and helped.get(each.origin):
            each.advice += "; --approximate --data would replace it"


def describe(report: Report, graph: Graph, target: Target) -> None:
    for node in graph.nodes():
        place = placement_of(node, target)
        report.placement[node.name or node.origin] = "unsupported" if place == "none" else place
    report.fused = fused_groups(graph, target)
    report.warnings += runtime_warnings(graph, target)
    if (count := len(graph.nodes())) > SLOW_TO_BUILD:
        report.notes.append(f"The compiler may take minutes on these {count:,} operators.")


def _split_or_warn(job: Job, graph: Graph, driver: Driver, report: Report) -> dict[str, str]:
    """The warning for each output that needs one, should the chip compute it."""
    unlike = [each for each in divisions_of(job, graph) if each.is_unlike]
    if job.options.split_outputs and not job.options.deploy:  # whose host joins the parts
        declared, report.split_outputs = outputs.split_outputs(graph, unlike, driver.evaluate)
        driver.redeclare(graph, declared)
        report.notes += [] if unlike else ["No output joins parts of very different range."]
    if report.precision != "int8":
        return {}
    advice = still_open("--deploy, or --split-outputs", job.options)
    return {each.output: outputs.joined_warning(each, advice) for each in unlike}


def _exported(job: Job, parts: Parts, report: Report) -> Result:
    for role, part in (("head", parts.head), ("tail", parts.tail)):
        if part:
            inputs = [tensor.name for tensor in part.inputs]
            report.host_parts.append(HostPart(role, inputs, part.output_names, len(part.nodes())))
    head, tail = (export(part, job.source) if part else None for part in (parts.head, parts.tail))
    return Result(report, export(parts.main, job.source), head, tail)
