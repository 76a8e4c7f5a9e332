"""Writes model.onnx: a small network that the vendor compiler alone gets wrong.

On rv1103b the toolkit reports success and writes a file, although the stride of 9 has overflowed
a hardware register. The other layers are past the manual's limits.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

SHAPES = {
    "stem.weight": (16, 8, 11, 11),
    "mix.weight": (16, 1, 13, 13),
    "mix.gain": (16, 1, 1),
    "up.weight": (16, 8, 3, 3),
}


def main() -> None:
    random = np.random.default_rng(0)
    weights = [
        numpy_helper.from_array(
            random.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype("f"), name
        )
        for name, shape in SHAPES.items()
    ]
    node = helper.make_node
    nodes = [
        node("Conv", ["image", "stem.weight"], ["a"], "stem", strides=[9, 9]),
        node("Mul", ["a", "mix.gain"], ["b"], "gain"),
        node("Relu", ["b"], ["c"], "relu"),
        node("Conv", ["c", "mix.weight"], ["d"], "mix", group=16, pads=[6] * 4),
        node("ConvTranspose", ["d", "up.weight"], ["mask"], "up", strides=[2, 2], dilations=[3, 3]),
    ]
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 8, 128, 128])
    mask = helper.make_tensor_value_info("mask", onnx.TensorProto.FLOAT, [1, 8, 33, 33])
    graph = helper.make_graph(nodes, "example", [image], [mask], weights)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, Path(__file__).with_name("model.onnx"))


if __name__ == "__main__":
    main()
