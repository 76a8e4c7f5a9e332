"""Inputs for a model, each read when it is needed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

Sample = dict[str, np.ndarray]
Loader = Callable[[], Sample]


@dataclass
class Samples(Sequence[Sample]):
    loaders: list[Loader]

    @classmethod
    def mapped(cls, samples: Sequence[Sample], change: Callable[[Sample], Sample]) -> Samples:
        def load(index: int) -> Sample:
            return change(samples[index])

        return cls([partial(load, index) for index in range(len(samples))])

    @classmethod
    def picked(cls, samples: Sequence[Sample], indices: Iterable[int]) -> Samples:
        return cls([partial(samples.__getitem__, int(index)) for index in indices])

    def __len__(self) -> int:
        return len(self.loaders)

    def __getitem__(self, index: Any) -> Any:
        return Samples(self.loaders[index]) if isinstance(index, slice) else self.loaders[index]()


def spread(samples: Sequence[Sample], most: int) -> Sequence[Sample]:
    """At most this many, from all over, since a folder is often sorted by class."""
    chosen = np.linspace(0, len(samples) - 1, min(most, len(samples))).round()
    return Samples.picked(samples, chosen)
