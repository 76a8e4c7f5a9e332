"""Everything that a caller can choose, besides the model and the platform."""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from operator import index
from pathlib import Path
from typing import Any, TypedDict

from rknn_legalize.errors import UsageError, unknown

DEFAULT_ACCURACY = 24.0  # dB; docs/accuracy.md says what it means for boxes and decisions
DECODER_ACCURACY = 36.0  # dB; at 28, one token in twelve was another, and all that follow differ
LEAST_LENGTH = 4  # of a cache, whose graph is traced at two positions
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


class LongStep(str):
    """A step of progress that takes long enough to deserve a line in a log."""


def _are_shapes(given: Any) -> bool:
    return any(isinstance(each, Iterable) for each in given)


def _shapes_in(given: Any) -> list[list[int]]:
    """One number is the length of a symbolic size."""
    shape = given if isinstance(given, Iterable) else [given]
    return [list(map(index, each)) for each in (shape if _are_shapes(shape) else [shape])]


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError
    return value.tolist()


def _is_same(one: Any, other: Any) -> bool:
    first, second = (list(each) if isinstance(each, Iterable) else [each] for each in (one, other))
    return first * len(second) == second * len(first)


def _for_pixels(key: str, values: Any, neutral: int) -> Any:
    """Of the toolkit's list for each input, the one that does something."""
    if not isinstance(values, list) or not _are_shapes(values):
        return values
    used = [each for each in values if each and not _is_same(each, neutral)] or values[:1]
    if any(each != used[0] for each in used):
        raise UsageError(
            f"{key} differs between inputs: give the others' data as the model takes it"
        )
    return used[0]


class Keywords(TypedDict, total=False):
    """The fields of Options, for editors and type checkers."""

    precision: str | None
    input_shapes: Mapping[str, Any]
    fixed_inputs: Mapping[str, Any]
    inputs: Sequence[str] | str
    outputs: Sequence[str] | str
    ignore: Sequence[str] | str
    enforce: Sequence[str] | str
    optimize: bool
    split_outputs: bool
    host_head: bool
    host_tail: bool
    data: str | Path | Sequence[Mapping[str, Any]] | None
    seed: int
    tolerance: float
    confirm: bool
    toolkit_python: str | Path | None
    confirm_timeout: int
    progress: Callable[[str], object]
    toolkit: str | None
    confirm_builds: int
    confirm_budget: int
    approximate: bool
    tune_int8: bool
    rknn: str | Path | bool | None
    calibrate_on_noise: bool
    mean: Sequence[float] | float | None
    std: Sequence[float] | float | None
    bgr: bool
    letterbox: bool
    memory: str | int | None
    deploy: str | Path | None
    states: Mapping[str, str]
    hop: int | None
    config: Mapping[str, Any]
    accuracy: float | None
    metric: Callable[[Callable[..., Any]], object] | None
    script: str | Path | None
    sdk: str | Path | None
    plan: str | Path | None
    max_length: int | None
    nms: bool


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `legalize` and `check`. Each mirrors the flag of the same name."""

    precision: str | None = None
    input_shapes: Mapping[str, Any] = field(default_factory=dict)  # a shape, or a list of them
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
    sdk: str | Path | None = None
    plan: str | Path | None = None
    max_length: int | None = None
    nms: bool = False

    @property
    def goal(self) -> float:
        """In dB. With a metric, no figure suffices."""
        usual = DECODER_ACCURACY if self.max_length else DEFAULT_ACCURACY
        return math.inf if self.metric else self.accuracy or usual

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

    @property
    def sizes(self) -> list[dict[str, list[int]]]:
        """The shapes of the inputs at each size, the largest first."""
        try:
            listed = {name: _shapes_in(given) for name, given in self.input_shapes.items()}
        except TypeError:
            raise UsageError(
                "an input's shape is a list of whole numbers, or a list of such"
            ) from None
        if len(counts := {len(shapes) for shapes in listed.values()} - {1}) > 1:
            raise UsageError(
                "--input-shape must give each input one shape, or as many as the others"
            )
        sizes: list[dict[str, list[int]]] = []
        for number in range(max(counts, default=1)):
            size = {name: shapes[number % len(shapes)] for name, shapes in listed.items()}
            sizes += [] if size in sizes else [size]
        return sorted(sizes, key=lambda size: -sum(map(math.prod, size.values())))

    def with_config_read(self) -> "Options":
        """The toolkit's settings for pixels become our options, since the data needs them too."""
        try:
            config, changes = (
                json.loads(json.dumps(self.config, default=_as_list)),
                dict[str, Any](),
            )
        except TypeError:
            raise UsageError("the values of config must be numbers, text, lists or dicts") from None
        config = {key: value for key, value in config.items() if value is not None}
        if "dynamic_input" in config:
            raise UsageError("in place of dynamic_input, give --input-shape once for each size")
        for key, name, neutral in (("mean_values", "mean", 0), ("std_values", "std", 1)):
            if key in config:
                changes[name] = _for_pixels(key, config.pop(key), neutral)
                if getattr(self, name) is not None and not _is_same(
                    getattr(self, name), changes[name]
                ):
                    raise UsageError(f"--config has {key}, which contradicts --{name}")
        if "quant_img_RGB2BGR" in config:
            swapped = config.pop("quant_img_RGB2BGR")
            changes["bgr"] = any(swapped) if isinstance(swapped, list) else bool(swapped)
            if self.bgr and not changes["bgr"]:
                raise UsageError("--config has quant_img_RGB2BGR=False, which contradicts --bgr")
        return replace(self, config=config, **changes)

    def announce(self, step: str) -> None:
        self.progress(LongStep(step))

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Options":
        for name in keywords:
            if name not in cls.__annotations__:
                raise unknown("option", name, cls.__annotations__)
        lists = ("inputs", "outputs", "ignore", "enforce")
        single = {n: [keywords[n]] for n in lists if isinstance(keywords.get(n), str)}
        return cls(**{**keywords, **single}).with_config_read()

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
        if self.max_length is not None and self.max_length < LEAST_LENGTH:
            raise UsageError(f"--max-length must be {LEAST_LENGTH} or more")
        if self.max_length and (self.inputs or self.sizes[1:]):
            raise UsageError("--max-length goes with neither --inputs nor several sizes")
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
