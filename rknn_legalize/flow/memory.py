"""Whether the model fits in memory, and the search for forms that need less."""

from dataclasses import replace

from rknn_legalize.flow.job import Job
from rknn_legalize.flow.rewriting import Attempt, rewrite
from rknn_legalize.ir.graph import Graph, Node
from rknn_legalize.ir.operators import ACTIVATIONS
from rknn_legalize.legality.cost import load_times_ms, peak_memory
from rknn_legalize.passes.strips import COUNTS, is_local, run_in_strips
from rknn_legalize.records import Cost, Finding, Report, megabytes
from rknn_legalize.rewrite.decisions import Plan, Remedy
from rknn_legalize.targets import LIMITS, Target
from rknn_legalize.toolkit.runner import Build

MAX_STAGES = 6  # that are run in strips
RETRIES = 3  # after the compiler has corrected the estimate
_ENDS = 3  # that are tried for each stage


def _cost(attempt: Attempt) -> Cost:
    assert attempt.report.cost_after
    return attempt.report.cost_after


def _stage_ends(attempt: Attempt, target: Target) -> list[Node]:
    """After the peak, the nodes at which the maps have shrunk again, and before that the last."""
    peak, nodes = peak_memory(attempt.graph, target), attempt.graph.nodes()
    if not peak.node:
        return []
    size, ends = max(peak.tensors.values()), []
    for node in filter(is_local, nodes[nodes.index(peak.node) :]):
        fused = len(node.y.readers) == 1 and node.y.readers[0].kind in ACTIVATIONS
        if not fused and 2 * node.y.size <= size:
            ends.append(node)
            size = node.y.size
    return ends[:_ENDS] or list(filter(is_local, nodes[nodes.index(peak.node) :]))[-1:]


def _shrunk(job: Job, target: Target, attempt: Attempt, room: float) -> Plan:
    """Stage by stage: the fewest strips that fit in the room, or else those that need least."""
    for _ in range(MAX_STAGES if target.enforces(run_in_strips.id) and room > 0 else 0):
        if _cost(attempt).memory_bytes <= room:
            break
        reason = f"the model needs more than {megabytes(job.options.memory_bytes)}"
        remedies = [
            Remedy(node.name, run_in_strips.id, way, reason)
            for way in range(len(COUNTS))
            for node in _stage_ends(attempt, target)
        ]
        best = attempt
        for remedy in remedies:
            other = rewrite(job, target, attempt.plan.applying(remedy))
            gain = (
                _cost(other).memory_bytes < 0.95 * _cost(best).memory_bytes
            )  # or not worth its halo
            if (gain or _cost(other).memory_bytes <= room) and len(other.report.errors) <= len(
                attempt.report.errors
            ):
                best = other
            if _cost(best).memory_bytes <= room:
                break
        if best is attempt:
            break
        attempt = best
    return attempt.plan


def planned(job: Job, target: Target, plan: Plan) -> Plan:
    if not (limit := job.options.memory_bytes) or job.options.builds:
        return plan
    attempt = rewrite(job, target, plan)
    cost = _cost(attempt)
    return _shrunk(job, target, attempt, limit - cost.weight_bytes - cost.command_bytes)


def corrected(job: Job, target: Target, attempt: Attempt, build: Build) -> Plan:
    room = job.options.memory_bytes - build.weight_bytes - build.command_bytes
    if build.memory_bytes <= room:
        return attempt.plan
    return _shrunk(job, target, attempt, room * _cost(attempt).memory_bytes / build.memory_bytes)


def time_loading(cost: Cost, build: Build) -> None:
    cost.load_ms_emmc, cost.load_ms_sd = load_times_ms(build.file_bytes, len(build.log.layers))


def judge(job: Job, target: Target, attempt: Attempt, build: Build | None) -> None:
    """With a build, its own sizes count, and the time to load is that of its file."""
    report, cost = attempt.report, _cost(attempt)
    if build and build.outcome == "built":
        time_loading(cost, build)
        cost = replace(
            cost,
            weight_bytes=build.weight_bytes,
            command_bytes=build.command_bytes,
            memory_bytes=build.memory_bytes,
        )
    report_on(report, attempt.graph, target, job.options.memory_bytes, cost)


def report_on(report: Report, graph: Graph, target: Target, limit: int, cost: Cost) -> None:
    pool, on_host = target.memory_pool, sum(part.memory_bytes for part in report.host_parts)
    on_host += report.host_buffer_bytes
    total = cost.weight_bytes + cost.command_bytes + cost.memory_bytes + (on_host if limit else 0)
    if total <= (limit or (pool.size if pool else total)):
        return
    tensors = peak_memory(graph, target).tensors
    largest = sorted(tensors, key=tensors.__getitem__, reverse=True)[:3]
    need = (
        f"needs {megabytes(total)}: {megabytes(cost.weight_bytes)} of weights, "
        f"{megabytes(cost.command_bytes)} of register commands, "
        + (f"{megabytes(on_host)} for the host's parts, " if limit and on_host else "")
        + f"and {megabytes(cost.memory_bytes)} to work in, at its peak for "
        + ", ".join(f'"{t.name}" ({megabytes(tensors[t])})' for t in largest)
    )
    if not limit and pool:
        report.warnings.append(
            f"The model {need}. {pool.description} "
            f"--memory {pool.size >> 20}M tries forms that need less."
        )
    elif target.enforces("model.memory"):
        message = f"it {need}; the limit is {megabytes(limit)}"
        report.findings.append(
            Finding(
                "model.memory", "error", "model", "", "", message, LIMITS["model.memory"].advice
            )
        )
        report.fits = False
