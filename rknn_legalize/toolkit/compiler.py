"""The vendor compiler as a judge: for one target, with a cache and a budget."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import onnx

from rknn_legalize.formats.files import Source
from rknn_legalize.formats.samples import Sample
from rknn_legalize.formats.save import write_scratch
from rknn_legalize.targets import Target
from rknn_legalize.toolkit import cache
from rknn_legalize.toolkit.runner import Build, Scaling, Toolkit

CPU_LAYER_CYCLES = 100_000  # the table gives them none; a guess, which only ranks builds


class BudgetSpent(Exception):
    """The search has had its builds or its time."""


def calibrates(model: onnx.ModelProto, target: Target) -> bool:
    """Whether the toolkit is to quantize it, which it must not do twice."""
    already = any(node.op_type == "DequantizeLinear" for node in model.graph.node)
    return target.precision == "int8" and not already


@dataclass
class Compiler:
    toolkit: Toolkit
    target: Target
    announce: Callable[[str], object]
    most_builds: int
    most_seconds: int
    asked: int = 0  # builds, from the cache or not, so that a second run searches as the first did
    made: int = 0
    began: float = field(default_factory=time.monotonic)

    def spend(self) -> None:
        """Called ahead of each build that a search could do without."""
        if self.asked >= self.most_builds:
            raise BudgetSpent(f"{self.asked} builds (--confirm-builds)")
        if time.monotonic() - self.began > self.most_seconds:
            raise BudgetSpent(f"{self.most_seconds} s (--confirm-budget)")

    def build(
        self,
        source: Source,
        samples: Sequence[Sample],
        what: str,
        simulate: int = 0,
        scaling: Scaling = (),
        keep: bool = False,
        timeout: float | None = None,
    ) -> Build:
        graph, toolkit, platform = source.model.graph, self.toolkit, self.target.platform

        def ordered() -> Iterator[Sample]:
            return ({value.name: sample[value.name] for value in graph.input} for sample in samples)

        quantize = calibrates(source.model, self.target)
        limit = min(round(timeout or toolkit.timeout), toolkit.timeout)
        settings = toolkit.version, platform, quantize, simulate, list(scaling), keep
        entry, self.asked = cache.entry_for(source, ordered(), *settings), self.asked + 1
        known = cache.load(entry)
        if known and (known.outcome != "timeout" or known.seconds >= limit):
            return known
        self.announce(
            f"Building {what} with rknn-toolkit2 (build {self.asked} of at most {self.most_builds})"
        )
        path = write_scratch(source, toolkit.scratch / "model.onnx")
        build = toolkit.build(
            path, platform, ordered(), quantize, islice(ordered(), simulate), scaling, keep, limit
        )
        cache.store(entry, build)
        self.made += 1
        return build

    def cost(self, build: Build) -> float:
        """Its cycles, with memory traffic for the layers to which it gives none."""
        per_kb = self.target.engine["cycles_per_kb"]
        on_npu = sum(layer.cycles or per_kb * layer.traffic_kb for layer in build.log.layers)
        return on_npu + CPU_LAYER_CYCLES * len(build.log.cpu_layers)
