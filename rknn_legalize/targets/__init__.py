"""Every fact about a chip or a toolkit. This module does not import onnx; its neighbours may."""

import functools
import sys
from dataclasses import dataclass, replace

from rknn_legalize.errors import UsageError, unknown
from rknn_legalize.targets import boards, chips, runtimes
from rknn_legalize.targets.chips import FAMILIES, PLATFORMS, precisions_of
from rknn_legalize.targets.limits import LIMITS
from rknn_legalize.targets.profile import TOOLKITS, measured, toolkit_named

__all__ = ["FAMILIES", "LIMITS", "PLATFORMS", "TOOLKITS", "UNBOUNDED", "Target", "precisions_of"]
UNBOUNDED = sys.maxsize


@functools.cache
def _bound(limit: str, family: str, releases: tuple[str, ...]) -> int:
    bounds = [UNBOUNDED]
    for probed in (measured("bounds", release) for release in releases):
        bound = probed[limit] if limit in probed else LIMITS[limit].bound
        bound = bound.get(family) if isinstance(bound, dict) else bound
        bounds += [] if bound is None else [bound]
    return min(bounds)


@functools.cache
def _placement(form: str, key: str, releases: tuple[str, ...]) -> str:
    """By the first release, unless another lacks the form."""
    places = []
    for table in (measured("placement", release) for release in releases):
        row = table["forms"].get(form)
        places.append(row.split()[table["targets"].index(key)] if row else "unknown")
    return "none" if "none" in places else places[0]


@dataclass(frozen=True)
class Target:
    """A chip, a precision and a release of the toolkit, with the limits and rules that are off."""

    platform: str
    family: str
    precision: str
    toolkit: str = TOOLKITS[0]
    off: frozenset[str] = frozenset(limit.id for limit in LIMITS.values() if not limit.default)
    approximates: bool = False  # a function that the chip lacks counts as slow, to be replaced
    quantization: str = ""  # the toolkit's name for it, if the user asked for other than int8
    any_release: bool = False  # none was named or found, so older ones should take it too
    quantized_file: bool = False  # the toolkit then builds it without calibrating

    @classmethod
    def of(
        cls, platform: str, precision: str | None = None, toolkit: str | None = None
    ) -> "Target":
        if (name := platform.strip().lower()) in chips.NEEDING_RKNN3:
            raise UsageError(f"{name} needs RKNN3, another toolkit; this tool is for rknn-toolkit2")
        if name not in PLATFORMS:
            raise unknown("platform", name, PLATFORMS)
        possible = precisions_of(PLATFORMS[name])
        if (chosen := chips.precision_named(precision or possible[0])) not in possible:
            raise UsageError(f"{name} cannot be built in {chosen}, only in {' or '.join(possible)}")
        release = toolkit_named(toolkit or TOOLKITS[0])
        return cls(name, PLATFORMS[name], chosen, release, any_release=not toolkit)

    @property
    def key(self) -> str:
        return f"{self.family}/{self.precision}"

    @property
    def calibrates(self) -> bool:
        return (self.precision == "int8" or bool(self.quantization)) and not self.quantized_file

    @property
    def rounds_to_int8(self) -> bool:
        """Whether the toolkit calibrates it, and to int8."""
        return self.calibrates and not self.quantization

    def approximating(self) -> "Target":
        return replace(self, approximates=True)

    @property
    def releases(self) -> tuple[str, ...]:
        """Those that a form has to suit."""
        return TOOLKITS if self.any_release else (self.toolkit,)

    def of_one_release(self) -> "Target":
        return replace(self, any_release=False)

    def enforces(self, limit: str) -> bool:
        return limit not in self.off

    def bound(self, limit: str) -> int:
        """The largest value allowed, by the toolkit's profile or else by the manual."""
        return UNBOUNDED if limit in self.off else _bound(limit, self.family, self.releases)

    def usual_bound(self, limit: str) -> int:
        """The bound even if the limit is off: the size in which a rule builds its layers."""
        return replace(self, off=frozenset()).bound(limit)

    def placement(self, form: str) -> str:
        """npu, cpu, none or unknown."""
        return _placement(form, self.key, self.releases)

    def has_trap(self, trap: str) -> bool:
        """Whether the toolkit fails on this pattern for this family."""
        tables = (measured("traps", release) for release in self.releases)
        return trap not in self.off and any(self.family in table[trap] for table in tables)

    def fuses(self, op: str, following: str) -> bool:
        return following in chips.fusions(self.family, op)

    def first_layer_width(self, depthwise: bool, height: int, area: int) -> int:
        formula = chips.first_layer_width(self.family, self.precision, depthwise, height, area)
        return min(formula, self.bound("conv.first_layer"))

    @property
    def deconv_strides_are_powers_of_two(self) -> bool:
        return self.family in chips.POWER_OF_TWO_DECONV

    @property
    def wide_type(self) -> str | None:
        """The 16-bit type that single layers of an int8 build can have."""
        return None if self.quantization else chips.wide_type(self.family)

    @property
    def has_int8_ports(self) -> bool:
        return self.family in chips.RV110X

    @property
    def takes_custom_operators(self) -> bool:
        return self.family not in chips.NO_CUSTOM_OPERATORS

    @property
    def cpu_layers(self) -> frozenset[str]:
        return runtimes.cpu_layers(self.family, self.toolkit)

    @property
    def newest_cpu_layers(self) -> frozenset[str]:
        """Those that the runtime of the oldest release lacks."""
        return self.cpu_layers - runtimes.cpu_layers(self.family, TOOLKITS[-1])

    @property
    def older_releases(self) -> list["Target"]:
        return [
            replace(self, toolkit=each, any_release=False)
            for each in TOOLKITS[TOOLKITS.index(self.toolkit) + 1 :]
        ]

    @property
    def memory_pool(self) -> boards.Pool | None:
        return boards.POOLS.get(self.platform)

    @property
    def group_alignment(self) -> int:
        """The compiler runs a Conv group by group if each has a multiple of this many channels."""
        return chips.group_bytes(self.family) // self.engine["element_bytes"]

    @property
    def engine(self) -> dict[str, int]:
        wider = {"element_bytes": 2} if self.quantization else {}
        return dict(measured("engines", self.toolkit)[self.key]) | wider
