"""Small networks of the kinds that people deploy, with data for them."""

import numpy as np

from sketches.parts import linear
from sketches.sketch import feeds_for


def detector(s, height=24, width=36):
    """Boxes in pixels beside scores, and a Softmax, from a picture with rows that need padding."""
    x = s.Relu(s.conv(s.input(1, 3, height, width), 3, 16, (2, 2), strides=[2, 2]))
    boxes = s.Mul(s.Exp(s.Reshape(s.conv(x, 16, 4), [1, 4, -1])), 100.0)
    scores = s.Softmax(s.Reshape(s.conv(x, 16, 19), [1, 19, -1]), axis=1)
    return s.Concat(boxes, scores, axis=1)


def listener(s):
    """One step of a sound model. Its second input is its second output of the step before."""
    window, state = s.input(1, 64), s.input(1, 24)
    features = s.Relu(linear(s, window, 64, 40))
    new = s.Tanh(s.Add(linear(s, features, 40, 24), s.Mul(linear(s, state, 24, 24), 0.3)))
    return [s.Sigmoid(linear(s, new, 24, 3)), new]


def with_outliers(s):
    """One layer in the middle carries a small signal on a large one, which int8 cannot."""
    x = s.Relu(s.conv(s.input(1, 8, 12, 12), 8, 128, (3, 3)))
    x = s.Relu(s.conv(s.Relu(s.conv(x, 128, 128, (3, 3))), 128, 16))
    loud = s.noise(1, 16, 8, 8) * 2000
    x = s.Sub(s.Abs(s.Add(x, np.abs(loud))), np.abs(loud))
    return s.conv(s.Relu(s.conv(x, 16, 32)), 32, 8)


def pictures(count=10, height=24, width=36):
    """Pixels from 0 to 1, as a model takes them."""
    levels = np.random.default_rng(0).integers(0, 256, (count, 1, 3, height, width))
    return [{"in0": (each / 255).astype("f")} for each in levels]


def noise_for(model, count=12):
    return [feeds_for(model, seed) for seed in range(count)]


def maps(s):
    """Inputs that are no pixels, and outputs, whose planes and rows all need padding."""
    wide, narrow = s.input(1, 20, 5, 7), s.input(1, 3, 5, 7)
    x = s.Relu(s.Add(s.conv(wide, 20, 24, (3, 3), pads=[1] * 4), s.conv(narrow, 3, 24)))
    return [s.conv(x, 24, 18, (1, 3)), s.Softmax(s.conv(x, 24, 20), axis=1)]
