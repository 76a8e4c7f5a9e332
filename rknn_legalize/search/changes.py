"""What could be done otherwise at some nodes of a candidate."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from rknn_legalize.flow.candidate import Candidate
from rknn_legalize.ir.graph import Node
from rknn_legalize.passes import RULES
from rknn_legalize.rewrite.decisions import Decision, Plan, Remedy

MAX_TRIES = 48  # for one fault
LATEST_DECISIONS = 4  # of a region, whose alternatives are tried; remedies need tries too
Change = tuple[str, Plan]  # in words, and as the plan


def other_choices(plan: Plan, decision: Decision, reason: str) -> Iterator[Change]:
    origin, taken = decision.taken.origin, decision.taken.rule
    for other in decision.alternatives:
        yield (
            f'{other.rule} in place of {taken} on "{origin}"',
            plan.choosing(decision, other, reason),
        )
    yield f'no {taken} on "{origin}"', plan.choosing(decision, None, reason)


@dataclass
class Changes:
    """What could be done otherwise, around a fault of one candidate."""

    candidate: Candidate
    reason: str
    drafted: dict[Node, list[tuple[float, Remedy]]] = field(default_factory=dict)

    def remedies(self, nodes: list[Node]) -> list[Remedy]:
        """For any of the nodes, cheapest first."""
        for node in nodes:
            if node not in self.drafted:
                self.drafted[node] = self.candidate.rewritten.driver.remedies_for(node)
        offers = sorted(offer for node in nodes for offer in self.drafted[node])
        return [remedy._replace(reason=self.reason) for _, remedy in offers]

    def single(self, region: list[Node], around: list[Node]) -> Iterator[Change]:
        """Other decisions first, since they add nothing; then remedies, nearest first."""
        plan, origins = self.candidate.plan, {node.origin for node in region}
        decisions = [
            each
            for each in self.candidate.rewritten.driver.decisions[::-1]
            if each.taken.origin in origins
        ]
        for decision in decisions[:LATEST_DECISIONS]:
            yield from other_choices(plan, decision, self.reason)
        for remedy in self.remedies(region[:MAX_TRIES]):
            yield described(remedy), plan.applying(remedy)
        for choice in dict.fromkeys(each for decision in decisions for each in decision.nested):
            yield f'no {choice.rule} within "{choice.origin}"', plan.barring([choice], self.reason)
        neighbours = [node for node in around if node not in region]
        for remedy in self.remedies(neighbours[:MAX_TRIES]):
            yield described(remedy), plan.applying(remedy)

    def sweeps(self, nodes: list[Node]) -> Iterator[list[Remedy]]:
        """For a fault that no one change cures: one remedy at every node that takes it."""
        alike = defaultdict(list)
        for node in nodes:
            for remedy in self.remedies([node]):
                if self.candidate.rewritten.driver.all_rules[remedy.rule].stage == "remedy":
                    alike[remedy.rule, remedy.way].append(remedy)
        return (remedies for remedies in alike.values() if remedies[1:])


def described(remedy: Remedy) -> str:
    way = "".join(f" ({each})" for each in RULES[remedy.rule].ways[remedy.way])
    return f'{remedy.rule}{way} on "{remedy.node}"'
