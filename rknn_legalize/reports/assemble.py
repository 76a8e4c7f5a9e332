"""The report, made last and only here, from the candidate that won."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rknn_legalize.deploy.ports import ports_of
from rknn_legalize.flow.candidate import Candidate
from rknn_legalize.flow.checking import Prediction
from rknn_legalize.flow.context import Context
from rknn_legalize.flow.deploying import Deployment
from rknn_legalize.flow.recipes import pixels_of
from rknn_legalize.flow.remainders import HostParts
from rknn_legalize.flow.replaying import recorded
from rknn_legalize.formats.files import Source
from rknn_legalize.legality.cost import load_times_ms
from rknn_legalize.legality.placing import Placing, placing_of
from rknn_legalize.partition.outputs import joined_warning
from rknn_legalize.partition.sharing import host_instructions
from rknn_legalize.precision import float16
from rknn_legalize.records import (
    CacheRecord,
    Cost,
    DataRead,
    DecoderRecord,
    Finding,
    HostPart,
    Report,
    Undone,
)
from rknn_legalize.reports import searching, verdicts
from rknn_legalize.reports.advice import still_open
from rknn_legalize.rewrite.rules import RuleSet
from rknn_legalize.search.accuracy import Accurate
from rknn_legalize.targets import Target
from rknn_legalize.toolkit import findings
from rknn_legalize.toolkit.runner import Build
from rknn_legalize.verify.runtime import RuntimeFailure


@dataclass(frozen=True)
class Outcome:
    winner: Candidate
    judged: Candidate  # its twin, whose scales no sample that judges has set
    original: Build | None = None
    tuning: tuple[Candidate, Candidate] | None = None  # with --tune-int8: before it, and after


def _begun(context: Context, target: Target, cost: Cost, placing: Placing) -> Report:
    return Report(
        target.platform,
        target.quantization or target.precision,
        fused=placing.fused,
        placement=placing.places,
        warnings=[*placing.warnings],
        notes=[*context.job.notes, *placing.notes],
        cost_before=cost,
        toolkit=target.toolkit,
    )


def _add_build(report: Report, context: Context, source: Source, build: Build) -> None:
    report.findings = verdicts.believed(context, report.findings, source, build)
    report.compiled = findings.figures(build, context.target)
    report.runtime = findings.runtime_trial(build)
    report.toolkit, report.builds = context.compiler.toolkit.version, context.compiler.made


def _finished(report: Report, context: Context) -> Report:
    options = context.job.options
    report.findings = [replace(e, advice=still_open(e.advice, options)) for e in report.findings]
    report.fits = not report.errors
    return report


def report_of_check(context: Context, sizes: Sequence[Prediction], build: Build | None) -> Report:
    first, job = sizes[0], context.job
    report = _begun(context, first.driver.target, first.cost, first.placing)
    for size in sizes:
        found = verdicts.advised(size.of_the_graph, size.repaired, size.driver, may_cut=True)
        known = list(report.findings)
        report.findings += [each for each in (*size.of_the_file, *found) if each not in known]
    too_large, warnings = verdicts.on_memory(context, first.repaired, first.cost)
    report.findings += too_large
    report.warnings += warnings
    if build:
        report.accuracy = searching.trial_accuracy(job, "original", job.source, None, build)
        _add_build(report, context, job.source, build)
    return _finished(report, context)


def _unless_laid_out(found: list[Finding], winner: Candidate, rules: RuleSet) -> list[Finding]:
    """No layer is known to build in a form that had to be kept, unless a build shows it."""
    undone = (rule for each in winner.plan.undone for _, rule in each.rewrites)
    if winner.context.toolkits or all(rules[rule].stage != "layout" for rule in undone):
        return found
    return [replace(e, severity="error") if e.id == "layer.form" else e for e in found]


def _add_rewriting(report: Report, winner: Candidate) -> None:
    own, options = winner.rewritten, winner.context.job.options
    found = verdicts.advised(own.findings, own.graph, own.driver, may_cut=not options.deploy)
    report.findings = _unless_laid_out(
        [*found, *winner.merged.findings], winner, own.driver.all_rules
    )
    report.rewrites, report.cost_after = own.driver.log, own.cost
    report.split_outputs, report.approximations = [*own.splits], [*own.approximations]
    if options.split_outputs and not options.deploy and not own.unlike:
        report.notes.append("No output joins parts of very different range.")
    if report.precision == "int8":
        advice = still_open("--deploy, or --split-outputs", options)
        joined = (each for each in own.unlike if each.output in own.graph.output_names)
        report.warnings[:0] = [joined_warning(each, advice) for each in joined]
    report.warnings += own.driver.trips + float16.constant_warnings(own.graph, own.target)


def _add_verification(report: Report, winner: Candidate) -> None:
    plan, verdict, options = winner.plan, winner.verdict, winner.context.job.options
    report.verification = verdict.verification
    report.approximation_error, report.approximation_bound = winner.approximation_error or (
        None,
        None,
    )
    report.undone = [Undone(rule, node, e.reason) for e in plan.undone for node, rule in e.rewrites]
    report.notes += [f"A rewrite was undone, since {e.reason}." for e in plan.undone if e.is_fault]
    if plan.why_no_tuning:
        said = report.warnings if options.tune_int8 else report.notes
        said.append(f"The rewrites for int8 were left out, since {plan.why_no_tuning}.")
    if plan.why_no_extras:
        hint = " Real inputs (--data) may lift this." if options.data is None else ""
        report.notes.append(f"Nothing was folded or fused, since {plan.why_no_extras}.{hint}")
        if options.optimize:
            report.warnings.append(f"--optimize was left out, since {plan.why_no_extras}.{hint}")
    report.warnings += verdicts.waiver_warnings(verdict.verification)
    report.warnings += float16.overflow_warnings(verdict.peaks)


def _timed(cost: Cost | None, build: Build | None) -> Cost | None:
    if not cost or not build or build.outcome != "built":
        return cost
    emmc, sd = load_times_ms(build.file_bytes, len(build.log.layers))
    return replace(cost, load_ms_emmc=emmc, load_ms_sd=sd)


def _add_builds(report: Report, outcome: Outcome) -> None:
    winner, original = outcome.winner, outcome.original
    context, own = winner.context, winner.rewritten
    job, journal = context.job, context.journal
    report.compiled_before = findings.figures(original, context.target) if original else None
    report.cost_before = _timed(report.cost_before, original)
    report.cost_after = _timed(report.cost_after, winner.build)
    report.accuracy = searching.trial_accuracy(job, "original", job.source, None, original)
    report.accuracy += searching.trial_accuracy(job, "legalized", own.main, own.head, winner.build)
    report.repairs = journal.repairs
    stopped = (each for each in journal.stopped.items() if each[0] != Accurate.subject)
    report.notes += [f"The search for {subject} stopped {why}." for subject, why in stopped]
    if winner.runs and (simulation := outcome.judged.simulation):
        report.precision = "fp16" if winner.plan.precision.float16 else report.precision
        report.search = searching.search_record(outcome.judged, simulation)
        report.accuracy += simulation.outputs
        report.findings += searching.noise_findings(outcome.judged, simulation)
        report.warnings += searching.too_few_samples(job.split)
    _add_build(report, context, own.main, winner.build)


def _add_host(report: Report, winner: Candidate, parts: HostParts) -> None:
    own = winner.rewritten
    for role, part in parts.by_role.items():
        graph, cut = part.model.graph, own.parts.head if role == "head" else own.parts.tail
        inputs, outputs = ([value.name for value in each] for each in (graph.input, graph.output))
        operators = len(cut.nodes() if cut else graph.node)
        report.host_parts.append(HostPart(role, inputs, outputs, operators))
    report.notes += parts.notes


def _add_deployment(report: Report, winner: Candidate, deployment: Deployment) -> None:
    library = deployment.library
    for part in (each for each in report.host_parts if each.role in deployment.c_errors):
        part.function, part.c_error = f"{library.name}_{part.role}", deployment.c_errors[part.role]
        own = (e for e in library.host_parts if (e.role == "head") == (part.role == "head"))
        part.memory_bytes = sum(each.memory_bytes for each in own)
    report.host_buffer_bytes = library.buffer_bytes
    report.host_weight_bytes = library.weights.size if library.weights.offsets else 0
    report.host_instructions = host_instructions(
        winner.rewritten.parts, winner.context.job.unpacked
    )
    if not deployment.notices_no_input:
        report.warnings.append(
            "The samples' answers hardly differ, so the self-test would pass on a board that "
            "gets no input. Give samples that show something."
        )
    if report.runtime and (errors := deployment.complaints) is not None:
        report.runtime.ran_selftest, report.runtime.errors = not errors, errors[:4]
        advice = "--rknn writes the file alone, which the library does run"
        for error in errors[-1:]:
            message = f"the self-test fails in the runtime library: {error}"
            report.findings.append(
                Finding("runtime.selftest", "error", "model", "", "", message, advice)
            )


def _add_memory(report: Report, winner: Candidate, build: Build | None) -> None:
    """With a build, its own sizes count."""
    cost = winner.rewritten.cost
    if build and build.outcome == "built":
        cost = replace(
            cost,
            weight_bytes=build.weight_bytes,
            command_bytes=build.command_bytes,
            memory_bytes=build.memory_bytes,
        )
    on_host = report.host_buffer_bytes + sum(part.memory_bytes for part in report.host_parts)
    too_large, warnings = verdicts.on_memory(winner.context, winner.rewritten.graph, cost, on_host)
    report.findings += too_large
    report.warnings += warnings


def _add_data(report: Report, outcome: Outcome) -> None:
    winner, job = outcome.winner, outcome.winner.context.job
    report.data = DataRead(len(job.samples), job.data.passed_over, job.data.sample_rate)
    if job.options.tune_int8 and not outcome.tuning and not job.options.plan:
        report.notes.append(
            "Nothing was tuned, since this build does not quantize the model to int8."
        )
    if winner.rewritten.target.rounds_to_int8 and not job.options.keeps_build:
        try:
            report.int8 = searching.int8_estimate(winner, outcome.tuning)
        except RuntimeFailure as failure:  # as with a custom operator
            report.notes.append(f"The int8 error was not estimated: {failure}")
        report.warnings += searching.int8_warnings(winner, report.int8) if report.int8 else []


def _add_ports(report: Report, winner: Candidate, build: Build | None, is_kept: bool) -> None:
    context, own = winner.context, winner.rewritten
    job, pixels = context.job, pixels_of(context.job, own.main) if is_kept else {}
    is_zero_copy = bool(is_kept and job.options.deploy and winner.program.is_zero_copy)
    report.ports = ports_of(own.graph, context.target, build, pixels, is_kept, is_zero_copy)
    for name in pixels_of(job, own.head) if is_kept and own.head and not job.options.deploy else ():
        report.notes.append(f'The head takes "{name}" as the original does, after mean and std.')
    if is_kept and job.options.data is None and own.target.calibrates:
        report.warnings.append("The .rknn file was calibrated on noise: do not deploy it.")


def report_on(
    outcome: Outcome, parts: HostParts, deployment: Deployment | None, over_sequence: float | None
) -> tuple[Report, bool]:
    """And whether there is a build to hand over, if only with --best-effort."""
    winner = outcome.winner
    context, own = winner.context, winner.rewritten
    build = winner.build if context.toolkits else None
    report = _begun(context, own.target, own.cost_before, placing_of(own.graph, own.target))
    _add_rewriting(report, winner)
    _add_verification(report, winner)
    _add_host(report, winner, parts)
    if decoder := context.job.decoder:
        caches = [CacheRecord(*cache) for cache in decoder.caches]
        ports = decoder.position, caches, list(decoder.followers), context.job.held
        report.decoder = DecoderRecord(decoder.length, *ports, over_sequence or 0)
    if build:
        _add_builds(report, outcome)
    if deployment:
        _add_deployment(report, winner, deployment)
    _add_memory(report, winner, build)
    if context.job.options.data is not None:
        _add_data(report, outcome)
    is_kept = bool(build and build.file) and all(e.id == "toolkit.accuracy" for e in report.errors)
    _add_ports(report, winner, build, is_kept)
    report.plan = recorded(context.job, context.target, winner.plan)
    return _finished(report, context), is_kept
