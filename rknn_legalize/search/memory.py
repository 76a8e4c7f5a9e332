"""--memory: forms that need less, by the estimate and then by the compiler."""

from dataclasses import dataclass

from rknn_legalize.flow.candidate import Candidate
from rknn_legalize.flow.rewriting import Rewritten
from rknn_legalize.ir.graph import Node
from rknn_legalize.ir.operators import ACTIVATIONS
from rknn_legalize.legality.cost import peak_memory
from rknn_legalize.passes.strips import COUNTS, is_local, run_in_strips
from rknn_legalize.records import megabytes
from rknn_legalize.rewrite.decisions import Remedy
from rknn_legalize.search.loop import Goal, Progress, Proposals, search
from rknn_legalize.search.undo import verified

MAX_STAGES = 6  # that are run in strips
RETRIES = 3  # after the compiler has corrected the estimate
WORTH_ITS_HALO = 0.95  # of the memory, that strips must leave at most
_ENDS = 3  # that are tried for each stage


def _stage_ends(rewritten: Rewritten) -> list[Node]:
    """After the peak, the nodes at which the maps have shrunk again, and before that the last."""
    peak, nodes = peak_memory(rewritten.graph, rewritten.target), rewritten.graph.nodes()
    if not peak.node:
        return []
    size, ends = max(peak.tensors.values()), []
    local = list(filter(is_local, nodes[nodes.index(peak.node) :]))
    for node in local:
        fused = len(node.y.readers) == 1 and node.y.readers[0].kind in ACTIVATIONS
        if not fused and 2 * node.y.size <= size:
            ends.append(node)
            size = node.y.size
    return ends[:_ENDS] or local[-1:]


@dataclass
class EstimateWithin(Goal):
    """Stage by stage: the fewest strips that fit in the room, or else those that need least."""

    room: float

    def is_met(self, candidate: Candidate) -> bool:
        return candidate.rewritten.cost.memory_bytes <= self.room

    def is_better(self, one: Candidate, other: Candidate) -> bool:
        needs, needed = (each.rewritten.cost.memory_bytes for each in (one, other))
        fits_as_well = len(one.rewritten.errors) <= len(other.rewritten.errors)
        return fits_as_well and (needs < WORTH_ITS_HALO * needed or self.is_met(one))

    def proposals(self, progress: Progress) -> Proposals:
        context = progress.best.context
        reason = f"the model needs more than {megabytes(context.job.options.memory_bytes)}"
        for _ in range(
            MAX_STAGES if context.target.enforces(run_in_strips.id) and self.room > 0 else 0
        ):
            ends = _stage_ends((before := progress.best).rewritten)
            for way in range(len(COUNTS)):
                for node in ends:
                    yield [before.plan.applying(Remedy(node.name, run_in_strips.id, way, reason))]
            if progress.best is before:
                return


def within_estimate(start: Candidate) -> Candidate:
    cost, limit = start.rewritten.cost, start.context.job.options.memory_bytes
    return search(start, EstimateWithin(limit - cost.weight_bytes - cost.command_bytes))


def fits_memory(candidate: Candidate) -> bool:
    build, limit = candidate.build, candidate.context.job.options.memory_bytes
    return not limit or build.file_bytes + build.memory_bytes <= limit


class BuildWithin(Goal):
    """Where the compiler needs more than was estimated, it aims that much lower."""

    subject = "a form that needs less memory"

    def is_met(self, candidate: Candidate) -> bool:
        return fits_memory(candidate)

    def admitted(self, candidate: Candidate) -> Candidate:
        return verified(candidate)

    def is_better(self, one: Candidate, other: Candidate) -> bool:
        return one.runs and one.build.memory_bytes < other.build.memory_bytes

    def proposals(self, progress: Progress) -> Proposals:
        for _ in range(RETRIES):
            best = progress.best
            room = best.context.job.options.memory_bytes - best.build.file_bytes
            correction = best.rewritten.cost.memory_bytes / max(best.build.memory_bytes, 1)
            if (smaller := search(best, EstimateWithin(room * correction))) is best:
                return
            yield [smaller.plan]
            if progress.best is best:
                return
