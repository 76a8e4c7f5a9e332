"""Searches the driver's decisions for a plan that the compiler builds, or builds cheaper."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from rknn_legalize.flow.job import Job
from rknn_legalize.flow.rewriting import Attempt, rewrite
from rknn_legalize.ir.graph import Node
from rknn_legalize.passes import RULES
from rknn_legalize.records import Repair
from rknn_legalize.rewrite.decisions import Decision, Plan, Remedy
from rknn_legalize.toolkit.compiler import Compiler
from rknn_legalize.toolkit.findings import failure_of
from rknn_legalize.toolkit.regions import Regions
from rknn_legalize.toolkit.runner import Build
from rknn_legalize.toolkit.shrinking import fewest

MAX_TRIES = 48  # for one fault
LATEST_DECISIONS = 4  # of a region, whose alternatives are tried; remedies need tries too
SURROUNDINGS = (0, 1, 3)  # steps around a region, for its first repair, its second and its third
COSTLIEST = 6  # layers whose alternatives --optimize builds
Candidate = tuple[str, Plan]  # what it changes, and the plan


@dataclass
class Search:
    job: Job
    compiler: Compiler
    repairs: list[Repair] = field(default_factory=list)
    region: list[Node] = field(default_factory=list)  # the latest that failed

    def regions(self, attempt: Attempt) -> Regions:
        return Regions(attempt.graph, attempt.result.main, self.compiler)

    def locate(self, attempt: Attempt, failed: Build) -> Repair:
        self.region = []
        self.repairs.append(repair := Repair([], failure_of(failed, self.compiler.target)))
        self.region = self.regions(attempt).smallest_failing(failed)
        repair.nodes = [node.name for node in self.region]
        return repair

    def cures(self, attempt: Attempt, failed: Build) -> Iterator[Plan]:
        """Plans under which the part that fails now builds. None of them is verified yet."""
        repair, regions = self.locate(attempt, failed), self.regions(attempt)
        trial = _Trial(self, attempt, self.context(regions, failed))
        changes = _Changes(attempt, f"for the compiler: {repair.failure}")
        around = regions.around(self.region)
        for change, plan in changes.single(self.region, around):
            if candidate := trial.novel(plan):
                repair.tried.append(change)
                if trial.builds(candidate, change):
                    repair.cure = change
                    yield plan
                    repair.cure = ""
            if len(repair.tried) >= MAX_TRIES:
                break
        for remedies in changes.sweeps(around):
            repair.tried.append(f"{remedies[0].rule} on {len(remedies)} nodes at once")
            if trial.cured_by(remedies):
                needed = fewest(remedies, trial.cured_by)
                repair.cure = ", ".join(map(_described, needed))
                yield attempt.plan.applying(*needed)
                repair.cure = ""

    def context(self, regions: Regions, failed: Build) -> set[str]:
        """The fewest original nodes whose replacements hold the failure; none means all.

        A region that was repaired before, and fails again, gets more of its surroundings.
        """
        latest = set(self.repairs[-1].nodes)
        repairs_here = len([each for each in self.repairs[:-1] if latest.intersection(each.nodes)])
        for steps in SURROUNDINGS[repairs_here:]:
            origins = {node.origin for node in regions.around(self.region, steps)}
            if regions.fails_like(failed, regions.of_origins(origins)):
                return origins
        return set()

    def cheapened(self, attempt: Attempt) -> Plan:
        """The plan with the compiler's own choice of form for each of the costliest layers."""
        costs = attempt.report.cost_after.layers if attempt.report.cost_after else {}
        open_ones = {
            d.taken.origin: d
            for d in attempt.decisions
            if d.alternatives or (not d.needed and _is_optimization(d, attempt))
        }
        for origin in sorted(open_ones, key=lambda name: -costs.get(name, 0))[:COSTLIEST]:
            regions = self.regions(attempt)
            origins = {node.origin for node in regions.around(regions.of_origins([origin]))}
            least = self.cost(attempt, origins)
            plans = _other_choices(attempt.plan, open_ones[origin], "the compiler finds it slower")
            for _, plan in plans:
                candidate = rewrite(self.job, self.compiler.target, plan)
                if candidate.report.fits and (cost := self.cost(candidate, origins)) < least:
                    attempt, least = candidate, cost
        return attempt.plan

    def cost(self, attempt: Attempt, origins: set[str]) -> float:
        regions = self.regions(attempt)
        if not (nodes := regions.of_origins(origins)):
            return 0
        build = regions.build(nodes, "to compare their cost")
        return self.compiler.cost(build) if build.runs_on(self.compiler.target) else float("inf")


