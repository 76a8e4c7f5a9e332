"""One model with symbolic sizes, from the same plan at each of the job's sizes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from rknn_legalize.errors import VerificationError
from rknn_legalize.flow.job import Job
from rknn_legalize.flow.rewriting import Rewritten
from rknn_legalize.flow.trials import Trials
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.sizes import SizeBound, with_symbolic_sizes
from rknn_legalize.legality.diagnosis import finding
from rknn_legalize.records import Finding
from rknn_legalize.targets.violation import Violation
from rknn_legalize.verify.pair import Pair
from rknn_legalize.verify.verifier import verify

Sizes = Sequence[tuple[Job, Rewritten]]


class Merged(NamedTuple):
    model: Source | None = None  # none if there is only one size, or no form for all
    bound: Sequence[str] = ()  # the original's nodes whose form holds for one size only
    findings: Sequence[Finding] = ()  # besides those at the largest size


def _outlines(rewritten: Rewritten) -> dict[str, list[object]]:
    """What each of the original's nodes became, without what Shape nodes could work out."""
    found = defaultdict[str, list[object]](list)
    for node in rewritten.graph.nodes():
        weights = [t.shape for t in node.inputs if t.data is not None and t.dtype.kind == "f"]
        found[node.origin].append((node.op, repr(sorted(node.attrs.items())), weights))
    return dict(found)


def _model(sizes: Sizes) -> Merged:
    (job, first), outlines = sizes[0], [_outlines(each) for _, each in sizes]
    origins = dict.fromkeys(origin for each in outlines for origin in each)
    if bound := [o for o in origins if any(e.get(o) != outlines[0].get(o) for e in outlines)]:
        return Merged(bound=bound)
    mains, is_tuned = [each.main for _, each in sizes], bool(first.driver.plan.tuning.strength)
    try:
        model = with_symbolic_sizes(mains, job.whole, job.runtime.evaluate, is_tuned)
    except SizeBound as stuck:
        named = [node.origin for node in first.graph.nodes() if stuck.node.startswith(node.name)]
        return Merged(bound=named[-1:])
    for job, own in sizes:
        chain = [model if part is own.main else part for part in own.chain]
        pair = Pair(job.reference, chain, job.types, {})
        if fault := verify(pair, job.runtime, Trials(job), job.options.tolerance).fault:
            raise VerificationError(f"at {job.size_label}, {fault.message}")
    return Merged(model)


def merged(sizes: Sizes) -> Merged:
    if not sizes[1:]:
        return Merged()
    found, known = _model(sizes), {(each.id, each.origin) for each in sizes[0][1].errors}
    findings = {
        (each.id, each.origin): replace(each, message=f"{each.message}, at {job.size_label}")
        for job, own in sizes[:0:-1]
        for each in own.errors
        if (each.id, each.origin) not in known
    }
    ops = {node.origin: node.op for _, each in sizes for node in each.graph.nodes()}
    violation = Violation("model.sizes", "its form or its constants hold for one size only")
    stuck = [] if found.model else found.bound or [""]
    of_sizes = [finding(violation, ops.get(name, "model"), name) for name in stuck]
    return found._replace(findings=[*findings.values(), *of_sizes])
