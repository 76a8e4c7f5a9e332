"""Writes listener.onnx and sounds/: a streaming model that hears a whistle.

Each step takes 16 ms of sound and the state, which is each band's level so far, and gives the
probability of a whistle and the new state. Its weights are set by formula.
"""

from pathlib import Path

import numpy as np
import onnx
import soundfile
from onnx import helper, numpy_helper

RATE, WINDOW, BANDS = 16000, 256, 32
WHISTLE = (1500, 2500)  # Hz


def model() -> onnx.ModelProto:
    pitches = np.arange(1, BANDS + 1) * RATE / WINDOW * 2
    angles = 2 * np.pi * np.outer(np.arange(WINDOW), pitches) / RATE
    taper = np.hanning(WINDOW)[:, None] * 4 / WINDOW
    is_whistle = (WHISTLE[0] <= pitches) & (pitches <= WHISTLE[1])
    weights = {
        "waves": np.hstack([np.cos(angles), np.sin(angles)]) * taper,
        "pairs": np.vstack([np.eye(BANDS)] * 2) * 0.3,
        "decay": np.array(0.7),
        "votes": np.where(is_whistle, 8.0, -2.0)[:, None],
        "threshold": np.array([-2.0]),
    }
    nodes = [
        helper.make_node("MatMul", ["sound", "waves"], ["spectrum"]),
        helper.make_node("Abs", ["spectrum"], ["sizes"]),
        helper.make_node("MatMul", ["sizes", "pairs"], ["levels"]),
        helper.make_node("Mul", ["state", "decay"], ["faded"]),
        helper.make_node("Add", ["levels", "faded"], ["new_state"]),
        helper.make_node("Gemm", ["new_state", "votes", "threshold"], ["logit"]),
        helper.make_node("Sigmoid", ["logit"], ["whistle"]),
    ]
    widths = {"sound": WINDOW, "state": BANDS, "whistle": 1, "new_state": BANDS}
    ports = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, width])
        for name, width in widths.items()
    ]
    constants = [numpy_helper.from_array(w.astype("f"), name) for name, w in weights.items()]
    graph = helper.make_graph(nodes, "listener", ports[:2], ports[2:], constants)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def clip(random: np.random.Generator) -> np.ndarray:
    """Half a second of a tone that glides through the bands, in noise."""
    pitches = np.linspace(*random.permutation([400, 3800]) + random.uniform(-200, 200), RATE // 2)
    tone = np.sin(2 * np.pi * np.cumsum(pitches) / RATE) * random.uniform(0.3, 0.6)
    return tone + random.normal(0, 0.02, len(tone))


if __name__ == "__main__":
    onnx.save(model(), "listener.onnx")
    Path("sounds").mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    for number in range(6):
        soundfile.write(f"sounds/glide{number}.wav", clip(random), RATE)
