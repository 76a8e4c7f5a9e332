"""Writes detector.onnx and pictures/: a detector of coloured squares, with a YOLO-style head.

Its filters are set by formula, so it needs no training. Like a stock YOLO export, its one output
joins boxes in pixels with scores from 0 to 1, which no single int8 scale can hold.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image, ImageDraw

SIDE, STRIDE, SQUARE = 96, 8, 12
CELLS = SIDE // STRIDE
COLOURS = ((230, 30, 30), (30, 230, 30), (30, 30, 230))


def model() -> onnx.ModelProto:
    offsets = np.arange(2 * STRIDE) - STRIDE + 0.5
    ones = np.ones((2 * STRIDE, 2 * STRIDE))
    moments = np.stack([ones * offsets, ones * offsets[:, None]]) / SQUARE**2
    centres = (np.stack(np.meshgrid(range(CELLS), range(CELLS))) + 0.5) * STRIDE
    weights = {
        "colours": (1.9 * np.eye(3) - 0.633).reshape(3, 3, 1, 1),
        "grey": np.full(3, -0.05),
        "areas": np.eye(3).reshape(3, 3, 1, 1) * ones * 8 / SQUARE**2,
        "threshold": np.full(3, -4.0),
        "moments": np.repeat(moments[:, None], 3, axis=1),
        "centres": centres[None],
    }
    constants = [numpy_helper.from_array(w.astype("f"), name) for name, w in weights.items()]
    constants.append(numpy_helper.from_array(np.array([1, 5, -1]), "rows"))
    cells = {"strides": [STRIDE] * 2, "pads": [STRIDE // 2] * 4}
    nodes = [
        helper.make_node("Conv", ["image", "colours", "grey"], ["tints"]),
        helper.make_node("Relu", ["tints"], ["masks"]),
        helper.make_node("Conv", ["masks", "areas", "threshold"], ["logits"], **cells),
        helper.make_node("Sigmoid", ["logits"], ["scores"]),
        helper.make_node("Conv", ["masks", "moments"], ["shifts"], **cells),
        helper.make_node("Add", ["shifts", "centres"], ["places"]),
        helper.make_node("Concat", ["places", "scores"], ["joined"], axis=1),
        helper.make_node("Reshape", ["joined", "rows"], ["detections"]),
    ]
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 3, SIDE, SIDE])
    found = helper.make_tensor_value_info("detections", onnx.TensorProto.FLOAT, [1, 5, CELLS**2])
    graph = helper.make_graph(nodes, "detector", [image], [found], constants)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def picture(random: np.random.Generator) -> Image.Image:
    sheet = Image.fromarray(random.integers(110, 140, (SIDE, SIDE, 3), np.uint8))
    for colour in COLOURS:
        left, top = random.integers(0, SIDE - SQUARE, 2).tolist()
        ImageDraw.Draw(sheet).rectangle([left, top, left + SQUARE - 1, top + SQUARE - 1], colour)
    return sheet


if __name__ == "__main__":
    onnx.save(model(), "detector.onnx")
    Path("pictures").mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    for number in range(24):
        picture(random).save(f"pictures/squares{number:02}.png")
