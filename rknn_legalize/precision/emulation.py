"""The toolkit's int8 build, emulated in onnxruntime: what is rounded, and what that costs.

Each layer's result has one scale, from the least and greatest value on the calibration samples,
and each filter of a weight has its own.
"""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rknn_legalize.formats.samples import Sample
from rknn_legalize.ir.copying import Copy
from rknn_legalize.ir.graph import FLOAT, Graph, Node, Tensor
from rknn_legalize.ir.operators import MOVES
from rknn_legalize.ir.window import CONVOLUTIONS
from rknn_legalize.precision.bench import Bench, Range, overall
from rknn_legalize.precision.levels import scale_and_zero_point
from rknn_legalize.precision.measure import decibels

BISECTIONS = 24  # each takes two runs of the model
_LAYERS = (*CONVOLUTIONS, "MatMul", "Gemm")
_KEEP_THEIR_SCALE = MOVES | {"MaxPool", "GlobalMaxPool", "Pad"}


def _is_fused(tensor: Tensor) -> bool:
    """Whether its one reader is part of the layer that makes it."""
    if len(tensor.readers) != 1 or not (node := tensor.producer):
        return False
    reader = tensor.readers[0]
    if reader.kind in ("Relu", "Clip"):
        return node.kind in (*_LAYERS, "Add")
    return _is_constant_step(reader) and _is_linear_layer(tensor)


def _is_constant_step(node: Node) -> bool:
    return node.kind in ("Add", "Mul", "Div") and any(t.data is not None for t in node.inputs)


def _is_linear_layer(tensor: Tensor) -> bool:
    """The toolkit folds a bias and a scale into a MatMul's weights."""
    while (step := tensor.only_from("Add", "Mul", "Div")) and _is_constant_step(step):
        tensor = step.x if step.x.data is None else step.inputs[1]
    return bool((layer := tensor.only_from("MatMul", "Gemm")) and layer.data(1) is not None)


def rounded_tensors(graph: Graph) -> list[Tensor]:
    nodes = (node for node in graph.nodes() if node.kind not in _KEEP_THEIR_SCALE)
    results = [tensor for node in nodes for tensor in node.outputs if not _is_fused(tensor)]
    real = [t for t in (*graph.inputs, *results) if t.static and t.size and t.dtype == FLOAT]
    # A Softmax that ends the model gives float16.
    return [t for t in real if not (t.made_by("Softmax") and _ends_the_model(t))]


def _ends_the_model(tensor: Tensor) -> bool:
    return all(
        r.kind == "Output" or (r.kind in MOVES and _ends_the_model(r.y)) for r in tensor.readers
    )


def rounded_weight(values: np.ndarray, filters: int | None) -> np.ndarray:
    """With a scale for each index of the axis `filters`, or one for all."""
    others = tuple(axis for axis in range(values.ndim) if axis != filters)
    ends = values.min(others, keepdims=True), values.max(others, keepdims=True)
    scale = scale_and_zero_point(*ends)[0].astype("f")
    return np.asarray(np.rint(values / scale) * scale)


def _filter_axis(layer: Node, weight: Tensor) -> int:
    if layer.kind == "ConvTranspose":
        return int(layer.attrs["group"] == 1)
    by_rows = layer.kind == "Conv" or layer.attrs.get("transB") or weight is layer.x
    return 0 if by_rows else weight.rank - 1


def _weights(node: Node) -> dict[int, np.ndarray]:
    """The constants that the compiler rounds, by position. A bias keeps 32 bits."""
    found = {}
    for index, tensor in enumerate(node.inputs[:2]):
        if (
            tensor.data is None
            or tensor.dtype != FLOAT
            or tensor.size < 2
            or not np.isfinite(tensor.data).all()
        ):
            continue
        if node.kind in _LAYERS:
            found[index] = rounded_weight(tensor.data, _filter_axis(node, tensor))
        elif node.kind in ("Add", "Sub", "Mul") and max(tensor.shape) < tensor.size:
            found[index] = rounded_weight(tensor.data, None)
    return found


