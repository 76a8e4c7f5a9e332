"""What a case is, and the table of them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from rknn_legalize.passes import RULES
from rknn_legalize.rewrite.decisions import Plan, Remedy, Share
from sketches.judges.harness import assert_close, assert_sound, by_plan, fired, legalized, ops
from sketches.sketch import Sketch, evaluate, feeds_for


@dataclass
class Case:
    rule: str | None
    draw: Callable
    shape: tuple = (1, 16, 12, 20)
    platform: str = "rv1103b"
    options: dict = field(default_factory=dict)
    ends_with: list | None = None  # the last operators of the result
    way: int = 0  # of a rule that only a search applies: it is applied to the last node

    def model(self):
        s = Sketch()
        return s.model(self.draw(s, s.features(*self.shape)))

    def result(self, **more):
        model, plan = self.model(), Plan(approximate=self.options.get("approximate", False))
        if self.options.get("host_head"):
            plan = replace(plan, head=Share.NEEDED)
        if self.rule and RULES[self.rule].stage in ("remedy", "memory"):
            plan = plan.applying(Remedy(model.graph.node[-1].name, self.rule, self.way, "a test"))
        if self.options.get("approximate"):
            more["data"] = [feeds_for(model)]
        return by_plan(model, self.platform, plan, **self.options | more)

    def check(self):
        """A rule that only reads a formula is not logged; `ends_with` shows that it fired."""
        inexact = self.options.get("approximate")
        if inexact or (self.rule and RULES[self.rule].stage in ("remedy", "memory")):
            result = self.result()
            assert self.rule in fired(result.report)
            assert_sound(result.report)
            assert_close(evaluate(result.model), evaluate(self.model()), 1e-3 if inexact else 1e-4)
            return
        logged = self.rule if self.rule and RULES[self.rule].stage != "recognize" else None
        result = legalized(self.model(), self.platform, logged, **self.options)
        if self.ends_with:
            assert ops(result.model)[-len(self.ends_with) :] == self.ends_with


CASES = {}


def case(name, draw, **more):
    """A name starts with the rule that must fire."""
    CASES[name] = Case(name.split()[0], draw, **more)


def without(*rules):
    return {"ignore": list(rules)}


OPTIMIZE = {"optimize": True}
FULL = {"platform": "rk3588"}
RV1106 = {"platform": "rv1106"}
