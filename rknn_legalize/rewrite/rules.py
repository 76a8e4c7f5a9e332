"""What a rule is, and a set of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.operators import FORMULAS, schema_of
from rknn_legalize.targets import LIMITS, Target

# (node, target, builder[, way]) gives the node's new outputs, or None where the rule does not
# apply. It raises Declined where it applies but cannot help. A rule that rewrites a whole region
# gives the new tensors by those that they replace.
Results = Tensor | Sequence[Tensor] | Mapping[Tensor, Tensor] | None
Rewriter = Callable[..., Results]
Region = Callable[[Node, Target], list[Node]]
STAGES = {
    "recognize": "reads a formula as one operator",
    "collapse": "wherever it matches, first",
    "simplify": "wherever it matches",
    "streamline": "with --optimize, wherever it matches",
    "layout": "where a layer is not in a known form",
    "repair": "on a broken limit",
    "optimize": "with --optimize, if estimated faster",
    "remedy": "with --confirm, where the compiler fails",
    "memory": "with --memory, where the model needs too much",
}


@dataclass(frozen=True)
class Rule:
    id: str
    ops: tuple[str, ...]  # none means any
    rewrite: Rewriter
    stage: str
    repairs: tuple[str, ...]  # ids of limits, or their part before the dot
    ways: tuple[tuple[Any, ...], ...]  # extra arguments: the driver tries each, and takes the best
    faster: bool  # whether --optimize tries it on nodes that fit
    quantized: bool  # whether it stays exact between DequantizeLinear and QuantizeLinear
    optional: bool  # whether it changes rounding although no limit asks for it
    region: Region  # the nodes that it replaces along with one

    def __post_init__(self) -> None:
        limits = {*LIMITS, *(limit.partition(".")[0] for limit in LIMITS)}
        misspelt = [op for op in self.ops if op not in FORMULAS and not schema_of(op)]
        misspelt += [limit for limit in self.repairs if limit not in limits]
        misspelt += [] if self.stage in STAGES else [self.stage]
        if misspelt:
            raise ValueError(f'the rule {self.id} names "{misspelt[0]}", which does not exist')

    @property
    def identity(self) -> str:
        return " ".join((self.rewrite.__doc__ or "").split("\n\n")[0].split())

    def helps_with(self, limit: str) -> bool:
        return limit in self.repairs or limit.partition(".")[0] in self.repairs


def rule(
    *ops: str,
    stage: str = "repair",
    repairs: str = "op",
    ways: Sequence[Any] = (),
    faster: bool = False,
    quantized: bool = False,
    optional: bool = False,
    region: Region = lambda node, target: [node],
) -> Callable[[Rewriter], Rule]:
    """Turns a function into a rule of the same name, with hyphens."""

    def define(function: Rewriter) -> Rule:
        return Rule(
            id=function.__name__.replace("_", "-"),
            ops=ops,
            rewrite=function,
            stage=stage,
            repairs=tuple(repairs.split()) if stage == "repair" else (),
            ways=tuple((way,) for way in ways) or ((),),
            faster=faster or stage == "optimize",
            quantized=quantized,
            optional=optional or stage == "streamline",
            region=region,
        )

    return define


class RuleSet(Mapping[str, Rule]):
    """Rules by id. Where two match, the earlier one is tried first."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._rules: dict[str, Rule] = {}
        for each in rules:
            if self._rules.setdefault(each.id, each) is not each:
                raise ValueError(f"two rules are called {each.id}")

    @classmethod
    def of_modules(cls, modules: Iterable[ModuleType]) -> RuleSet:
        """The rules that each module defines, in their order."""
        values = (value for module in modules for value in vars(module).values())
        return cls(value for value in values if isinstance(value, Rule))

    def __getitem__(self, id_: str) -> Rule:
        return self._rules[id_]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)
