"""--confirm: builds with the vendor compiler, and turns what it says into findings."""

from collections.abc import Callable, Sequence

import numpy as np
from onnx import ValueInfoProto

from rknn_legalize.errors import ToolkitError
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.importer import import_graph
from rknn_legalize.formats.protos import assign, given_names, needed_nodes, reads
from rknn_legalize.formats.result import Result
from rknn_legalize.formats.samples import Sample
from rknn_legalize.formats.save import write_scratch
from rknn_legalize.options import Options
from rknn_legalize.records import Accuracy, Compiled, Finding, Report
from rknn_legalize.targets import Target
from rknn_legalize.toolkit.runner import Build, Toolkit
from rknn_legalize.verify.runtime import Runtime, RuntimeFailure

MAX_SAMPLES = 16
_OUTCOMES = {
    "refused": "the toolkit refused the model",
    "crashed": "the compiler crashed",
    "timeout": "the compiler did not finish in time",
    "error": "the toolkit wrote a file, but logged an error",
}
ADVICE = "cut this node off with --outputs or --inputs, or export it in another size"


def confirm(
    report: Report,
    original: Source,
    result: Result | None,
    target: Target,
    options: Options,
    runtime: Runtime,
    samples: list[Sample],
) -> None:
    """Builds the result, or without one the original, and sets the report's verdict from that."""
    samples, subject = samples[:MAX_SAMPLES], result.main if result else original
    simulate = options.data is not None
    with Toolkit(options.toolkit_python, options.confirm_timeout) as toolkit:
        builder = _Builder(toolkit, target, runtime, options.progress)
        fed = (
            [s | builder.run(result.before, s) for s in samples]
            if result and result.before
            else samples
        )
        build = builder.build(subject, fed, "the result" if result else "the model", simulate)
        report.compiled = _figures(build)
        if result:
            before = builder.build(original, samples, "the original, to compare", simulate)
            report.compiled_before = _figures(before)
            report.accuracy += builder.accuracy("original", original, samples, before)
        report.accuracy += builder.accuracy(
            "legalized" if result else "original", subject, fed, build
        )
        found = builder.findings(subject, fed, build)
    # The compiler knows best where a layer lands. The manual's limits still stand.
    kept = [
        each
        for each in report.findings
        if not each.id.startswith("op.") or build.outcome != "built"
    ]
    report.findings = kept + found
    report.fits = not report.errors


def _figures(build: Build) -> Compiled:
    log = build.log
    cpu = sorted({layer.op for layer in log.cpu_layers})
    cycles = sum(layer.cycles for layer in log.layers)
    sizes = log.weight_bytes, log.memory_bytes, build.file_bytes
    return Compiled(build.outcome, log.errors[:4], cpu, len(log.layers), cycles, *sizes)


def channel_errors(want: np.ndarray, got: np.ndarray) -> list[float]:
    """For arrays [sample, ...]: each channel's largest error, relative to its own peak."""
    if want.ndim < 3:
        want, got = want.reshape(1, 1, 1, -1), got.reshape(1, 1, 1, -1)
    others = tuple(axis for axis in range(want.ndim) if axis != 2)
    peaks = np.abs(want).max(axis=others)
    errors = np.abs(want - np.nan_to_num(got)).max(axis=others) / np.where(peaks, peaks, 1)
    return [round(float(error), 5) for error in errors]


