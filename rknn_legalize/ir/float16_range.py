"""What float16 can hold."""

import numpy as np

from rknn_legalize.ir.graph import Node, Tensor

LARGEST = float(np.finfo("float16").max)
SMALLEST_NORMAL = float(np.finfo("float16").tiny)


def lost_constants(node: Node) -> list[Tensor]:
    """Those that overflow float16 or, but for a bias, lie wholly below its normal range."""
    lost = []
    for index, tensor in enumerate(node.inputs):
        if tensor.data is not None and tensor.dtype.kind == "f" and tensor.size:
            peak = max(tensor.data.max(), -tensor.data.min())
            bias = index == 2 and node.kind in ("Conv", "ConvTranspose", "Gemm")
            if peak > LARGEST or (0 < peak < SMALLEST_NORMAL and not bias):
                lost.append(tensor)
    return lost
