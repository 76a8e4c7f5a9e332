"""Valid ONNX on which the toolkit fails, whatever the sizes."""

from collections.abc import Iterator

import numpy as np

from rknn_legalize.fit.violation import Violation
from rknn_legalize.graph import Node
from rknn_legalize.targets import Target

_READABLE_INTEGERS = (np.dtype("int32"), np.dtype("int64"))


def hazard_violations(node: Node, target: Target) -> Iterator[Violation]:
    for tensor in node.inputs:
        if tensor.static and tensor.data is None and not tensor.producer:
            narrow = tensor.dtype.kind in "iu" and tensor.dtype not in _READABLE_INTEGERS
            if narrow or (
                tensor.dtype == np.int32 and node.kind == "Cast" and node.y.dtype.kind == "f"
            ):
                message = f'the compiler cannot take the {tensor.dtype} input "{tensor.name}"'
                yield Violation("model.input_type", message)
    if node.kind == "LSTM" and not node.input(3) and target.placement("LSTM") == "npu":
        yield Violation("model.spelling", "the compiler crashes on an LSTM without a bias")
    if node.kind in ("Max", "Min", "Mul"):
        if any(t.data is not None and not np.isfinite(t.data).all() for t in node.inputs):
            yield Violation("quantizer.constant", "it has a constant that is not finite")
