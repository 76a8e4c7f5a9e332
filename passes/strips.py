"""Runs a stage of a network on strips of rows, so that its large maps never exist whole."""

from dataclasses import replace

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.graph import Node, Tensor, ancestors
from rknn_legalize.ir.integers import ceil_div, even_parts
from rknn_legalize.ir.operators import BINARY, UNARY
from rknn_legalize.ir.window import window_attributes, window_of
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target

Rows = tuple[int, int]
WINDOWS = ("Conv", "MaxPool", "AveragePool")
COUNTS = (2, 4, 8, 16)
MAX_STAGE = 48  # nodes; the strips' overlap grows with each


def is_local(node: Node) -> bool:
    """Whether each row of its result needs only a few rows of its inputs."""
    if not node.static or node.y.rank != 4 or node.y.dtype.kind != "f":
        return False
    if node.kind in WINDOWS:
        constant = all(each.data is not None for each in node.inputs[1:])
        return constant and not node.outputs[1:] and not node.attrs.get("ceil_mode")
    if node.kind in ("Concat", "Split"):
        return node.attrs["axis"] % 4 == 1
    return node.kind in UNARY | BINARY | {"PRelu", "BatchNormalization"}


def _spans_rows(node: Node, tensor: Tensor) -> bool:
    if node.kind in (*WINDOWS, "BatchNormalization", "Split"):
        return tensor is node.x
    return not tensor.absent and tensor.rank > 1 and tensor.shape[-2] > 1


def _stage(last: Node) -> list[Node]:
    """The local nodes that serve only the last one, as far back as their maps are larger."""
    members = {last}
    for node in ancestors(last.outputs)[::-1]:
        readers = [reader for tensor in node.outputs for reader in tensor.readers]
        inside = readers and members.issuperset(readers) and len(members) < MAX_STAGE
        if inside and is_local(node) and node.y.shape[2] > 1 and 4 * node.y.size > last.y.size:
            members.add(node)
    return [node for node in ancestors(last.outputs) if node in members]


def _reach(node: Node, rows: Rows) -> Rows:
    """The rows of the input that these rows need, padding included."""
    if node.kind not in WINDOWS:
        return rows
    axis = window_of(node).axes[0]
    return rows[0] * axis.stride - axis.before, (
        rows[1] - 1
    ) * axis.stride + axis.span - axis.before


def _strip(b: Builder, stage: list[Node], rows: Rows) -> Tensor:
    needs: dict[Node | Tensor, Rows] = {stage[-1]: rows}
    for node in reversed(stage):
        low, high = _reach(node, needs[node])
        for tensor in (each for each in node.inputs if _spans_rows(node, each)):
            key = tensor.producer if tensor.producer in stage else tensor
            assert key
            earlier = needs.get(key, (low, high))
            needs[key] = max(min(low, earlier[0]), 0), min(max(high, earlier[1]), tensor.shape[-2])
    parts: dict[Tensor, tuple[Tensor, int]] = {}  # each with the row that it starts at

    def cut(tensor: Tensor, low: int, high: int) -> Tensor:
        part, first = parts.get(tensor, (tensor, 0))
        return b.slice(part, -2, max(low, 0) - first, min(high, tensor.shape[-2]) - first)

    for node in stage:
        (low, high), attrs = _reach(node, needs[node]), {}
        if node.kind in WINDOWS:
            axis, columns = window_of(node).axes
            require(low < axis.size and high > 0, "a strip would be all padding")
            axis = replace(axis, before=max(-low, 0), after=max(high - axis.size, 0))
            attrs = window_attributes((axis, columns)) | {"auto_pad": "NOTSET"}
        operands = [cut(t, low, high) if _spans_rows(node, t) else t for t in node.inputs]
        results = b.copy(node, *operands, **attrs)
        parts |= {
            old: (new, needs[node][0]) for old, new in zip(node.outputs, results, strict=True)
        }
    return parts[stage[-1].y][0]


@rule(*WINDOWS, *sorted(UNARY | BINARY), "PRelu", "Concat", stage="memory", ways=COUNTS)
def run_in_strips(node: Node, target: Target, b: Builder, count: int) -> Tensor | None:
    """g(f(x)) = Concat of g(f(strip of x with its halo))"""
    if (
        not is_local(node)
        or (height := node.y.shape[2]) < 2 * count
        or len(stage := _stage(node)) < 2
    ):
        return None
    return b.concat(
        [_strip(b, stage, rows) for rows in even_parts(height, ceil_div(height, count))], 2
    )