@dataclass
class _Trial:
    """Tries other plans on the surroundings of one fault."""

    search: Search
    failing: Attempt
    origins: set[str]  # the original nodes whose replacements are built; none means all
    seen: set[object] = field(default_factory=set)

    def fitting(self, plan: Plan) -> Attempt | None:
        """The compiler knows best where an operator lands. Every other limit still stands."""
        candidate = rewrite(self.search.job, self.search.compiler.target, plan)
        return candidate if _broken_limits(candidate) <= _broken_limits(self.failing) else None

    def novel(self, plan: Plan) -> Attempt | None:
        self.seen = self.seen or {self.failing.outline}
        if not (candidate := self.fitting(plan)) or (outline := candidate.outline) in self.seen:
            return None
        self.seen.add(outline)
        return candidate

    def builds(self, candidate: Attempt, change: str) -> bool:
        regions = self.search.regions(candidate)
        nodes = regions.of_origins(self.origins) if self.origins else regions.nodes
        target = self.search.compiler.target
        return not nodes or regions.build(nodes, f"with {change}").runs_on(target)

    def cured_by(self, remedies: list[Remedy]) -> bool:
        candidate = self.fitting(self.failing.plan.applying(*remedies))
        return bool(candidate and self.builds(candidate, f"{len(remedies)} remedies"))


def _broken_limits(attempt: Attempt) -> set[tuple[str, str]]:
    errors = attempt.report.errors
    return {(each.id, each.origin) for each in errors if not each.id.startswith("op.")}


def _is_optimization(decision: Decision, attempt: Attempt) -> bool:
    return not attempt.driver.all_rules[decision.taken.rule].optional


def _other_choices(plan: Plan, decision: Decision, reason: str) -> Iterator[Candidate]:
    origin, taken = decision.taken.origin, decision.taken.rule
    for other in decision.alternatives:
        yield (
            f'{other.rule} in place of {taken} on "{origin}"',
            plan.choosing(decision, other, reason),
        )
    yield f'no {taken} on "{origin}"', plan.choosing(decision, None, reason)


@dataclass
class _Changes:
    """What could be done otherwise, around a fault of one attempt."""

    attempt: Attempt
    reason: str
    drafted: dict[Node, list[tuple[float, Remedy]]] = field(default_factory=dict)

    def remedies(self, nodes: list[Node]) -> list[Remedy]:
        """For any of the nodes, cheapest first."""
        for node in nodes:
            if node not in self.drafted:
                self.drafted[node] = self.attempt.driver.remedies_for(node)
        offers = sorted(offer for node in nodes for offer in self.drafted[node])
        return [remedy._replace(reason=self.reason) for _, remedy in offers]

    def single(self, region: list[Node], around: list[Node]) -> Iterator[Candidate]:
        """Other decisions first, since they add nothing; then remedies, nearest first."""
        plan, origins = self.attempt.plan, {node.origin for node in region}
        decisions = [each for each in self.attempt.decisions[::-1] if each.taken.origin in origins]
        for decision in decisions[:LATEST_DECISIONS]:
            yield from _other_choices(plan, decision, self.reason)
        for remedy in self.remedies(region[:MAX_TRIES]):
            yield _described(remedy), plan.applying(remedy)
        for choice in dict.fromkeys(each for decision in decisions for each in decision.nested):
            yield f'no {choice.rule} within "{choice.origin}"', plan.barring([choice], self.reason)
        neighbours = [node for node in around if node not in region]
        for remedy in self.remedies(neighbours[:MAX_TRIES]):
            yield _described(remedy), plan.applying(remedy)

    def sweeps(self, nodes: list[Node]) -> Iterator[list[Remedy]]:
        """For a fault that no one change cures: one remedy at every node that takes it."""
        alike = defaultdict(list)
        for node in nodes:
            for remedy in self.remedies([node]):
                if self.attempt.driver.all_rules[remedy.rule].stage == "remedy":
                    alike[remedy.rule, remedy.way].append(remedy)
        return (remedies for remedies in alike.values() if remedies[1:])


def _described(remedy: Remedy) -> str:
    way = "".join(f" ({each})" for each in RULES[remedy.rule].ways[remedy.way])
    return f'{remedy.rule}{way} on "{remedy.node}"'
