"""Layers that stand right at an input or an output of the model."""

from collections.abc import Iterator

import numpy as np

from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.operators import ACTIVATIONS, RESHAPES
from rknn_legalize.targets import chips
from rknn_legalize.targets.traps.register import avoid
from rknn_legalize.targets.violation import Violation


def input_violations(node: Node) -> Iterator[Violation]:
    for tensor in node.inputs:
        if _is_input(tensor) and _unreadable(tensor, node):
            message = f'the compiler cannot take the {tensor.dtype} input "{tensor.name}"'
            yield Violation("model.input_type", message)


def _is_input(tensor: Tensor) -> bool:
    return tensor.static and tensor.data is None and not tensor.producer


def _unreadable(given: Tensor, reader: Node) -> bool:
    if given.dtype == np.int32:
        return reader.kind == "Cast" and reader.y.dtype.kind == "f"
    return given.dtype.kind in "iu" and given.dtype != np.int64


@avoid(
    "few-channels-first",
    "ConvTranspose DepthToSpace Softmax",
    "it cannot be the first layer on four channels or fewer",
    "optimizer.input",
)
def _reads_a_narrow_input(node: Node) -> object:
    x = cast.x if (cast := node.x.made_by("Cast")) else node.x
    return _is_input(x) and x.rank == 4 and x.shape[1] <= max(chips.PICTURE_CHANNELS)


@avoid("doubled-input", "Add", "the toolkit hangs on an input plus itself", "optimizer.input")
def _doubles_an_input(add: Node) -> object:
    x = add.x
    while move := x.made_by("Cast", *RESHAPES):
        x = move.x
    return add.x is add.inputs[1] and _is_input(x) and x.rank != 4 and x.dtype.kind == "f"


@avoid(
    "dequantized-output-read",
    "DequantizeLinear",
    "the toolkit loses it, as an output that a layer reads too",
)
def _is_output_and_read(dequantize: Node) -> object:
    readers = {reader.kind == "Output" for reader in dequantize.y.readers}
    return readers == {True, False} and dequantize.data(0) is None


@avoid(
    "float-input-of-quantized-file",
    " ".join([*sorted(ACTIVATIONS), "Abs LSTM GRU"]),
    "in a quantized file it cannot read an input that is not a map",
    "optimizer.input",
    quantized=True,
)
def _reads_a_flat_input(node: Node) -> object:
    x = turn.x if (turn := node.x.made_by("Transpose")) else node.x
    return _is_input(x) and x.rank != 4