class _Builder:
    def __init__(
        self, toolkit: Toolkit, target: Target, runtime: Runtime, progress: Callable[[str], object]
    ) -> None:
        self.toolkit, self.target, self.runtime, self.progress = toolkit, target, runtime, progress

    def build(
        self, source: Source, samples: Sequence[Sample], what: str, simulate: bool = False
    ) -> Build:
        self.progress(f"Building {what} with rknn-toolkit2")
        graph = source.model.graph
        ordered = [{value.name: sample[value.name] for value in graph.input} for sample in samples]
        quantized = any(node.op_type == "DequantizeLinear" for node in graph.node)
        quantize = self.target.precision == "int8" and not quantized
        path = write_scratch(source, self.toolkit.scratch / "model.onnx")
        return self.toolkit.build(
            path, self.target.platform, ordered, quantize, simulate * MAX_SAMPLES
        )

    def run(self, source: Source, sample: Sample) -> Sample:
        path = write_scratch(source, self.runtime.scratch / "confirm.onnx")
        try:
            outputs = self.runtime.call("evaluate", str(path), sample)
        except RuntimeFailure as failure:
            raise ToolkitError(
                f"onnxruntime cannot compute data for the toolkit: {failure}"
            ) from None
        return {
            value.name: got for value, got in zip(source.model.graph.output, outputs, strict=True)
        }

    def accuracy(
        self, label: str, source: Source, samples: Sequence[Sample], build: Build
    ) -> list[Accuracy]:
        exact, rows = [self.run(source, sample) for sample in samples if build.simulated], []
        for index, name in enumerate(exact[0] if exact else ()):
            want = np.stack([outputs[name] for outputs in exact]).astype(float)
            got = np.stack([outputs[index] for outputs in build.simulated]).astype(float)
            got = np.nan_to_num(got).reshape(want.shape)
            norm = np.linalg.norm(want) * np.linalg.norm(got)
            cosine = float(np.vdot(want, got) / norm) if norm else float(np.array_equal(want, got))
            rows.append(Accuracy(label, name, cosine, channel_errors(want, got)))
        return rows

    def findings(self, source: Source, samples: Sequence[Sample], build: Build) -> list[Finding]:
        nodes = {node.name: node.op_type for node in source.model.graph.node}
        if build.outcome != "built":
            name = self.first_failing(source, samples, build)
            message = ": ".join([_OUTCOMES[build.outcome], *build.log.errors[-1:]])
            return [
                Finding(
                    "toolkit.build", "error", nodes.get(name, "model"), name, name, message, ADVICE
                )
            ]
        found, produced = (
            [],
            {t: n.name for n in source.model.graph.node for t in (n.name, *n.output)},
        )
        for layer in build.log.cpu_layers:
            # The toolkit names a layer after a node or a tensor, and adds suffixes.
            prefixes = (layer.name[:end] for end in range(len(layer.name), 0, -1))
            name = next((produced[each] for each in prefixes if each in produced), layer.name)
            has = layer.op in self.target.cpu_layers
            message = f"the compiler put {layer.op} on the CPU" + (
                "" if has else ", which lacks it"
            )
            kind = ("op.cpu", "cpu") if has else ("op.unsupported", "error")
            found.append(Finding(*kind, nodes.get(name, layer.op), name, name, message, ADVICE))
        return found

    def first_failing(self, source: Source, samples: Sequence[Sample], failed: Build) -> str:
        """Bisects for the shortest start of the model that fails. Its last node is to blame."""
        graph = source.model.graph
        tensors = import_graph(source, self.runtime.evaluate).tensors
        nodes = needed_nodes(graph, [*given_names(graph), *source.weights])
        ends = [i + 1 for i, n in enumerate(nodes) if tensors[n.output[0]].data is None]
        low, high = -1, len(ends) - 1
        while high - low > 1:
            middle = (low + high) // 2
            part, kept = source.copy(), nodes[: ends[middle]]
            later = {name for node in nodes[ends[middle] :] for name in reads(node)}
            later |= {value.name for value in graph.output}
            live = [
                t for node in kept for t in node.output if t in later and tensors[t].data is None
            ]
            read = {name for node in kept for name in reads(node)}
            assign(part.model.graph.node, kept)
            assign(part.model.graph.input, [value for value in graph.input if value.name in read])
            assign(
                part.model.graph.output,
                [ValueInfoProto(name=t, type=tensors[t].type_proto()) for t in live],
            )
            what = f"the first {len(kept)} of {len(nodes)} nodes, to find the cause,"
            fails = self.build(part, samples[:1], what).outcome != "built"
            low, high = (low, middle) if fails else (middle, high)
        return nodes[ends[high] - 1].name if ends else ""
