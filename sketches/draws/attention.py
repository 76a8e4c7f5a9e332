"""Seeded moves of many axes, and attention blocks in the variants that networks have."""

import math

import numpy as np

from sketches.parts import linear
from sketches.sketch import Sketch

KINDS = "global window window grid linear channel shared grouped single learned".split()
GRIDS = {"window": [0, 1, 3, 2, 4, 5], "grid": [0, 2, 4, 1, 3, 5]}


class Draw:
    def __init__(self, seed):
        self.s = Sketch(seed=seed)

    def pick(self, *choices):
        return choices[self.s.random.integers(len(choices))]

    def maybe(self):
        return self.pick(False, True)

    def as_map(self, sizes):
        """These axes, merged into four."""
        channels, rows = sorted(self.s.random.integers(1, len(sizes), 2))
        batch = self.pick(0, 0, 0, 1) if channels > 1 else 0
        runs = sizes[:batch], sizes[batch:channels], sizes[channels:rows], sizes[rows:]
        return [math.prod(run) for run in runs]

    def filtered(self, x, channels):
        return self.s.conv(x, channels, channels, (1, 3), channels, pads=[0, 1, 0, 1])


def move_model(seed):
    """Reshape, Transpose and Reshape, between two layers."""
    draw = Draw(seed)
    s = draw.s
    while True:
        sizes = [draw.pick(2, 2, 3, 4, 6, 7, 8, 14, 16, 32, 49) for _ in range(draw.pick(4, 5, 6))]
        perm = s.random.permutation(len(sizes)).tolist()
        before, after = draw.as_map(sizes), draw.as_map([sizes[axis] for axis in perm])
        is_usual = all(4 < shape[1] <= 768 and max(shape) <= 4096 for shape in (before, after))
        if is_usual and 2000 < math.prod(sizes) < 400_000:
            break
    x = s.Reshape(draw.filtered(s.input(*before), before[1]), [1, *sizes])
    y = s.Reshape(s.Transpose(x, perm=[0, *(axis + 1 for axis in perm)]), after)
    return s.model(draw.filtered(y, after[1]))


