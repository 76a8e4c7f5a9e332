"""--confirm: builds with the vendor compiler, repairs what it rejects, and believes its verdict."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from rknn_legalize.errors import VerificationError
from rknn_legalize.evaluation.comparing import simulated_accuracy
from rknn_legalize.evaluation.parts import OutputPart, by_spread
from rknn_legalize.evaluation.scoring import Scorer
from rknn_legalize.flow import memory
from rknn_legalize.flow.arranging import Arranger
from rknn_legalize.flow.deploying import board_folder, try_selftest
from rknn_legalize.flow.divisions import output_parts
from rknn_legalize.flow.job import Job, sdk_for
from rknn_legalize.flow.judging import Judge
from rknn_legalize.flow.keeping import kept
from rknn_legalize.flow.recipes import (
    behind_head,
    outputs_of,
    program_for,
    recipe_for,
    recipe_of,
    toolkit_config,
)
from rknn_legalize.flow.references import References
from rknn_legalize.flow.repairing import Search
from rknn_legalize.flow.rewriting import Attempt
from rknn_legalize.flow.sizes import verified
from rknn_legalize.formats.export import export
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.samples import Sample, spread
from rknn_legalize.ir.graph import Node
from rknn_legalize.records import Accuracy, Finding, Report
from rknn_legalize.rewrite.decisions import Plan
from rknn_legalize.targets import Target
from rknn_legalize.toolkit import findings
from rknn_legalize.toolkit.compiler import BudgetSpent, Compiler
from rknn_legalize.toolkit.regions import Regions, anonymous
from rknn_legalize.toolkit.runner import Build, Toolkit

SIMULATED = 16  # samples, which also calibrate a build that is not kept
# No other form can help where one of these is predicted.
_BEYOND_REPAIR = (
    "op.unsupported",
    "op.foreign",
    "model.quantized",
    "model.control_flow",
    "model.static",
    "model.sizes",
    "model.unused_input",
    "model.input_type",
    "model.scalar_input",
    "model.output_rank",
)


@contextlib.contextmanager
def _compiler(job: Job, target: Target) -> Iterator[Compiler]:
    options = job.options
    sdk = sdk_for(options, target)
    with Toolkit(options.toolkit_python, options.confirm_timeout, sdk) as toolkit:
        yield Compiler(
            toolkit,
            target,
            options.announce,
            options.confirm_builds,
            options.confirm_budget,
            toolkit_config(job),
        )


@dataclass
class _Subject:
    """A model for the compiler, with the samples that reach it."""

    job: Job
    source: Source
    attempt: Attempt | None = None  # none for the original

    @cached_property
    def tests(self) -> Sequence[Sample]:
        return behind_head(
            self.job,
            self.attempt.result.before if self.attempt else None,
            spread(self.job.samples, SIMULATED),
        )

    def build(self, compiler: Compiler, what: str, timeout: float | None = None) -> Build:
        job, target = self.job, compiler.target
        if self.attempt:
            tests = recipe_of(job, target, self.attempt, self.tests)
        else:
            tests = recipe_for(job, target, self.source, self.tests)
        simulated = tests.samples if job.options.data is not None else ()
        return compiler.build(replace(tests, mix=None), what, simulated, timeout=timeout)

    def accuracy(self, label: str, build: Build) -> list[Accuracy]:
        if not build.simulated or self.job.options.data is None:
            return []
        exact = outputs_of(self.job, self.source, self.tests)
        known = [part for part in output_parts(self.job) if part.output in exact[0]]
        others = exact[0].keys() - {part.output for part in known}
        known += [OutputPart(name, name) for name in exact[0] if name in others]
        scorer = Scorer.of([each for part in known for each in by_spread(part, exact)], exact)
        return simulated_accuracy(label, scorer, exact, build.simulated)


def _subject(job: Job, attempt: Attempt) -> _Subject:
    return _Subject(job, attempt.result.main, attempt)


def _built(job: Job, compiler: Compiler, attempt: Attempt, what: str) -> Build:
    """One that is kept is built as the search for accuracy will first build it."""
    if not job.options.keeps_build:
        return _subject(job, attempt).build(compiler, what)
    program = program_for(job, compiler.target, attempt, job.bench.samples)
    return compiler.build(program.recipe, what, keep=True)


def confirm_as_written(job: Job, target: Target, report: Report) -> None:
    with _compiler(job, target) as compiler:
        subject, blamed = _Subject(job, job.source), None
        build = subject.build(compiler, "the model")
        report.accuracy += subject.accuracy("original", build)
        if not build.runs_on(target) and not build.refused_layers(target):
            graph = job.imported().graph
            regions = Regions(graph, export(graph, job.source), compiler)
            with contextlib.suppress(BudgetSpent):
                region = regions.smallest_failing(build)
                blamed = (
                    region[-1] if len(region) < len(regions.nodes) or len(region) == 1 else None
                )
        _believe(report, job.source, build, compiler, blamed)


def confirmed(job: Job, target: Target, references: References, attempt: Attempt) -> Attempt:
    """The verified attempt that the compiler builds, or else the one that got furthest."""
    options = job.options
    with _compiler(job, target) as compiler:
        search, judge = Search(job, compiler), Judge(job, compiler, references)
        if options.deploy and options.data is not None:
            attempt = Arranger(judge).best(attempt).attempt
        attempt, build = _repaired(search, attempt)
        # Waiting longer than this for the original would only delay a comparison.
        patience = max(60, 5 * build.seconds) if build.outcome == "built" else None
        original = _Subject(job, job.source)
        before = (
            None
            if options.deploy
            else original.build(compiler, "the original, to compare,", patience)
        )
        if options.optimize and build.runs_on(target):
            attempt, build = _cheapest(search, attempt, build, before)
        if options.memory and build.runs_on(target):
            attempt, build = _within_memory(search, attempt, build)
        if options.keeps_build and build.runs_on(target):
            attempt, build = kept(judge, attempt)
            if (
                options.deploy
                and build.runs_on(target)
                and (attempt.result.flexible or not job.others)
            ):
                attempt.result.board = board_folder(job, compiler, references, attempt, build)
        else:
            attempt.report.accuracy += _subject(job, attempt).accuracy("legalized", build)
        report, result = attempt.report, attempt.result
        if before:
            report.compiled_before = findings.figures(before, target)
            report.accuracy[:0] = original.accuracy("original", before)
            if report.cost_before and before.outcome == "built":
                memory.time_loading(report.cost_before, before)
        report.repairs, failing = search.repairs, [] if build.runs_on(target) else search.region
        if failing:
            result.region = anonymous(search.regions(attempt).cut(failing)[0])
        _believe(report, result.main, build, compiler, failing[-1] if failing else None)
        if result.board:
            try_selftest(job, compiler, result)
        attempt.build = build
    return attempt


def _repaired(search: Search, attempt: Attempt) -> tuple[Attempt, Build]:
    job, compiler = search.job, search.compiler
    build = _built(job, compiler, attempt, "the result")
    if any(each.id in _BEYOND_REPAIR for each in attempt.report.errors):
        return attempt, build
    try:
        while not build.runs_on(compiler.target) and (cured := _cured(search, attempt, build)):
            attempt, search.region = cured, []
            build = _built(job, compiler, attempt, "the result")
    except BudgetSpent as spent:
        attempt.report.notes.append(f"The search for a repair stopped after {spent}.")
    return attempt, build


def _cured(search: Search, attempt: Attempt, failed: Build) -> Attempt | None:
    """By the first cure that also computes the same."""
    for plan in search.cures(attempt, failed):
        try:
            return verified(search.job, search.compiler.target, plan)
        except VerificationError as error:
            search.repairs[-1].tried[-1] += f" (it builds, but {error})"
    return None


def _cheapest(
    search: Search, attempt: Attempt, build: Build, original: Build | None
) -> tuple[Attempt, Build]:
    job, compiler, target = search.job, search.compiler, search.compiler.target

    def better(plan: Plan) -> tuple[Attempt, Build]:
        other = verified(job, target, plan)
        built = _built(job, compiler, other, "another form of the result")
        wins = built.runs_on(target) and compiler.cost(built) < compiler.cost(build)
        return (other, built) if wins and other.report.fits else (attempt, build)

    with contextlib.suppress(BudgetSpent):
        if (plan := search.cheapened(attempt)) is not attempt.plan:
            attempt, build = better(plan)
    if original and original.runs_on(target) and compiler.cost(original) < compiler.cost(build):
        attempt, build = better(attempt.plan.without_extras())
    return attempt, build


def _within_memory(search: Search, attempt: Attempt, build: Build) -> tuple[Attempt, Build]:
    """Where the compiler needs more than was estimated, aims that much lower."""
    job, target = search.job, search.compiler.target
    for _ in range(memory.RETRIES):
        if (plan := memory.corrected(job, target, attempt, build)) is attempt.plan:
            break
        other = verified(job, target, plan)
        built = _built(job, search.compiler, other, "a form that needs less memory")
        if not built.runs_on(target) or built.memory_bytes >= build.memory_bytes:
            break
        attempt, build = other, built
    return attempt, build


def _believe(
    report: Report, source: Source, build: Build, compiler: Compiler, blamed: Node | None
) -> None:
    """The compiler knows best where a layer lands. The manual's limits still stand."""
    target = compiler.target
    if build.outcome == "built":
        predicted = {each.node: each for each in report.errors}
        found = findings.cpu_findings(source, build, target)
        for each in found:
            if each.severity == "error" and each.node in predicted:
                each.advice, each.origin = predicted[each.node].advice, predicted[each.node].origin
        report.findings = [
            each for each in report.findings if not each.id.startswith("op.")
        ] + found
    is_explained = build.outcome == "built" and build.refused_layers(target)
    if not build.runs_on(target) and not is_explained:
        op, name, origin = (blamed.op, blamed.name, blamed.origin) if blamed else ("model", "", "")
        message = findings.failure_of(build, target)
        id_ = "runtime.run" if build.transcript else "toolkit.build"
        report.findings.append(Finding(id_, "error", op, name, origin, message, findings.ADVICE))
    report.compiled, report.fits = findings.figures(build, target), not report.errors
    report.runtime = findings.runtime_trial(build)
    report.toolkit, report.builds = compiler.toolkit.version, compiler.made
