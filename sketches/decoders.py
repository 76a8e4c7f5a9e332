"""Small decoders, spelled as exporters do. No name in them says what a port is."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from sketches import parts
from sketches.sketch import Sketch

WORDS, HEADS, DEPTH, FRAMES, LAYERS = 1100, 2, 8, 12, 2
WIDTH, LOWEST = HEADS * DEPTH, np.finfo("f").min


def _heads(s, x):
    y = s.Reshape(parts.linear(s, x, WIDTH, WIDTH), [1, -1, HEADS, DEPTH])
    return s.Transpose(y, perm=[0, 2, 1, 3])


def _normed(s, x):
    root = s.Sqrt(s.Add(s.ReduceMean(s.Pow(x, 2.0), [-1]), 1e-5))
    return s.Mul(np.linspace(0.5, 1.5, WIDTH), s.Mul(x, s.Div(1.0, root)))


def _rotated(s, x, angles):
    low, high = s.Slice(x, [0], [DEPTH // 2], [3]), s.Slice(x, [DEPTH // 2], [DEPTH], [3])
    turned = s.Concat(s.Neg(high), low, axis=3)
    return s.Add(s.Mul(x, s.Cos(angles)), s.Mul(turned, s.Sin(angles)))


def _attended(s, x, queries, keys, values, bias=None):
    scores = s.Mul(s.MatMul(queries, s.Transpose(keys, perm=[0, 1, 3, 2])), DEPTH**-0.5)
    y = s.MatMul(s.Softmax(s.Add(scores, bias) if bias else scores, axis=-1), values)
    y = s.Reshape(s.Transpose(y, perm=[0, 2, 1, 3]), [1, -1, WIDTH])
    return s.Add(x, parts.linear(s, y, WIDTH, WIDTH))


def _table(s, rows, columns=WIDTH):
    return s.random.normal(size=(rows, columns))


def _hidden(s, mask):
    flags = s.Cast(s.Unsqueeze(mask, [1, 2]), to=TensorProto.FLOAT)
    return s.Mul(s.Sub(1.0, flags), LOWEST)


def _declared(s, outputs):
    model = s.model(outputs, typed=False)
    for value in model.graph.output:
        value.type.tensor_type.elem_type = TensorProto.FLOAT
    return model


def _step(s, ids, caches, positions, mask, held, style):
    x = s.Gather(_table(s, WORDS), ids)
    count = s.Gather(s.Shape(caches[0]), -2)
    bias, angles, outputs = mask and _hidden(s, mask), None, []
    if style == "rotary":
        turns = s.Mul(s.Cast(s.Unsqueeze(positions, [1, 3]), to=1), 0.5 ** np.arange(DEPTH // 2))
        angles = s.Concat(turns, turns, axis=3)
    elif style == "relative":
        distances = s.Min(s.Sub(count, s.Range(0, s.Add(count, 1), 1)), 5)
        bias = s.Reshape(s.Gather(_table(s, HEADS, 6), distances, axis=1), [1, HEADS, 1, -1])
    else:
        x = s.Add(x, s.Gather(_table(s, 40), positions or count))
    for layer in range(LAYERS):
        normed = _normed(s, x)
        queries, keys, values = (_heads(s, normed) for _ in "qkv")
        if angles:
            queries, keys = _rotated(s, queries, angles), _rotated(s, keys, angles)
        if style == "stacked":
            past = [s.Gather(caches[layer], index) for index in range(2)]
        else:
            past = caches[2 * layer : 2 * layer + 2]
        whole = [s.Concat(*pair, axis=-2) for pair in zip(past, (keys, values), strict=True)]
        stacked = [s.Concat(*(s.Unsqueeze(each, [0]) for each in whole), axis=0)]
        outputs += stacked if style == "stacked" else whole
        x = _attended(s, x, queries, *whole, bias)
        x = _attended(s, x, _heads(s, _normed(s, x)), *held) if held else x
    return [s.MatMul(_normed(s, x), s.noise(WORDS, WIDTH).T), *outputs]


def decoder(style="rotary", crosses=False, follows=False):
    """With `follows` it takes a mask and positions, and otherwise counts the cache's rows."""
    s, follows = Sketch(), follows or style == "rotary"
    ids = s.input("batch", "tokens", dtype="int64")
    mask = follows and s.input("batch", "past + tokens", dtype="int64")
    positions = follows and s.input("batch", "tokens", dtype="int64")
    shape, count = ("batch", HEADS, "past", DEPTH), 2 * LAYERS
    shape, count = ((2, *shape), LAYERS) if style == "stacked" else (shape, count)
    caches = [s.input(*shape) for _ in range(count)]
    held = [s.input(1, HEADS, FRAMES, DEPTH) for _ in "kv"] if crosses else []
    return _declared(s, _step(s, ids, caches, positions, mask, held, style))


def merged():
    """An input chooses between the first step and any later one."""
    later = decoder("learned").graph
    s = Sketch(scope="outer/")
    s.graph.input.extend(later.input)
    branch = onnx.GraphProto(name="later", node=later.node, initializer=later.initializer)
    branch.output.extend(later.output)
    first = Sketch(scope="first/")
    empty = first.subgraph(*(first.Identity(np.zeros((1, 1, 1, 1))) for _ in later.output))
    flag = s.input(1, dtype="bool")
    return _declared(s, s.If(flag, then_branch=branch, else_branch=empty, count=len(later.output)))


def at_offset(length=8):
    """Its cache has a fixed length, and is written and read at an input's offset."""
    s = Sketch()
    ids, offset = s.input(1, 1, dtype="int64"), s.input(1, dtype="int64")
    caches, after = [s.input(1, length, WIDTH) for _ in "kv"], s.Add(offset, 1)
    x = s.Add(s.Gather(_table(s, WORDS), ids), s.Slice(_table(s, length), offset, after))
    place = s.Reshape(s.Slice(np.arange(length), offset, after), [1, 1, 1])
    indices = s.Concat(np.zeros((1, 1, 1), np.int64), place, axis=2)
    whole = [s.ScatterND(each, indices, parts.linear(s, x, WIDTH, WIDTH)) for each in caches]
    keys, values = (
        s.Transpose(s.Reshape(each, [1, length, HEADS, DEPTH]), perm=[0, 2, 1, 3]) for each in whole
    )
    mask = s.Slice(np.triu(np.full((length, length), -1e4), 1), offset, after)
    y = _attended(s, x, _heads(s, x), keys, values, mask)
    return s.model([s.MatMul(y, s.noise(WORDS, WIDTH).T), *whole])


def encoder():
    """Of a sentence, with a mask for its padding."""
    s = Sketch()
    ids, mask = (s.input("batch", "sequence_length", dtype="int64") for _ in range(2))
    x, bias = s.Gather(_table(s, WORDS), ids), _hidden(s, mask)
    for _ in range(LAYERS):
        normed = _normed(s, x)
        x = _attended(s, x, *(_heads(s, normed) for _ in "qkv"), bias)
    model = _declared(s, [x])
    model.graph.output[0].type.CopyFrom(helper.make_tensor_type_proto(1, ["batch", None, WIDTH]))
    return model


def clips(model, count, length, seed=0):
    """Tokens for each step, and one sample of each input that holds."""
    random, inputs = np.random.default_rng(seed), model.graph.input
    held = [v.name for v in inputs if FRAMES in (d.dim_value for d in v.type.tensor_type.shape.dim)]
    return [
        {"in0": random.integers(0, WORDS, (length, 1, 1))}
        | {name: random.normal(size=(1, HEADS, FRAMES, DEPTH)).astype("f") for name in held}
        for _ in range(count)
    ]
