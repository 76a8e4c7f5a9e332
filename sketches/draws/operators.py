"""Seeded random layers and graphs, for property tests and for the agreement benchmark."""

import numpy as np

from sketches.draws.attention import attention_model, move_model
from sketches.draws.networks import network_model
from sketches.sketch import Sketch, evaluate


def _pick(random, *choices):
    return choices[random.integers(len(choices))]


def _often(random, usual, rare):
    """A value from the first range, and one time in three from the second."""
    low, high = rare if random.random() < 1 / 3 else usual
    return int(random.integers(low, high + 1))


def window_layer(seed, op):
    """The input's shape, the weights' shape (None for a pool) and the attributes of a layer."""
    random = np.random.default_rng([seed, len(op)])
    while True:
        rank, transposed, pool = _pick(random, 1, 2, 2), op == "ConvTranspose", "Pool" in op
        channels = _pick(random, 1, 3, 4, 8, 12, 16, 24, 40)
        group = _pick(random, 1, 1, channels, 2 if channels % 2 == 0 else 1)
        filters = group * _pick(random, *((1, 1, 2) if group == channels > 1 else (1, 4, 7, 16)))
        kernel = [_often(random, (1, 5), (6, 20 if pool else 40)) for _ in range(rank)]
        strides = [_often(random, (1, 3), (4, 17)) for _ in range(rank)]
        dilations = [
            _often(random, (1, 1), (2, 4 if pool else _pick(random, 5, 40))) for _ in kernel
        ]
        spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
        pads = [_often(random, (0, 2), (3, 24)) for _ in range(2 * rank)]
        attrs = {"strides": strides, "dilations": dilations, "pads": pads}
        if pool:
            pads[:] = [pad % k for pad, k in zip(pads, kernel * 2, strict=True)]
            attrs |= {"kernel_shape": kernel, "ceil_mode": _pick(random, 0, 0, 1)}
            attrs |= {"count_include_pad": _pick(random, 0, 1)} if op == "AveragePool" else {}
        else:
            attrs["group"] = group
        if transposed:
            sizes = [int(random.integers(1, 14)) for _ in kernel]
            attrs["output_padding"] = [
                int(random.integers(s)) * _pick(random, 0, 1) for s in strides
            ]
            outs = [(n - 1) * s + span for n, s, span in zip(sizes, strides, spans, strict=True)]
            outs = [out - pads[i] - pads[rank + i] for i, out in enumerate(outs)]
        else:
            least = [
                span if pool else max(span - pads[i] - pads[rank + i], 1)
                for i, span in enumerate(spans)
            ]
            sizes = outs = [n + int(random.integers(45)) for n in least]
        if max(dilations) == 1 and random.random() < 0.15 and not attrs.get("ceil_mode"):
            if not (pool and max(np.subtract(strides, kernel)) > 0):
                del attrs["pads"]
                attrs["auto_pad"] = _pick(random, "SAME_UPPER", "SAME_LOWER", "VALID")
                if (
                    attrs["auto_pad"] == "VALID"
                    and not transposed
                    and min(np.subtract(sizes, spans)) < 0
                ):
                    continue
        if min(outs) > 0 and np.prod(outs) <= 20_000 and max(outs) <= 600:
            shape = (_pick(random, 1, 1, 1, 1, 2, 3), channels, *sizes)
            pair = (channels, filters // group) if transposed else (filters, channels // group)
            return shape, None if pool else (*pair, *kernel), attrs


def window_model(seed, op):
    shape, weight, attrs = window_layer(seed, op)
    s = Sketch(seed=seed)
    operands = [s.input(*shape) if seed % 5 == 0 else s.Relu(s.features(*shape))]
    if weight:
        filters = weight[0] if op == "Conv" else weight[1] * attrs["group"]
        operands += [s.noise(*weight), s.noise(filters) / 8][: 1 + (seed % 3 > 0)]
    y = s.node(op, *operands, **attrs)
    return s.model(s.Relu(y) if seed % 2 else y)


def transpose_model(seed):
    random = np.random.default_rng(seed)
    while True:
        shape = [1, *(int(np.exp(random.uniform(0, 8))) for _ in range(3))]
        if 5000 < np.prod(shape) < 300_000:
            break
    s, perm = Sketch(seed=seed), [0, *random.permutation([1, 2, 3]).tolist()]
    x = s.Sigmoid(s.conv(s.input(*shape), shape[1], shape[1], group=shape[1]))
    channels = shape[perm[1]]
    return s.model(s.conv(s.Transpose(x, perm=perm), channels, channels, group=channels))


def random_step(s, x, shape):
    """One random operator on a map of this shape."""
    random, (_, c, h, w) = s.random, shape

    def pick(*choices):
        return _pick(random, *choices)

    def number(low, high):
        return int(random.integers(low, high + 1))

    def twin():
        return s.conv(x, c, c)

    def positive():
        return s.Add(s.Sigmoid(x), 0.5)

    def pool():
        k, op = number(1, min(h, w, 11)), pick("MaxPool", "AveragePool")
        attrs = {"strides": [number(1, 3)] * 2, "pads": [pick(0, k // 2)] * 4}
        return s.node(op, x, kernel_shape=[k, k], ceil_mode=pick(0, 0, 1), **attrs)

    def conv():
        k, d, group = pick(1, 3, 3, 5, 9), pick(1, 1, 2, 6), pick(1, 1, c)
        attrs = {"pads": [k // 2 * d] * 4, "dilations": [d, d], "strides": [pick(1, 1, 2, 8)] * 2}
        return s.conv(x, c, c if group > 1 else number(1, 33), (k, k), group, **attrs)

    def deconv():
        k, attrs = number(1, 4), {"strides": [number(1, 3)] * 2, "dilations": [pick(1, 1, 2)] * 2}
        return s.ConvTranspose(x, s.noise(c, number(1, 20), k, k), **attrs)

    def resize():
        size = [1, c, *(pick(2 * n, number(1, 2 * n)) for n in (h, w))]
        coordinates = pick("half_pixel", "asymmetric", "align_corners")
        mode = pick("nearest", "linear", "linear", "cubic")
        return s.Resize(x, "", "", size, mode=mode, coordinate_transformation_mode=coordinates)

    def pad():
        rows, columns = (min(n - 1, 3) for n in (h, w))
        amounts = [0, 0, number(0, rows), number(0, columns)]
        return s.Pad(x, amounts * 2, mode=pick("constant", "reflect", "edge", "wrap"))

    axis = number(1, 3)
    unary = (
        "Relu Sigmoid Tanh HardSwish HardSigmoid Elu LeakyRelu Softplus Abs Neg Mish Selu Softsign"
    )
    reductions = ("Mean", "Sum", "Max", "Min", "L1", "L2", "SumSquare")
    return pick(
        conv,
        conv,
        deconv,
        pool,
        resize,
        pad,
        lambda: s.node(pick(*unary.split()), x),
        lambda: s.node(pick(*unary.split()), x),
        lambda: s.node(pick("Sin", "Floor", "Erf", "Exp", "Log", "Sqrt", "Reciprocal"), positive()),
        lambda: s.node(pick("Add", "Sub", "Mul", "Max", "Min", "Mean"), x, twin()),
        lambda: s.node(
            pick("Add", "Sub", "Mul", "Max", "Min"), x, s.noise(*pick((1,), (c, 1, 1), (w,)))
        ),
        lambda: s.Div(twin(), positive()),
        lambda: s.Pow(positive(), pick(2.0, 3.0, 0.5, -1.0)),
        lambda: s.node(f"Reduce{pick(*reductions)}", x, pick([axis], [2, 3])),
        lambda: s.node(pick("GlobalAveragePool", "GlobalMaxPool"), x),
        lambda: s.Softmax(x, axis=axis),
        lambda: s.Slice(x, [number(0, shape[axis] // 2)], [999], [axis], [pick(1, 1, 2, 3)]),
        lambda: s.Slice(x, [-1], [-999], [axis], [-1]),
        lambda: s.Gather(x, random.integers(0, shape[axis], number(1, 9)), axis=axis),
        lambda: s.Concat(x, twin(), axis=axis),
        lambda: s.Tile(x, [1, *(pick(1, 2) for _ in range(3))]),
        lambda: s.Transpose(x, perm=[0, *random.permutation([1, 2, 3]).tolist()]),
        lambda: s.Reshape(x, pick([1, c, w, h], [1, c * h, 1, w], [1, h, c, w])),
        lambda: s.MatMul(x, s.noise(w, number(1, 24))),
        lambda: s.LayerNormalization(x, s.noise(w), s.noise(w)) if w > 2 else twin(),
        lambda: s.InstanceNormalization(x, s.noise(c), s.noise(c)) if h * w > 4 else twin(),
    )()


def graph_model(seed):
    """Two to five operators in a row, on odd sizes."""
    s = Sketch(seed=seed)
    shape = (1, *(int(s.random.integers(2, 34)) for _ in range(3)))
    x = s.features(*shape)
    for _ in range(s.random.integers(2, 6)):
        x = random_step(s, x, shape)
        shape = evaluate(s.model(x, typed=False))[0].shape
        if np.prod(shape) > 100_000:
            break
    return s.model(s.conv(x, shape[1], 8) if seed % 2 else x)


DRAWS = {
    "networks": network_model,
    "graphs": graph_model,
    "convolutions": lambda seed: window_model(seed, "ConvTranspose" if seed % 4 > 1 else "Conv"),
    "pools": lambda seed: window_model(seed, "MaxPool" if seed % 4 > 1 else "AveragePool"),
    "transposes": transpose_model,
    "moves": move_model,
    "attention": attention_model,
}
