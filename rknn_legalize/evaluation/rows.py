"""Rows that a TopK has sorted are a set: near ties swap them, and swap the last with others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rknn_legalize.evaluation.parts import OutputPart
from rknn_legalize.formats.samples import Sample

NEAR_THE_CUT = 0.1  # of the scores' span; at the default goal their error is about 0.01 of it
SURE_RANKS = 0.75  # of the rows, where no output shows the scores


@dataclass(frozen=True)
class RankedRows:
    """The outputs that one ranking orders, side by side as [list, row, column]."""

    axes: Mapping[str, int]
    scales: np.ndarray  # of each column
    score: int | None  # the column that they are sorted by
    margin: float

    @staticmethod
    def _table(axes: Mapping[str, int], outputs: Sample) -> np.ndarray:
        blocks = [np.asarray(outputs[name], float) for name in axes]
        lists = min(int(np.prod(b.shape[:a])) for b, a in zip(blocks, axes.values(), strict=True))
        tables = []
        for block, axis in zip(blocks, axes.values(), strict=True):
            rows = block.shape[axis]
            by_list = block.reshape(lists, -1, rows, int(np.prod(block.shape[axis + 1 :])))
            tables.append(by_list.swapaxes(1, 2).reshape(lists, rows, -1))
        return np.concatenate(tables, axis=2)

    @classmethod
    def among(cls, parts: Sequence[OutputPart], exact: Sequence[Sample]) -> list["RankedRows"]:
        by_count: dict[int, dict[str, int]] = {}
        for part in parts:
            if (axis := part.ranked_axis) is not None:
                by_count.setdefault(exact[0][part.output].shape[axis], {})[part.output] = axis
        return [cls._of(axes, exact) for axes in by_count.values()]

    @classmethod
    def _of(cls, axes: Mapping[str, int], exact: Sequence[Sample]) -> "RankedRows":
        table = np.nan_to_num(np.concatenate([cls._table(axes, row) for row in exact]))
        steps, spreads = np.diff(table, axis=1), table.std(axis=(0, 1))
        is_monotonic = (steps <= 0).all(axis=(0, 1)) | (steps >= 0).all(axis=(0, 1))
        sorted_columns = np.flatnonzero(is_monotonic & steps.any(axis=(0, 1)))
        score = int(sorted_columns[0]) if sorted_columns.size else None
        margin = 0.0 if score is None else NEAR_THE_CUT * float(np.ptp(table[..., score]))
        return cls(axes, np.where(spreads, spreads, 1), score, margin)

    def _written(self, table: np.ndarray, like: Sample) -> Sample:
        lists, rows, _ = table.shape
        outputs, start = {}, 0
        for name, axis in self.axes.items():
            shape = like[name].shape
            block = table[..., start : (start := start + like[name].size // (lists * rows))]
            by_list = block.reshape(lists, rows, -1, int(np.prod(shape[axis + 1 :])))
            outputs[name] = by_list.swapaxes(1, 2).reshape(shape)
        return outputs

    def sure(self, want: Sample) -> Sample:
        """With NaN in the rows that could as well have lost, except for their scores."""
        table = self._table(self.axes, want)
        if self.score is None:
            table[:, int(np.ceil(SURE_RANKS * table.shape[1])) :] = np.nan
        else:
            scores = table[..., self.score].copy()
            table[np.abs(scores - scores[:, -1:]) < self.margin] = np.nan
            table[..., self.score] = scores
        return want | self._written(table, want)

    def matched(self, sure: Sample, got: Sample) -> Sample:
        """With the nearest row of `got` in the place of each sure one."""
        wanted, table = self._table(self.axes, sure), self._table(self.axes, got)
        for own, rows in zip(wanted, table, strict=True):
            is_sure = np.isfinite(own).all(axis=1)
            if np.isfinite(rows).all():
                gaps = (own[is_sure, None] - rows) / self.scales
                rows[is_sure] = rows[np.square(gaps).sum(axis=2).argmin(axis=1)]
        return got | self._written(table, sure)
