"""Applies rules. It alone changes the graph, and only once a replacement has proved better."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from rknn_legalize.formats.export import name_everything
from rknn_legalize.ir.builder import Builder, Declined
from rknn_legalize.ir.facts import mark_uses, values_of
from rknn_legalize.ir.float16_range import lost_constants
from rknn_legalize.ir.folding import Evaluate, runs_with_its_types
from rknn_legalize.ir.graph import Graph, Node, Tensor, rewire
from rknn_legalize.ir.operators import ANY
from rknn_legalize.ir.quantized import is_quantized
from rknn_legalize.legality.cost import replacement_cost
from rknn_legalize.legality.nodes import violations
from rknn_legalize.records import Rewrite
from rknn_legalize.rewrite.decisions import Choice, Decision, Plan, Remedy
from rknn_legalize.rewrite.rules import Rule, RuleSet
from rknn_legalize.rewrite.snapshots import picture, surroundings, wiring
from rknn_legalize.targets import Target
from rknn_legalize.targets.known_forms import FORM_VIOLATIONS, form_violations
from rknn_legalize.targets.violation import Violation

MAX_DEPTH = 10  # replacements within replacements
MAX_ROUNDS = 8
MAX_VISITS = 20  # per node and sweep, so that rules which undo each other cannot loop
MAX_EFFORT = 60_000  # nodes drafted, kept or not, on behalf of one node
MAX_GROWTH = 1_000_000  # nodes added to one model
_PAST_FLOAT16 = "it would need a constant that float16 cannot hold"
CLEAR_GAIN = 0.85  # --optimize acts on estimates, so the new cost must be well below the old


@dataclass
class Draft:
    """A replacement, built beside the graph."""

    rule: Rule
    choice: Choice
    replaced: list[Tensor]  # the node's outputs, or those of a whole region
    holder: Node  # reads the new outputs, which keeps them alive
    nodes: list[Node]
    nested: list[Choice] = field(default_factory=list)
    alternatives: list[Choice] = field(default_factory=list)
    broken: list[Violation] = field(default_factory=list)
    cost: float = 0
    is_dearer: bool = False

    def discard(self) -> None:
        self.holder.release()


class Driver:
    def __init__(
        self,
        rules: RuleSet,
        target: Target,
        evaluate: Evaluate,
        optimize: bool = False,
        plan: Plan | None = None,
    ) -> None:
        self.target, self.evaluate, self.plan = target, evaluate, plan or Plan()
        self.optimize = optimize and self.plan.extras
        self.streamlines = self.optimize or self.plan.tuning.fold
        self.all_rules = rules
        self.rules: dict[str, list[Rule]] = defaultdict(list)
        for rule in rules.values():
            wanted = target.enforces(rule.id) and (self.plan.extras or not rule.optional)
            for op in (rule.ops or [ANY]) if wanted else ():
                self.rules[op].append(rule)
        self.log: list[Rewrite] = []
        self.decisions: list[Decision] = []
        self.declined: dict[Node, list[str]] = {}
        self.trips: list[str] = []  # warnings about rules that failed
        self.effort = self.growth = 0

    def going_on(self, plan: Plan) -> "Driver":
        """Another that has done the same, for a plan that differs only in what is to come."""
        other = copy.copy(self)
        other.plan, other.declined = plan, dict(self.declined)
        other.log, other.decisions, other.trips = [*self.log], [*self.decisions], [*self.trips]
        return other

    def recognize(self, graph: Graph) -> None:
        for tensor in graph.inputs:
            values_of(tensor)  # while a mask can still be told by its way to a Softmax
        self.simplify(graph, "recognize")

    def tidy(self, graph: Graph) -> None:
        optional = ["streamline"] if self.streamlines else []
        self.simplify(graph, "collapse", "simplify", *optional)

    def run(self, graph: Graph) -> None:
        self.simplify(graph, "collapse")
        for _ in range(MAX_ROUNDS):
            self.tidy(graph)
            if self.lay_out(graph):
                self.tidy(graph)
            # Transposes wait, since those that neighbouring rewrites leave often cancel.
            if not self.repair(node for node in graph.nodes() if node.kind != "Transpose"):
                if not self.repair(node for node in graph.nodes() if node.kind == "Transpose"):
                    return

    def lay_out(self, graph: Graph) -> bool:
        """Each region that has a layer in no known form, but those for which it is barred."""
        changed = False
        for rule in (each for each in self.rules[ANY] if each.stage == "layout"):
            with contextlib.suppress(Declined):
                changed |= self._lay_out_regions(graph, rule)
        return changed

    def _lay_out_regions(self, graph: Graph, rule: Rule) -> bool:
        """A dearer form is taken too, since only a build can show that the region does without."""
        changed, left_alone = False, set[Node]()
        for node in graph.nodes():
            is_open = node.alive and node not in left_alone
            if not is_open or not (found := form_violations(node, self.target)):
                continue
            region = list(dict.fromkeys(rule.region(node, self.target)))
            if any(self.plan.why_barred(Choice(each.origin, rule.id)) for each in region):
                left_alone.update(region)
            elif draft := self.draft(node, rule, 0):
                before, after = (replacement_cost(e, self.target) for e in (region, draft.nodes))
                draft.is_dearer = before < CLEAR_GAIN * after
                self.commit(node, draft, _reason(found), found)
                changed = True
        return changed

    def apply_remedies(self, graph: Graph) -> None:
        """Each finds its node by name. One whose node another decision has removed does nothing."""
        for remedy in self.plan.remedies:
            name_everything(graph)
            node = next((each for each in graph.nodes() if each.name == remedy.node), None)
            if node and (draft := self.forced(node, self.all_rules[remedy.rule], remedy.way)):
                self.commit(node, draft, remedy.reason, needed=True)
                self.run(graph)

    def apply(self, rule: Rule, node: Node, reason: str) -> None:
        """Where it can be done. What it leaves is legalized later, with the rest."""
        with contextlib.suppress(Declined):
            if draft := self.draft(node, rule, 0):
                self.commit(node, draft, reason, needed=True)

    def forced(self, node: Node, rule: Rule, way: int) -> Draft | None:
        self.effort = 0
        with contextlib.suppress(Declined):
            return self.fitting(node, rule, way, 0) if node.static else None
        return None

    def would_fit(self, node: Node) -> bool:
        """As it is, or once rewritten. Nothing is changed."""
        found = violations(node, self.target)
        if draft := self.best(node, found, 0):
            draft.discard()
        return bool(draft) or all(each.severity != "error" for each in found)

    def remedies_for(self, node: Node) -> list[tuple[float, Remedy]]:
        """Every rewrite of the node that fits, with the cost that it adds. Nothing is changed."""
        found = []
        for rule in self.all_rules.values():
            suits = node.kind in (rule.ops or [node.kind]) and rule.stage in (
                "remedy",
                "repair",
                "optimize",
            )
            for way in range(len(rule.ways)) if suits and self.target.enforces(rule.id) else ():
                trips = list(self.trips)
                if draft := self.forced(node, rule, way):
                    found.append(
                        (
                            draft.cost - replacement_cost([node], self.target),
                            Remedy(node.name, rule.id, way),
                        )
                    )
                    draft.discard()
                self.trips = trips  # a repair may assume the limit that it is for
        return found

    def redeclare(self, graph: Graph, outputs: Mapping[str, Tensor]) -> None:
        previous = graph.sink
        graph.output_names, graph.sink = list(outputs), Node("Output", list(outputs.values()))
        previous.release()

    def simplify(self, graph: Graph, *stages: str) -> None:
        mark_uses(graph)
        pending = graph.nodes()[::-1]
        patience = MAX_VISITS * len(pending) + 1000
        while pending and (patience := patience - 1):
            node, self.effort = pending.pop(), 0
            rules = [rule for rule in self.rules.get(node.kind, ()) if rule.stage in stages]
            for rule in rules if node.alive and node.static else ():
                try:
                    draft = self.draft(node, rule, 0)
                except Declined:
                    continue
                if draft and self.exceeds_float16(draft, node):
                    draft.discard()
                elif draft:
                    # What was rewritten may complete a pattern that ends in one of its readers.
                    readers = [reader for tensor in node.outputs for reader in tensor.readers[:4]]
                    self.commit(node, draft, "" if rule.stage == "recognize" else rule.identity)
                    pending += readers + draft.nodes[::-1]
                    break

    def repair(self, nodes: Iterable[Node]) -> bool:
        changed = False
        for node in nodes:
            self.effort = 0
            if node.alive and node not in self.declined and self.growth < MAX_GROWTH:
                found = violations(node, self.target)
                if draft := self.best(node, found, 0):
                    self.commit(node, draft, _reason(found), found)
                    changed = True
        return changed

    def best(self, node: Node, found: list[Violation], depth: int) -> Draft | None:
        """The cheapest replacement that fits, for the first broken limit that a rule can help."""
        known = node.static or node.captured
        rules = [*self.rules.get(node.kind, ()), *self.rules[ANY]] if known else []
        groups = [[rule for rule in rules if rule.helps_with(each.id)] for each in found]
        broken = any(each.severity == "error" for each in found)
        if self.optimize and not broken:
            groups = [[r for r in rules if r.faster or any(r in group for group in groups)]]
        reasons: list[str] = []
        tried: list[Rule] = []
        for group in groups:
            drafts = self.drafts(
                node, [rule for rule in group if rule not in tried], depth, reasons
            )
            tried += group
            drafts.sort(key=lambda draft: (self.exceeds_float16(draft, node), draft.cost))
            winner = drafts[0] if drafts else None
            if winner and not broken and self.exceeds_float16(winner, node):
                reasons.append(f"{winner.rule.id} declined: {_PAST_FLOAT16}")
                winner = None
            if winner and not broken and not self.pays(winner, node):
                reasons.append(f"{winner.rule.id} declined: it is not estimated to be faster")
                winner = None
            for draft in drafts:
                if draft is not winner:
                    draft.discard()
            if winner:
                winner.alternatives = [draft.choice for draft in drafts[1:]]
                return winner
        if found and not depth:
            self.declined[node] = list(dict.fromkeys(reasons))
        return None

    def exceeds_float16(self, draft: Draft, node: Node) -> bool:
        """Whether the draft brings in a constant that the build's float16 cannot hold."""
        if self.target.precision != "fp16":
            return False
        lost = (tensor for each in draft.nodes for tensor in lost_constants(each))
        return any(tensor not in node.inputs for tensor in lost)

    def pays(self, draft: Draft, node: Node) -> bool:
        return draft.cost < CLEAR_GAIN * replacement_cost([node], self.target)

    def drafts(self, node: Node, rules: list[Rule], depth: int, reasons: list[str]) -> list[Draft]:
        fitting: list[Draft] = []
        for rule in rules:
            for way in range(len(rule.ways)):
                try:
                    fitting += filter(None, [self.fitting(node, rule, way, depth)])
                except Declined as reason:
                    reasons.append(f"{rule.id} declined: {reason}")
        return fitting

    def fitting(self, node: Node, rule: Rule, way: int, depth: int) -> Draft | None:
        """The rule's draft, legalized in turn."""
        if depth >= MAX_DEPTH or self.effort > MAX_EFFORT:
            raise Declined("the search for a replacement grew too large")
        if draft := self.draft(node, rule, way):
            self.legalize(draft, depth + 1)
            if draft.broken:
                draft.discard()
                raise Declined(f"in its result, {draft.broken[0].message}")
        return draft

    def draft(self, node: Node, rule: Rule, way: int) -> Draft | None:
        choice = Choice(node.origin, rule.id, way)
        if reason := self.plan.why_barred(choice):
            raise Declined(reason)
        if rule.optional and node.tested:
            raise Declined("it rounds otherwise, and an exact test follows")
        b, holder = Builder(self.evaluate, node.origin), None
        try:
            if (results := rule.rewrite(node, self.target, b, *rule.ways[way])) is None:
                return None
            if not rule.quantized and is_quantized(node):
                raise Declined("the layer is quantized; legalize the model before quantizing it")
            if not isinstance(results, Mapping):
                listed = [results] if isinstance(results, Tensor) else results
                results = dict(zip(node.outputs, listed, strict=True))
            for old, new in results.items():
                assert not old.static or (old.shape, old.dtype) == (new.shape, new.dtype), "shape"
            if stuck := [
                each.op for each in b.nodes if not runs_with_its_types(each, self.evaluate)
            ]:
                raise Declined(f"onnxruntime has no {stuck[0]} for these types to verify it with")
            holder = Node("Output", list(results.values()))
        except (Declined, MemoryError):
            raise
        except Exception as error:  # the node stays, and the rest of the model is still served
            raise Declined(self.trip(node, rule, error)) from error
        finally:
            self.effort += len(b.nodes)
            for each in reversed(b.nodes):
                each.release()
        nodes = [each for each in b.nodes if each.alive]
        for tensor in (tensor for each in nodes for tensor in each.outputs):
            tensor.tested, tensor.magnified = node.tested, node.magnified
        return Draft(rule, choice, list(results), holder, nodes)

    def trip(self, node: Node, rule: Rule, error: Exception) -> str:
        cause = f"{type(error).__name__}: {error}"
        warning = (
            f'The rule {rule.id} failed on {node.op} "{node.origin}", and was left out there '
            f"({cause}). This is a fault of rknn-legalize."
        )
        self.trips += [] if warning in self.trips else [warning]
        return f"it failed ({cause})"

    def legalize(self, draft: Draft, depth: int) -> None:
        kept = []
        for node in draft.nodes:
            if not node.alive:
                continue
            found = [] if node.kind == "Transpose" else violations(node, self.target)
            found = [each for each in found if each not in FORM_VIOLATIONS]  # those wait too
            if (found or self.optimize) and (inner := self.best(node, found, depth)):
                _substitute(inner)
                kept += inner.nodes
                draft.nested += [inner.choice, *inner.nested]
            elif broken := [each for each in found if each.severity == "error"]:
                draft.broken = broken
                return
            else:
                kept.append(node)
        draft.nodes = [node for node in kept if node.alive]
        draft.cost = replacement_cost(draft.nodes, self.target)

    def commit(
        self,
        node: Node,
        draft: Draft,
        reason: str,
        found: Sequence[Violation] = (),
        needed: bool = False,
    ) -> None:
        """Without a reason, as when a formula is only recognised, nothing is logged."""
        named = tuple(tensor.name for tensor in draft.replaced if tensor.name)
        extra = draft.rule.optional or draft.rule.stage in ("repair", "optimize")
        needed = needed or bool(found) or not extra
        nested = tuple(dict.fromkeys(draft.nested))
        others = tuple(draft.alternatives)
        self.decisions.append(
            Decision(draft.choice, others, nested, named, needed, draft.is_dearer)
        )
        before = surroundings(node) if reason else {}
        last = draft.holder.inputs[0].producer
        if last and last in draft.nodes and (not reason or len(draft.nodes) == 1):
            last.name = last.name or (node.name if last.origin == node.origin else "")
        _substitute(draft)
        self.growth += len(draft.nodes)
        if reason:
            rewrite = Rewrite(draft.rule.id, node.op, node.origin, reason, added=len(draft.nodes))
            rewrite.before = picture({each: r for each, r in before.items() if not each.alive})
            rewrite.after = picture(wiring(draft.nodes))
            rewrite.nested = list(dict.fromkeys(each.rule for each in nested))
            rewrite.limit = found[0].id if found else ""
            self.log.append(rewrite)


def _reason(found: Sequence[Violation]) -> str:
    return f"{found[0].message} [{found[0].id}]" if found else "estimated faster"


def _substitute(draft: Draft) -> None:
    for old, new in zip(draft.replaced, list(draft.holder.inputs), strict=True):
        rewire(old, new)
    for node in filter(None, (old.producer for old in draft.replaced)):
        node.release()
    draft.discard()
