"""One pass from the original to a candidate result, by one plan."""

from dataclasses import dataclass

from rknn_legalize.flow.divisions import divisions_of
from rknn_legalize.flow.job import Job
from rknn_legalize.flow.result import Result
from rknn_legalize.formats.export import export, name_everything
from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.graph import FLOAT, Graph, Tensor
from rknn_legalize.legality.cost import estimate
from rknn_legalize.legality.diagnosis import diagnose
from rknn_legalize.legality.fusion import fused_groups
from rknn_legalize.legality.nodes import violations
from rknn_legalize.legality.releases import runtime_warnings
from rknn_legalize.partition import host, outputs
from rknn_legalize.passes import RULES
from rknn_legalize.passes.blocks.maps import barrier
from rknn_legalize.precision import float16
from rknn_legalize.precision.approximating import approximated
from rknn_legalize.precision.bench import Bench
from rknn_legalize.precision.equalizing import equalized
from rknn_legalize.precision.outliers import split_outliers
from rknn_legalize.precision.streams import restreamed
from rknn_legalize.records import Finding, HostPart, Report
from rknn_legalize.rewrite.decisions import Decision, Plan
from rknn_legalize.rewrite.driver import Driver
from rknn_legalize.targets import Target
from rknn_legalize.targets.forms import placement_of
from rknn_legalize.targets.interface import repeated_outputs
from rknn_legalize.targets.quantized import suited_to
from rknn_legalize.toolkit.runner import Build


@dataclass
class Attempt:
    """Not yet verified."""

    plan: Plan
    result: Result
    graph: Graph  # of the part for the chip
    driver: Driver
    converted: list[str]  # the tensors that loading restated
    build: Build | None = None  # once confirmed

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
        target.platform, target.precision, notes=list(job.notes), toolkit=target.toolkit
    )
    report.cost_before = estimate(graph, target)
    return report


def rewrite(job: Job, target: Target, plan: Plan, exact: bool = False) -> Attempt:
    """With `exact`, what --approximate would replace is left, as if the chip had it."""
    job.options.progress("Rewriting")
    imported, approximate = job.imported(), job.options.approximate
    target = suited_to(imported.graph, target)
    driver = _driver_for(job, target, plan)
    report = start(job, graph := imported.graph, driver)
    joined = _split_or_warn(job, graph, driver, report)
    graph = _tuned(graph, driver, job.bench if job.options.tune_int8 else None)
    if approximate and not exact:
        graph, report.approximations = approximated(graph, target, job.bench.on(job.samples))
        driver.target = target
        driver.run(graph)
    target = driver.target
    parts = _cut_for_host(job, graph, driver)
    _separate_outputs(parts.main, driver)
    driver.apply_remedies(parts.main)
    report.warnings += [joined[name] for name in parts.main.output_names if name in joined]
    name_everything(parts.main)
    report.findings = diagnose(parts.main, target, driver.declined)
    host.suggest(report.findings, parts.main, target)
    if not approximate:
        suggest_approximation(report.findings, parts.main, driver)
    report.fits, report.rewrites = not report.errors, driver.log
    report.warnings += driver.trips + float16.constant_warnings(parts.main, target)
    report.cost_after = estimate(parts.main, target)
    describe(report, parts.main, target)
    return Attempt(plan, _exported(job, parts, report), parts.main, driver, imported.converted)


def legalized_graph(job: Job, target: Target, plan: Plan, bench: Bench) -> Graph:
    """The graph alone, before any approximation or cut."""
    graph = job.imported().graph
    driver = _driver_for(job, suited_to(graph, target), plan)
    driver.recognize(graph)
    return _tuned(graph, driver, bench)


def _driver_for(job: Job, target: Target, plan: Plan) -> Driver:
    lenient = target.approximating() if job.options.approximate else target
    return Driver(RULES, lenient, job.runtime.evaluate, job.options.optimize, plan)


def _tuned(graph: Graph, driver: Driver, bench: Bench | None) -> Graph:
    """The legalized graph, with the plan's changes for the sake of int8."""
    tuning = driver.plan.tuning
    if tuning.stream:
        driver.simplify(graph, "collapse")
        graph = restreamed(graph, driver.evaluate, turned=tuning.stream == "turned")
    if tuning.split and bench:
        driver.simplify(graph, "collapse", "streamline")
        graph = split_outliers(graph, bench)
    _legalize(graph, driver)
    if tuning.strength and bench:
        graph = equalized(graph, bench, tuning.strength, tuning.gates)
        driver.run(graph)
    return graph


def _legalize(graph: Graph, driver: Driver) -> None:
    """For every release where there is such a form, and otherwise for the target's own."""
    driver.run(graph)
    if driver.target.any_release:
        driver.target, stuck = driver.target.of_one_release(), bool(driver.declined)
        driver.declined.clear()
        if stuck:
            driver.run(graph)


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


def _split_or_warn(job: Job, graph: Graph, driver: Driver, report: Report) -> dict[str, str]:
    """The warning for each output that needs one, should the chip compute it."""
    unlike = [each for each in divisions_of(job, graph) if each.is_unlike]
    if job.options.split_outputs:
        declared, report.split_outputs = outputs.split_outputs(graph, unlike, driver.evaluate)
        driver.redeclare(graph, declared)
        report.notes += [] if unlike else ["No output joins parts of very different range."]
    if report.precision != "int8":
        return {}
    return {each.output: outputs.joined_warning(each) for each in unlike}


def _separate_outputs(graph: Graph, driver: Driver) -> None:
    """Each repeated output gets an identity layer, after that of the one before it."""
    if not driver.target.enforces("model.repeated_output") or not repeated_outputs(graph):
        return
    declared, latest = graph.outputs, dict[Tensor, Tensor]()
    for index in repeated_outputs(graph):
        b = Builder(driver.evaluate, graph.output_names[index])
        cast = declared[index].made_by("Cast")
        source = cast.x if cast else declared[index]
        if source.static and source.dtype == FLOAT:
            latest[source] = copy = barrier(b, latest.get(source, source))
            declared[index] = b.Cast(copy, **cast.attrs) if cast else copy
    driver.redeclare(graph, dict(zip(graph.output_names, declared, strict=True)))
    driver.run(graph)


def _cut_for_host(job: Job, graph: Graph, driver: Driver) -> host.Parts:
    head, tail = job.options.host_head, job.options.host_tail
    if not (head or tail) or not (chosen := host.plan(graph, driver.target, head, tail)):
        return host.Parts(None, graph, None)
    name_everything(graph)
    parts = host.cut(graph, chosen.head, chosen.tail, driver.evaluate)
    driver.run(parts.main)  # its inputs are new, and so is its first layer
    return parts


def _exported(job: Job, parts: host.Parts, report: Report) -> Result:
    for role, part in (("head", parts.head), ("tail", parts.tail)):
        if part:
            inputs = [tensor.name for tensor in part.inputs]
            report.host_parts.append(HostPart(role, inputs, part.output_names, len(part.nodes())))
    head, tail = (export(part, job.source) if part else None for part in (parts.head, parts.tail))
    return Result(report, export(parts.main, job.source), head, tail)
