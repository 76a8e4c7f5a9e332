"""A model that is loaded in the onnxruntime process, with its latest results."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np

from rknn_legalize.formats.files import Source
from rknn_legalize.formats.protos import graphs
from rknn_legalize.formats.samples import Sample
from rknn_legalize.formats.save import Store
from rknn_legalize.formats.spilling import forget_pages, is_heavy, is_large
from rknn_legalize.ir.folding import RANDOM
from rknn_legalize.verify.padding import with_safe_padding
from rknn_legalize.verify.probes import with_seeds
from rknn_legalize.verify.runtime import Runtime

FEW_RUNS = 12  # more than a plain verification makes
_NUMBERS = count()
_STORES = weakref.WeakKeyDictionary[Runtime, Store]()


class Gap(NamedTuple):
    error: float  # the largest
    peak: float  # the reference's largest magnitude
    finite: bool  # whether the reference is

    @property
    def relative(self) -> float:
        return self.error / self.peak if self.peak else np.inf if self.error else 0.0


def over_peaks(gaps: Mapping[str, Gap], peaks: Mapping[str, float]) -> dict[str, Gap]:
    """With what the tensors reach on other samples."""
    return {n: gap._replace(peak=max(gap.peak, peaks.get(n, 0))) for n, gap in gaps.items()}


class Slot:
    """Parts that run in turn. Use it in a `with` block, which frees the worker's memory."""

    def __init__(self, runtime: Runtime, parts: Sequence[Source], label: str = "model") -> None:
        self.runtime, self.name = runtime, f"{label}{next(_NUMBERS)}"
        self.store = _STORES.setdefault(runtime, Store(runtime.scratch))
        self.parts, self.label = [part for part in parts if part.model.graph.output], label

    def __enter__(self) -> "Slot":
        scopes = (scope for part in self.parts for scope in graphs(part.model.graph))
        random = any(node.op_type in (*RANDOM, "Dropout") for s in scopes for node in s.node)
        parts = map(with_seeds, self.parts) if random else self.parts
        padded = (replace(part, model=with_safe_padding(part.model)) for part in parts)
        paths = [str(self.store.write(part, self.label)) for part in padded]
        forget_pages()
        self.runtime.call("load", self.name, paths, random or is_large(*self.parts))
        may_stay_open = is_large(*self.parts) and not random and not is_heavy(*self.parts)
        self._runs, self._to_keep_open = 0, paths if may_stay_open else []
        self.store.users += 1
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not KeyboardInterrupt:  # then the worker is still busy
            self.runtime.call("unload", self.name)
        self.store.leave()

    def _count(self, runs: int) -> None:
        """A large model is opened anew for each run, until it turns out to run often."""
        self._runs += runs
        if self._to_keep_open and self._runs > FEW_RUNS:
            self.runtime.call("load", self.name, self._to_keep_open, False)
            self._to_keep_open = []

    def run(
        self, feeds: Sample, lender: "Slot | None" = None, borrowed: Mapping[str, str] | None = None
    ) -> "Slot":
        """`borrowed` names inputs, and the lender's results that feed them."""
        loans = {name: (lender.name, own) for name, own in (borrowed or {}).items() if lender}
        self._count(1)
        self.runtime.call("run", self.name, dict(feeds), loans)
        return self

    def run_each(self, samples: Sequence[Sample], names: Iterable[str]) -> list[Sample]:
        self._count(len(samples))
        return list(self.runtime.call("run_each", self.name, list(samples), list(names)))

    def fetch(self, names: Iterable[str]) -> Sample:
        return dict(self.runtime.call("fetch", self.name, list(names)))

    def extremes(self, names: Iterable[str]) -> dict[str, tuple[float, float]]:
        return dict(self.runtime.call("extremes", self.name, list(names)))

    def undefined(self, names: Iterable[str]) -> list[str]:
        return list(self.runtime.call("undefined", self.name, list(names)))

    def gaps(self, reference: "Slot", names: Iterable[str]) -> dict[str, Gap]:
        found = self.runtime.call("gaps", reference.name, self.name, list(names))
        return {name: Gap(*gap) for name, gap in found.items()}
