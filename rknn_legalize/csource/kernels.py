"""The loops of the operators that move, reduce or multiply tensors."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from rknn_legalize.csource import text
from rknn_legalize.csource.function import Function, Index, View
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.operators import RESHAPES, pads_of, permutation_of, reduced_axes, slices_of
from rknn_legalize.ir.window import window_of

Kernel = Callable[[Function, Node], None]
KERNELS: dict[str, Kernel] = {}


def kernel(*ops: str) -> Callable[[Kernel], Kernel]:
    def register(function: Kernel) -> Kernel:
        KERNELS.update(dict.fromkeys(ops, function))
        return function

    return register


def with_position(index: Index, axis: int, position: str) -> list[str]:
    return [*index[:axis], position, *index[axis + 1 :]]


def _but_one(shape: Sequence[int], *axes: int) -> list[int]:
    return [1 if axis in axes else size for axis, size in enumerate(shape)]


def axis_of(node: Node) -> int:
    return int(node.attrs["axis"] % node.x.rank)


@kernel(*RESHAPES, "Identity")
def reshape(f: Function, node: Node) -> None:
    x = f[node.x]
    if x.is_dense:
        f.alias(node.y, node.x, View.dense(x.array, node.y.shape, x.offset))
    else:
        y = f.result(node.y)
        f.copy(x, View.dense(y.array, x.shape, y.offset))


@kernel("Transpose")
def transpose(f: Function, node: Node) -> None:
    f.alias(node.y, node.x, f[node.x].turned(permutation_of(node)))


@kernel("Slice")
def cut(f: Function, node: Node) -> None:
    view = f[node.x]
    for axis, kept in enumerate(slices_of(node) or ()):
        view = view.cut(axis, kept)
    f.alias(node.y, node.x, view)


@kernel("Split")
def split(f: Function, node: Node) -> None:
    axis, start = axis_of(node), 0
    for part in node.outputs:
        f.alias(part, node.x, f[node.x].cut(axis, range(start, start := start + part.shape[axis])))


@kernel("Expand")
def expand(f: Function, node: Node) -> None:
    x, added = f[node.x], node.y.rank - node.x.rank
    kept = [stride if size > 1 else 0 for size, stride in zip(x.shape, x.strides, strict=True)]
    f.alias(node.y, node.x, replace(x, shape=node.y.shape, strides=(*[0] * added, *kept)))


@kernel("Concat")
def concat(f: Function, node: Node) -> None:
    y, axis, start = f.result(node.y), axis_of(node), 0
    for part in node.inputs:
        f.copy(f[part], y.cut(axis, range(start, start := start + part.shape[axis])))


def _origins(node: Node, axis: int) -> np.ndarray:
    """For each position of a Pad's or a Tile's result, that of its input; -1 is the filling."""
    positions = np.arange(node.x.shape[axis], dtype=np.int32)
    if node.op == "Tile":
        return np.resize(positions, node.y.shape[axis])
    before, after = (pads_of(node) or [])[axis]
    kept = positions[max(-before, 0) : len(positions) + min(after, 0)]
    filling = {"constant_values": -1} if node.attrs["mode"] == "constant" else {}
    return np.pad(kept, (max(before, 0), max(after, 0)), node.attrs["mode"], **filling)


@kernel("Pad", "Tile")
def look_up(f: Function, node: Node) -> None:
    y = f.result(node.y)
    with f.loops(y.shape) as index:
        source, tests = list(index), []
        for axis, size in enumerate(node.x.shape):
            if not np.array_equal(origins := _origins(node, axis), range(size)):
                source[axis] = f.constant(origins).at([index[axis]])
                tests += [f"{source[axis]} < 0"] if origins.min(initial=0) < 0 else []
        value = f[node.x].at(source)
        if tests:
            filling = f.value(given, index) if (given := node.input(2)) else "0"
            value = f"{' || '.join(tests)} ? {filling} : {value}"
        f.line(f"{y.at(index)} = {value};")


@kernel("Gather", "GatherElements")
def gather(f: Function, node: Node) -> None:
    y, axis, picks = f.result(node.y), axis_of(node), node.inputs[1]
    size = node.x.shape[axis]
    with f.loops(y.shape) as index:
        if node.op == "Gather":
            stop = axis + picks.rank
            own, source = index[axis:stop], [*index[:axis], "at", *index[stop:]]
        else:
            own, source = index, with_position(index, axis, "at")
        f.line(f"int64_t at = {f.value(picks, own)};")
        f.line(f"if (at < 0) at += {size};")
        f.line(f"if (at < 0 || at >= {size}) return -1;")
        f.line(f"{y.at(index)} = {f[node.x].at(source)};")


def _addressed(f: Function, node: Node, outer: Index) -> list[str]:
    """Declares the position that the last axis of the indices holds."""
    picks, position = node.inputs[1], []
    for axis, size in enumerate(node.x.shape[: picks.shape[-1]]):
        position.append(at := f"at{axis}")
        f.line(f"int64_t {at} = {f.value(picks, [*outer, str(axis)])};")
        f.line(f"if ({at} < 0) {at} += {size};")
        f.line(f"if ({at} < 0 || {at} >= {size}) return -1;")
    return position


@kernel("GatherND")
def gather_by_position(f: Function, node: Node) -> None:
    y, outer = f.result(node.y), node.inputs[1].rank - 1
    with f.loops(y.shape) as index:
        source = [*_addressed(f, node, index[:outer]), *index[outer:]]
        f.line(f"{y.at(index)} = {f[node.x].at(source)};")


@kernel("ScatterND")
def scatter(f: Function, node: Node) -> None:
    y, outer, updates = f.result(node.y), node.inputs[1].rank - 1, node.inputs[2]
    with f.loops(y.shape) as index:
        f.line(f"{y.at(index)} = {f.value(node.x, index)};")
    with f.loops(updates.shape) as index:
        destination = [*_addressed(f, node, index[:outer]), *index[outer:]]
        f.line(f"{y.at(destination)} = {f.value(updates, index)};")


@kernel("Trilu")
def triangle(f: Function, node: Node) -> None:
    y, side = f.result(node.y), ">=" if node.attrs["upper"] else "<="
    with f.loops(y.shape) as index:
        diagonal = f.value(given, []) if (given := node.input(1)) else "0"
        is_kept = f"{index[-1]} - {index[-2]} {side} {diagonal}"
        f.line(f"{y.at(index)} = {is_kept} ? {f[node.x].at(index)} : 0;")


@kernel("Clip")
def clip(f: Function, node: Node) -> None:
    y = f.result(node.y, [node.x])
    with f.loops(y.shape) as index:
        f.line(f"{text.TYPES[node.y.dtype]} value = {f[node.x].at(index)};")
        for beyond, limit in zip("<>", map(node.input, (1, 2)), strict=True):
            if limit:
                f.line(f"if (value {beyond} {f.value(limit, [])}) value = {f.value(limit, [])};")
        f.line(f"{y.at(index)} = value;")


_STEPS = {
    "ReduceSum": "total += value;",
    "ReduceMean": "total += value;",
    "ReduceProd": "total *= value;",
    "ReduceMax": "if (value > total) total = value;",
    "ReduceMin": "if (value < total) total = value;",
}


@kernel(*_STEPS)
def reduce(f: Function, node: Node) -> None:
    x, axes, result = f[node.x], reduced_axes(node) or [], f.result(node.y)
    y = View.dense(result.array, _but_one(x.shape, *axes), result.offset)
    summed = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    element = text.TYPES[node.x.dtype]
    with f.loops(y.shape) as index:
        start = {"ReduceSum": "0", "ReduceMean": "0", "ReduceProd": "1"}.get(node.op, x.at(index))
        f.line(f"{'double' if element == 'float' else element} total = {start};")
        with f.loops(summed, "k") as inner:
            source = [inner[axis] if axis in axes else index[axis] for axis in range(len(index))]
            f.line(f"const {element} value = {x.at(source)};")
            f.line(_STEPS[node.op])
        count = "".join(f" / {x.shape[axis]}" for axis in axes) if node.op == "ReduceMean" else ""
        f.line(f"{y.at(index)} = ({element})(total{count});")


@kernel("ArgMax", "ArgMin")
def arg_extreme(f: Function, node: Node) -> None:
    x, axis, result = f[node.x], axis_of(node), f.result(node.y)
    y = View.dense(result.array, _but_one(x.shape, axis), result.offset)
    beats = {"ArgMax": ">", "ArgMin": "<"}[node.op]
    beats += "=" if node.attrs["select_last_index"] else ""
    with f.loops(y.shape) as index:
        f.line("int best = 0;")
        with f.loops([x.shape[axis]], "k") as (k,):
            this, best = (x.at(with_position(index, axis, position)) for position in (k, "best"))
            f.line(f"if ({this} {beats} {best}) best = {k};" if k != "0" else ";")
        f.line(f"{y.at(index)} = best;")


@kernel("TopK")
def top_k(f: Function, node: Node) -> None:
    """By insertion into the sorted results, so that the earlier of equal values stays ahead."""
    x, axis, (values, places) = f[node.x], axis_of(node), map(f.result, node.outputs)
    count, beats = values.shape[axis], ">" if node.attrs["largest"] else "<"
    with f.loops(_but_one(x.shape, axis)) as index, f.loops([x.shape[axis]], "k") as (k,):
        here, ahead = with_position(index, axis, "at"), with_position(index, axis, "(at - 1)")
        f.line(f"const {text.TYPES[node.x.dtype]} value = {x.at(with_position(index, axis, k))};")
        f.line(f"int at = {k} < {count} ? {k} : {count};")
        with f.block(f"for (; at > 0 && value {beats} {values.at(ahead)}; at--)"):
            f.line(f"if (at == {count}) continue;")
            f.line(f"{values.at(here)} = {values.at(ahead)};")
            f.line(f"{places.at(here)} = {places.at(ahead)};")
        with f.block(f"if (at < {count})"):
            f.line(f"{values.at(here)} = value;")
            f.line(f"{places.at(here)} = {k};")


@kernel("CumSum")
def accumulate(f: Function, node: Node) -> None:
    x, y, axis = f[node.x], f.result(node.y), node.inputs[1].array.item() % node.x.rank
    if node.attrs["reverse"]:
        x, y = (view.cut(axis, range(x.shape[axis])[::-1]) for view in (x, y))
    with f.loops(_but_one(x.shape, axis)) as index:
        f.line(f"{text.TYPES[node.x.dtype]} total = 0;")
        with f.loops([x.shape[axis]], "k") as (k,):
            here = with_position(index, axis, k)
            steps = [f"total += {x.at(here)};", f"{y.at(here)} = total;"]
            for step in reversed(steps) if node.attrs["exclusive"] else steps:
                f.line(step)


@kernel("MatMul")
def matmul(f: Function, node: Node) -> None:
    a, b, result = f[node.x], f[node.inputs[1]], f.result(node.y)
    rows, columns = len(a.shape) > 1, len(b.shape) > 1
    with f.loops(result.shape) as index:
        batch = list(index)
        column = [batch.pop()] if columns else []
        row = [batch.pop()] if rows else []
        f.line(f"{text.TYPES[node.y.dtype]} total = 0;")
        with f.loops([a.shape[-1]], "k") as (k,):
            f.line(f"total += {a.at([*batch, *row, k])} * {b.at([*batch, k, *column])};")
        f.line(f"{result.at(index)} = total;")


def _tap(f: Function, node: Node, plane: Index, taps: Index) -> tuple[list[str], str]:
    """Declares the input's position for these taps. Gives it, and the test that it is inside."""
    position, tests = [], []
    for number, (axis, out, tap) in enumerate(zip(window_of(node).axes, plane, taps, strict=True)):
        position.append(p := f"p{number}")
        f.line(f"const int {p} = {out} * {axis.stride} + {tap} * {axis.dilation} - {axis.before};")
        tests.append(f"{p} >= 0 && {p} < {axis.size}")
    return position, " && ".join(tests)


