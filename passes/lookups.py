"""One-hot codes of token ids, as rows of a table."""

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.facts import one_hot_classes
from rknn_legalize.ir.graph import FLOAT, Node, Tensor
from rknn_legalize.ir.operators import RESHAPES
from rknn_legalize.passes.blocks.maps import affordable
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target, forms


def _ids_and_classes(node: Node) -> tuple[Tensor, int] | None:
    """If the node gives a one-hot code along its last axis."""
    code = node if node.op == "OneHot" else node.x.made_by("Equal")
    if not code or not (classes := one_hot_classes(code)) or node.y.dtype != FLOAT:
        return None
    spread = next(x for x in code.inputs if x.data is None)
    ids = expand.x if (expand := spread.made_by("Expand")) else spread
    has_one_for_each_code = node.op == "OneHot" or ids.shape[-1:] == (1,)
    is_whole = ids.size * classes == node.y.size
    return (ids.behind(*RESHAPES), classes) if has_one_for_each_code and is_whole else None


@rule("Cast", "OneHot", stage="simplify")
def look_up_one_hot(node: Node, target: Target, b: Builder) -> Tensor | None:
    """Cast(ids == [0, 1, .. n - 1]) = [I; 0][ids], on a chip that cannot compare"""
    if target.placement(forms.EQUAL) != "none" or not (found := _ids_and_classes(node)):
        return None
    ids, classes = found
    require(ids.dtype == np.int32 and not ids.producer, "the ids are not an int32 input")
    affordable(3 * classes, classes)
    # The rows of zeros are for ids that are no class. OneHot counts negative ones from the end.
    blocks = [np.eye(classes), np.zeros((classes, classes))]
    if node.op == "OneHot":
        off, on = node.inputs[2].array
        table = off + (on - off) * np.concatenate([*blocks, np.eye(classes)])
    else:
        table = np.concatenate(blocks)
    return b.reshape(b.Gather(table.astype(FLOAT), ids, axis=0), *node.y.shape)


@rule("MatMul", stage="simplify")
def multiply_table(node: Node, target: Target, b: Builder) -> Tensor | None:
    """T[ids] W = (T W)[ids], for a one-hot T, or where that table is no larger"""
    rows, weight = node.x.behind(*RESHAPES), node.data(1)
    lookup = rows.only_from("Gather")
    if not lookup or weight is None or weight.ndim != 2 or node.tested:
        return None
    table = lookup.x.data
    if table is None or table.shape[1:] != weight.shape[:1] or lookup.attrs["axis"]:
        return None
    if weight.shape[1] > weight.shape[0] and not np.isin(table, (0, 1)).all():
        return None
    return b.reshape(b.Gather(table @ weight, lookup.inputs[1], axis=0), *node.y.shape)
