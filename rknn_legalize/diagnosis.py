"""Findings: what does not fit, node by node and in the model as a whole."""

from collections.abc import Iterator, Mapping, Sequence

from rknn_legalize.fit import violations
from rknn_legalize.fit.violation import Violation, at_most
from rknn_legalize.graph import Graph, Node
from rknn_legalize.load.files import Source
from rknn_legalize.load.tidy import opset_of
from rknn_legalize.reports.schema import Finding
from rknn_legalize.targets import Target
from rknn_legalize.targets.limits import LIMITS


def finding(violation: Violation, op: str, name: str, origin: str = "") -> Finding:
    advice = LIMITS[violation.id].advice
    return Finding(
        violation.id, violation.severity, op, name, origin or name, violation.message, advice
    )


def diagnose(
    graph: Graph, target: Target, declined: Mapping[Node, list[str]] | None = None
) -> list[Finding]:
    findings = [each for each in _interface(graph, target) if target.enforces(each.id)]
    for node in graph.nodes():
        for violation in dict.fromkeys(violations(node, target)):
            findings.append(finding(violation, node.op, node.name or node.origin, node.origin))
            findings[-1].declined = (declined or {}).get(node, [])
    return findings


def _interface(graph: Graph, target: Target) -> Iterator[Finding]:
    for tensor in graph.inputs:
        if not tensor.readers:
            yield finding(Violation("model.unused_input", "nothing reads it"), "input", tensor.name)
        if tensor.rank == 4 and tensor.shape[1] in (1, 3, 4):  # the toolkit adds a first layer
            batch, *_, width = tensor.shape
            for violation in (
                *at_most(target, "model.input_width", "width", width),
                *at_most(target, "model.input_batch", "batch", batch),
            ):
                yield finding(violation, "input", tensor.name)
    outputs = graph.outputs
    for index, (name, tensor) in enumerate(zip(graph.output_names, outputs, strict=True)):
        if tensor.rank == 3 and (last := tensor.made_by("Reshape")) and last.x.rank == 4:
            for violation in at_most(target, "model.output_length", "length", last.x.shape[2]):
                yield finding(violation, "output", name)
        if tensor.data is None and tensor in outputs[:index]:
            yield finding(
                Violation("model.repeated_output", "it repeats an output"), "output", name
            )


def as_written(
    source: Source, target: Target, symbolic: Sequence[str], decided: Sequence[str]
) -> list[Finding]:
    """What the toolkit would refuse in the file itself. Loading it has already repaired these."""
    opset = opset_of(source.model)
    findings = [finding(v, "model", "") for v in at_most(target, "model.opset", "the opset", opset)]
    for name in symbolic:
        findings.append(finding(Violation("model.static", "its shape is symbolic"), "input", name))
    for name in filter(None, decided):
        violation = Violation("model.control_flow", "the toolkit has no control flow")
        findings.append(finding(violation, "control flow", name))
    nodes = source.model.graph.node
    padded = {name for n in nodes if n.op_type in ("Conv", "AveragePool") for name in n.input[:1]}
    for node in nodes:
        attributes, problem = {attribute.name: attribute for attribute in node.attribute}, ""
        if node.op_type == "LayerNormalization" and "epsilon" not in attributes:
            problem = "it leaves out epsilon"
        elif node.op_type in ("LSTM", "GRU") and "layout" in attributes:
            problem = "the toolkit does not know its layout attribute"
        elif node.op_type == "Dropout" and opset < 10:
            problem = f"the toolkit has no Dropout at opset {opset}"
        elif node.op_type == "Pad" and node.output[0] in padded and node.input[1:]:
            constant = "mode" not in attributes or attributes["mode"].s == b"constant"
            if constant and node.input[1] in source.raw:
                problem = "its amounts are raw bytes, which the toolkit fails to merge"
        if problem:
            findings.append(finding(Violation("model.spelling", problem), node.op_type, node.name))
    for each in findings:
        each.repairable = True
    return [each for each in findings if target.enforces(each.id)]


def mark_repairable(before: list[Finding], after: list[Finding]) -> None:
    left = {(each.origin, each.severity): each for each in after}
    for each in before:
        remaining = left.get((each.origin, each.severity))
        each.repairable, each.declined = not remaining, remaining.declined if remaining else []
