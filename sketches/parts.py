"""Pieces of networks that several cases, probes and tests draw."""

import numpy as np
from onnx import TensorProto, helper

from sketches.sketch import Sketch


def op(name, *constants, **attrs):
    return lambda s, x: s.node(name, x, *constants, **attrs)


def conv(kernel, group=1, filters=16, **attrs):
    return lambda s, x: s.conv(x, 16, filters, kernel, group, **attrs)


def deconv(kernel, group=1, **attrs):
    return lambda s, x: s.ConvTranspose(x, s.noise(16, 16 // group, *kernel), group=group, **attrs)


def twin(s, x):
    return s.conv(x, 16, 16)


def positive(s, x):
    return s.Add(s.Sigmoid(x), 0.5)


SIGNAL, SQUARE = (1, 16, 300), (1, 16, 40, 40)
SLOPES = np.linspace(0.1, 0.9, 16).reshape(16, 1, 1)
GAIN = np.linspace(0.5, 1.5, 20)


def recurrent(kind, gates, states=0, ways=1, **attrs):
    def draw(s, x):
        steps = s.Transpose(x, perm=[2, 0, 1])
        weights = [s.noise(ways * gates * 8, size).reshape(ways, -1, size) for size in (16, 8)]
        given = [s.noise(ways, 16 * gates), "", *(s.input(ways, 1, 8) for _ in range(states))]
        attrs.setdefault("direction", "bidirectional" if ways == 2 else "forward")
        return s.node(
            kind,
            steps,
            *weights,
            *(given if states else []),
            hidden_size=8,
            count=1 + states,
            **attrs,
        )

    return draw


def branch(draw, scope):
    inner = Sketch(scope=scope)
    return inner.subgraph(draw(inner))


def conditional(s, x, otherwise="Tanh"):
    return s.If(
        s.Greater(s.ReduceMean(x, keepdims=0), 0.0),
        then_branch=branch(lambda t: t.conv(x, 16, 16, (9, 9), 16, pads=[4] * 4), "then/"),
        else_branch=branch(lambda t: t.node(otherwise, x), "else/"),
    )


def loop(s, x, count=3):
    body = Sketch(scope="body/")
    scalars = (("i", TensorProto.INT64), ("go", TensorProto.BOOL))
    body.graph.input.extend(helper.make_tensor_value_info(*pair, []) for pair in scalars)
    body.graph.input.append(helper.make_tensor_value_info("state", TensorProto.FLOAT, None))
    state = body.Tanh(body.Add(body.conv("state", 16, 16), x))
    return s.Loop(count, "", x, body=body.subgraph(body.Identity("go"), state))


def windows(s, x, rows=3, height=4, columns=5, width=4, channels=16):
    shape = [1, rows, height, columns, width, channels]
    grid = s.Transpose(s.Reshape(s.Transpose(x, perm=[0, 2, 3, 1]), shape), perm=[0, 1, 3, 2, 4, 5])
    return s.MatMul(s.Reshape(grid, [rows * columns, -1, channels]), s.noise(channels, 8))


def window_maps(s, x):
    """Of a 16 x 12 x 20 map. Each window is a map again, of which some channels are used."""
    tokens = s.Reshape(s.Transpose(x, perm=[0, 2, 3, 1]), [1, 3, 4, 5, 4, 16])
    grid = s.Reshape(s.Transpose(tokens, perm=[0, 1, 3, 2, 4, 5]), [15, 4, 4, 16])
    return s.conv(s.Slice(s.Transpose(grid, perm=[0, 3, 1, 2]), [0], [8], [1]), 8, 8)


def linear(s, x, width, filters):
    return s.Add(s.MatMul(x, s.noise(width, filters)), s.noise(filters))


def flags(s):
    return s.input(1, 1, 1, 20, dtype="bool")


def stage(s, x):
    y = s.Relu(s.conv(x, 16, 32, (3, 3), pads=[1] * 4))
    y = s.Add(y, s.conv(s.Tanh(y), 32, 32, (5, 3), 32, pads=[2, 1] * 2))
    return s.conv(y, 32, 8, (3, 3), pads=[1] * 4, strides=[2, 2])


def two_way_gru(s, x):
    weights = s.noise(2, 24, 8), s.noise(2, 24, 8), s.noise(2, 48)
    state = s.noise(2, 3, 8)
    return s.GRU(x, *weights, "", state, hidden_size=8, direction="bidirectional", count=2)


def patches(s, x):
    tokens = s.Transpose(s.Reshape(x, [1, 3, 4, 8, 4, 8]), perm=[0, 2, 4, 3, 5, 1])
    return s.Tanh(s.Reshape(tokens, [1, 16, 192]))


def two_channels(s, x):
    y = s.Tanh(x)
    return [s.Slice(y, [start], [start + 1], [1]) for start in (3, 7)]


def requantized(s, x):
    return s.DequantizeLinear(s.QuantizeLinear(x, 0.05, np.int8(0)), 0.05, np.int8(0))


def column_with_row(s, x):
    """The scores of graph attention, for 34 nodes of 24 features."""
    nodes = s.Reshape(x, [34, 24])
    column, row = (s.Gemm(nodes, s.noise(1, 24), s.noise(1), transB=1) for _ in "ab")
    return s.Reshape(s.Add(column, s.Reshape(row, [1, 34])), [1, 34, 1, 34])


def standardized(s, x):
    """Each channel, over the batch too, with no epsilon."""
    centred = s.Sub(x, s.ReduceMean(x, [0, 2, 3]))
    return s.Div(centred, s.Pow(s.ReduceMean(s.Mul(centred, centred), [0, 2, 3]), 0.5))


def listed(s, sides, channels, width):
    """A detector's head: the positions of several maps, as one list of rows."""
    maps = (s.conv(s.input(1, 8, side, side), 8, channels) for side in sides)
    lists = (s.Reshape(s.Transpose(x, perm=[0, 2, 3, 1]), [1, -1, width]) for x in maps)
    return s.Concat(*lists, axis=1)


def partly_rotated(s, x):
    """Rotary positions on the first 32 of 36 columns, which are paired with their neighbours."""
    turned, kept = s.Slice(x, [0], [32], [3]), s.Slice(x, [32], [36], [3])
    halves = (s.Gather(turned, np.arange(start, 32, 2), axis=3) for start in (1, 0))
    pairs = s.Concat(*(s.Reshape(half, [1, 8, -1, 1]) for half in halves), axis=3)
    y = s.Add(s.Mul(turned, s.noise(1, 1, 40, 32)), s.Reshape(pairs, [1, 8, 40, 32]))
    return s.Concat(y, kept, axis=3)
