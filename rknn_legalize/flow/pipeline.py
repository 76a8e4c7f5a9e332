"""One run: load, normalize, legalize, check, verify."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import onnx

from rknn_legalize.errors import LegalizeError, ModelError, UsageError, VerificationError, unknown
from rknn_legalize.formats import interface
from rknn_legalize.formats.export import export, name_everything
from rknn_legalize.formats.files import Source, read
from rknn_legalize.formats.importer import Imported, import_graph
from rknn_legalize.formats.result import Result
from rknn_legalize.formats.samples import Sample, given_samples, random_sample
from rknn_legalize.formats.save import write_scratch
from rknn_legalize.formats.tidy import opset_of, tidy
from rknn_legalize.ir.builder import Declined
from rknn_legalize.ir.graph import OPSET, Graph, Tensor
from rknn_legalize.legality.cost import estimate
from rknn_legalize.legality.diagnosis import as_written, diagnose, mark_repairable
from rknn_legalize.legality.fusion import fused_groups
from rknn_legalize.options import Options
from rknn_legalize.partition import host
from rknn_legalize.partition import outputs as ranges
from rknn_legalize.passes import RULES
from rknn_legalize.records import HostPart, Report
from rknn_legalize.rewrite.driver import Driver
from rknn_legalize.targets import Target
from rknn_legalize.targets.forms import placement_of
from rknn_legalize.targets.limits import LIMITS
from rknn_legalize.toolkit.confirm import confirm
from rknn_legalize.verify.reference import reference_of
from rknn_legalize.verify.runtime import Runtime, RuntimeFailure
from rknn_legalize.verify.verifier import Verifier


def target_for(platform: str, options: Options) -> Target:
    target, known = Target.of(platform, options.precision), {*LIMITS, *RULES}
    ignore, enforce = (
        {id_.strip().lower() for id_ in ids} for ids in (options.ignore, options.enforce)
    )
    for id_ in sorted((ignore | enforce) - known):
        raise unknown("limit or rule", id_, known)
    if both := sorted(ignore & enforce):
        raise UsageError(f'"{both[0]}" is both ignored and enforced')
    if not 0 <= options.tolerance < 1 or options.seed < 0 or options.confirm_timeout < 1:
        raise UsageError(
            "the tolerance must be from 0 to 1, the seed 0 or more, the timeout positive"
        )
    return replace(target, off=target.off - enforce | ignore)


class Pipeline:
    """A loaded model, which can be checked or legalized for any number of targets."""

    def __init__(self, model: onnx.ModelProto | str | Path, options: Options, runtime: Runtime):
        self.options, self.runtime, self.notes = options, runtime, list[str]()
        options.progress("Reading the model")
        self.source = read(model)
        with self.guarded():
            tidy(self.source, self.notes)
            self.symbolic = interface.apply_options(
                self.source, options, runtime.evaluate, self.notes
            )
        if (opset := opset_of(self.source.model)) != OPSET:
            self.notes.append(f"Opset {opset} was converted to {OPSET}.")

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Rules assume a valid model. If one trips, onnxruntime says whose fault that is."""
        try:
            yield
        except Declined as error:
            raise ModelError(f"the model is too large: {error}") from None
        except UnicodeDecodeError:
            raise ModelError("the model has text that is not UTF-8: the file is damaged") from None
        except MemoryError:
            raise ModelError("out of memory: the model's tensors are too large here") from None
        except (LegalizeError, OSError):
            raise
        except Exception as error:
            try:
                path = write_scratch(self.source, self.runtime.scratch / "suspect.onnx")
                inputs = {v.name: Tensor.of_type(v.type) for v in self.source.model.graph.input}
                static = {name: tensor for name, tensor in inputs.items() if tensor.static}
                self.runtime.call("try_out", str(path), random_sample(static, 0))
            except RuntimeFailure as failure:
                raise ModelError(f"the model is not valid: {failure}") from error
            raise VerificationError(
                f"cannot process this model ({type(error).__name__}: {error}); "
                "if it runs in onnxruntime, this is a fault of rknn-legalize"
            ) from error

    def start(self, target: Target, optimize: bool) -> tuple[Imported, Driver, Report]:
        imported = import_graph(self.source, self.runtime.evaluate)
        driver = Driver(RULES, target, self.runtime.evaluate, optimize)
        driver.recognize(imported.graph)
        report = Report(target.platform, target.precision, notes=list(self.notes))
        report.cost_before = estimate(imported.graph, target)
        return imported, driver, report

    def check(self, target: Target) -> Report:
        self.options.progress(f"Checking for {target.platform}")
        with self.guarded():
            imported, driver, report = self.start(target, False)
            graph = imported.graph
            found = diagnose(graph, target)
            _describe(report, graph, target)
            driver.run(graph)
            left = diagnose(graph, target, driver.declined)
            mark_repairable(found, left)
            host.suggest(found, graph, target)
            report.findings = (
                as_written(self.source, target, self.symbolic, imported.decided) + found
            )
            report.fits = not report.errors
        if self.options.confirm:
            confirm(
                report, self.source, None, target, self.options, self.runtime, self.samples(graph)
            )
        return report

    def samples(self, graph: Graph) -> list[Sample]:
        inputs, options = {tensor.name: tensor for tensor in graph.inputs}, self.options
        if options.data is not None:
            return given_samples(options.data, inputs, list(options.fixed_inputs))
        return [random_sample(inputs, options.seed, negative) for negative in (False, True)]

    def legalize(self, target: Target) -> Result:
        result, verifier = self.attempt(target, self.options.optimize)
        samples = verifier.samples
        optional = {rule.id for rule in RULES.values() if rule.optional}
        folded = any(each.rule in optional for each in result.report.rewrites)
        if folded and (sensitive := verifier.sensitive_output(self.options.seed)):
            result, _ = self.attempt(replace(target, off=target.off | optional), False)
            result.report.notes.append(
                f'Nothing was folded or fused: on some random inputs "{sensitive}" is so near 0 '
                "that mere rounding exceeds the tolerance. Real inputs (--data) lift this."
            )
        if self.options.confirm:
            confirm(result.report, self.source, result, target, self.options, self.runtime, samples)
        return result

    def attempt(self, target: Target, optimize: bool) -> tuple[Result, Verifier]:
        self.options.progress("Rewriting")
        with self.guarded():
            imported, driver, report = self.start(target, optimize)
            graph, samples = imported.graph, self.samples(imported.graph)
            reference = reference_of(self.source, imported.windows, report.notes)
            verifier = Verifier(
                self.runtime, reference, imported.tensors, samples, self.options.data is not None,
                self.options.tolerance,
            )  # fmt: skip
            self.handle_joined_outputs(report, graph, verifier)
            driver.run(graph)
            parts = self.cut_for_host(graph, driver, target)
            name_everything(parts.main)
            report.findings = diagnose(parts.main, target, driver.declined)
            host.suggest(report.findings, parts.main, target)
            report.fits, report.rewrites = not report.errors, driver.log
            report.cost_after = estimate(parts.main, target)
            _describe(report, parts.main, target)
            result = self.exported(parts, report)
            self.options.progress("Verifying in onnxruntime")
            rewritten = dict.fromkeys(imported.converted, "opset conversion") | {
                t: d.taken.rule for d in driver.decisions for t in d.tensors
            }
            nodes = parts.main.nodes() if target.precision == "fp16" else []
            watched = [
                t.name for n in nodes for t in n.outputs if t.static and t.size and t.dtype == "f"
            ]
            report.verification = verifier.run(result.chain(), rewritten, watched)
            report.warnings += ranges.overflow_warning(verifier.peaks)
            return result, verifier

    def handle_joined_outputs(self, report: Report, graph: Graph, verifier: Verifier) -> None:
        joined = ranges.joined_outputs(graph)
        peaks = verifier.peaks_of_original([part.name for each in joined for part in each.parts])
        unlike = [(each, span) for each in joined if (span := ranges.unlike_range(each, peaks))]
        if self.options.split_outputs:
            chosen = [each for each, _ in unlike]
            report.split_outputs = ranges.split_outputs(graph, chosen, self.runtime.evaluate)
            report.notes += [] if chosen else ["No output joins parts of very different range."]
        elif report.precision == "int8":
            report.warnings += [ranges.joined_warning(each, *span) for each, span in unlike]

    def cut_for_host(self, graph: Graph, driver: Driver, target: Target) -> host.Parts:
        head, tail = self.options.host_head, self.options.host_tail
        if not (head or tail) or not (chosen := host.plan(graph, target, head, tail)):
            return host.Parts(None, graph, None)
        name_everything(graph)
        parts = host.cut(graph, *chosen, self.runtime.evaluate)
        driver.run(parts.main)  # its inputs are new, and so is its first layer
        return parts

    def exported(self, parts: host.Parts, report: Report) -> Result:
        sources: dict[str, Source | None] = {}
        for role, part in (("head", parts.head), ("tail", parts.tail)):
            sources[role] = export(part, self.source) if part else None
            if part:
                inputs = [tensor.name for tensor in part.inputs]
                report.host_parts.append(
                    HostPart(role, inputs, part.output_names, len(part.nodes()))
                )
            elif getattr(self.options, f"host_{role}"):
                report.notes.append(f"No {role} was cut off for the host, so none is written.")
        return Result(report, export(parts.main, self.source), sources["head"], sources["tail"])


def _describe(report: Report, graph: Graph, target: Target) -> None:
    names = {"none": "unsupported"}
    places = ((node, placement_of(node, target)) for node in graph.nodes())
    report.placement = {node.name or node.origin: names.get(at, at) for node, at in places}
    report.fused = fused_groups(graph, target)
