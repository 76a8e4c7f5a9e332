"""--nms: what a stock Ultralytics export says of itself, and the end that it lacks."""

import ast
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto

from rknn_legalize.errors import UsageError
from rknn_legalize.formats.export import export
from rknn_legalize.formats.files import Source
from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.ir.graph import FLOAT, Graph, Tensor

# The defaults of Ultralytics' predict.
LEAST_SCORE, MOST_OVERLAP, MOST_ROWS = 0.25, 0.7, 300
CLASS_GAP = 7680.0  # pixels, by which boxes of different classes are kept apart
BOX, ROW = 4, 6  # values of a box, and of a row before what the task adds
ROWS, THRESHOLDS = "detections", ("least_score", "most_overlap")
_EPSILON = 1e-7
_BY_HAND = (
    "to put suppression into the graph, export it with nms=True, or end it with ONNX's "
    "NonMaxSuppression, and leave --nms out"
)


@dataclass(frozen=True)
class Detector:
    task: str  # detect, pose, segment or obb
    names: Sequence[str]  # of the classes
    output: str  # [1, box + classes + extras, anchors]
    anchors: int
    extras: int
    point_values: int = 0  # of each keypoint: x, y and perhaps a score

    @property
    def row_length(self) -> int:
        return ROW + self.extras


def _literal(model: onnx.ModelProto, key: str) -> object:
    texts = {each.key: each.value for each in model.metadata_props}
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
        return ast.literal_eval(texts.get(key, ""))
    return texts.get(key)


def class_names(model: onnx.ModelProto) -> list[str]:
    """None, if the metadata has none."""
    names = _literal(model, "names")
    return [str(each) for each in names.values()] if isinstance(names, dict) else []


def detector_in(model: onnx.ModelProto, outputs: Mapping[str, Tensor]) -> Detector:
    task, names, (name, first) = (
        _literal(model, "task"),
        class_names(model),
        next(iter(outputs.items())),
    )
    if task not in ("detect", "pose", "segment", "obb") or not names:
        raise UsageError(f"--nms finds no metadata of an Ultralytics detector here: {_BY_HAND}")
    if any(node.op_type in ("NonMaxSuppression", "TopK") for node in model.graph.node):
        raise UsageError("this export selects its boxes itself: leave --nms out")
    points, last = _literal(model, "kpt_shape"), list(outputs.values())[-1]
    extras, point_values = {"obb": 1}.get(str(task), 0), 0
    if task == "segment" and last.rank == 4:
        extras = last.shape[1]
    if task == "pose" and isinstance(points, list | tuple) and points[1:] in ([2], [3], (2,), (3,)):
        extras, point_values = points[0] * points[1], points[1]
    if first.rank != 3 or first.shape[:2] != (1, BOX + len(names) + extras) or first.dtype != FLOAT:
        raise UsageError(
            f'--nms expects "{name}" to be float32 [1, {BOX + len(names) + extras}, anchors], and '
            f"it is {first.dtype} {list(first.shape)}: {_BY_HAND}"
        )
    return Detector(str(task), names, name, first.shape[2], extras, point_values)


def _column(b: Builder, rows: Tensor, place: int) -> Tensor:
    return b.Slice(rows, [place], [place + 1], [1])


