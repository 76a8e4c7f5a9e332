"""Everything that a caller can choose, besides the model and the platform."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rknn_legalize.errors import UsageError, unknown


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
