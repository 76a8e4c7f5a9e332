"""Outputs that join parts of unlike range, which one int8 scale would ruin."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from rknn_legalize.formats.files import Source
from rknn_legalize.formats.protos import Names
from rknn_legalize.ir.builder import Builder, Declined, require
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.ir.graph import OPSET, Graph, Tensor
from rknn_legalize.ir.operators import RESHAPES, permutation_of
from rknn_legalize.passes.blocks.maps import take
from rknn_legalize.records import SplitOutput

UNLIKE = 16  # beside a part this much larger, a part keeps at most 16 of int8's 256 levels
MOST_RUNS = 8  # outputs from one; past this, parts that take turns are gathered
_UNIT_RANGE = ("Sigmoid", "Softmax", "HardSigmoid", "Tanh")
_REARRANGING = (*RESHAPES, "Transpose")


@dataclass
class Part:
    indices: np.ndarray  # along the axis on which its output is divided
    leaves: list[Tensor]  # that its values come from


@dataclass
class Division:
    output: str
    axis: int
    parts: list[Part]
    least: float  # the peak of the smallest leaf
    most: float

    @property
    def is_unlike(self) -> bool:
        return self.most > UNLIKE * self.least


@dataclass
class Joined:
    """An output that any chain of Concat, Reshape and Transpose makes of several leaves."""

    name: str
    leaves: list[Tensor]
    sources: np.ndarray  # for each of its values, the number of the leaf

    def along(self, axis: int) -> list[Part]:
        """Indices that hold values of the same leaves make a part."""
        rows = np.moveaxis(self.sources, axis, 0).reshape(self.sources.shape[axis], -1)
        holds = np.zeros((len(rows), len(self.leaves)), bool)
        np.put_along_axis(holds, rows, True, axis=1)
        _, firsts, kinds = np.unique(holds, axis=0, return_index=True, return_inverse=True)
        return [
            Part(
                np.flatnonzero(kinds.ravel() == kinds.flat[first]),
                [self.leaves[number] for number in np.flatnonzero(holds[first])],
            )
            for first in sorted(firsts)
        ]

    def divided(self, peaks: Mapping[str, float]) -> Division:
        """Along the axis that leaves the least difference of range within a part."""

        def sizes(leaves: list[Tensor]) -> list[float]:
            return [peak for leaf in leaves if (peak := _peak(leaf, peaks))] or [1.0]

        def rank(parts: list[Part]) -> tuple[float, int]:
            return max(max(sizes(p.leaves)) / min(sizes(p.leaves)) for p in parts), len(parts)

        choices = [self.along(axis) for axis in range(self.sources.ndim)]
        axis = min(range(len(choices)), key=lambda each: rank(choices[each]))
        every = sizes(self.leaves)
        return Division(self.name, axis, choices[axis], min(every), max(every))


def joined_outputs(graph: Graph) -> list[Joined]:
    found = []
    for name, tensor in zip(graph.output_names, graph.outputs, strict=True):
        if tensor.behind(*_REARRANGING).made_by("Concat") and tensor.dtype.kind == "f":
            leaves: dict[Tensor, int] = {}
            sources = _sources(tensor, leaves)
            if tensor.size and all(leaf.data is None for leaf in leaves):
                found.append(Joined(name, list(leaves), sources))
    return found


def _sources(tensor: Tensor, leaves: dict[Tensor, int]) -> np.ndarray:
    node = tensor.behind(*_REARRANGING).made_by("Concat") and tensor.producer
    if not node:
        return np.full(tensor.shape, leaves.setdefault(tensor, len(leaves)), np.int32)
    if node.kind == "Concat":
        return np.concatenate([_sources(part, leaves) for part in node.inputs], node.attrs["axis"])
    inner = _sources(node.x, leaves)
    if node.kind == "Transpose":
        return inner.transpose(permutation_of(node))
    return inner.reshape(tensor.shape)


def _peak(leaf: Tensor, peaks: Mapping[str, float]) -> float:
    """On random inputs a score stays near 0, although it can reach 1."""
    return 1.0 if _source_of(leaf).made_by(*_UNIT_RANGE) else peaks.get(leaf.name, 0.0)


def _source_of(leaf: Tensor) -> Tensor:
    return leaf.behind(*_REARRANGING, "Slice", "Split", "Gather")


def content_of(part: Part) -> str:
    """A guess, from what made it and from how many values it has."""
    if all(_source_of(x).made_by("Sigmoid", "Softmax", "HardSigmoid") for x in part.leaves):
        return "scores"
    return {4: "boxes", 2: "coordinates"}.get(len(part.indices), "values")


def _only(b: Builder, tensor: Tensor, wanted: np.ndarray) -> Tensor:
    """The wanted values, joined from their own leaves alone so that they get their own scale."""
    if wanted.all():
        return tensor
    axes = range(tensor.rank)
    kept = [np.flatnonzero(wanted.any(tuple(a for a in axes if a != axis))) for axis in axes]
    require(wanted[np.ix_(*kept)].all(), "the part is no box")
    node = tensor.made_by("Concat", *_REARRANGING)
    if not node:
        for axis, indices in enumerate(kept):
            tensor = take(b, tensor, axis, indices)
        return tensor
    if node.kind == "Transpose":
        perm = permutation_of(node)
        return b.transpose(_only(b, node.x, wanted.transpose(np.argsort(perm))), *perm)
    if node.kind != "Concat":
        return b.reshape(_only(b, node.x, wanted.reshape(node.x.shape)), *map(len, kept))
    axis = node.attrs["axis"]
    masks = np.split(wanted, np.cumsum([x.shape[axis] for x in node.inputs])[:-1], axis)
    pairs = zip(node.inputs, masks, strict=True)
    return b.concat([_only(b, x, mask) for x, mask in pairs if mask.any()], axis)


def _in_order(parts: list[Part]) -> list[Part]:
    """As runs of neighbours, if they are few: then a plain Concat gives the output."""
    runs = [
        Part(run, part.leaves)
        for part in parts
        for run in np.split(part.indices, np.flatnonzero(np.diff(part.indices) > 1) + 1)
    ]
    return sorted(runs, key=lambda run: run.indices[0]) if len(runs) <= MOST_RUNS else parts


def split_outputs(
    graph: Graph, chosen: list[Division], evaluate: Evaluate
) -> tuple[dict[str, Tensor], list[SplitOutput]]:
    """The graph's outputs, with the parts in the place of each whole that can be split."""
    names = Names([*graph.output_names, *(t.name for n in graph.nodes() for t in n.outputs)])
    wholes = dict(zip(graph.output_names, graph.outputs, strict=True))
    outputs, splits = {name: {name: whole} for name, whole in wholes.items()}, []
    for division in chosen:
        name, axis, parts = division.output, division.axis, _in_order(division.parts)
        b, tensors = Builder(evaluate, name), []
        try:
            for part in parts:
                wanted = np.zeros(wholes[name].shape, bool)
                np.moveaxis(wanted, axis, 0)[part.indices] = True
                tensors.append(_only(b, wholes[name], wanted))
        except Declined:
            for node in reversed(b.nodes):
                node.release()
            continue
        outputs[name] = {names.fresh(f"{name}_{i}"): tensor for i, tensor in enumerate(tensors)}
        order = np.argsort(np.concatenate([part.indices for part in parts])).tolist()
        split = SplitOutput(name, list(outputs[name]), axis, list(map(content_of, parts)))
        split.order = [] if order == sorted(order) else order
        splits.append(split)
    return {name: tensor for each in outputs.values() for name, tensor in each.items()}, splits


