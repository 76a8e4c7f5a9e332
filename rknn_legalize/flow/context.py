"""What the candidates of one run share: the job, the judges, and what each stage has made."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from rknn_legalize import records
from rknn_legalize.flow.job import Job, sdk_for
from rknn_legalize.flow.recipes import toolkit_config
from rknn_legalize.flow.references import References
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.spilling import is_heavy
from rknn_legalize.ir.graph import Node
from rknn_legalize.targets import Target
from rknn_legalize.toolkit import cache
from rknn_legalize.toolkit.compiler import Compiler
from rknn_legalize.toolkit.pool import Pool
from rknn_legalize.toolkit.runner import Toolkit

Made = TypeVar("Made")
KEPT = 4  # results of each stage; each may hold a copy of the weights
MOST_TOOLKITS = 3  # no goal proposes more plans at once


@dataclass
class Journal:
    """What the searches met on their way, whichever candidate wins."""

    simulated: dict[str, records.Candidate] = field(default_factory=dict)  # by the plan
    repairs: list[records.Repair] = field(default_factory=list)
    failing_node: Node | None = None  # the last of the smallest region that still fails
    failing_region: Source | None = None
    stopped: dict[str, str] = field(default_factory=dict)  # why, by what was searched for
    noisiest: list[str] = field(default_factory=list)  # of what the best build rounds to int8
    exceeded_memory: bool = False


@dataclass
class Context:
    job: Job
    target: Target
    toolkits: Compiler | None = None
    journal: Journal = field(default_factory=Journal)
    spot_checks: bool = False  # while a search verifies on a few samples, and its winner on all
    _made: dict[str, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))

    @property
    def compiler(self) -> Compiler:
        assert self.toolkits, "this run builds nothing"
        return self.toolkits

    @cached_property
    def references(self) -> References:
        return References(self.job)

    @cached_property
    def others(self) -> list["Context"]:
        """At the other sizes."""
        return [Context(job, self.target) for job in self.job.others]

    @property
    def may_widen(self) -> bool:
        options = self.job.options
        is_forced = options.precision or "quantized_dtype" in options.config
        return bool(self.target.wide_type and not is_forced)

    def kept(self, stage: str, key: object, make: Callable[[], Made]) -> Made:
        """`key` is all of the plan that the stage reads."""
        latest, name = self._made[stage], repr(key)
        made: Made = latest.pop(name) if name in latest else make()
        latest[name] = made
        most = 1 if is_heavy(self.job.source) else KEPT
        for old in list(latest)[:-most]:
            del latest[old]
        return made

    def remembered(self, key: tuple[object, ...], measure: Callable[[], Any]) -> Any:
        """On disk, in a run that builds: a measurement on this job's samples."""
        if not self.toolkits:
            return measure()
        return cache.remembered((*key, self.references.fingerprint), measure)


@contextlib.contextmanager
def opened(job: Job, target: Target) -> Iterator[Context]:
    options = job.options
    if not options.builds:
        yield Context(job, target)
        return
    toolkit = Toolkit(options.toolkit_python, options.confirm_timeout, sdk_for(options, target))
    size = 1 if is_heavy(job.source) else min(os.cpu_count() or 1, MOST_TOOLKITS)
    with Pool(toolkit, size) as pool:
        budget = options.confirm_builds, options.confirm_budget, job.began
        compiler = Compiler(pool, target, options.announce, *budget, toolkit_config(job))
        yield Context(job, target, compiler)
