"""Everything that a caller can choose, besides the model and the platform."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

from rknn_legalize.errors import UsageError, unknown

_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


class LongStep(str):
    """A step of progress that takes long enough to deserve a line in a log."""


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `legalize` and `check`. Each mirrors the flag of the same name."""

    precision: str | None = None
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    fixed_inputs: Mapping[str, Any] = field(default_factory=dict)
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    ignore: Sequence[str] = ()
    enforce: Sequence[str] = ()
    optimize: bool = False
    split_outputs: bool = False
    host_head: bool = False
    host_tail: bool = False
    data: str | Path | Sequence[Mapping[str, Any]] | None = None
    seed: int = 0
    tolerance: float = 1e-4
    confirm: bool = False
    toolkit_python: str | Path | None = None
    confirm_timeout: int = 300
    progress: Callable[[str], object] = lambda step: None
    toolkit: str | None = None
    confirm_builds: int = 300
    confirm_budget: int = 1800
    approximate: bool = False
    tune_int8: bool = False
    rknn: str | Path | bool | None = None
    calibrate_on_noise: bool = False
    mean: Sequence[float] | float | None = None
    std: Sequence[float] | float | None = None
    bgr: bool = False
    letterbox: bool = False
    memory: str | int | None = None
    deploy: str | Path | None = None
    states: Mapping[str, str] = field(default_factory=dict)
    hop: int | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    accuracy: float | None = None
    metric: Callable[[Callable[..., Any]], object] | None = None
    script: str | Path | None = None

    @property
    def builds(self) -> bool:
        return self.confirm or self.keeps_build

    @property
    def keeps_build(self) -> bool:
        return bool(self.rknn or self.deploy or self.script)

    @property
    def memory_bytes(self) -> int:
        """0 for no limit. K, M and G are powers of 1024, as in a kernel's boot arguments."""
        if self.memory is None:
            return 0
        found = re.fullmatch(
            r"([0-9]+(?:\.[0-9]+)?) *([KMG]?)(?:I?B)?", str(self.memory).strip().upper()
        )
        size = round(float(found[1]) * _UNITS[found[2]]) if found else 0
        if size < _UNITS["K"]:
            raise UsageError(f'the memory "{self.memory}" is not a size like 24M')
        return size

    def announce(self, step: str) -> None:
        self.progress(LongStep(step))

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Options":
        for name in keywords:
            if name not in cls.__annotations__:
                raise unknown("option", name, cls.__annotations__)
        return cls(**keywords)

    def validate(self) -> None:
        if not 0 <= self.tolerance < 1 or self.seed < 0 or self.confirm_timeout < 1:
            raise UsageError(
                "the tolerance must be from 0 to 1, the seed 0 or more, the timeout positive"
            )
        if min(self.confirm_builds, self.confirm_budget) < 1 or self.memory_bytes < 0:
            raise UsageError("--confirm-builds and --confirm-budget must be positive")
        is_judged = self.accuracy is not None or self.metric is not None
        needing_data = {
            "--tune-int8": self.tune_int8,
            "--approximate": self.approximate,
            "--accuracy or a metric": is_judged,
        }
        for flag, wanted in needing_data.items():
            if wanted and self.data is None:
                raise UsageError(
                    f"{flag} needs --data: it chooses by the values that real inputs give"
                )
        if is_judged and not self.keeps_build:
            raise UsageError("--accuracy and a metric judge a build: give --rknn or --deploy")
        if self.accuracy is not None and (self.metric or not 0 < self.accuracy <= 100):
            raise UsageError("give either --accuracy, above 0 and up to 100 dB, or a metric")
        if self.hop is not None and self.hop < 1:
            raise UsageError("--hop must be positive")
        for name in ("mean", "std"):
            given = getattr(self, name)
            values = (
                [] if given is None else list(given) if isinstance(given, Iterable) else [given]
            )
            if not all(
                isinstance(each, Real) and math.isfinite(each) and (each or name == "mean")
                for each in values
            ):
                raise UsageError(
                    f"--{name} takes finite numbers, one for each channel; --std none of 0"
                )
