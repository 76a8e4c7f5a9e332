"""Findings: what does not fit, node by node and in the model as a whole."""

from collections.abc import Mapping, Sequence

from rknn_legalize.formats.files import Source
from rknn_legalize.formats.importer import Imported
from rknn_legalize.formats.tidy import opset_of
from rknn_legalize.ir.graph import Graph, Node
from rknn_legalize.legality.nodes import violations
from rknn_legalize.records import Finding
from rknn_legalize.targets import Target, spelling
from rknn_legalize.targets.interface import interface_violations
from rknn_legalize.targets.limits import LIMITS
from rknn_legalize.targets.quantized import quantization_violations
from rknn_legalize.targets.violation import Violation, at_most


def finding(violation: Violation, op: str, name: str, origin: str = "") -> Finding:
    advice = LIMITS[violation.id].advice
    return Finding(
        violation.id, violation.severity, op, name, origin or name, violation.message, advice
    )


def diagnose(
    graph: Graph, target: Target, declined: Mapping[Node, list[str]] | None = None
) -> list[Finding]:
    at_the_ends = (finding(*each) for each in interface_violations(graph, target))
    findings = [each for each in at_the_ends if target.enforces(each.id)]
    for violation, node in quantization_violations(graph, target):
        if target.enforces(violation.id):  # whatever else is wrong follows from this
            return [*findings, finding(violation, node.op, node.name or node.origin, node.origin)]
    for node in graph.nodes():
        for violation in dict.fromkeys(violations(node, target)):
            findings.append(finding(violation, node.op, node.name or node.origin, node.origin))
            findings[-1].declined = (declined or {}).get(node, [])
    return findings


def as_written(
    source: Source, target: Target, symbolic: Sequence[str], imported: Imported
) -> list[Finding]:
    """What the toolkit would refuse in the file itself. Loading it has already repaired these."""
    opset = opset_of(source.model)
    findings = [finding(v, "model", "") for v in at_most(target, "model.opset", "the opset", opset)]
    for name in symbolic:
        findings.append(finding(Violation("model.static", "its shape is symbolic"), "input", name))
    for name in filter(None, imported.decided):
        violation = Violation("model.control_flow", "the toolkit has no control flow")
        findings.append(finding(violation, "control flow", name))
    for node in imported.foreign:
        violation = Violation("op.foreign", "only onnxruntime has this operator")
        findings.append(finding(violation, node.op_type, node.name))
    for node, problem in spelling.misspellings(source.model.graph, opset, source.raw):
        findings.append(finding(Violation("model.spelling", problem), node.op_type, node.name))
    for each in findings:
        each.repairable = True
    return [each for each in findings if target.enforces(each.id)]


def mark_repairable(before: list[Finding], after: list[Finding]) -> None:
    left = {(each.origin, each.severity): each for each in after}
    for each in before:
        remaining = left.get((each.origin, each.severity))
        each.repairable, each.declined = not remaining, remaining.declined if remaining else []