class Attention(Draw):
    def __init__(self, seed):
        super().__init__(seed)
        self.heads, self.depth = self.pick(1, 2, 3, 4, 6), self.pick(8, 10, 16, 24, 32, 36, 64)
        self.kind = self.pick(*KINDS)
        self.heads *= 2 if self.kind == "grouped" else 1
        self.width = self.heads * self.depth

    def turned(self, x):
        return self.s.Transpose(x, perm=[0, 1, 3, 2])

    def unit(self, x):
        return self.s.Div(x, self.s.Clip(self.s.ReduceL2(x, [-1]), 1e-12))

    def rotated(self, x, tokens):
        s, depth = self.s, self.depth
        first, second = s.Slice(x, [0], [depth // 2], [3]), s.Slice(x, [depth // 2], [depth], [3])
        swapped = s.Concat(s.Neg(second), first, axis=3)
        return s.Add(s.Mul(x, s.noise(tokens, depth)), s.Mul(swapped, s.noise(tokens, depth)))

    def projections(self, x, batch, tokens):
        s, width, depth = self.s, self.width, self.depth
        shared = {"shared": depth, "grouped": width // 2}.get(self.kind, width)
        if shared == width and self.maybe():
            fused = s.Reshape(linear(s, x, width, 3 * width), [batch, tokens, 3, -1, depth])
            stack = s.Transpose(fused, perm=[2, 0, 3, 1, 4])
            return [s.Gather(stack, index) for index in range(3)]
        layers = (linear(s, x, width, filters) for filters in (width, shared, shared))
        heads = (s.Reshape(y, [batch, tokens, -1, depth]) for y in layers)
        return [s.Transpose(y, perm=[0, 2, 1, 3]) for y in heads]

    def scores(self, q, k, queries, tokens):
        s, heads, style = self.s, self.heads, self.pick("plain", "plain", "cosine", "rotary")
        if style == "cosine":
            q, k = self.unit(q), self.unit(k)
        if style == "rotary":
            q, k = self.rotated(q, queries), self.rotated(k, tokens)
        y = s.Mul(s.MatMul(q, self.turned(k)), self.pick(0.2, 0.2, s.noise(heads, 1, 1)))
        y = s.Add(y, s.noise(heads, queries, tokens)) if self.maybe() else y
        if self.maybe() and self.maybe():  # a layer across the heads
            y = linear(s, s.Transpose(y, perm=[0, 2, 3, 1]), heads, heads)
            y = s.Transpose(y, perm=[0, 3, 1, 2])
        return y

    def attended(self, x, batch, tokens):
        s, turned = self.s, self.turned
        q, k, v = self.projections(x, batch, tokens)
        if self.kind == "learned":  # one of the three is a constant, as where attention pools
            parts = [q, k, v]
            parts[self.pick(0, 1, 2)] = s.initializer(s.noise(1, self.heads, tokens, self.depth))
            q, k, v = parts
        if self.kind == "grouped":  # two heads for each of keys and values
            k, v = (s.Expand(s.Unsqueeze(each, [2]), [1, 1, 2, 1, 1]) for each in (k, v))
            k, v = (s.Reshape(each, [1, self.heads, tokens, -1]) for each in (k, v))
        if self.kind == "linear":
            y = s.MatMul(q, s.MatMul(turned(s.Softmax(k, axis=2)), v))
        elif self.kind == "channel":
            scores = s.MatMul(self.unit(turned(q)), turned(self.unit(turned(k))))
            y = turned(s.MatMul(s.Softmax(scores, axis=-1), turned(v)))
        else:
            q, queries = (s.Slice(q, [0], [1], [2]), 1) if self.kind == "single" else (q, tokens)
            y = s.MatMul(s.Softmax(self.scores(q, k, queries, tokens), axis=-1), v)
        joined = s.Reshape(s.Transpose(y, perm=[0, 2, 1, 3]), [batch, -1, self.width])
        return linear(s, joined, self.width, self.width)

    def branch(self, x, grid):
        """`grid` is the map's shape, with its rows and columns each as two axes."""
        s = self.s
        if not (perm := GRIDS.get(self.kind)):
            tokens = math.prod(grid[:-1])
            return self.attended(s.Reshape(x, [1, tokens, -1]), 1, tokens)
        if self.maybe():
            x = s.Concat(s.Slice(x, [1], [999], [1]), s.Slice(x, [0], [1], [1]), axis=1)
        parted = [grid[axis] for axis in perm]
        batch, tokens = math.prod(parted[:3]), math.prod(parted[3:5])
        x = s.Reshape(s.Transpose(s.Reshape(x, grid), perm=perm), [batch, tokens, -1])
        y = s.Reshape(self.attended(x, batch, tokens), parted)
        return s.Transpose(y, perm=np.argsort(perm).tolist())


def attention_model(seed):
    draw = Attention(seed)
    s, width = draw.s, draw.width
    rows, columns = ([draw.pick(1, 2, 3, 4), draw.pick(2, 4, 7, 8)] for _ in "hw")
    plane = [math.prod(rows), math.prod(columns)]
    x = s.conv(s.input(1, 8, *plane), 8, width, (3, 3), pads=[1] * 4)
    x = s.Transpose(x, perm=[0, 2, 3, 1])
    y = s.LayerNormalization(x, s.noise(width) + 1, s.noise(width)) if draw.maybe() else x
    y = draw.branch(y, [1, *rows, *columns, width])
    y = s.Reshape(y, [1, 1, 1, width] if draw.kind == "single" else [1, *plane, width])
    y = s.Transpose(s.Add(x, y), perm=[0, 3, 1, 2])
    return s.model(s.conv(y, width, 8, (3, 3), pads=[1] * 4))
