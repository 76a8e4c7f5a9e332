"""Small detectors that end as Ultralytics' exports do, and ends that select rows."""

import numpy as np
from onnx import TensorProto, helper

from sketches.sketch import Sketch, sketch

HEIGHT, WIDTH, STRIDES, BINS = 48, 64, (8, 16), 4
NAMES = ["cat", 'a "b" */ \\ %s ??/\x1b', "新"]
EXTRAS = {"detect": 0, "pose": 6, "segment": 4, "obb": 1}
GRIDS = [np.indices((HEIGHT // each, WIDTH // each))[::-1].reshape(2, -1) + 0.5 for each in STRIDES]
ANCHORS = np.concatenate(GRIDS, axis=1)[None]
SCALES = np.concatenate([[n] * len(e.T) for n, e in zip(STRIDES, GRIDS, strict=True)])[None] * 1.0


def _listed(s, maps, channels, gain=3.0, shift=0.0):
    layers = (s.Conv(x, gain * s.noise(channels, 16, 1, 1), np.full(channels, shift)) for x in maps)
    return s.Concat(*(s.Reshape(each, [1, channels, -1]) for each in layers), axis=2)


def _extras(s, task, maps):
    values = _listed(s, maps, EXTRAS[task])
    if task == "obb":
        return s.Mul(s.Sub(s.Sigmoid(values), 0.25), np.pi)
    if task != "pose":
        return values
    points = s.Reshape(values, [1, 2, 3, -1])
    places = s.Mul(s.Add(s.Mul(s.Slice(points, [0], [2], [2]), 2.0), ANCHORS - 0.5), SCALES)
    joined = s.Concat(places, s.Sigmoid(s.Slice(points, [2], [3], [2])), axis=2)
    return s.Reshape(joined, [1, 6, -1])


def _raw(s, task, classes=3):
    x = s.Relu(s.conv(s.input(1, 3, HEIGHT, WIDTH), 3, 16, (4, 4), strides=[4, 4]))
    fine = s.Tanh(s.conv(x, 16, 16, (2, 2), strides=[2, 2]))
    maps = [fine, s.Tanh(s.conv(fine, 16, 16, (2, 2), strides=[2, 2]))]
    bins = s.Transpose(s.Reshape(_listed(s, maps, 4 * BINS), [1, 4, BINS, -1]), perm=[0, 2, 1, 3])
    sides = s.Conv(s.Softmax(bins, axis=1), np.arange(BINS, dtype="f").reshape(1, -1, 1, 1))
    before, after = s.Split(s.Reshape(sides, [1, 4, -1]), [2, 2], axis=1, count=2)
    low, high = s.Sub(ANCHORS, before), s.Add(ANCHORS, after)
    boxes = s.Mul(s.Concat(s.Div(s.Add(low, high), 2.0), s.Sub(high, low), axis=1), SCALES)
    scores = s.Sigmoid(_listed(s, maps, classes, 4.0, -1.5))
    extras = [_extras(s, task, maps)] if EXTRAS[task] else []
    planes = [s.Relu(s.conv(x, 16, EXTRAS[task]))] if task == "segment" else []
    return [s.Concat(boxes, scores, *extras, axis=1), *planes]


def stock(task="detect", classes=3):
    model, names = sketch(lambda s: _raw(s, task, classes)), np.resize(NAMES, classes).tolist()
    facts = {"task": task, "names": repr(dict(enumerate(names))), "kpt_shape": "[2, 3]"}
    helper.set_model_props(model, facts)
    return model


def raw_output(task, seed):
    """Crowded boxes, as such a model might give."""
    random, count = np.random.default_rng(seed), len(ANCHORS.T)
    boxes = [random.uniform(20, 36, (2, count)), random.uniform(12, 30, (2, count))]
    others = [random.uniform(0, 0.6, (len(NAMES), count)), random.random((EXTRAS[task], count))]
    return np.concatenate([*boxes, *others], dtype="f")[None]


def _candidates(s):
    table = s.Transpose(s.Gather(_raw(s, "detect")[0], 0))
    return s.Slice(table, [0], [4], [1]), s.Slice(table, [4], [99], [1])


def _with_rows(draw, *shapes):
    s = Sketch()
    model = s.model(draw(s))
    for value, shape in zip(model.graph.output, shapes, strict=True):
        value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shape))
    return model


def suppressing(least=0.3):
    """By class, with boxes, scores and classes as three outputs."""

    def draw(s):
        boxes, scores = _candidates(s)
        lists = s.Unsqueeze(boxes, [0]), s.Unsqueeze(s.Transpose(scores), [0])
        kept = s.NonMaxSuppression(*lists, [7], [0.4], [least], center_point_box=1)
        best = s.GatherND(lists[1], kept)
        return [s.Gather(boxes, s.Gather(kept, 2, axis=1)), best, s.Gather(kept, 1, axis=1)]

    return _with_rows(draw, ["rows", 4], ["rows"], ["rows"])


def padded(least=0.3):
    """As with nms=True: a threshold, the best of those, suppression, and zeros up to 9 rows."""

    def draw(s):
        boxes, scores = _candidates(s)
        best = s.ReduceMax(scores, [1], keepdims=0)
        passing = s.Transpose(s.NonZero(s.Greater(best, least)))
        boxes, best = s.GatherND(boxes, passing), s.GatherND(best, passing)
        best, order = s.TopK(best, s.Min(s.Shape(best), [20]), count=2)
        boxes, ranks = s.Gather(boxes, order), s.Range(0, s.Size(best), 1)
        lists = s.Unsqueeze(boxes, [0]), s.Unsqueeze(best, [0, 1])
        kept = s.NonMaxSuppression(*lists, [1 << 62], [0.5], center_point_box=1)
        kept = s.Slice(s.Gather(kept, 2, axis=1), [0], [9])
        ones = s.Expand(np.ones((1, 1)), s.Concat(s.Shape(best), [1], axis=0))
        columns = [s.Reshape(e, [-1, 1]) for e in (best, s.Cast(ranks, to=TensorProto.FLOAT))]
        rows = s.Reshape(s.Gather(s.Concat(s.Clip(boxes, 0.0), *columns, ones, axis=1), kept), [-1])
        whole = s.Pad(rows, s.Concat([0], s.Sub([63], s.Shape(rows)), axis=0))
        return [s.ScatterND(np.zeros((1, 9, 7)), [[0]], s.Reshape(whole, [1, 9, 7]))]

    return _with_rows(draw, [1, 9, 7])


def peaks(least=0.3):
    """Its rows are columns."""
    return _with_rows(lambda s: [s.NonZero(s.Greater(_candidates(s)[1], least))], [2, "rows"])


def pictures(count=12, seed=0):
    """Of coarse tiles, so that the answers differ."""
    tiles = np.random.default_rng(seed).integers(0, 256, (count, 1, 3, HEIGHT // 4, WIDTH // 4))
    return [{"in0": each.repeat(4, 2).repeat(4, 3).astype(np.uint8)} for each in tiles]
