"""The goal of a build that runs: each failure is located, and cured in a part of the model."""

from dataclasses import dataclass, field

from rknn_legalize.errors import VerificationError
from rknn_legalize.flow.candidate import Candidate
from rknn_legalize.ir.graph import Node
from rknn_legalize.records import Repair
from rknn_legalize.rewrite.decisions import Remedy
from rknn_legalize.search.changes import MAX_TRIES, Changes, described
from rknn_legalize.search.loop import Goal, Progress, Proposals, search
from rknn_legalize.search.undo import verified
from rknn_legalize.toolkit.findings import failure_of
from rknn_legalize.toolkit.regions import Regions, anonymous
from rknn_legalize.toolkit.shrinking import fewest

SURROUNDINGS = (0, 1, 3)  # steps around a region, for its first repair, its second and its third
# No other form can help where one of these is predicted.
_BEYOND_REPAIR = """op.unsupported op.foreign model.quantized model.control_flow model.static
    model.sizes model.unused_input model.input_type model.scalar_input model.output_rank""".split()


def regions_of(candidate: Candidate) -> Regions:
    own = candidate.rewritten
    return Regions(own.graph, own.main, candidate.context.compiler)


def _broken_limits(candidate: Candidate) -> set[tuple[str, str]]:
    """The compiler knows best where an operator lands. Every other limit still stands."""
    errors = candidate.rewritten.errors
    return {(each.id, each.origin) for each in errors if not each.id.startswith("op.")}


@dataclass
class Cure(Goal):
    """A plan under which the part that fails builds, and that computes the same."""

    failing: Candidate
    region: list[Node]
    origins: set[str]  # the original nodes whose replacements are built; none means all
    repair: Repair
    change: str = ""  # the one that is being tried
    seen: set[object] = field(default_factory=set)

    def _builds(self, candidate: Candidate, change: str) -> bool:
        regions = regions_of(candidate)
        nodes = regions.of_origins(self.origins) if self.origins else regions.nodes
        return not nodes or regions.build(nodes, f"with {change}").runs_on(candidate.context.target)

    def _is_lawful(self, candidate: Candidate) -> bool:
        return _broken_limits(candidate) <= _broken_limits(self.failing)

    def _is_cured_by(self, remedies: list[Remedy]) -> bool:
        candidate = self.failing.trying(self.failing.plan.applying(*remedies))
        return self._is_lawful(candidate) and self._builds(candidate, f"{len(remedies)} remedies")

    def proposals(self, progress: Progress) -> Proposals:
        changes = Changes(self.failing, f"for the compiler: {self.repair.failure}")
        around = regions_of(self.failing).around(self.region)
        self.seen.add(self.failing.rewritten.outline)
        for change, plan in changes.single(self.region, around):
            self.change = change
            yield [plan]
            if len(self.repair.tried) >= MAX_TRIES:
                break
        for remedies in changes.sweeps(around):
            self.repair.tried.append(f"{remedies[0].rule} on {len(remedies)} nodes at once")
            if self._is_cured_by(remedies):
                needed = fewest(remedies, self._is_cured_by)
                self.change = ", ".join(map(described, needed))
                yield [self.failing.plan.applying(*needed)]

    def admitted(self, candidate: Candidate) -> Candidate | None:
        if not self._is_lawful(candidate) or candidate.rewritten.outline in self.seen:
            return None
        self.seen.add(candidate.rewritten.outline)
        self.repair.tried.append(self.change)
        if not self._builds(candidate, self.change):
            return None
        try:
            equal = verified(candidate)
        except VerificationError as error:
            self.repair.tried[-1] += f" (it builds, but {error})"
            return None
        self.repair.cure = self.change
        return equal

    def is_met(self, candidate: Candidate) -> bool:
        return candidate is not self.failing


def _surroundings(failing: Candidate, region: list[Node]) -> set[str]:
    """The fewest original nodes whose replacements hold the failure; none means all.

    A region that was repaired before, and fails again, gets more of its surroundings.
    """
    *earlier, latest = failing.context.journal.repairs
    repairs_here = len([each for each in earlier if set(latest.nodes).intersection(each.nodes)])
    regions = regions_of(failing)
    for steps in SURROUNDINGS[repairs_here:]:
        origins = {node.origin for node in regions.around(region, steps)}
        if regions.fails_like(failing.build, regions.of_origins(origins)):
            return origins
    return set()


class Running(Goal):
    subject = "a repair"

    def is_met(self, candidate: Candidate) -> bool:
        is_hopeless = any(
            each.id in _BEYOND_REPAIR for each in candidate.findings if each.severity == "error"
        )
        return candidate.runs or is_hopeless

    def is_better(self, one: Candidate, other: Candidate) -> bool:
        journal = one.context.journal
        journal.failing_node = journal.failing_region = None
        return True  # it has got further, at least

    def proposals(self, progress: Progress) -> Proposals:
        while True:
            failing, journal = progress.best, progress.best.context.journal
            journal.repairs.append(
                repair := Repair([], failure_of(failing.build, failing.context.target))
            )
            region = (regions := regions_of(failing)).smallest_failing(failing.build)
            repair.nodes, journal.failing_node = [node.name for node in region], region[-1]
            journal.failing_region = anonymous(regions.cut(region)[0])
            cured = search(failing, Cure(failing, region, _surroundings(failing, region), repair))
            if cured is failing:
                return
            yield [cured.plan]
