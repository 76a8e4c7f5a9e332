"""The simulator's outputs against onnxruntime's, as the report's records."""

from collections.abc import Mapping, Sequence

import numpy as np

from rknn_legalize.formats.samples import Sample
from rknn_legalize.precision.measure import OutputPart, Yardstick
from rknn_legalize.records import Accuracy, Noise

LEAST_CLASSES = 2


def channel_errors(want: np.ndarray, got: np.ndarray) -> list[float]:
    """For arrays [sample, ...]: each channel's largest error, relative to its own peak."""
    if want.ndim < 3:
        want, got = want.reshape(1, 1, 1, -1), got.reshape(1, 1, 1, -1)
    others = tuple(axis for axis in range(want.ndim) if axis != 2)
    peaks = np.abs(want).max(axis=others)
    errors = np.abs(want - got).max(axis=others) / np.where(peaks, peaks, 1)
    return [round(float(error), 5) for error in errors]


def _top1(want: np.ndarray, got: np.ndarray) -> float | None:
    """Only for one vector a sample, or for rows of probabilities."""
    if want.ndim < 2 or want.shape[-1] < LEAST_CLASSES:
        return None
    is_vector = want[0].size == want.shape[-1]
    are_probabilities = want.min() >= 0 and np.allclose(want.sum(-1), 1, atol=1e-3)
    agreeing = want.argmax(-1) == got.argmax(-1)
    return float(agreeing.mean()) if is_vector or are_probabilities else None


def simulated_accuracy(
    label: str,
    exact: Sequence[Sample],
    simulated: Sequence[Sample],
    parts: Sequence[OutputPart],
    known: Mapping[OutputPart, float] | None = None,
) -> list[Accuracy]:
    """An output that is none of the original's is one part. `known` are scores that were taken."""
    rows = []
    for name, like in exact[0].items():
        shaped = [{name: outputs[name].reshape(like.shape)} for outputs in simulated]
        want, got = (
            np.nan_to_num(np.stack([row[name] for row in each]).astype(float), posinf=0, neginf=0)
            for each in (exact, shaped)
        )
        norm = np.linalg.norm(want) * np.linalg.norm(got)
        cosine = float(np.vdot(want, got) / norm) if norm else float(np.array_equal(want, got))
        own = [part for part in parts if part.output == name] or [OutputPart(name, name)]
        if known is None:
            scores = Yardstick.of(own, exact).scores(exact, shaped)
        else:
            scores = {part: known[part] for part in own if part in known}
        noises = [Noise(part.label, score) for part, score in scores.items()]
        top1 = _top1(want, got) if like.dtype.kind == "f" else None
        rows.append(Accuracy(label, name, cosine, channel_errors(want, got), top1, noises))
    return rows
