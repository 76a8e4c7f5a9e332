"""What a build says, as the report's records."""

import re
from collections import Counter

from rknn_legalize.formats.files import Source
from rknn_legalize.records import Compiled, Finding, RuntimeTrial
from rknn_legalize.targets import Target
from rknn_legalize.toolkit.log import Layer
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


def figures(build: Build, target: Target) -> Compiled:
    log = build.log
    return Compiled(
        outcome=build.outcome,
        errors=log.errors[:4],
        cpu_layers=sorted({layer.op for layer in log.cpu_layers}),
        layers=len(log.layers),
        cycles=build.cycles,
        weight_bytes=build.weight_bytes,
        memory_bytes=log.memory_bytes,
        file_bytes=build.file_bytes,
        command_bytes=build.command_bytes,
        cpu_layer_counts=dict(Counter(layer.op for layer in log.layers if layer.device != "NPU")),
        cpu_instructions=build.cpu_instructions(target),
        objections=build.objections(target)[:4],
    )


def runtime_trial(build: Build) -> RuntimeTrial | None:
    if not (transcript := build.transcript):
        return None
    return RuntimeTrial(transcript.version, transcript.errors[:4], transcript.pool_bytes)


def failure_of(build: Build, target: Target) -> str:
    if build.outcome == "built":
        objections = build.objections(target)
        if build.transcript:
            return f"the runtime library rejects the file: {objections[0]}"
        return f"the runtime has {' and '.join(objections)}"
    return ": ".join([_OUTCOMES[build.outcome], *build.log.errors[-1:]])


def symptoms(build: Build, target: Target) -> set[str]:
    """What two builds share if they fail alike: their errors without names and numbers."""
    if build.outcome == "built":
        complaints = build.objections(target)
        if build.transcript:  # its later lines only say that the call failed
            return {_PARTICULARS.sub("", line) for line in complaints[:1]}
        return set(complaints)
    if build.outcome == "timeout" or not build.log.errors:
        return {build.outcome}
    return {_PARTICULARS.sub("", line)[:_OPENING] for line in build.log.errors}


def cpu_findings(source: Source, build: Build, target: Target) -> list[Finding]:
    nodes = {name: node for node in source.model.graph.node for name in (node.name, *node.output)}
    refused = build.refused_layers(target)
    running = [layer for layer in build.log.cpu_layers if all(layer != each for each, _ in refused)]

    def finding(layer: Layer, id_: str, severity: str, remark: str) -> Finding:
        # The toolkit names a layer after a node or a tensor, and adds suffixes.
        prefixes = (layer.name[:end] for end in range(len(layer.name), 0, -1))
        node = next((nodes[each] for each in prefixes if each in nodes), None)
        op, name = (node.op_type, node.name) if node else (layer.op, layer.name)
        message = f"the compiler put {layer.op} on the CPU{remark}"
        return Finding(id_, severity, op, name, name, message, ADVICE)

    errors = [
        finding(layer, "op.unsupported", "error", f", which lacks it {form}".rstrip())
        for layer, form in refused
    ]
    return errors + [finding(layer, "op.cpu", "cpu", "") for layer in running]
