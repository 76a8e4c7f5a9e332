"""Searches the driver's decisions for a plan that the compiler builds, or builds cheaper."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from rknn_legalize.flow.job import Job
from rknn_legalize.flow.rewriting import Attempt, rewrite
from rknn_legalize.ir.graph import Node
from rknn_legalize.records import Repair
from rknn_legalize.rewrite.decisions import Decision, Plan, Remedy
from rknn_legalize.toolkit.compiler import Compiler
from rknn_legalize.toolkit.findings import failure_of
from rknn_legalize.toolkit.regions import Regions
from rknn_legalize.toolkit.runner import Build
from rknn_legalize.toolkit.shrinking import fewest

MAX_TRIES = 48  # for one fault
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

    def repair(self, attempt: Attempt, failed: Build) -> Plan | None:
        """A plan under which the part that fails now builds."""
        repair, regions = self.locate(attempt, failed), self.regions(attempt)
        trial = _Trial(self, attempt, self.context(regions, failed))
        reason = f"for the compiler: {repair.failure}"
        for change, plan in _candidates(attempt, regions, self.region, reason):
            if candidate := trial.novel(plan):
                repair.tried.append(change)
                if trial.builds(candidate, change):
                    repair.cure = change
                    return plan
            if len(repair.tried) >= MAX_TRIES:
                break
        for remedies in _sweeps(attempt, regions.around(self.region), reason):
            repair.tried.append(f"{remedies[0].rule} on {len(remedies)} nodes at once")
            if trial.cured_by(remedies):
                needed = fewest(remedies, trial.cured_by)
                repair.cure = ", ".join(map(_described, needed))
                return attempt.plan.applying(*needed)
        return None

    def context(self, regions: Regions, failed: Build) -> set[str]:
        """The fewest original nodes whose replacements hold the failure; none means all.

        A region that was repaired before, and fails again, gets more of its surroundings.
        """
        again = sum(
            bool(set(each.nodes) & set(self.repairs[-1].nodes)) for each in self.repairs[:-1]
        )
        for steps in (0, 1, 3)[again:]:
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
            least, plans = (
                self.cost(attempt, origins),
                _other_choices(attempt.plan, open_ones[origin], "the compiler finds it slower"),
            )
            for _, plan in list(plans):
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
        before, after = (
            {
                (each.id, each.origin)
                for each in attempt.report.errors
                if not each.id.startswith("op.")
            }
            for attempt in (self.failing, candidate)
        )
        return candidate if after <= before else None

    def novel(self, plan: Plan) -> Attempt | None:
        self.seen = self.seen or {_outline(self.failing)}
        if not (candidate := self.fitting(plan)) or (outline := _outline(candidate)) in self.seen:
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


def _is_optimization(decision: Decision, attempt: Attempt) -> bool:
    return not attempt.driver.all_rules[decision.taken.rule].optional


def _outline(attempt: Attempt) -> tuple[object, ...]:
    """Enough of a result to tell whether another plan changed it."""
    nodes = attempt.graph.nodes()
    return tuple(
        (node.op, repr(node.attrs), *(t.shape for t in (*node.inputs, node.y))) for node in nodes
    )


def _other_choices(plan: Plan, decision: Decision, reason: str) -> Iterator[Candidate]:
    origin, taken = decision.taken.origin, decision.taken.rule
    for other in decision.alternatives:
        yield (
            f'{other.rule} in place of {taken} on "{origin}"',
            plan.choosing(decision, other, reason),
        )
    yield f'no {taken} on "{origin}"', plan.choosing(decision, None, reason)


def _candidates(
    attempt: Attempt, regions: Regions, region: list[Node], reason: str
) -> Iterator[Candidate]:
    """Other decisions first, since they add nothing; then remedies, cheapest first."""
    plan, origins = attempt.plan, {node.origin for node in region}
    decisions = [each for each in attempt.decisions[::-1] if each.taken.origin in origins]
    for decision in decisions[:4]:
        yield from _other_choices(plan, decision, reason)
    neighbours = [node for node in regions.around(region) if node not in region]
    for nodes in (region, neighbours):
        offers = [
            offer for node in nodes[:MAX_TRIES] for offer in attempt.driver.remedies_for(node)
        ]
        for _, remedy in sorted(offers):
            yield _described(remedy), plan.applying(remedy._replace(reason=reason))
        if nodes is region:
            for choice in dict.fromkeys(each for decision in decisions for each in decision.nested):
                yield f'no {choice.rule} within "{choice.origin}"', plan.barring([choice], reason)


def _sweeps(attempt: Attempt, nodes: list[Node], reason: str) -> Iterator[list[Remedy]]:
    """For a fault that no one change cures: one remedy at every node that takes it."""
    offers = [remedy for node in nodes for _, remedy in attempt.driver.remedies_for(node)]
    kinds = dict.fromkeys((each.rule, each.way) for each in offers)
    for kind in (each for each in kinds if attempt.driver.all_rules[each[0]].stage == "remedy"):
        alike = [each._replace(reason=reason) for each in offers if (each.rule, each.way) == kind]
        if alike[1:]:
            yield alike


def _described(remedy: Remedy) -> str:
    return f'{remedy.rule} on "{remedy.node}"'
