"""A chip and a precision, as data. Nothing here imports onnx."""

import functools
import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

from rknn_legalize.errors import UsageError, unknown
from rknn_legalize.targets import chips
from rknn_legalize.targets.limits import FAMILIES, LIMITS

PLATFORMS = {chip: family for family, members in FAMILIES.items() for chip in members}
UNBOUNDED = sys.maxsize


def precisions_of(family: str) -> tuple[str, ...]:
    return chips.PRECISIONS.get(family, ("int8", "fp16"))


@functools.cache
def measured(name: str) -> dict[str, Any]:
    """A table that a script in benchmarks/ derived from the vendor compiler's results."""
    return dict(json.loads((resources.files(__name__) / f"{name}.json").read_bytes()))


@dataclass(frozen=True)
class Target:
    platform: str
    family: str
    precision: str
    off: frozenset[str] = frozenset(limit.id for limit in LIMITS.values() if not limit.default)

    @classmethod
    def of(cls, platform: str, precision: str | None = None) -> "Target":
        if (name := platform.strip().lower()) not in PLATFORMS:
            raise unknown("platform", name, PLATFORMS)
        possible = precisions_of(PLATFORMS[name])
        if (chosen := (precision or possible[0]).lower()) not in possible:
            raise UsageError(
                f"{name} cannot be built in {precision}, only in {' or '.join(possible)}"
            )
        return cls(name, PLATFORMS[name], chosen)

    @property
    def key(self) -> str:
        return f"{self.family}/{self.precision}"

    def enforces(self, limit: str) -> bool:
        return limit not in self.off

    def bound(self, limit: str) -> int:
        bound = LIMITS[limit].bound
        if isinstance(bound, Mapping):
            bound = bound.get(self.family)
        return UNBOUNDED if bound is None or limit in self.off else bound

    def placement(self, form: str) -> str:
        """npu, cpu, none or unknown."""
        table = measured("placement")
        row = table["forms"].get(form)
        return row.split()[table["targets"].index(self.key)] if row else "unknown"

    def fuses(self, op: str, following: str) -> bool:
        return following in chips.fusions(self.family, op)
