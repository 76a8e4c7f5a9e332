"""The driver's choices as data, so that a run can be replayed with one of them changed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple


class Choice(NamedTuple):
    """One way of one rule, on whatever stems from one node of the original."""

    origin: str
    rule: str
    way: int = 0


class Remedy(NamedTuple):
    """A rule that is applied to a node of the result although no limit asks for it."""

    node: str
    rule: str
    way: int = 0
    reason: str = ""


@dataclass(frozen=True)
class Decision:
    taken: Choice
    alternatives: tuple[Choice, ...]  # the others that would have fitted, cheapest first
    nested: tuple[Choice, ...]  # those that then legalized the replacement
    tensors: tuple[str, ...]  # of the original, which the replacement now computes
    needed: bool  # false if it only folds, fuses or saves time
    is_dearer: bool = False  # than what it replaced, by the estimate


@dataclass(frozen=True)
class Tuning:
    """Exact changes to a whole graph, for the sake of int8."""

    fold: bool = False  # scalar layers and gains, into the layers beside them
    stream: str = ""  # a transformer's: centred, or turned
    split: bool = False  # outlier channels, into layers of their own
    strength: float = 0  # of the equalization of channels, up to 1
    gates: tuple[str, ...] = ()  # the activations that it passes through
    margins: bool = True  # whether it leaves room above a peak that few values show
    ports: bool = False  # whether it reaches the inputs and outputs, which the host then scales
    planes: bool = False  # an input with rare peaks as two ports, for small values and the rest
    output_scales: bool = False  # a scale and an offset for each channel of an output
    groups: tuple[tuple[str, int], ...] = ()  # layers, by origin, with so many scales for channels
    centred: bool = False  # attention's keys and values
    on_all_samples: bool = False  # whether those that judge set its factors too
    port_barriers: bool = False  # so that a port stays int8 beside a 16-bit layer
    picture_barriers: bool = False  # at pictures too, whose first layer then loses its narrow path

    @property
    def reads_data(self) -> bool:
        """After the graph is legal."""
        return any((self.strength, self.planes, self.output_scales, self.groups, self.centred))

    def described(self) -> list[str]:
        through = f", through {' and '.join(self.gates)}" if self.gates else ""
        through += "" if self.margins else ", with no margins"
        steps = {
            "scalar layers and gains folded": self.fold,
            f"residual stream {self.stream}": self.stream,
            "outlier channels split off": self.split,
            "attention's keys and values centred": self.centred,
            f"channels equalized at strength {self.strength:g}{through}": self.strength,
            "a scale for each channel of a port": self.ports,
            "two ports for an input with rare peaks": self.planes,
            "a scale and an offset for each channel of an output": self.output_scales,
            **{f'{count} scales for the channels of "{name}"': True for name, count in self.groups},
        }
        return [step for step, taken in steps.items() if taken]


class Share(IntEnum):
    """How much of a model's start or end the host takes."""

    NONE = 0
    NEEDED = 1  # what the chip cannot run
    CHEAP = 2  # also moves and plain arithmetic
    MOST = 3  # all that has no learned weights


@dataclass(frozen=True)
class Precision:
    """Changes to the toolkit's own int8. They go by our names, so they hold for other data."""

    float16: bool = False  # the whole
    fitted: bool = False  # whether the weights are rounded to fit the data
    unfitted: frozenset[str] = frozenset()  # except those of these nodes
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # shares of each end
    wide: frozenset[str] = frozenset()  # the nodes that have 16 bits
    on_all_samples: bool = False  # whether those that judge set scales too
    tables: str = ""  # the type of the host's, if not float32


class Undoing(NamedTuple):
    """Rewrites that were taken back together, each as its origin and its rule."""

    rewrites: tuple[tuple[str, str], ...]
    reason: str
    is_fault: bool = True  # otherwise they only rounded in another order


@dataclass(frozen=True)
class Plan:
    """Every choice of a run: how it departs from what the driver and the toolkit would do."""

    barred: Mapping[Choice, str] = field(default_factory=dict)  # each with its reason
    remedies: tuple[Remedy, ...] = ()
    tuning: Tuning = Tuning()
    extras: bool = True  # whether to do what no limit asks for
    head: Share = Share.NONE
    tail: Share = Share.NONE
    approximate: bool = False
    precision: Precision = Precision()
    undone: tuple[Undoing, ...] = ()
    why_no_extras: str = ""
    why_no_tuning: str = ""

    @property
    def for_rewriting(self) -> Plan:
        """Without what only the toolkit and the report read."""
        return replace(self, precision=Precision(), why_no_extras="", why_no_tuning="")

    @property
    def for_legalizing(self) -> Plan:
        """Without what is read only once the graph is legal."""
        own = self.tuning
        is_seen = own.on_all_samples and own.split
        early = Tuning(own.fold, own.stream, own.split, on_all_samples=is_seen)
        return replace(self.for_rewriting, remedies=(), tuning=early)

    def why_barred(self, choice: Choice) -> str:
        """Empty if it is not."""
        undone = (each.reason for each in self.undone if choice[:2] in each.rewrites)
        return self.barred.get(choice) or next(undone, "")

    def quantized(self, **changes: Any) -> Plan:
        return replace(self, precision=replace(self.precision, **changes))

    def undoing(self, *undone: Undoing) -> Plan:
        return replace(self, undone=self.undone + undone)

    def tuned(self, **changes: Any) -> Plan:
        return replace(self, tuning=replace(self.tuning, **changes))

    def without_extras(self, reason: str = "") -> Plan:
        return replace(self, extras=False, why_no_extras=reason)

    def barring(self, choices: Iterable[Choice], reason: str) -> Plan:
        return replace(self, barred={**self.barred, **dict.fromkeys(choices, reason)})

    def choosing(self, decision: Decision, wanted: Choice | None, reason: str) -> Plan:
        """With another of the decision's alternatives, or with none of them."""
        others = (each for each in (decision.taken, *decision.alternatives) if each != wanted)
        return self.barring(others, reason)

    def applying(self, *remedies: Remedy) -> Plan:
        return replace(self, remedies=self.remedies + remedies)
