"""Outputs that join parts of unlike range, which one int8 scale would ruin."""

from collections.abc import Mapping
from dataclasses import dataclass

from rknn_legalize.formats.protos import Names
from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.ir.graph import Graph, Node, Tensor
from rknn_legalize.ir.operators import RESHAPES, permutation_of
from rknn_legalize.records import SplitOutput

UNLIKE = 16  # beside a part this much larger, a part keeps at most 16 of int8's 256 levels
_UNIT_RANGE = ("Sigmoid", "Softmax", "HardSigmoid", "Tanh")


@dataclass
class Joined:
    """An output that is a Concat, perhaps behind Transposes."""

    name: str
    parts: list[Tensor]
    axis: int
    perm: list[int]


def joined_outputs(graph: Graph) -> list[Joined]:
    found = []
    for name, tensor in zip(graph.output_names, graph.outputs, strict=True):
        perm = list(range(tensor.rank))
        while node := tensor.made_by("Transpose"):
            tensor, perm = node.x, [permutation_of(node)[axis] for axis in perm]
        if (concat := tensor.made_by("Concat")) and tensor.dtype.kind == "f":
            axis = concat.attrs["axis"] % tensor.rank
            parts = _leaves(concat, axis)
            if all(part.data is None for part in parts):
                found.append(Joined(name, parts, axis, perm))
    return found


def _leaves(concat: Node, axis: int) -> list[Tensor]:
    parts: list[Tensor] = []
    for part in concat.inputs:
        inner = part.made_by("Concat")
        nested = inner and inner.attrs["axis"] % part.rank == axis
        parts += _leaves(inner, axis) if inner and nested else [part]
    return parts


def _unmoved(tensor: Tensor) -> Tensor:
    while node := tensor.made_by(*RESHAPES, "Transpose"):
        tensor = node.x
    return tensor


def _peak(part: Tensor, peaks: Mapping[str, float]) -> float:
    """On random inputs a score stays near 0, although it can reach 1."""
    return 1.0 if _unmoved(part).made_by(*_UNIT_RANGE) else peaks.get(part.name, 0.0)


def unlike_range(joined: Joined, peaks: Mapping[str, float]) -> tuple[float, float] | None:
    sizes = [peak for part in joined.parts if (peak := _peak(part, peaks))]
    return (min(sizes), max(sizes)) if sizes and max(sizes) > UNLIKE * min(sizes) else None


def _content(part: Tensor, axis: int) -> str:
    """A guess, from what made it and from how many values it has."""
    if _unmoved(part).made_by("Sigmoid", "Softmax", "HardSigmoid"):
        return "scores"
    return {4: "boxes", 2: "coordinates"}.get(part.shape[axis], "values")


def split_outputs(
    graph: Graph, chosen: list[Joined], evaluate: Evaluate
) -> tuple[dict[str, Tensor], list[SplitOutput]]:
    """The graph's outputs, with the parts in the place of each whole."""
    names = Names([*graph.output_names, *(t.name for n in graph.nodes() for t in n.outputs)])
    outputs = {name: [(name, t)] for name, t in zip(graph.output_names, graph.outputs, strict=True)}
    splits = []
    for joined in chosen:
        b = Builder(evaluate, joined.name)
        parts = [b.transpose(part, *joined.perm) for part in joined.parts]
        contents = [_content(part, joined.axis) for part in joined.parts]
        labels = [names.fresh(f"{joined.name}_{index}") for index in range(len(parts))]
        outputs[joined.name] = list(zip(labels, parts, strict=True))
        splits.append(SplitOutput(joined.name, labels, joined.perm.index(joined.axis), contents))
    return dict(pair for each in outputs.values() for pair in each), splits


def joined_warning(joined: Joined, low: float, high: float) -> str:
    return (
        f'The output "{joined.name}" joins values up to {high:.3g} with values up to {low:.3g}. In '
        "int8 they share one scale, and the small ones, such as scores, are lost. "
        "Use --split-outputs."
    )
