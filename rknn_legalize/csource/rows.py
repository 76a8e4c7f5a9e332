"""The loops of the operators that select rows, or that work on a number of rows that varies."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import numpy_helper

from rknn_legalize.csource import text
from rknn_legalize.csource.bounds import Length, NoKernel, lengths_in
from rknn_legalize.csource.function import Function, View
from rknn_legalize.csource.kernels import KERNELS, Kernel, axis_of, with_position
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.operators import RESHAPES

ROW_KERNELS: dict[str, Kernel] = {}


def kernel(*ops: str) -> Callable[[Kernel], Kernel]:
    def register(function: Kernel) -> Kernel:
        ROW_KERNELS.update(dict.fromkeys(ops, function))
        return function

    return register


def _measure(f: Function, node: Node, size: int, value: str) -> None:
    if isinstance(size, Length) and size.owner is node:
        f.line(f"if (({value}) < 0 || ({value}) > {int(size)}) return -1;")
        f.line(f"{size} = (int)({value});")


def _product(sizes: tuple[int, ...]) -> str:
    return " * ".join(f"{size}" for size in sizes) or "1"


def _entry(f: Function, vector: Tensor, place: int) -> str:
    if vector.data is not None:
        return text.literal(vector.data.flat[place])
    return f[vector].at([str(place)])


def _require(condition: object, node: Node) -> None:
    if not condition:
        raise NoKernel(f'there is no C for this form of {node.op} "{node.origin}"')


def packed(f: Function, source: View, array: str, offset: int = 0) -> None:
    """In order, with no room between the rows."""
    with f.block():
        f.line(f"int next = {offset};")
        with f.loops(source.shape) as index:
            f.line(f"{array}[next++] = {source.at(index)};")


@kernel("Shape")
def sizes(f: Function, node: Node) -> None:
    y = f.result(node.y)
    for place, size in enumerate(node.x.shape[node.attrs.get("start") : node.attrs.get("end")]):
        f.line(f"{y.at([str(place)])} = {size};")


@kernel("Size")
def size(f: Function, node: Node) -> None:
    f.line(f"{f.result(node.y).at([])} = {_product(node.x.shape)};")


@kernel("NonZero")
def non_zero(f: Function, node: Node) -> None:
    x, y, found = f[node.x], f.result(node.y), node.y.shape[1]
    f.line(f"{found} = 0;")
    with f.loops(x.shape) as index, f.block(f"if ({x.at(index)})"):
        for axis, position in enumerate(index):
            f.line(f"{y.at([str(axis), f'{found}'])} = {position};")
        f.line(f"{found}++;")


def _declare_box(f: Function, node: Node, batch: str, box: str, name: str) -> None:
    """Its low and high ends on each axis, and its area."""
    at = [f[node.x].at([batch, box, str(place)]) for place in range(4)]
    for axis in range(2):
        one, other = at[axis], at[axis + 2]
        if node.attrs["center_point_box"]:
            low, high = f"{one} - {other} / 2", f"{one} + {other} / 2"
        else:
            low, high = (f"{one} {order} {other} ? {one} : {other}" for order in "<>")
        f.line(f"const float {name}_low{axis} = {low}, {name}_high{axis} = {high};")
    f.line(
        f"const float {name}_area = ({name}_high0 - {name}_low0) * ({name}_high1 - {name}_low1);"
    )


@kernel("NonMaxSuppression")
def suppress(f: Function, node: Node) -> None:
    """The best that is left is kept, and those that it overlaps leave the list."""
    scores, y, found = f[node.inputs[1]], f.result(node.y), node.y.shape[0]
    left = f.result(scratch := Tensor(np.dtype("int32"), scores.shape[2:]))
    most, overlap, least = (x and f.value(x, ["0"] * x.rank) for x in map(node.input, (2, 3, 4)))
    f.line(f"{found} = 0;")
    with f.loops(scores.shape[:2]) as (batch, kind):

        def score(box: str) -> str:
            return scores.at([batch, kind, box])

        f.line("int count = 0;")
        with f.loops(scores.shape[2:], "k") as (k,):
            f.line(f"if ({f'{score(k)} > {least}' if least else 1}) {left.at(['count++'])} = {k};")
        with f.block(f"for (int64_t kept = 0; count && kept < {most or 0}; kept++)"):
            f.line(f"int best = {left.at(['0'])}, staying = 0;")
            with f.block("for (int k = 1; k < count; k++)"):
                f.line(f"if ({score(left.at(['k']))} > {score('best')}) best = {left.at(['k'])};")
            for place, value in enumerate((batch, kind, "best")):
                f.line(f"{y.at([f'{found}', str(place)])} = {value};")
            f.line(f"{found}++;")
            _declare_box(f, node, batch, "best", "own")
            with f.block("for (int k = 0; k < count; k++)"):
                f.line(f"const int box = {left.at(['k'])};")
                _declare_box(f, node, batch, "box", "other")
                for n in "01":
                    ends = f"fminf(own_high{n}, other_high{n}) - fmaxf(own_low{n}, other_low{n})"
                    f.line(f"const float side{n} = {ends};")
                f.line("const float shared = side0 > 0 && side1 > 0 ? side0 * side1 : 0;")
                share = "shared / (own_area + other_area - shared)"
                f.line(f"const int overlaps = shared > 0 && {share} > {overlap or 0};")
                f.line(f"if (box != best && !overlaps) {left.at(['staying++'])} = box;")
            f.line("count = staying;")
    f.release(scratch)


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1 or isinstance(size, Length)]


@kernel(*RESHAPES, "Identity")
def reshape(f: Function, node: Node) -> None:
    x, shape = f[node.x], node.y.shape
    if not lengths_in((*x.shape, *shape)):
        return KERNELS[node.kind](f, node)
    for axis, size in enumerate(shape):
        others = _product((*shape[:axis], *shape[axis + 1 :]))
        is_alone = len(lengths_in(shape)) == 1
        if isinstance(size, Length) and size.owner is node:
            given = (
                f"{_product(x.shape)} / ({others})" if is_alone else _entry(f, node.inputs[1], axis)
            )
            _measure(f, node, size, given)
    before, after = _long_axes(x.shape), _long_axes(shape)
    if [f"{x.shape[axis]}" for axis in before] == [f"{shape[axis]}" for axis in after]:
        strides = dict(zip(after, (x.strides[axis] for axis in before), strict=True))
        kept = tuple(strides.get(axis, 0) for axis in range(len(shape)))
        return f.alias(node.y, node.x, replace(x, shape=shape, strides=kept))
    flat = f.result(scratch := Tensor(node.x.dtype, [max(node.x.size, node.y.size)]))
    packed(f, x, flat.array, flat.offset)
    y = f.result(node.y)
    with f.block():
        f.line(f"int next = {flat.offset};")
        with f.loops(shape) as index:
            f.line(f"{y.at(index)} = {flat.array}[next++];")
    f.release(scratch)


@kernel("Slice")
def cut(f: Function, node: Node) -> None:
    x, (starts, stops), source = f[node.x], node.inputs[1:3], {}
    _require(all(node.data(place) is not None for place in (3, 4) if node.input(place)), node)
    axes = range(starts.size) if (given := node.data(3)) is None else given % node.x.rank
    steps = [1] * starts.size if (given := node.data(4)) is None else given.tolist()
    with f.block():
        for place, (axis, step) in enumerate(zip(axes, steps, strict=True)):
            size, (first, last) = x.shape[axis], (f"first{place}", f"last{place}")
            low, high = (0, f"{size}") if step > 0 else (-1, f"{size} - 1")
            for name, vector in ((first, starts), (last, stops)):
                f.line(f"int64_t {name} = {_entry(f, vector, place)};")
                f.line(f"if ({name} < 0) {name} += {size};")
                f.line(f"{name} = {name} < {low} ? {low} : {name} > {high} ? {high} : {name};")
            span = f"({last} - {first})" if step > 0 else f"({first} - {last})"
            f.line(f"const int64_t kept{place} = {span} > 0 ? ({span} - 1) / {abs(step)} + 1 : 0;")
            _measure(f, node, node.y.shape[axis], f"kept{place}")
            f.line(f"if (kept{place} < {node.y.shape[axis]}) return -1;")
            source[axis] = first, step
        y = f.result(node.y)
        with f.loops(y.shape) as index:
            at = [
                f"({source[a][0]} + {i} * {source[a][1]})" if a in source else i
                for a, i in enumerate(index)
            ]
            f.line(f"{y.at(index)} = {x.at(at)};")


@kernel("Pad")
def pad(f: Function, node: Node) -> None:
    _require(node.attrs["mode"] == "constant" and not node.input(3), node)
    x, amounts, rank = f[node.x], node.inputs[1], node.x.rank
    for axis, size in enumerate(node.y.shape):
        added = " + ".join(_entry(f, amounts, place) for place in (axis, axis + rank))
        _measure(f, node, size, f"{x.shape[axis]} + {added}")
    y = f.result(node.y)
    with f.loops(y.shape) as index:
        for axis, position in enumerate(index):
            f.line(f"const int64_t p{axis} = {position} - {_entry(f, amounts, axis)};")
        inside = " && ".join(f"p{a} >= 0 && p{a} < {size}" for a, size in enumerate(x.shape))
        filling = f.value(given, index) if (given := node.input(2)) else "0"
        f.line(f"{y.at(index)} = {inside} ? {x.at([f'p{a}' for a in range(rank)])} : {filling};")


@kernel("Concat")
def concat(f: Function, node: Node) -> None:
    axis, starts = axis_of(node), ["0"]
    _measure(f, node, node.y.shape[axis], " + ".join(f"{x.shape[axis]}" for x in node.inputs))
    y = f.result(node.y)
    for part in node.inputs:
        with f.loops(part.shape) as index:
            shifted = with_position(index, axis, f"({' + '.join([*starts, index[axis]])})")
            f.line(f"{y.at(shifted)} = {f.value(part, index)};")
        starts.append(f"{part.shape[axis]}")


@kernel("Expand")
def expand(f: Function, node: Node) -> None:
    wanted = node.inputs[1]
    for place, size in enumerate(node.y.shape[node.y.rank - wanted.size :]):
        _measure(f, node, size, _entry(f, wanted, place))
    KERNELS["Expand"](f, node)


@kernel("ConstantOfShape")
def fill(f: Function, node: Node) -> None:
    given = numpy_helper.to_array(node.attrs["value"].t).flat[0] if "value" in node.attrs else 0.0
    for place, size in enumerate(node.y.shape):
        _measure(f, node, size, _entry(f, node.x, place))
    y = f.result(node.y)
    with f.loops(y.shape) as index:
        f.line(f"{y.at(index)} = {text.literal(given)};")


@kernel("Range")
def count_up(f: Function, node: Node) -> None:
    start, stop, step = (f.value(each, []) for each in node.inputs)
    _measure(f, node, node.y.shape[0], f"fmax(ceil((double)({stop} - {start}) / {step}), 0)")
    y = f.result(node.y)
    with f.loops(y.shape) as index:
        f.line(f"{y.at(index)} = {start} + {index[0]} * {step};")


@kernel("TopK")
def top_k(f: Function, node: Node) -> None:
    axis = axis_of(node)
    _measure(f, node, node.y.shape[axis], _entry(f, node.inputs[1], 0))
    f.line(f"if ({node.y.shape[axis]} > {node.x.shape[axis]}) return -1;")
    KERNELS["TopK"](f, node)


def varies(node: Node) -> bool:
    """Whether a length, or where a cut or a padding starts, is known only when it runs."""
    parameters = node.inputs[1:] if node.kind in ("Slice", "Pad") else []
    is_computed = any(x.data is None and not x.absent for x in parameters)
    return is_computed or any(lengths_in(x.shape) for x in (*node.inputs, *node.outputs))
