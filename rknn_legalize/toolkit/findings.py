"""What a build says, as the report's records."""

import re

import numpy as np

from rknn_legalize.formats.files import Source
from rknn_legalize.records import Accuracy, Compiled, Finding
from rknn_legalize.targets import Target
from rknn_legalize.toolkit.runner import Build

_OUTCOMES = {
    "refused": "the toolkit refused the model",
    "crashed": "the compiler crashed",
    "timeout": "the compiler did not finish in time",
    "error": "the toolkit wrote a file, but logged an error",
}
_PARTICULARS = re.compile(r"'.*|\(.*|name: .*|0x\w+|\d+")
_OPENING = 60  # characters, which say the kind of error; names tend to follow
ADVICE = (
    "cut this node off with --outputs or --inputs, or export it in another size; "
    "--failing-region FILE writes a small model for a bug report"
)


def figures(build: Build) -> Compiled:
    log = build.log
    cpu = sorted({layer.op for layer in log.cpu_layers})
    cycles = sum(layer.cycles for layer in log.layers)
    sizes = log.weight_bytes, log.memory_bytes, build.file_bytes
    return Compiled(build.outcome, log.errors[:4], cpu, len(log.layers), cycles, *sizes)


def failure_of(build: Build, target: Target) -> str:
    if build.outcome == "built":
        return f"the compiler put {', '.join(build.lacking(target))} on the CPU, which lacks it"
    return ": ".join([_OUTCOMES[build.outcome], *build.log.errors[-1:]])


def symptoms(build: Build, target: Target) -> set[str]:
    """What two builds share if they fail alike: their errors without names and numbers."""
    if build.outcome == "built":
        return set(build.lacking(target))
    if build.outcome == "timeout" or not build.log.errors:
        return {build.outcome}
    return {_PARTICULARS.sub("", line)[:_OPENING] for line in build.log.errors}


def cpu_findings(source: Source, build: Build, target: Target) -> list[Finding]:
    nodes = {name: node for node in source.model.graph.node for name in (node.name, *node.output)}
    found = []
    for layer in build.log.cpu_layers:
        # The toolkit names a layer after a node or a tensor, and adds suffixes.
        prefixes = (layer.name[:end] for end in range(len(layer.name), 0, -1))
        node = next((nodes[each] for each in prefixes if each in nodes), None)
        op, name = (node.op_type, node.name) if node else (layer.op, layer.name)
        message = f"the compiler put {layer.op} on the CPU"
        if layer.op in target.cpu_layers:
            found.append(Finding("op.cpu", "cpu", op, name, name, message, ADVICE))
        else:
            found.append(
                Finding(
                    "op.unsupported", "error", op, name, name, f"{message}, which lacks it", ADVICE
                )
            )
    return found


def channel_errors(want: np.ndarray, got: np.ndarray) -> list[float]:
    """For arrays [sample, ...]: each channel's largest error, relative to its own peak."""
    if want.ndim < 3:
        want, got = want.reshape(1, 1, 1, -1), got.reshape(1, 1, 1, -1)
    others = tuple(axis for axis in range(want.ndim) if axis != 2)
    peaks = np.abs(want).max(axis=others)
    errors = np.abs(want - got).max(axis=others) / np.where(peaks, peaks, 1)
    return [round(float(error), 5) for error in errors]


def accuracy(label: str, exact: list[dict[str, np.ndarray]], build: Build) -> list[Accuracy]:
    rows = []
    for index, name in enumerate(exact[0] if exact else ()):
        want = np.stack([outputs[name] for outputs in exact]).astype(float)
        got = np.stack([outputs[index] for outputs in build.simulated]).astype(float)
        got = np.nan_to_num(got).reshape(want.shape)
        norm = np.linalg.norm(want) * np.linalg.norm(got)
        cosine = float(np.vdot(want, got) / norm) if norm else float(np.array_equal(want, got))
        agreeing = np.atleast_1d(want.argmax(-1) == got.argmax(-1)) if want.ndim > 1 else [True]
        rows.append(
            Accuracy(label, name, cosine, channel_errors(want, got), float(np.mean(agreeing)))
        )
    return rows
