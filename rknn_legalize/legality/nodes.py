"""Whether a node fits a target."""

from itertools import chain

from rknn_legalize.ir.graph import Node
from rknn_legalize.ir.operators import MICROSOFT
from rknn_legalize.legality.sizes import size_violations
from rknn_legalize.legality.windows import window_violations
from rknn_legalize.targets import Target
from rknn_legalize.targets.forms import placement_violations
from rknn_legalize.targets.known_forms import form_violations
from rknn_legalize.targets.traps import trap_violations
from rknn_legalize.targets.violation import Violation

CONTROL_FLOW = ("If", "Loop", "Scan")


def violations(node: Node, target: Target) -> list[Violation]:
    """Every limit that the node breaks, the one to repair first at the front."""
    if node.kind in CONTROL_FLOW:
        found = [Violation("model.control_flow", "the toolkit has no control flow")]
    elif node.domain.startswith(MICROSOFT):
        found = [Violation("op.foreign", "only onnxruntime has this operator")]
    elif node.domain and not target.takes_custom_operators:
        found = [Violation("op.unsupported", f"{target.platform} takes no custom operators")]
    elif node.domain:
        found = [Violation("op.unknown", f"an operator of the domain {node.domain} is not checked")]
    elif not all(tensor.static or tensor.absent for tensor in node.inputs):
        found = [Violation("op.unknown", "it is not checked, since an input's shape is unknown")]
    elif not node.static:
        found = [Violation("model.static", "the shape of its result depends on the data")]
    elif any(tensor.readers and not tensor.size for tensor in node.outputs):
        found = [Violation("model.empty", "its result has no elements")]
    else:
        checks = (trap_violations, window_violations, placement_violations, size_violations)
        found = list(chain.from_iterable(check(node, target) for check in checks))
        found += form_violations(node, target)
    return [each for each in found if target.enforces(each.id)]
