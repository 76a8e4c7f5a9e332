"""The CPU layers of RV110x, in the forms that run and in those that do not.

Those that run read the model's inputs, since the emulation skips what the NPU would compute. The
layer's result is the first output.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rknn_legalize.formats.files import read
from rknn_legalize.toolkit.recipe import Recipe
from sketches.judges.storage import run_in_library
from sketches.sketch import evaluate, feeds_for, sketch

SHAPE = (1, 20, 12, 16)  # with other rows, the compiler puts an NPU layer first
PADDED = (1, 20, 13, 13)  # two blocks of channels, whose planes are padded
INT16 = {"quantized_dtype": "w16a16i_dfp"}


class Probe(NamedTuple):
    layer: str
    draw: Callable
    config: dict = {}
    families: tuple = ("rv1106", "rv1103b")


def divided(s):
    """An input is stored in blocks of channels only if an NPU layer reads it too."""
    one, other = s.input(*PADDED), s.input(*PADDED)
    return [s.Div(one, other), s.conv(one, 20, 8), s.conv(other, 20, 8)]


def exponential(s):
    return [s.Exp(x := s.input(*PADDED)), s.conv(x, 20, 8)]


def looked_up(s, dtype="int32"):
    rows = s.Gather(s.noise(2, 16), s.input(1, 200, dtype=dtype))
    return [rows, s.conv(rows, 200, 8, [1])]


def scattered(s):
    return s.ScatterND(s.input(16, 240), s.input(1, 1, dtype="int64"), s.input(1, 240))


def normalized(s):
    rows = s.Transpose(s.input(*SHAPE), perm=[0, 2, 3, 1])
    y = s.LayerNormalization(rows, s.noise(20), s.noise(20), axis=-1, epsilon=1e-5)
    return s.Transpose(y, perm=[0, 3, 1, 2])


def regrouped(s):
    return s.Reshape(s.input(1, 6, 101, 112), [1, 2, 303, 112])


def between_layers(draw, filters=SHAPE[1]):
    return lambda s: s.conv(draw(s, s.features(*SHAPE)), filters, 8)


RUNNING = {
    "Div of maps": Probe("Div", divided),
    "Exp": Probe("Exp", exponential),
    "Gather by int32": Probe("Gather", looked_up),
    "ReduceMax of channels": Probe("ReduceMax", lambda s: s.ReduceMax(s.input(*SHAPE), [1])),
    "ReduceMax of columns": Probe("ReduceMax", lambda s: s.ReduceMax(s.input(*SHAPE), [3])),
    "Reshape": Probe("Reshape", regrouped, families=("rv1106",)),
    "ScatterND": Probe("ScatterND", scattered),
    "layer norm": Probe("exNorm", normalized),
    "Softmax": Probe("exSoftmax13", lambda s: s.Softmax(s.input(*SHAPE)), families=("rv1103b",)),
}
REFUSED = {
    "Div of a constant": Probe("Div", between_layers(lambda s, x: s.Div(1.0, s.Sigmoid(x)))),
    "Div of inputs": Probe("Div", lambda s: s.Div(s.input(*SHAPE), s.input(*SHAPE))),
    "Div behind Exp": Probe("Div", between_layers(lambda s, x: s.Div(x, s.Exp(x)))),
    "Gather by constants": Probe(
        "Gather", between_layers(lambda s, x: s.Gather(x, [3, 1], axis=3))
    ),
    "Gather by int64": Probe("Gather", lambda s: looked_up(s, "int64")),
    "ReduceMax of a plane": Probe("ReduceMax", lambda s: s.ReduceMax(s.features(*SHAPE), [2, 3])),
    "Sqrt": Probe("Sqrt", between_layers(lambda s, x: s.Sqrt(s.Sigmoid(x)))),
} | {
    f"{name} in int16": probe._replace(config=INT16, families=("rv1106",))
    for name, probe in RUNNING.items()
    if name in ("Div of maps", "Exp", "ReduceMax of channels", "layer norm", "Gather by int32")
}


def feeds_of(model):
    """Divisors stay away from 0."""
    return {
        name: np.abs(values) + 0.5 if values.dtype.kind == "f" else values
        for name, values in feeds_for(model).items()
    }


def build_of(probe, toolkit, target):
    model = sketch(probe.draw)
    return toolkit.build(Recipe(read(model), target, [feeds_of(model)], probe.config))


def error_in_steps(probe, build, toolkit, target, folder):
    """Of the layer in the library, against onnxruntime on the same rounded inputs."""
    model = sketch(probe.draw)
    feeds, emulator = feeds_of(model), toolkit.emulator_for(target)
    shapes = [each.shape for each in evaluate(model, feeds)]
    rounded, (got, *_) = run_in_library(emulator, build, target, feeds, shapes, folder)
    port = build.transcript.ports[len(feeds)]
    least, most = (port.scale * (level - port.zero_point) for level in (-128, 127))
    return np.abs(got - evaluate(model, rounded)[0].clip(least, most)).max() / port.scale
