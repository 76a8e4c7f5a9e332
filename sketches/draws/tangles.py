"""Seeded graphs of 10 to 40 operators with shared tensors, masks, guards and exact tests.

They are made to expose rewrites that are exact in algebra but not in floats.
"""

import numpy as np

from sketches.draws.operators import random_step
from sketches.sketch import OLDEST_RUNTIME, Sketch, evaluate

LOWEST = float(np.finfo("f").min)
MAX_ELEMENTS = 20_000


def _delicate_step(s, x, shape, mask):
    """One idiom whose result hangs on a guard, a mask or a tie."""
    random, channels = s.random, shape[1]

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def flag(test):
        return s.Cast(test, to=1)

    def other():
        return s.conv(x, channels, channels)

    def signs():
        return flag(s.Greater(x, 0.0))

    def erosion():
        side = pick(3, 5, 9)
        window = {"kernel_shape": [side] * 2, "pads": [side // 2] * 4}
        if pick(True, False):
            return flag(s.Equal(s.AveragePool(signs(), **window), 1.0))
        ones = np.ones((channels, 1, side, side))
        total = s.Conv(signs(), ones, group=channels, **window)
        return flag(s.Equal(s.Div(total, float(side * side)), 1.0))

    def masked():
        kept = s.ReduceMax(mask, [1, 2, 3])
        columns = (np.arange(shape[3]) < max(shape[3] - 2, 1)).astype(float)
        return s.Add(x, s.Mul(s.Sub(s.Mul(s.Clip(kept, 1.0, 1.0), columns), 1.0), pick(1e4, 1e9)))

    def entropy():
        odds = s.Softmax(x, axis=1)
        return s.Mul(odds, s.Clip(s.Log(odds), LOWEST))

    def ratio():
        quotient = s.Div(s.Relu(x), s.Abs(x))
        return s.Where(s.Greater(quotient, 0.0), quotient, 0.0)

    def lifted(y):
        return s.Add(s.Abs(y), 1e-8)

    def minus_infinity():
        future = np.where(np.arange(shape[3]) % 3 == 2, -np.inf, 0)
        shuffled = s.Gather(s.Add(x, future), random.permutation(shape[3]), axis=3)
        return s.Softmax(shuffled, axis=3)

    return pick(
        erosion,
        entropy,
        ratio,
        minus_infinity,
        lambda: s.ReduceMax(masked(), [3]),
        lambda: s.Softmax(masked(), axis=3),
        lambda: flag(s.Equal(s.node(pick("Max", "Min"), x, other()), x)),
        lambda: s.Log(s.Min(lifted(x), lifted(other()))),
        lambda: flag(s.Cast(s.ReduceSum(signs(), pick([2, 3], [1, 3])), to=7)),
        lambda: flag(s.Equal(x, s.MaxPool(x, kernel_shape=[9, 9], pads=[4] * 4))),
        lambda: s.Add(x, flag(s.ArgMax(s.Relu(x), axis=1))),
        lambda: s.Floor(s.Mul(s.Clip(x, -4.0, 4.0), 0.5)),
        lambda: s.Sinh(s.Mul(s.Tanh(x), 1e-6)),
        lambda: s.Log(s.Reciprocal(s.Add(s.Exp(s.Clip(x, -40.0, 40.0)), 1.0))),
        lambda: s.Relu(x) if OLDEST_RUNTIME else s.LpNormalization(s.Relu(x), axis=1),
        lambda: s.Trilu(x),
    )()


def tangle(seed):
    s = Sketch(opset=22, seed=seed)  # the first at which onnx infers ceil_mode rightly
    shape = (1, *(int(s.random.integers(2, 18)) for _ in range(3)))
    x, mask = s.input(*shape), s.input(1, 1, 1, 4)
    pool, wanted = (
        [(s.Mul(x, s.ReduceMax(s.Clip(mask, 1.0, 1.0))), shape)],
        s.random.integers(10, 32),
    )
    while len(s.graph.node) < wanted:
        x, shape = pool[-1 if s.random.random() < 0.7 else s.random.integers(len(pool))]
        count = len(s.graph.node)
        delicate = s.random.random() < 0.3
        y = _delicate_step(s, x, shape, mask) if delicate else random_step(s, x, shape)
        shape = evaluate(s.model(y, typed=False))[0].shape
        if np.prod(shape) <= MAX_ELEMENTS:
            pool.append((y, shape))
        else:
            del s.graph.node[count:]
    read = {name for node in s.graph.node for name in node.input}
    return s.model([name for name, _ in pool if name not in read] or [pool[-1][0]])
