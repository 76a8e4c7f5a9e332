"""One model with symbolic sizes, from the same graph at several fixed sizes."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
import onnx
from onnx import helper

from rknn_legalize.formats.files import Source
from rknn_legalize.formats.importer import import_graph
from rknn_legalize.formats.protos import Names, assign
from rknn_legalize.ir.folding import Evaluate

Lengths = tuple[int, ...]  # one for each size


class SizeBound(Exception):
    """A node is not the same at every size."""

    def __init__(self, node: str) -> None:
        self.node = node


def with_symbolic_sizes(
    sources: Sequence[Source], symbols: Source, evaluate: Evaluate, shares_weights: bool
) -> Source:
    """With the first one's names. `symbols` names the inputs' axes.

    With `shares_weights`, weights that differ only in value are the first one's.
    """
    merger = _Merger(sources, evaluate, shares_weights)
    graphs = [each.model.graph for each in sources]
    for value in graphs[0].input:
        merger.note([value.name] * len(graphs))
    for nodes in zip(*(graph.node for graph in graphs), strict=False):
        merger.add(nodes)
    if len({len(graph.node) for graph in graphs}) > 1:
        raise SizeBound(graphs[0].node[-1].name)
    return merger.finished(symbols)


class _Merger:
    def __init__(self, sources: Sequence[Source], evaluate: Evaluate, shares_weights: bool) -> None:
        self.sources, self.shares_weights = sources, shares_weights
        self.types = [import_graph(each, evaluate).tensors for each in sources]
        self.result, self.nodes = sources[0].copy(), list[onnx.NodeProto]()
        self.names = Names([*self.types[0], *(node.name for node in self.result.model.graph.node)])
        self.twins: dict[str, Sequence[str]] = {"": [""] * len(sources)}
        self.axes: dict[Lengths, tuple[str, int]] = {}  # a tensor and an axis that have them

    def dims(self, name: str) -> list[Lengths]:
        shapes = (
            types[twin].shape for types, twin in zip(self.types, self.twins[name], strict=True)
        )
        return list(zip(*shapes, strict=False))

    def note(self, twins: Sequence[str]) -> None:
        self.twins[twins[0]] = twins
        for axis, lengths in enumerate(self.dims(twins[0])):
            self.axes.setdefault(lengths, (twins[0], axis))

    def add(self, nodes: Sequence[onnx.NodeProto]) -> None:
        first = nodes[0]
        outlines = [(n.op_type, list(n.attribute), len(n.input), len(n.output)) for n in nodes]
        if any(outline != outlines[0] for outline in outlines):
            raise SizeBound(first.name)
        merged = onnx.NodeProto()
        merged.CopyFrom(first)
        for position, names in enumerate(zip(*(node.input for node in nodes), strict=True)):
            arrays = [
                s.weights[n] for s, n in zip(self.sources, names, strict=True) if n in s.weights
            ]
            if len(arrays) == len(names):
                merged.input[position] = self._constant(first, position, arrays)
            elif list(self.twins.get(names[0], ())) != list(names):
                raise SizeBound(first.name)
        self.nodes.append(merged)
        for names in zip(*(node.output for node in nodes), strict=True):
            if names[0]:
                self.note(names)

    def _constant(self, node: onnx.NodeProto, position: int, arrays: list[np.ndarray]) -> str:
        first = arrays[0]
        if any(each.shape != first.shape for each in arrays):
            raise SizeBound(node.name)
        is_weight = first.dtype.kind == "f" and self.shares_weights
        if is_weight or all(np.array_equal(each, first, equal_nan=True) for each in arrays):
            return node.input[position]
        if first.dtype != np.int64 or first.ndim > 1:
            raise SizeBound(node.name)
        entries = list(zip(*(each.ravel().tolist() for each in arrays), strict=True))
        if node.op_type == "Reshape":
            entries = _as_reshape_takes_them(entries, self.dims(node.input[0]))
        if all(len(set(lengths)) == 1 for lengths in entries):
            return self._stored(node, [lengths[0] for lengths in entries])
        vector = self._op(node, "Concat", *(self._computed(node, e) for e in entries), axis=0)
        return vector if first.ndim else self._op(node, "Squeeze", vector)

    def _stored(self, node: onnx.NodeProto, values: list[int]) -> str:
        name = self.names.fresh(f"{node.name}/size")
        self.result.weights[name] = np.array(values, np.int64)
        return name

    def _op(self, node: onnx.NodeProto, op: str, *inputs: str, **attributes: int) -> str:
        name = self.names.fresh(f"{node.name}/{op}")
        self.nodes.append(
            helper.make_node(op, inputs, [name], name, None, None, None, **attributes)
        )
        return name

    def _length(self, node: onnx.NodeProto, lengths: Lengths) -> str:
        tensor, axis = self.axes[lengths]
        return self._op(node, "Gather", self._op(node, "Shape", tensor), self._stored(node, [axis]))

    def _computed(self, node: onnx.NodeProto, wanted: Lengths) -> str:
        """From the shapes of earlier tensors: as a length, a product of two, or a line in one."""
        if len(set(wanted)) == 1:
            return self._stored(node, [wanted[0]])
        if wanted in self.axes:
            return self._length(node, wanted)
        varying = [lengths for lengths in self.axes if len(set(lengths)) > 1]
        for one, other in combinations(varying, 2):
            if tuple(np.multiply(one, other).tolist()) == wanted:
                return self._op(node, "Mul", self._length(node, one), self._length(node, other))
        lines = [(line, lengths) for lengths in varying if (line := _line(lengths, wanted))]
        if not lines:
            raise SizeBound(node.name)
        (slope, offset), lengths = min(lines, key=lambda pair: (abs(pair[0][1]), abs(pair[0][0])))
        scaled = self._op(node, "Mul", self._length(node, lengths), self._stored(node, [slope]))
        return self._op(node, "Add", scaled, self._stored(node, [offset]))

    def finished(self, symbols: Source) -> Source:
        graph, labels = self.result.model.graph, dict[Lengths, str]()
        declared = {
            value.name: value.type.tensor_type.shape.dim for value in symbols.model.graph.input
        }
        assign(graph.node, self.nodes)
        graph.ClearField("value_info")
        for value in (*graph.input, *graph.output):
            own = declared.get(value.name, ())
            for axis, lengths in enumerate(self.dims(value.name)):
                if len(set(lengths)) > 1:
                    given = own[axis].dim_param if axis < len(own) else ""
                    label = given if given.isidentifier() and given not in labels.values() else ""
                    labels.setdefault(lengths, label or f"size{len(labels)}")
                    value.type.tensor_type.shape.dim[axis].dim_param = labels[lengths]
        read = {name for node in self.nodes for name in node.input}
        self.result.weights = {n: a for n, a in self.result.weights.items() if n in read}
        return self.result


def _line(lengths: Lengths, wanted: Lengths) -> tuple[int, int] | None:
    """A whole slope and offset."""
    high, low = int(np.argmax(lengths)), int(np.argmin(lengths))
    slope = (wanted[high] - wanted[low]) // (lengths[high] - lengths[low])
    offsets = {value - slope * length for value, length in zip(wanted, lengths, strict=True)}
    return (slope, offsets.pop()) if len(offsets) == 1 else None


def _as_reshape_takes_them(entries: list[Lengths], given: Sequence[Lengths]) -> list[Lengths]:
    """0 copies the input's length, and one -1 stands for what is left."""
    count, varying = len(entries[0]), [i for i, each in enumerate(entries) if len(set(each)) > 1]
    replaced: Mapping[int, int] = {i: 0 for i in varying if entries[i] in given[i : i + 1]}
    rest = [index for index in varying if index not in replaced]
    if rest and (-1,) * count not in entries:
        replaced = {**replaced, rest[-1]: -1}
    return [(replaced[i],) * count if i in replaced else each for i, each in enumerate(entries)]