def _rotated_overlaps(b: Builder, rows: Tensor) -> Tensor:
    """Of each with each, as Gaussians: 1 - sqrt(1 - e^-d), by their Bhattacharyya distance d."""

    def square(x: Tensor) -> Tensor:
        return b.Mul(x, x)

    def paired(op: str, x: Tensor) -> Tensor:
        return b.op(op, x, b.Transpose(x, perm=[1, 0]))

    x, y, width, height, _, kind, angle = (_column(b, rows, place) for place in range(ROW + 1))
    along, across = (b.Div(square(side), 12.0) for side in (width, height))
    cos, sin = b.Cos(angle), b.Sin(angle)
    xx = b.Add(b.Mul(along, square(cos)), b.Mul(across, square(sin)))
    yy = b.Add(b.Mul(along, square(sin)), b.Mul(across, square(cos)))
    xy = b.Mul(b.Mul(b.Sub(along, across), cos), sin)
    own = paired("Mul", b.Relu(b.Sub(b.Mul(xx, yy), square(xy))))
    (xx, yy, xy), dx, dy = (
        (paired("Add", e) for e in (xx, yy, xy)),
        paired("Sub", x),
        paired("Sub", y),
    )
    joint = b.Sub(b.Mul(xx, yy), square(xy))
    apart = b.Sub(
        b.Add(b.Mul(xx, square(dy)), b.Mul(yy, square(dx))), b.Mul(b.Mul(xy, b.Mul(dx, dy)), 2.0)
    )
    unlike = b.Log(b.Add(b.Div(joint, b.Add(b.Mul(b.Sqrt(own), 4.0), _EPSILON)), _EPSILON))
    distance = b.Add(b.Div(b.Mul(apart, 0.25), b.Add(joint, _EPSILON)), b.Mul(unlike, 0.5))
    likeness = b.Exp(b.Neg(b.Max(distance, _EPSILON)))
    overlap = b.Sub(1.0, b.Sqrt(b.Add(b.Sub(1.0, likeness), _EPSILON)))
    return b.Mul(overlap, b.Cast(paired("Equal", kind), to=TensorProto.FLOAT))


def _where(b: Builder, rows: Tensor, flags: Tensor) -> Tensor:
    return b.Gather(rows, b.Gather(b.NonZero(flags), 0))


def _kept_rotated(b: Builder, rows: Tensor, least: Tensor, overlap: Tensor, most: int) -> Tensor:
    """Any better box suppresses, even one that is suppressed itself."""
    scores, order = b.add("TopK", [b.Gather(rows, BOX, axis=1), [most]], {}, 2)
    likely = _where(b, b.Gather(rows, order), b.Greater(scores, least))
    hits = b.Cast(
        b.Greater(b.Trilu(_rotated_overlaps(b, likely), 1), overlap), to=TensorProto.FLOAT
    )
    kept = _where(b, likely, b.Less(b.ReduceSum(hits, [0], keepdims=0), 0.5))
    return b.Slice(kept, [0], [MOST_ROWS], [0])


def suppression(
    detector: Detector, like: Source, evaluate: Evaluate, is_adjustable: bool, most_rotated: int
) -> Source:
    """Rows of box, score, class and extras, the best first. Thresholds are inputs if adjustable."""
    b, classes, count = Builder(evaluate, ROWS), len(detector.names), detector.anchors
    inputs = [Tensor(FLOAT, (1, BOX + classes + detector.extras, count))]
    least, overlap = (Tensor.constant(np.array([e], FLOAT)) for e in (LEAST_SCORE, MOST_OVERLAP))
    if is_adjustable:
        inputs += [least := least.twin(), overlap := overlap.twin()]
    for tensor, name in zip(inputs, (detector.output, *THRESHOLDS), strict=False):
        tensor.name = name
    table = b.transpose(b.reshape(inputs[0], -1, count), 1, 0)
    box, scores = b.slice(table, 1, 0, BOX), b.slice(table, 1, BOX, BOX + classes)
    extras = [b.slice(table, 1, BOX + classes, table.shape[1])] if detector.extras else []
    best, kind = b.ReduceMax(scores, [1]), b.Cast(b.ArgMax(scores, axis=1), to=TensorProto.FLOAT)
    if detector.task == "obb":
        rows = b.concat([box, best, kind, *extras], 1)
        kept = _kept_rotated(b, rows, least, overlap, min(most_rotated, count))
    else:
        centre, half = b.slice(box, 1, 0, 2), b.Div(b.slice(box, 1, 2, BOX), 2.0)
        corners = b.concat([b.Sub(centre, half), b.Add(centre, half)], 1)
        apart = b.reshape(b.Add(corners, b.Mul(kind, CLASS_GAP)), 1, count, BOX)
        chosen = b.NonMaxSuppression(
            apart, b.reshape(best, 1, 1, count), [MOST_ROWS], overlap, least
        )
        kept = b.Gather(b.concat([corners, best, kind, *extras], 1), b.Gather(chosen, 2, axis=1))
    kept.partial_type = onnx.helper.make_tensor_type_proto(
        TensorProto.FLOAT, ["rows", detector.row_length]
    )
    return export(Graph(inputs, [kept], [ROWS]), like)
