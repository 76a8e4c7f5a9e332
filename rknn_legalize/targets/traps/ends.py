"""Layers that stand right at an input or an output of the model."""

from collections.abc import Iterator

import numpy as np

from rknn_legalize.ir.graph import FLOAT, Node, Tensor
from rknn_legalize.ir.operators import ANY, MOVES, RESHAPES
from rknn_legalize.ir.window import WINDOW_OPS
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
    x = node.x.behind("Cast")
    return _is_input(x) and x.rank == 4 and x.shape[1] <= max(chips.PICTURE_CHANNELS)


@avoid(
    "dequantized-and-reshaped",
    " ".join(RESHAPES),
    "the compiler crashes on it, as an output of a quantized input that a layer reads too",
    quantized=True,
)
def _reshapes_a_shared_input(reshape: Node) -> object:
    x, given = reshape.x, reshape.x.behind("DequantizeLinear", "QuantizeLinear")
    return (
        x is not given and _is_input(given) and x.rank < 4 and x.readers[1:] and reshape.y.is_output
    )


@avoid(
    "dequantized-output-read",
    "DequantizeLinear",
    "the toolkit loses it, as an output that a layer reads too",
)
def _is_output_and_read(dequantize: Node) -> object:
    if not dequantize.y.is_output or dequantize.data(0) is not None:
        return False
    source = dequantize.x.behind("QuantizeLinear")
    shares_a_move = source.made_by("Transpose", *RESHAPES) and source.readers[1:]
    return shares_a_move or any(reader.kind != "Output" for reader in dequantize.y.readers)


@avoid(
    "quantized-volume",
    "DequantizeLinear",
    "the toolkit loops on it with more than four axes",
    "tensor.rank",
)
def _quantizes_many_axes(dequantize: Node) -> object:
    y, source = dequantize.y, dequantize.x.behind("QuantizeLinear")
    convolved = any(reader.kind in WINDOW_OPS for reader in y.readers)
    return y.rank > 4 and not convolved and source.made_by("Transpose", "Gather", *RESHAPES)


@avoid("six-axes-joined", "Concat", "the toolkit moves it onto six axes", "optimizer.part")
def _ends_on_six_axes(concat: Node) -> object:
    turned = (reader.y for reader in concat.y.readers if reader.kind == "Transpose")
    views = (each.y for x in (concat.y, *turned) for each in x.readers if each.kind == "Reshape")
    return concat.y.dtype == FLOAT and any(y.rank > 5 and y.is_output for y in views)


@avoid("output-read-by-gru", "GRU", "the toolkit loses its input, which is an output too")
def _reads_an_output(gru: Node) -> object:
    return gru.x.is_output


@avoid(
    "quantized-input-turned",
    "Transpose",
    "the toolkit hangs on it, as the first layer of a quantized input that is not a map",
    "optimizer.input",
    quantized=True,
)
def _turns_a_quantized_input(transpose: Node) -> object:
    x = transpose.x.behind("DequantizeLinear", "QuantizeLinear")
    return x is not transpose.x and _is_input(x) and x.rank != 4 and x.dtype == FLOAT


@avoid(
    "float-input-of-quantized-file",
    ANY,
    "in a quantized file, the toolkit fails on a float input that is shared or is not a map",
    "optimizer.float_input",
    quantized=True,
)
def _reads_a_float_input(node: Node) -> object:
    return any(is_exposed(x, node) for x in node.inputs)


def is_exposed(x: Tensor, reader: Node) -> bool:
    """Whether a quantized file needs a Conv between this input and its reader."""
    if not _is_input(x) or x.dtype != FLOAT or not reader.static:
        return False
    layers = reader.y.readers if reader.kind in RESHAPES else [reader]
    if all(each.kind == "Conv" and each.y.rank == 4 for each in layers):
        return False
    if all(each.kind == "QuantizeLinear" for each in x.readers):
        return x.rank > 4
    return x.rank != 4 or reader.kind in MOVES or len(set(x.readers)) > 1
