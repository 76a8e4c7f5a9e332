"""The vendor compiler as a judge: for one target, with a cache and a budget."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rknn_legalize.formats.samples import Sample
from rknn_legalize.targets import Target
from rknn_legalize.targets.runtimes import cpu_cycles
from rknn_legalize.toolkit import cache
from rknn_legalize.toolkit.calibration import Calibration
from rknn_legalize.toolkit.log import Log
from rknn_legalize.toolkit.pool import Pool
from rknn_legalize.toolkit.recipe import Recipe
from rknn_legalize.toolkit.runner import Build, SimulatorFailure, Toolkit

BUSY_SHARE = 0.8  # of its time limit, that a build must have computed for to count as a hang


class BudgetSpent(Exception):
    """The search has had its builds or its time."""


@dataclass
class Compiler:
    pool: Pool
    target: Target
    announce: Callable[[str], object]
    most_builds: int
    most_seconds: int
    began: float  # when the run did
    config: Mapping[str, Any] = field(default_factory=dict)  # what every build gets
    asked: int = 0  # builds, from the cache or not, so that a second run searches as the first did
    made: int = 0

    @property
    def toolkit(self) -> Toolkit:
        return self.pool.toolkits[0]

    def spend(self) -> None:
        """Called ahead of all work that a search could do without."""
        if self.asked >= self.most_builds:
            raise BudgetSpent(f"{self.asked} builds (--confirm-builds)")
        if time.monotonic() - self.began > self.most_seconds:
            raise BudgetSpent(f"{self.most_seconds} s (--confirm-budget)")

    def start(
        self,
        recipe: Recipe,
        what: str,
        tests: Sequence[Sample] = (),
        keep: bool = False,
        timeout: float | None = None,
    ) -> Callable[[], Build]:
        """Gives what waits for it. It simulates the tests, and with `keep` holds the file."""
        limit = min(round(timeout or self.toolkit.timeout), self.toolkit.timeout)
        entry, self.asked = cache.entry_for(recipe, self.toolkit, tests, keep), self.asked + 1
        known = cache.load(entry)
        if known and (known.outcome != "timeout" or known.seconds >= BUSY_SHARE * limit):
            return lambda: known
        self.announce(
            f"Building {what} with rknn-toolkit2 (build {self.asked} of at most {self.most_builds})"
        )

        def built(toolkit: Toolkit) -> Build:
            build = toolkit.build(recipe, limit)
            try:
                build.simulated = [toolkit.simulate(e) for e in tests if build.outcome == "built"]
            except SimulatorFailure as failure:
                build = Build("refused", Log(errors=[str(failure)]))
            build.file = build.file if keep else b""
            cache.store(entry, build)
            return build

        self.made += 1
        return self.pool.start(recipe, built)

    def calibration(self, recipe: Recipe) -> Calibration | None:
        """None if the toolkit fails."""

        def found() -> object:
            made = self.pool.free_for(recipe).calibrate(recipe)
            return (made.settings, made.operators) if isinstance(made, Calibration) else None

        known = cache.remembered(("calibration", self.toolkit.version, recipe.fingerprint), found)
        return Calibration.of(*known) if known else None

    def cost(self, build: Build) -> float:
        """Its cycles, with memory traffic or the CPU's time for the layers that get none."""
        per_kb = self.target.engine["cycles_per_kb"]
        on_npu = sum(layer.cycles or per_kb * layer.traffic_kb for layer in build.log.layers)
        family = self.target.family
        return on_npu + sum(cpu_cycles(e.op, e.values, family) for e in build.log.cpu_layers)
