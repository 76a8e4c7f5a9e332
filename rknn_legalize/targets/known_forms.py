"""The forms in which layers are known to build beside any other: on maps [N, C, H, W].

The toolkit brings every other spelling to these by rules of its own, and that is where it fails.
"""

from rknn_legalize.ir.graph import FLOAT, Node
from rknn_legalize.ir.operators import (
    ACTIVATIONS,
    ELEMENTWISE,
    REDUCTIONS,
    RESHAPES,
    permutation_of,
    reduced_axes,
)
from rknn_legalize.targets import Target, chips, forms, layout_traps
from rknn_legalize.targets.transposes import BATCH_TO_ROWS, transpose_fits
from rknn_legalize.targets.violation import Violation

MANY_AXES = Violation("tensor.rank", "the toolkit fails on it with more than four axes")
UNKNOWN_FORM = Violation("layer.form", "it is not written in a form that is known to build")
FORM_VIOLATIONS = (MANY_AXES, UNKNOWN_FORM)
_ALONG_CHANNELS = ("Softmax", "LogSoftmax", "L2Norm", "LpNormalization")
_ON_MAPS = frozenset(
    "MatMul Gemm CumSum LayerNormalization RMSNorm Transpose Slice Gather Split Concat Pad".split()
).union(ELEMENTWISE, REDUCTIONS, _ALONG_CHANNELS)


def is_shuffle(node: Node) -> bool:
    """Of channels or of pixels, between maps. The toolkit has a layer for each."""
    parted = node.x.made_by("Reshape") if node.kind == "Transpose" else None
    if not parted or parted.x.rank != 4:
        return False
    rejoined = {each.y.shape if each.kind == "Reshape" else () for each in node.y.readers}
    shape, (batch, _, height, width) = node.x.shape, parted.x.shape
    if shape[0] != batch or shape[-2:] != (height, width):
        return False
    match permutation_of(node):
        case [0, 2, 1, 3, 4]:
            return rejoined == {parted.x.shape}
        case [0, 1, 4, 2, 5, 3] if shape[2] == shape[3]:
            return rejoined == {(batch, shape[1], height * shape[2], width * shape[3])}
    return False


def _is_simple(node: Node) -> bool:
    """Activations, residual sums and gates build with fewer axes too."""
    if node.y.rank > 4 or node.kind not in (*ACTIVATIONS - {"PRelu"}, "Add", "Mul"):
        return False
    if node.kind in ACTIVATIONS:
        return True
    one, other = node.inputs
    if one.data is None and other.data is None:
        return one is not other and one.shape == other.shape
    return not one.rank or not other.rank


def _is_of_a_classifier(node: Node) -> bool:
    """The layers of one vector, with which most networks end."""
    if node.y.shape[:-1] != (1,) or node.x.shape[:-1] != (1,) or node.x.data is not None:
        return False
    if node.kind in ("Add", "Mul"):
        return node.data(1) is not None and node.inputs[1].size == node.x.size
    has_weights = all(each.data is not None or each.absent for each in node.inputs[1:])
    return has_weights and node.kind in ("Gemm", "MatMul", "Softmax", "BatchNormalization")


def _adds_blocks_of_channels(pad: Node) -> bool:
    is_reshaped = any(reader.kind in RESHAPES for reader in pad.y.readers)
    is_aligned = not pad.x.shape[1] % chips.CHANNEL_BLOCK
    return pad.x.shape[0] == pad.y.shape[0] and is_aligned and not is_reshaped


def has_softmax_along_width(target: Target) -> bool:
    return target.placement(forms.SOFTMAX) == "npu"


def takes_norms(shape: tuple[int, ...], target: Target) -> bool:
    """A norm's sums are Convs."""
    may_be_turned = shape[0] > 1 == shape[2] and layout_traps.ROWS_TURNED.is_avoided(target)
    return not may_be_turned or transpose_fits(shape, BATCH_TO_ROWS, target)


def _is_known(node: Node, target: Target) -> bool:
    if node.kind not in _ON_MAPS or _is_simple(node) or _is_of_a_classifier(node):
        return True
    if is_shuffle(node) or (node.kind == "Gather" and node.data(1) is None):
        return True
    if node.kind == "LayerNormalization" and node.attrs["axis"] not in (-1, node.x.rank - 1):
        return node.x.rank <= 4
    computed = [x for x in (*node.inputs, *node.outputs) if x.data is None and not x.absent]
    if any(x.rank != 4 for x in computed):
        return False
    match node.kind:
        case "MatMul":
            return all(x.rank == 4 and x.shape[:2] == (node.y.shape[0], 1) for x in node.inputs)
        case "Pad":
            return node.x.shape[:2] == node.y.shape[:2] or _adds_blocks_of_channels(node)
        case "LayerNormalization" | "RMSNorm":
            return not forms.decomposes_norms(target)
        case "CumSum":
            return node.inputs[1].scalar == 1
        case "GlobalMaxPool" | "BatchNormalization":
            return node.x.shape[0] == 1
        case "Softmax" if node.attrs["axis"] in (3, -1):
            return has_softmax_along_width(target)
        case "L2Norm" | "LpNormalization" if not takes_norms(node.x.shape, target):
            return False
        case kind if kind in _ALONG_CHANNELS:
            return bool(node.attrs["axis"] == 1)
        case kind if kind in REDUCTIONS:
            return reduced_axes(node) in ([1], [2], [3], [2, 3])
    return node.kind != "Neg"


def form_violations(node: Node, target: Target) -> list[Violation]:
    if node.domain or not node.static or node.y.dtype != FLOAT or _is_known(node, target):
        return []
    computes = node.kind in (*ELEMENTWISE, "MatMul", "Softmax", "LayerNormalization", "Pad")
    found = MANY_AXES if computes and node.y.rank > 4 else UNKNOWN_FORM
    return [found] if target.enforces(found.id) else []