def joined_warning(division: Division, advice: str) -> str:
    return (
        f'The output "{division.output}" joins values up to {division.most:.3g} with values up to '
        f"{division.least:.3g}. In int8 they share one scale, and the small ones, such as scores, "
        f"are lost.{advice and f' Use {advice}.'}"
    )


def joining(splits: Sequence[SplitOutput], parts: Sequence[Source]) -> Source:
    """The model that makes the original's outputs of what these give."""
    declared = {value.name: value for part in parts for value in part.model.graph.output}
    nodes, orders = [], {}
    for split in splits:
        joined, order = f"{split.output}/joined", f"{split.output}/order"
        result = joined if split.order else split.output
        nodes.append(helper.make_node("Concat", split.parts, [result], axis=split.axis))
        if split.order:
            orders[order] = np.array(split.order, np.int64)
            nodes.append(
                helper.make_node("Gather", [joined, order], [split.output], axis=split.axis)
            )
    inputs = [declared[name] for split in splits for name in split.parts]
    outputs = [onnx.ValueInfoProto(name=split.output) for split in splits]
    graph, opsets = (
        helper.make_graph(nodes, "join", inputs, outputs),
        [helper.make_opsetid("", OPSET)],
    )
    return Source(helper.make_model(graph, ir_version=9, opset_imports=opsets), orders)
