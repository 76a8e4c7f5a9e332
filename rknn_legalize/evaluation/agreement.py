"""The figures that users know, where the values show what kind of output it is."""

from collections.abc import Iterator, Sequence

import numpy as np

from rknn_legalize.evaluation.detections import Detector
from rknn_legalize.evaluation.parts import OutputPart
from rknn_legalize.formats.samples import Sample
from rknn_legalize.records import Agreement

THRESHOLD, NEAR_THRESHOLD = 0.5, 0.4  # of a score; a box that falls just short is still a match
LEAST_OVERLAP = 0.75  # COCO's strict IoU
MOSTLY_POSITIVE = 0.99
MOST_BOXES = 500  # of one sample, that are compared
LEAST_EMBEDDING, LEAST_GALLERY = 32, 4  # values in a vector, and samples to find a neighbour among


def _are_probabilities(values: np.ndarray) -> bool:
    return bool(values.size and values.min() >= 0 and values.max() <= 1)


def _class_axis(values: np.ndarray) -> int | None:
    """Of [sample, ...]: the axis along which probabilities sum to 1."""
    axes = (a for a in (values.ndim - 1, 2) if 0 < a < values.ndim and values.shape[a] > 1)
    summing = (a for a in axes if np.allclose(values.sum(a), 1, atol=1e-3))
    return next(summing, None) if _are_probabilities(values) else None


def _share(name: str, agrees: np.ndarray) -> Agreement:
    return Agreement(name, float(agrees.mean()), agrees.size)


def _is_vector(values: np.ndarray) -> bool:
    return values.ndim > 1 and values[0].size == values.shape[-1] > 1


def top1(want: np.ndarray, got: np.ndarray) -> Agreement | None:
    """For one vector a sample, or for probabilities of classes."""
    axis = _class_axis(want) or (-1 if _is_vector(want) else None)
    return None if axis is None else _share("top-1", want.argmax(axis) == got.argmax(axis))


def _decisions(want: np.ndarray, got: np.ndarray) -> Agreement | None:
    """Of the yeses or of the noes, whichever fare worse, since most scores are a plain no."""
    if not _are_probabilities(want) or _class_axis(want):
        return None
    says_yes = want > THRESHOLD
    agrees = says_yes == (got > THRESHOLD)
    sides = [_share("decisions", agrees[side]) for side in (says_yes, ~says_yes) if side.any()]
    return min(sides, key=lambda side: side.share) if len(sides) == 2 else None


def _neighbours(want: np.ndarray, got: np.ndarray) -> Agreement | None:
    """Whether each sample finds the same other one, among the float model's, by cosine."""
    if not _is_vector(want) or _are_probabilities(want):
        return None
    if want.shape[-1] < LEAST_EMBEDDING or len(want) < LEAST_GALLERY:
        return None
    gallery = want.reshape(len(want), -1)
    directions = gallery / np.maximum(np.linalg.norm(gallery, axis=1, keepdims=True), 1e-30)
    itself = np.eye(len(want), dtype=bool)
    exact, near = (
        np.where(itself, -np.inf, each.reshape(gallery.shape) @ directions.T).argmax(axis=1)
        for each in (want, got)
    )
    return _share("nearest neighbours", exact == near)


def _overlaps(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    starts, ends = (
        np.maximum(one[:, None, :2], other[:, :2]),
        np.minimum(one[:, None, 2:], other[:, 2:]),
    )
    shared = (ends - starts).clip(0).prod(axis=2)
    areas = [(each[:, 2:] - each[:, :2]).prod(axis=1) for each in (one, other)]
    return np.asarray(shared / np.maximum(areas[0][:, None] + areas[1] - shared, 1e-30))


def _found(boxes: list[np.ndarray], scores: list[np.ndarray]) -> Iterator[np.ndarray]:
    """For each side's sure boxes of one sample, whether the other side has them."""
    for own, other in ((0, 1), (1, 0)):
        best = np.argsort(-scores[own], kind="stable")[:MOST_BOXES]
        sure = boxes[own][best[scores[own][best] > THRESHOLD]]
        offered = boxes[other][scores[other] > NEAR_THRESHOLD]
        yield _overlaps(sure, offered).max(axis=1, initial=0) >= LEAST_OVERLAP


def box_agreement(
    detector: Detector, want: Sequence[Sample], got: Sequence[Sample]
) -> Agreement | None:
    boxes = np.stack([detector.fields(detector.boxes, rows) for rows in (want, got)])
    confidence = np.stack([detector.confidence(rows) for rows in (want, got)])
    sure = boxes[0][confidence[0] > THRESHOLD]
    is_decoded = (boxes[0][..., 2:] > 0).mean() > MOSTLY_POSITIVE  # unlike logarithms of sizes
    if not sure.size or not is_decoded:
        return None
    if not (sure[:, 2:] > sure[:, :2]).all():  # a centre and a size
        centres, halves = boxes[..., :2], boxes[..., 2:] / 2
        boxes = np.concatenate([centres - halves, centres + halves], axis=-1)
    samples = zip(boxes.swapaxes(0, 1), confidence.swapaxes(0, 1), strict=True)
    hits = [each for own, theirs in samples for each in _found(list(own), list(theirs))]
    return _share("boxes", np.concatenate(hits))


def agreements(part: OutputPart, want: Sequence[Sample], got: Sequence[Sample]) -> list[Agreement]:
    exact, near = (np.stack([part.of(row) for row in rows], dtype=float) for rows in (want, got))
    if part.holds_classes:
        counts = np.isfinite(exact)
        return [_share("classes", exact[counts] == np.rint(near[counts]))] if counts.any() else []
    if part.ranked_axis is not None or not exact.size:
        return []
    measures = [top1, _decisions, _neighbours] if part.indices is None else [_decisions]
    return [found for measure in measures if (found := measure(exact, near))]
