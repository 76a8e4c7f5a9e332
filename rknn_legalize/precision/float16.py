"""Warnings about values that a float16 build cannot hold."""

from collections.abc import Mapping

import numpy as np

from rknn_legalize.ir.float16_range import LARGEST, lost_constants
from rknn_legalize.ir.graph import Graph, Node, Tensor
from rknn_legalize.ir.operators import MOVES
from rknn_legalize.targets import Target

VANISHING = float(np.finfo("float16").smallest_subnormal) / 2  # below this it rounds to 0
_MASKING = MOVES | {"Add", "Mul", "Where", "Clip", "Concat", "Cast", "MaxPool"}


def _only_masks(tensor: Tensor) -> bool:
    """Whether it ends only in a Softmax or a clamp, where minus infinity is harmless."""
    pending, seen = [tensor], {tensor}
    while pending:
        for reader in pending.pop().readers:
            if reader.kind == "Softmax" or (reader.kind == "Clip" and reader.input(2)):
                continue
            if reader.kind not in _MASKING and not _copies(reader):
                return False
            pending += [each for each in reader.outputs if each not in seen]
            seen.update(reader.outputs)
    return True


def _copies(node: Node) -> bool:
    return node.kind == "Conv" and node.inputs[1].scalar == 1


def watched(graph: Graph, target: Target) -> list[str]:
    """The tensors whose peaks matter."""
    tensors = (
        (t for node in graph.nodes() for t in node.outputs) if target.precision == "fp16" else ()
    )
    return [
        t.name for t in tensors if t.static and t.size and t.dtype == "f" and not _only_masks(t)
    ]


def overflow_warnings(peaks: Mapping[str, float]) -> list[str]:
    over = [(name, peak) for name, peak in peaks.items() if peak > LARGEST]
    return [
        f'"{name}" reaches {peak:.3g} on the verification data, past float16\'s {LARGEST:.0f}: '
        f"an fp16 build would give infinity or NaN ({len(over)} tensors in all). Scale the input "
        "down, or build in int8."
        for name, peak in over[:1]
    ]


def _matters(node: Node, constant: Tensor) -> bool:
    peak = np.abs(constant.array).max()
    if peak <= LARGEST:  # a tiny one matters where it keeps a value from 0
        return peak < VANISHING and (node.kind not in ("Add", "Sub") or constant.size == 1)
    # As a factor, infinity would meet a mask's zeros.
    return node.kind == "Mul" or not (node.kind == "Clip" or _only_masks(node.y))


def constant_warnings(graph: Graph, target: Target) -> list[str]:
    nodes = graph.nodes() if target.precision == "fp16" else []
    lost = [(node, each) for node in nodes for each in lost_constants(node) if _matters(node, each)]
    if not lost:
        return []
    node, peak = lost[0][0], np.abs(lost[0][1].array).max()
    return [
        f'{node.op} "{node.name}" has a constant of {peak:.3g}, which float16 cannot hold '
        f"({len(lost)} in all). An fp16 build makes it {'infinite' if peak > LARGEST else '0'}."
    ]