@kernel("Conv")
def convolve(f: Function, node: Node) -> None:
    x, weight, y, window = f[node.x], f[node.inputs[1]], f.result(node.y), window_of(node)
    per_group = window.filters // window.group
    with f.loops(y.shape) as index:
        batch, filter_, *plane = index
        bias: Tensor | None = node.input(2)
        f.line(f"{text.TYPES[node.y.dtype]} total = {f.value(bias, [filter_]) if bias else 0};")
        with f.loops(weight.shape[1:], "k") as (depth, *taps):
            position, inside = _tap(f, node, plane, taps)
            channel = f"({filter_} / {per_group} * {weight.shape[1]} + {depth})"
            value = x.at([batch, channel if window.group > 1 else depth, *position])
            f.line(f"if ({inside}) total += {value} * {weight.at([filter_, depth, *taps])};")
        f.line(f"{y.at(index)} = total;")


@kernel("MaxPool", "AveragePool")
def pool(f: Function, node: Node) -> None:
    x, y, axes = f[node.x], f.result(node.y), window_of(node).axes
    with f.loops(y.shape) as index:
        f.line(
            "float total = -INFINITY;" if node.op == "MaxPool" else "float total = 0, count = 0;"
        )
        with f.loops([axis.kernel for axis in axes], "k") as taps:
            position, inside = _tap(f, node, index[2:], taps)
            value = x.at([*index[:2], *position])
            if node.op == "MaxPool":
                f.line(f"if ({inside} && {value} > total) total = {value};")
            else:
                padded = (f"{p} < {a.size + a.after}" for p, a in zip(position, axes, strict=True))
                counted = " && ".join(padded) if node.attrs["count_include_pad"] else inside
                f.line(f"if ({inside}) total += {value};")
                f.line(f"if ({counted}) count++;")
        f.line(f"{y.at(index)} = {'total' if node.op == 'MaxPool' else 'total / count'};")
