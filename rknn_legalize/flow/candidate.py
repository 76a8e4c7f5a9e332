"""A plan, and all that follows from it: each stage when it is asked for, and only once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from rknn_legalize import records
from rknn_legalize.deploy.program import Program
from rknn_legalize.flow import rewriting, verifying
from rknn_legalize.flow.context import Context
from rknn_legalize.flow.judging import Estimate, Simulation, estimated, label_of, simulated
from rknn_legalize.flow.quantizing import Quantizer
from rknn_legalize.flow.recipes import program_for
from rknn_legalize.flow.rewriting import Rewritten
from rknn_legalize.flow.sizes import Merged, merged
from rknn_legalize.formats.export import export
from rknn_legalize.formats.files import Source
from rknn_legalize.partition.sharing import host_cycles
from rknn_legalize.precision.tables import with_rounded_tables
from rknn_legalize.records import Finding
from rknn_legalize.rewrite.decisions import Plan
from rknn_legalize.toolkit.log import Log
from rknn_legalize.toolkit.runner import Build
from rknn_legalize.verify.examiner import Fault
from rknn_legalize.verify.verifier import Verdict

CYCLES_PER_COMMAND_BYTE = 0.25  # a guess: the NPU reads its register commands on every run


@dataclass(frozen=True, eq=False)
class Candidate:
    context: Context
    plan: Plan

    def trying(self, plan: Plan) -> Candidate:
        return self if plan == self.plan else Candidate(self.context, plan)

    def _rewritten(self, exact: bool) -> Rewritten:
        context, plan = self.context, self.plan.for_rewriting

        def legal() -> Rewritten:
            return rewriting.legalized(context.job, context.target, plan.for_legalizing)

        def whole() -> Rewritten:
            if not plan.tuning.reads_data:
                return rewriting.finished(context.job, legal(), plan, exact)
            shared = context.kept("legalized", plan.for_legalizing, legal)
            return rewriting.finished(context.job, rewriting.copied(shared), plan, exact)

        return context.kept("rewritten", (plan, exact and plan.approximate), whole)

    @cached_property
    def rewritten(self) -> Rewritten:
        return self._rewritten(exact=False)

    @cached_property
    def exact(self) -> Rewritten:
        """Before anything is approximated."""
        return self._rewritten(exact=True) if self.plan.approximate else self.rewritten

    @cached_property
    def others(self) -> list[Candidate]:
        """The same at the other sizes."""
        return [Candidate(context, self.plan) for context in self.context.others]

    @cached_property
    def verdict(self) -> Verdict:
        context = self.context
        return context.kept(
            "verified",
            (self.plan.for_rewriting, context.spot_checks),
            lambda: verifying.verdict_on(context, self.exact),
        )

    @property
    def at_fault(self) -> tuple[Candidate, Fault] | None:
        """At the first size at which it differs from the original."""
        sizes = (self, *self.others)
        return next(((each, each.verdict.fault) for each in sizes if each.verdict.fault), None)

    @cached_property
    def approximation_error(self) -> tuple[float, float] | None:
        """With its bound. Raises VerificationError beyond that."""
        return verifying.approximation_error(self.context.job, self.rewritten)

    @cached_property
    def merged(self) -> Merged:
        """One model for all sizes."""
        sizes = [(each.context.job, each.rewritten) for each in (self, *self.others)]
        return self.context.kept("merged", self.plan.for_rewriting, lambda: merged(sizes))

    @property
    def findings(self) -> list[Finding]:
        return [*self.rewritten.findings, *self.merged.findings]

    @property
    def fits(self) -> bool:
        """As far as can be predicted."""
        return all(each.severity != "error" for each in self.findings)

    @cached_property
    def estimate(self) -> Estimate:
        """By our emulation of int8."""
        return estimated(self.context, self.rewritten)

    @cached_property
    def quantizer(self) -> Quantizer:
        def made() -> Quantizer:
            sizes = [each.rewritten for each in (self, *self.others)]
            plain = program_for(self.context.job, self.context.target, sizes, self.merged.model)
            return Quantizer(self.context, self.rewritten, plain, self.plan.precision.fitted)

        key = self.plan.for_rewriting, self.plan.precision.fitted
        return self.context.kept("quantizer", key, made)

    @cached_property
    def program(self) -> Program:
        plain, precision = self.quantizer.plain, self.plan.precision
        pairs = zip(plain.sizes, (self, *self.others), strict=True)
        sizes = [replace(size, head=each.deployed_head) for size, each in pairs]
        recipe = self.quantizer.recipe(precision)
        return replace(plain, recipe=recipe, sizes=sizes, tables=precision.tables)

    @cached_property
    def deployed_head(self) -> Source | None:
        own, dtype = self.rewritten, self.plan.precision.tables
        if not dtype or not own.parts.head:
            return own.head
        return export(with_rounded_tables(own.parts.head, dtype, own.driver.evaluate), own.like)

    @cached_property
    def label(self) -> str:
        return label_of(self.rewritten, self.plan, self.context.target)

    @cached_property
    def building(self) -> Callable[[], Build]:
        """Asking for this starts the build, beside others."""
        job, compiler = self.context.job, self.context.compiler
        if job.options.keeps_build:
            return compiler.start(self.program.recipe, f"the result ({self.label})", keep=True)
        recipe = self.program.recipe
        return compiler.start(
            recipe, "the result", () if job.options.data is None else recipe.samples
        )

    @cached_property
    def _built(self) -> Build:
        return self.building()

    @cached_property
    def simulation(self) -> Simulation | None:
        """Of a build that runs and is kept, if there is data to judge it on."""
        context, options = self.context, self.context.job.options
        if not options.keeps_build or options.data is None:
            return None
        runs = self._built.runs_on(context.target)
        found = simulated(context, self.rewritten, self.program, self._built) if runs else None
        if not self.plan.precision.on_all_samples:
            figure = found.worst if found and not found.failure else None
            row = records.Candidate(self.label, figure, self._built.cycles, self.host_cycles)
            context.journal.simulated.setdefault(repr(self.plan), row)
        return found

    @cached_property
    def build(self) -> Build:
        """One that the simulator fails on counts as refused."""
        if self.simulation and self.simulation.failure:
            return Build("refused", Log(errors=[self.simulation.failure]))
        return self._built

    @property
    def runs(self) -> bool:
        return self.build.runs_on(self.context.target)

    @cached_property
    def host_cycles(self) -> int:
        return host_cycles(self.rewritten.parts, self.context.job.unpacked)

    @property
    def cost(self) -> float:
        """The time of one run, in the NPU's cycles."""
        on_chip = self.context.compiler.cost(self.build)
        return self.host_cycles + on_chip + CYCLES_PER_COMMAND_BYTE * self.build.command_bytes