@dataclass
class Emulation:
    graph: Graph
    bench: Bench
    ranges: dict[int, dict[Tensor, Range]]  # for each sample that may calibrate

    @classmethod
    def of(cls, graph: Graph, bench: Bench, calibrating: slice = slice(None)) -> "Emulation":
        rows = bench.on(bench.samples[calibrating]).ranges(
            graph, dict.fromkeys(rounded_tensors(graph), ())
        )
        return cls(
            graph, bench, dict(zip(range(len(bench.samples))[calibrating], rows, strict=True))
        )

    def _built(self, ranges: Mapping[Tensor, Range], switched: bool) -> Graph:
        """If `switched`, an input "switch/N" says whether the Nth tensor is rounded."""
        copy = Copy(self.graph, self.bench.runtime.evaluate)
        b, numbers = copy.b, {tensor: index for index, tensor in enumerate(ranges)}

        def rounded(old: Tensor, new: Tensor) -> Tensor:
            if old not in ranges or not np.isfinite(ranges[old]).all():
                return new
            scale, zero = scale_and_zero_point(*(float(end.item()) for end in ranges[old]))
            levels = np.float32(scale), np.int8(zero)
            y = b.DequantizeLinear(b.QuantizeLinear(new, *levels), *levels)
            if not switched:
                return y
            copy.inputs.append(switch := Tensor(FLOAT, ()))
            switch.name = f"switch/{numbers[old]}"
            return b.Add(new, b.Mul(b.Sub(y, new), switch))

        def change(node: Node) -> list[Tensor]:
            weights = _weights(node)
            operands = (
                weights.get(index, copy[tensor]) for index, tensor in enumerate(node.inputs)
            )
            return list(map(rounded, node.outputs, copy.same(node, *operands)))

        copy.values |= {tensor: rounded(tensor, copy[tensor]) for tensor in self.graph.inputs}
        return copy.finish(change)

    def held_out(self, exact: Sequence[Sample], folds: int = 1) -> dict[str, float]:
        """Each output's signal to noise, on samples that did not set the scales."""
        samples, got, want = self.bench.samples, list[Sample](), list[Sample]()
        for fold in range(min(folds, len(samples))):
            tested = range((1 - fold) % min(len(samples), 2), len(samples), 2)
            others = [row for index, row in self.ranges.items() if index not in tested]
            with self.bench.slot(
                self._built(overall(others or list(self.ranges.values())), False)
            ) as slot:
                got += [slot.run(samples[index]).fetch(self.graph.output_names) for index in tested]
            want += [exact[index] for index in tested]
        return {
            name: decibels([each[name] for each in want], [each[name] for each in got])
            for name, tensor in zip(self.graph.output_names, self.graph.outputs, strict=True)
            if tensor.static and tensor.dtype.kind == "f"
        }

    def blame(self, exact: Sample, output: str, count: int) -> list[tuple[Tensor | None, float]]:
        """Signal to noise if one tensor alone is rounded, for the worst. None is all the weights.

        Halves of the noisiest group are tried in turn, on the first sample.
        """
        ranges = overall(list(self.ranges.values()))
        tensors, sample, want = list(ranges), self.bench.samples[0], exact[output]
        with self.bench.slot(self._built(ranges, True)) as slot:

            def result(group: range) -> np.ndarray:
                switches = {f"switch/{n}": np.array(n in group, "f") for n in range(len(tensors))}
                return slot.run(sample | switches).fetch([output])[output]

            base = result(range(0))
            found: list[tuple[Tensor | None, float]] = [(None, decibels([want], [base]))]
            groups = [(0.0, 0, len(tensors))]
            for _ in range(BISECTIONS):
                while groups and groups[0][2] - groups[0][1] < 2:
                    ratio, start, stop = heapq.heappop(groups)
                    found += [(tensor, ratio) for tensor in tensors[start:stop]]
                if groups:
                    _, start, stop = heapq.heappop(groups)
                    for half in (
                        range(start, (start + stop) // 2),
                        range((start + stop) // 2, stop),
                    ):
                        heapq.heappush(
                            groups,
                            (
                                decibels([base], [result(half)]) + _spread(half),
                                half.start,
                                half.stop,
                            ),
                        )
        found += [(tensors[start], ratio) for ratio, start, stop in groups if stop - start == 1]
        return sorted(found, key=lambda pair: pair[1])[:count]


def _spread(group: range) -> float:
    """A group's noise is shared among its tensors; taken as their root, since a few make most."""
    return float(5 * np.log10(len(group)))
