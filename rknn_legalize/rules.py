"""What a rule is, and the register of all of them."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rknn_legalize.graph import Tensor

# (node, target, builder[, way]) gives the node's new outputs, or None where the rule does not
# apply. It raises Declined where it applies but cannot help.
Rewriter = Callable[..., Tensor | Sequence[Tensor] | None]
STAGES = {
    "recognize": "reads a formula as one operator",
    "collapse": "wherever it matches, first",
    "simplify": "wherever it matches",
    "streamline": "with --optimize, wherever it matches",
    "repair": "on a broken limit",
    "optimize": "with --optimize, if estimated faster",
}


@dataclass(frozen=True)
class Rule:
    id: str
    ops: tuple[str, ...]
    rewrite: Rewriter
    stage: str
    repairs: tuple[str, ...]  # ids of limits, or their part before the dot
    ways: tuple[tuple[Any, ...], ...]  # extra arguments: the driver tries each, and takes the best
    faster: bool  # whether --optimize tries it on nodes that fit
    quantized: bool  # whether it stays exact between DequantizeLinear and QuantizeLinear
    optional: bool  # whether it changes rounding although no limit asks for it

    @property
    def identity(self) -> str:
        return " ".join((self.rewrite.__doc__ or "").split("\n\n")[0].split())

    def helps_with(self, limit: str) -> bool:
        return limit in self.repairs or limit.partition(".")[0] in self.repairs


_RULES: list[Rule] = []


def rule(
    *ops: str,
    stage: str = "repair",
    repairs: str = "op",
    ways: Sequence[Any] = (),
    faster: bool = False,
    quantized: bool = False,
    optional: bool = False,
) -> Callable[[Rewriter], Rewriter]:
    """Registers a function under its own name, with hyphens."""

    def register(function: Rewriter) -> Rewriter:
        name, variants = function.__name__.replace("_", "-"), tuple((way,) for way in ways)
        limits = tuple(repairs.split()) if stage == "repair" else ()
        traits = faster or stage == "optimize", quantized, optional or stage == "streamline"
        _RULES.append(Rule(name, ops, function, stage, limits, variants or ((),), *traits))
        return function

    return register


@functools.cache
def all_rules() -> dict[str, Rule]:
    package = importlib.import_module("rknn_legalize.passes")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    ordered = sorted(_RULES, key=lambda each: each.rewrite.__module__)
    return {each.id: each for each in ordered}
