"""A detector's outputs: for each candidate a box, and the scores that say whether it counts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rknn_legalize.evaluation.parts import OutputPart
from rknn_legalize.formats.samples import Sample

FOUND = 0.1  # the confidence from which a candidate's box and class are of interest


def _fields(part: OutputPart, rows: Sequence[Sample], count: int | None = None) -> np.ndarray:
    """As [sample, candidate, field]. Scores with no axis of fields get one."""
    values = np.stack([part.of(row) for row in rows], dtype=float)
    if part.indices is not None:
        values = np.moveaxis(values, part.axis + 1, -1)
    elif values[0].size == count:
        values = values[..., None]
    return values.reshape(len(rows), -1, values.shape[-1])


@dataclass(frozen=True)
class Detector:
    boxes: OutputPart
    scores: tuple[OutputPart, ...]  # whose product is the confidence, as of an object and a class
    count: int  # of candidates
    background: int | None  # among classes that sum to 1, the one that nearly always wins

    @classmethod
    def among(cls, parts: Sequence[OutputPart], exact: Sequence[Sample]) -> list["Detector"]:
        real = [p for p in parts if not p.holds_classes and p.of(exact[0]).ndim > 1]
        found = []
        for boxes in (p for p in real if _fields(p, exact[:1]).shape[-1] == 4):
            count = _fields(boxes, exact[:1]).shape[1]
            alike = (
                p for p in real if p != boxes and _fields(p, exact[:1], count).shape[1] == count
            )
            values = {part: _fields(part, exact, count) for part in alike}
            scores = {p: v for p, v in values.items() if v.min() >= 0 and v.max() <= 1}
            if scores and count > 1:
                first, *others = scores.values()
                has_background = not others and np.allclose(first.sum(-1), 1, atol=1e-3)
                background = int(first.mean(axis=(0, 1)).argmax()) if has_background else None
                found.append(cls(boxes, tuple(scores), count, background))
        return found

    def fields(self, part: OutputPart, rows: Sequence[Sample]) -> np.ndarray:
        return _fields(part, rows, self.count)

    def confidence(self, rows: Sequence[Sample]) -> np.ndarray:
        scores = [self.fields(part, rows) for part in self.scores]
        if self.background is not None and scores[0].shape[-1] > 1:
            scores = [np.delete(scores[0], self.background, axis=-1)]
        return np.asarray(np.prod([each.max(axis=-1) for each in scores], axis=0))

    def is_conditional(self, part: OutputPart) -> bool:
        """Whether it means nothing where there is no object."""
        has_objectness = len(self.scores) > 1 and len(part.indices or ()) != 1
        return part == self.boxes or (part in self.scores and has_objectness)

    def where_found(
        self, part: OutputPart, want: Sequence[Sample], got: Sequence[Sample]
    ) -> tuple[np.ndarray, np.ndarray]:
        """As [candidate, field], of those that the float model finds."""
        is_found = self.confidence(want) > FOUND
        return self.fields(part, want)[is_found], self.fields(part, got)[is_found]
