"""Unrolls a Loop or a Scan of fixed length. Each raises Declined where it cannot."""

import numpy as np

from rknn_legalize.errors import ModelError
from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.graph import Graph, Node, Tensor

MAX_ITERATIONS = 256
MAX_VERIFIED_ITERATIONS = 100_000  # onnxruntime has to run a Loop that is not unrolled


def _stacked(b: Builder, steps: list[Tensor], axis: int) -> Tensor:
    require(
        steps and all(t.static and t.shape == steps[0].shape for t in steps),
        "its steps differ in shape",
    )
    return b.concat([b.Unsqueeze(step, [axis]) for step in steps], axis)


def unroll_loop(node: Node, b: Builder) -> list[Tensor]:
    """A Loop whose length does not depend on the data is its body, that many times."""
    body: Graph = node.attrs["body"]
    state = list(node.inputs[2 : len(node.inputs) - node.captured])
    count = given.scalar if (given := node.input(0)) else np.inf
    going, rows = node.input(1) or Tensor.constant(np.array(True)), list[list[Tensor]]()
    require(count is not None, "its length is not constant")
    if not node.input(1) and (count or 0) > MAX_VERIFIED_ITERATIONS:
        raise ModelError(
            f'Loop "{node.origin}" runs more than {MAX_VERIFIED_ITERATIONS} times, the limit'
        )
    while len(rows) < (count or 0):
        if node.input(1):
            require(going.scalar is not None, "its end depends on the data")
            if not going.scalar:
                break
        require(len(rows) < MAX_ITERATIONS, f"it has more than {MAX_ITERATIONS} iterations")
        going, *results = b.inline(
            body, [Tensor.constant(np.array(len(rows))), going, *state], node
        )
        state = results[: len(state)]
        rows.append(results[len(state) :])
    scans = range(len(node.outputs) - len(state))
    return state + [_stacked(b, [row[index] for row in rows], 0) for index in scans]


def unroll_scan(node: Node, b: Builder) -> list[Tensor]:
    """A Scan is its body, once for each slice."""
    attrs, own = node.attrs, node.inputs[: len(node.inputs) - node.captured]
    state, scanned = own[: -attrs["num_scan_inputs"]], own[-attrs["num_scan_inputs"] :]
    require(all(tensor.static for tensor in own), "a shape is unknown")

    def listed(name: str, index: int) -> int:
        return attrs[name][index] if name in attrs else 0

    length, rows = scanned[0].shape[listed("scan_input_axes", 0)], []
    require(length <= MAX_ITERATIONS, f"it has more than {MAX_ITERATIONS} iterations")
    for step in range(length):
        slices = []
        for index, tensor in enumerate(scanned):
            axis = listed("scan_input_axes", index)
            at = length - 1 - step if listed("scan_input_directions", index) else step
            slices.append(b.Squeeze(b.slice(tensor, axis, at, at + 1), [axis]))
        results = b.inline(attrs["body"], [*state, *slices], node)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    for index in range(len(node.outputs) - len(state)):
        steps = [row[index] for row in rows][
            :: -1 if listed("scan_output_directions", index) else 1
        ]
        state = [*state, _stacked(b, steps, listed("scan_output_axes", index))]
    return state


UNROLLERS = {"Loop": unroll_loop, "Scan": unroll_scan}
