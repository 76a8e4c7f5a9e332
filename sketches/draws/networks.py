"""Seeded graphs of 20 to 200 nodes, made of what networks are made of, at awkward sizes.

Each block comes in the spellings that exporters give it.
"""

import math

import numpy as np

from sketches.sketch import Sketch


class Network:
    """Its state is a map `x` of `c` channels and `h` x `w` positions."""

    def __init__(self, seed):
        self.s = Sketch(seed=seed)
        self.c = self.pick(1, 3, 3, 8, 20)
        self.h, self.w = self.pick(
            (1, self.number(20, 300)), *[(self.number(9, 70), self.number(9, 70))] * 4
        )
        self.x, self.skips = self.s.input(1, self.c, self.h, self.w), []

    def pick(self, *choices):
        return choices[self.s.random.integers(len(choices))]

    def number(self, low, high):
        return int(self.s.random.integers(low, high + 1))

    def width(self):
        return self.pick(8, 12, 16, 24, 32, 40, 48, 58, 64, 96)

    def conv(self, x, channels, filters, side=1, group=1, stride=1, dilation=1):
        kernel = (side if self.h > 1 else 1, side)
        pads = [k // 2 * dilation for k in kernel] * 2
        attrs = {"pads": pads, "strides": [stride] * 2, "dilations": [dilation] * 2}
        return self.s.conv(x, channels, filters, kernel, group, **attrs)

    def linear(self, x, width, filters):
        y = self.s.MatMul(x, self.s.noise(filters, width).T)
        return y if self.s.random.random() < 0.2 else self.s.Add(y, self.s.noise(filters))

    def activation(self, x):
        s = self.s
        return self.pick(
            lambda: s.Relu(x),
            lambda: s.Clip(x, 0.0, 6.0),
            lambda: s.LeakyRelu(x, alpha=0.1),
            lambda: s.Mul(x, s.Sigmoid(x)),
            lambda: s.HardSwish(x),
            lambda: s.Div(s.Mul(x, s.Clip(s.Add(x, 3.0), 0.0, 6.0)), 6.0),
            lambda: s.Mul(s.Mul(x, s.Add(s.Erf(s.Div(x, 2**0.5)), 1.0)), 0.5),
            lambda: s.Mul(x, s.Tanh(s.Softplus(x))),
        )()

    def token_norm(self, x, width):
        s, gain = self.s, self.s.noise(width) + 1

        def spelled(centred):
            variance = s.ReduceMean(s.Pow(centred, 2.0), [-1])
            return s.Mul(s.Div(centred, s.Sqrt(s.Add(variance, 1e-5))), gain)

        return self.pick(
            lambda: s.LayerNormalization(x, gain, s.noise(width)),
            lambda: s.Add(spelled(s.Sub(x, s.ReduceMean(x, [-1]))), s.noise(width)),
            lambda: spelled(x),
        )()

    def map_norm(self, x, c):
        s, shape = self.s, [1, c, self.h, self.w]

        def grouped():
            groups = math.gcd(c, self.pick(1, 2, 4, 8))
            y = s.InstanceNormalization(
                s.Reshape(x, [1, groups, -1]), np.ones(groups), np.zeros(groups)
            )
            return s.Add(s.Mul(s.Reshape(y, shape), s.noise(c, 1, 1)), s.noise(c, 1, 1))

        def channels_last():
            return s.Transpose(
                self.token_norm(s.Transpose(x, perm=[0, 2, 3, 1]), c), perm=[0, 3, 1, 2]
            )

        def batch():
            return s.BatchNormalization(x, *(np.abs(s.noise(c)) + 0.5 for _ in range(4)))

        instance = lambda: s.InstanceNormalization(x, s.noise(c), s.noise(c))  # noqa: E731
        return self.pick(batch, batch, batch, lambda: x, grouped, channels_last, instance)()

    def tokens(self):
        return self.s.Transpose(self.s.Reshape(self.x, [1, self.c, -1]), perm=[0, 2, 1])

    def from_tokens(self, tokens):
        self.x = self.s.Reshape(
            self.s.Transpose(tokens, perm=[0, 2, 1]), [1, self.c, self.h, self.w]
        )

    def block_down(self):
        self.skips.append((self.x, self.c, self.h, self.w))
        filters, side = self.width(), self.pick(3, 3, 5, 7)
        y = self.conv(self.x, self.c, filters, side, stride=2)
        self.c, self.h, self.w = filters, (self.h + 1) // 2, (self.w + 1) // 2
        self.x = self.activation(self.map_norm(y, filters))

    def block_bottleneck(self):
        wide = self.c * self.pick(1, 2, 3)
        y = self.activation(self.conv(self.x, self.c, wide))
        y = self.conv(y, wide, wide, self.pick(3, 3, 5, 7, 9), wide, dilation=self.pick(1, 1, 1, 2))
        self.x = self.s.Add(
            self.x, self.conv(self.activation(self.map_norm(y, wide)), wide, self.c)
        )

    def block_gate(self):
        s, c = self.s, self.c
        mean = self.pick(
            s.GlobalAveragePool, lambda x: s.ReduceMean(x, self.pick([2, 3], [-1, -2]))
        )

        def channels():
            hidden = s.Relu(s.conv(mean(self.x), c, max(c // 4, 1)))
            return self.pick(s.Sigmoid, s.HardSigmoid)(s.conv(hidden, max(c // 4, 1), c))

        def places():
            both = s.Concat(s.ReduceMean(self.x, [1]), s.ReduceMax(self.x, [1]), axis=1)
            return s.Sigmoid(self.conv(both, 2, 1, 7))

        self.x = s.Mul(
            self.x,
            self.pick(channels, channels, places, lambda: s.Sigmoid(self.conv(self.x, c, c)))(),
        )

    def block_shuffle(self):
        s, half = self.s, self.c // 2
        if self.c % 2 == 0:
            kept, worked = s.Split(self.x, [half, half], axis=1, count=2)
            y = s.Concat(kept, self.activation(self.conv(worked, half, half, 3)), axis=1)
            y = s.Transpose(s.Reshape(y, [1, 2, half, self.h, self.w]), perm=[0, 2, 1, 3, 4])
            self.x = s.Reshape(y, [1, self.c, self.h, self.w])

    def block_pyramid(self):
        sides = self.pick((5, 9, 13), (5,), (3,))
        kind = self.pick("MaxPool", "MaxPool", "AveragePool")
        pools = [self.s.node(kind, self.x, kernel_shape=[k, k], pads=[k // 2] * 4) for k in sides]
        self.x = self.conv(self.s.Concat(self.x, *pools, axis=1), self.c * (1 + len(sides)), self.c)

    def block_neck(self):
        if self.skips:
            s, (skip, c, h, w) = self.s, self.skips.pop()
            mode, how = self.pick(
                ("nearest", "asymmetric"), ("linear", "half_pixel"), ("linear", "align_corners")
            )
            y = s.Resize(
                self.x,
                "",
                "",
                [1, self.c, h, w],
                mode=mode,
                coordinate_transformation_mode=how,
                nearest_mode="floor",
            )
            self.h, self.w, filters = h, w, self.width()
            self.x = self.activation(self.conv(s.Concat(y, skip, axis=1), self.c + c, filters, 3))
            self.c = filters

    def block_up(self):
        if self.h * self.w < 600:
            s, filters, rows = self.s, self.width(), 1 + (self.h > 1)
            kernel, pads = (4 if rows > 1 else 1, 4), [rows - 1, 1] * 2
            weight = s.noise(self.c, filters, *kernel)
            self.x = self.activation(s.ConvTranspose(self.x, weight, strides=[rows, 2], pads=pads))
            self.c, self.h, self.w = filters, self.h * rows, self.w * 2

    def block_attention(self):
        if (count := self.h * self.w) > 400 or self.c < 8:
            return self.block_down()
        s, c, heads, x = self.s, self.c, math.gcd(self.c, self.pick(1, 2, 4)), self.tokens()
        normal = self.token_norm(x, c)
        if self.pick(True, False):
            fused = s.Reshape(self.linear(normal, c, 3 * c), [1, count, 3, heads, -1])
            q, k, v = (s.Gather(s.Transpose(fused, perm=[2, 0, 3, 1, 4]), i) for i in range(3))
        else:
            q, k, v = (
                s.Transpose(
                    s.Reshape(self.linear(normal, c, c), [1, count, heads, -1]), perm=[0, 2, 1, 3]
                )
                for _ in "qkv"
            )
        einsum = self.s.random.random() < 0.25
        scores = (
            s.Einsum(q, k, equation="bhid,bhjd->bhij")
            if einsum
            else s.MatMul(q, s.Transpose(k, perm=[0, 1, 3, 2]))
        )
        scores = s.Mul(scores, (c // heads) ** -0.5)
        bias = self.pick(
            None, None, s.noise(heads, count, count), np.triu(np.full((count, count), -1e4), 1)
        )
        odds = s.Softmax(scores if bias is None else s.Add(scores, bias), axis=-1)
        odds = s.Where(s.IsNaN(odds), 0.0, odds) if self.s.random.random() < 0.25 else odds
        y = s.Reshape(s.Transpose(s.MatMul(odds, v), perm=[0, 2, 1, 3]), [1, count, c])
        x = s.Add(x, self.linear(y, c, c))
        hidden = self.activation(self.linear(self.token_norm(x, c), c, 2 * c))
        return self.from_tokens(s.Add(x, self.linear(hidden, 2 * c, c)))

    def block_recurrent(self):
        if self.h * self.w <= 24:
            s, (op, gates) = self.s, self.pick(("LSTM", 4), ("GRU", 3))
            ways, hidden = self.pick(1, 2), self.pick(8, 20, 32)
            weights = [
                s.noise(ways * gates * hidden, n).reshape(ways, -1, n) for n in (self.c, hidden)
            ]
            attrs = {"hidden_size": hidden, "direction": ("forward", "bidirectional")[ways - 1]}
            attrs |= {"linear_before_reset": 1} if op == "GRU" else {}
            steps = s.Transpose(self.tokens(), perm=[1, 0, 2])
            y = s.node(op, steps, *weights, s.noise(ways, 2 * gates * hidden), **attrs)
            self.c = ways * hidden
            self.from_tokens(s.Reshape(s.Transpose(y, perm=[2, 0, 1, 3]), [1, -1, self.c]))

    def head(self):
        s, c, classes = self.s, self.c, self.pick(2, 7, 21, 80)

        def vector():
            return s.Gemm(
                s.Flatten(s.GlobalAveragePool(self.x)),
                s.noise(classes, c),
                s.noise(classes),
                transB=1,
            )

        def embedding():
            y = vector()
            return s.Div(y, s.Expand(s.Clip(s.ReduceL2(y, [1]), 1e-12), [1, classes]))

        def anchors(count):
            rows = s.Transpose(self.conv(self.x, c, 2 * count, 3), perm=[0, 2, 3, 1])
            return s.Reshape(rows, [1, -1, count])

        return self.pick(
            vector,
            embedding,
            lambda: s.Softmax(vector(), axis=1),
            lambda: s.Softmax(self.conv(self.x, c, classes), axis=1),
            lambda: [anchors(4), s.Softmax(anchors(min(classes, 7)), axis=-1)],
            lambda: s.Sigmoid(self.conv(self.x, c, 1, 3)),
            lambda: s.Softmax(self.linear(self.tokens(), c, classes), axis=-1),
        )()


def network_model(seed):
    network = Network(seed)
    blocks, wanted = (
        sorted(name for name in vars(Network) if name.startswith("block_")),
        network.number(20, 150),
    )
    network.block_down()
    while len(network.s.graph.node) < wanted:
        block = network.pick(*blocks)
        if block != "block_down" or network.w > 4:
            getattr(network, block)()
    return network.s.model(network.head())
