"""The findings and warnings of a report, from what was predicted, verified and built."""

from collections.abc import Sequence
from dataclasses import replace

from rknn_legalize.flow.context import Context
from rknn_legalize.formats.files import Source
from rknn_legalize.ir.graph import Graph
from rknn_legalize.legality.cost import peak_memory
from rknn_legalize.legality.nodes import violations
from rknn_legalize.partition import host
from rknn_legalize.passes import RULES
from rknn_legalize.records import Cost, Finding, Verification, megabytes
from rknn_legalize.rewrite.driver import Driver
from rknn_legalize.targets import LIMITS
from rknn_legalize.toolkit.findings import ADVICE, cpu_findings, failure_of
from rknn_legalize.toolkit.runner import Build


def _suggest_approximation(findings: list[Finding], graph: Graph, driver: Driver) -> None:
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


def advised(found: Sequence[Finding], graph: Graph, driver: Driver, may_cut: bool) -> list[Finding]:
    """With the options that would help this model."""
    findings = [replace(each) for each in found]
    if may_cut:
        host.suggest(findings, graph, driver.target)
    if not driver.plan.approximate:
        _suggest_approximation(findings, graph, driver)
    return findings


def believed(context: Context, found: list[Finding], source: Source, build: Build) -> list[Finding]:
    """The compiler knows best where a layer lands. The manual's limits still stand."""
    target, blamed = context.target, context.journal.failing_node
    if build.outcome == "built":
        predicted = {each.node: each for each in found if each.severity == "error"}
        placed = cpu_findings(source, build, target)
        for each in placed:
            if each.severity == "error" and each.node in predicted:
                each.advice, each.origin = predicted[each.node].advice, predicted[each.node].origin
        found = [each for each in found if not each.id.startswith("op.")] + placed
    is_explained = build.outcome == "built" and build.refused_layers(target)
    if build.runs_on(target) or is_explained:
        return found
    op, name, origin = (blamed.op, blamed.name, blamed.origin) if blamed else ("model", "", "")
    id_ = "runtime.run" if build.transcript else "toolkit.build"
    return [*found, Finding(id_, "error", op, name, origin, failure_of(build, target), ADVICE)]


def on_memory(
    context: Context, graph: Graph, cost: Cost, on_host: int = 0
) -> tuple[list[Finding], list[str]]:
    """A finding if it needs more than --memory, or else a warning beyond what boards have."""
    target, limit = context.target, context.job.options.memory_bytes
    pool, on_host = target.memory_pool, on_host if limit else 0
    total = cost.weight_bytes + cost.command_bytes + cost.memory_bytes + on_host
    if total <= (limit or (pool.size if pool else total)):
        return [], []
    tensors = peak_memory(graph, target).tensors
    largest = sorted(tensors, key=tensors.__getitem__, reverse=True)[:3]
    need = (
        f"needs {megabytes(total)}: {megabytes(cost.weight_bytes)} of weights, "
        f"{megabytes(cost.command_bytes)} of register commands, "
        + (f"{megabytes(on_host)} for the host's parts, " if on_host else "")
        + f"and {megabytes(cost.memory_bytes)} to work in, at its peak for "
        + ", ".join(f'"{t.name}" ({megabytes(tensors[t])})' for t in largest)
    )
    if not limit and pool:
        hint = f"--memory {pool.size >> 20}M tries forms that need less."
        return [], [f"The model {need}. {pool.description} {hint}"]
    message, advice = f"it {need}; the limit is {megabytes(limit)}", LIMITS["model.memory"].advice
    finding = Finding("model.memory", "error", "model", "", "", message, advice)
    return [finding] if target.enforces(finding.id) else [], []


def waiver_warnings(verification: Verification) -> list[str]:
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
