"""Runs a graph on the user's samples, to learn what its tensors hold."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rknn_legalize.formats.export import export
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.samples import Sample
from rknn_legalize.ir.copying import Copy
from rknn_legalize.ir.graph import Graph, Node, Tensor
from rknn_legalize.verify.runtime import Runtime
from rknn_legalize.verify.slots import Slot

Range = tuple[np.ndarray, np.ndarray]  # the least and the greatest values


@dataclass(frozen=True)
class Bench:
    runtime: Runtime
    like: Source  # the model, for its opsets
    samples: Sequence[Sample]

    def on(self, samples: Sequence[Sample]) -> "Bench":
        return replace(self, samples=samples)

    def slot(self, graph: Graph) -> Slot:
        source = export(graph, self.like)
        for value in source.model.graph.output:
            value.ClearField("type")
        return Slot(self.runtime, [source])

    def outputs(self, graph: Graph) -> list[Sample]:
        with self.slot(Copy(graph, self.runtime.evaluate).finish()) as slot:
            return [slot.run(sample).fetch(graph.output_names) for sample in self.samples]

    def behind(self, head: Graph | None) -> "Bench":
        """With what the host's head makes of each sample."""
        if not head:
            return self
        pairs = zip(self.samples, self.outputs(head), strict=True)
        return self.on([sample | results for sample, results in pairs])

    def values(self, graph: Graph, tensors: Sequence[Tensor]) -> Iterator[list[np.ndarray]]:
        """For each sample in turn."""
        copy = Copy(graph, self.runtime.evaluate)
        copy.run(lambda node: None)
        watched = {f"value/{index}": copy[tensor] for index, tensor in enumerate(tensors)}
        with self.slot(copy.graph(watched)) as slot:
            for sample in self.samples:
                yield list(slot.run(sample).fetch(watched).values())

    def extremes(
        self, graph: Graph, tensors: Iterable[Tensor]
    ) -> dict[Tensor, tuple[float, float]]:
        """Over all samples."""
        ranges = overall(self.ranges(graph, dict.fromkeys(tensors, ())))
        return {t: (float(low.item()), float(high.item())) for t, (low, high) in ranges.items()}

    def ranges(
        self, graph: Graph, kept_axes: Mapping[Tensor, Sequence[int]]
    ) -> list[dict[Tensor, Range]]:
        """For each sample, over all axes of each tensor but those that are kept."""
        copy = Copy(graph, self.runtime.evaluate)
        ends: list[Tensor] = []

        def watch(tensor: Tensor, value: Tensor) -> None:
            if tensor in kept_axes:
                axes = np.array(
                    [a for a in range(tensor.rank) if a not in kept_axes[tensor]], np.int64
                )
                order.append(tensor)
                ends.extend(
                    copy.b.op(op, value, axes, noop_with_empty_axes=1)
                    for op in ("ReduceMin", "ReduceMax")
                )

        def watched(node: Node) -> list[Tensor]:
            results = copy.same(node)
            for pair in zip(node.outputs, results, strict=True):
                watch(*pair)
            return results

        order: list[Tensor] = []
        for tensor in graph.inputs:
            watch(tensor, copy[tensor])
        copy.run(watched)
        names = [f"range/{index}" for index in range(len(ends))]
        if not ends:
            return [{} for _ in self.samples]
        with self.slot(copy.graph(dict(zip(names, ends, strict=True)))) as slot:
            rows = [list(row.values()) for row in slot.run_each(self.samples, names)]
        return [
            dict(zip(order, zip(row[::2], row[1::2], strict=True), strict=True)) for row in rows
        ]


def overall(rows: Sequence[Mapping[Tensor, Range]]) -> dict[Tensor, Range]:
    return {
        tensor: (
            np.min([row[tensor][0] for row in rows], 0),
            np.max([row[tensor][1] for row in rows], 0),
        )
        for tensor in rows[0]
    }
