"""What an output is, by the graph that makes it: classes or quantities, a list or a set."""

from rknn_legalize.ir.graph import Graph, Node, Tensor, ancestors
from rknn_legalize.ir.operators import ACTIVATIONS, MOVES, RESHAPES

_CHOOSING = ("ArgMax", "ArgMin", "TopK", "NonMaxSuppression")
_KEEP_CLASSES = MOVES | {"Cast", "Concat", "Mod", "Div", "Floor", "Add", "Sub", "Mul", "Where"}


def _is_a_position(choice: Node) -> bool:
    """The peak of a heat map, which may be a little off."""
    heat = choice.x.behind(*RESHAPES, *ACTIVATIONS, "Softmax")
    is_map = heat.rank == 4 and heat.made_by("Conv", "ConvTranspose", "Resize")
    is_across = choice.attrs.get("axis", 0) % choice.x.rank > 1
    return bool(is_map and is_across and heat.shape[:2] == choice.x.shape[:2])


def holds_classes(tensor: Tensor) -> bool:
    """Whether it names a choice. A count, or a number that was rounded, does not."""
    pending, seen = [tensor], set()
    while pending:
        if (current := pending.pop()) in seen or not (node := current.producer):
            continue
        seen.add(current)
        is_whole = current.dtype is not None and current.dtype.kind != "f"
        if current.dtype == bool:
            return True
        if is_whole and node.kind in _CHOOSING:
            return not (node.static and _is_a_position(node))
        if is_whole and node.kind == "Gather" and node.x.data is not None:  # a table of labels
            return True
        if node.kind in MOVES or node.kind == "Cast":
            pending.append(node.x)
        elif is_whole and node.kind in _KEEP_CLASSES:
            pending += node.inputs[1:] if node.kind == "Where" else node.inputs
    return False


def ranked_axes(graph: Graph) -> dict[str, int]:
    """The outputs that have a row for each winner of the last TopK, and the axis of those rows."""
    found = {}
    for name, tensor in zip(graph.output_names, graph.outputs, strict=True):
        rankings = [n for n in ancestors([tensor]) if n.kind == "TopK" and n.static]
        if rankings and tensor.static:
            winners = rankings[-1].y
            count = winners.shape[axis := rankings[-1].attrs["axis"] % winners.rank]
            axes = [each for each, size in enumerate(tensor.shape) if size == count > 1]
            if axes:
                found[name] = axis if axis in axes else axes[0]
    return found
