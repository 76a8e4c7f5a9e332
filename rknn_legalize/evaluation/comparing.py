"""The simulator's outputs against onnxruntime's, as the report's records."""

from collections.abc import Sequence

import numpy as np

from rknn_legalize.evaluation.agreement import agreements, box_agreement
from rknn_legalize.evaluation.parts import unmasked
from rknn_legalize.evaluation.scoring import Scorer
from rknn_legalize.formats.samples import Sample
from rknn_legalize.records import Accuracy, Noise


def channel_errors(want: np.ndarray, got: np.ndarray) -> list[float]:
    """For arrays [sample, ...]: each channel's largest error, relative to its own peak."""
    if want.ndim < 3:
        want, got = want.reshape(1, 1, 1, -1), got.reshape(1, 1, 1, -1)
    others = tuple(axis for axis in range(want.ndim) if axis != 2)
    peaks = np.abs(want).max(axis=others)
    errors = np.abs(want - got).max(axis=others) / np.where(peaks, peaks, 1)
    return [round(float(error), 5) for error in errors]


def _cosine(want: np.ndarray, got: np.ndarray) -> float:
    norm = np.linalg.norm(want) * np.linalg.norm(got)
    if not norm:
        return 1.0 if np.array_equal(want, got) else 0.0
    return float(np.vdot(want, got) / norm)


def simulated_accuracy(
    label: str, scorer: Scorer, exact: Sequence[Sample], simulated: Sequence[Sample]
) -> list[Accuracy]:
    """For each output that the scorer has parts of."""
    answers = [
        {name: outputs[name].reshape(like.shape) for name, like in exact[0].items()}
        for outputs in simulated
    ]
    scores, aligned = scorer.scores(exact, answers), scorer.aligned(exact, answers)
    rows = []
    for name in dict.fromkeys(part.output for part in scores):
        want, got = (np.stack([row[name] for row in each], dtype=float) for each in aligned)
        counts = np.isfinite(unmasked(want))
        want, got = (np.where(counts & np.isfinite(each), each, 0) for each in (want, got))
        own = [part for part in scores if part.output == name]
        found = [
            each
            for part in own
            if not scorer.detector_of(part)
            for each in agreements(part, *aligned)
        ]
        found += filter(
            None, (box_agreement(e, exact, answers) for e in scorer.detectors if e.boxes in own)
        )
        top1 = next((each.share for each in found if each.name == "top-1"), None)
        noises = [Noise(part.label, scores[part].decibels) for part in own]
        noises += [
            Noise(f"{part.label}, where something is found", figure)
            for part in own
            if (figure := scores[part].where_found) is not None
        ]
        errors = channel_errors(want, got)
        rows.append(Accuracy(label, name, _cosine(want, got), errors, top1, noises, found))
    return rows
