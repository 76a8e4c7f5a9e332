"""Applies the options that change a model's inputs and outputs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from rknn_legalize.errors import ModelError, UsageError, unknown
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.importer import import_graph
from rknn_legalize.formats.protos import Names, assign, given_names, graphs, needed_nodes, reads
from rknn_legalize.ir.builder import MAX_ELEMENTS
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.ir.graph import Tensor
from rknn_legalize.options import Options

LISTED_INPUTS = 3


def apply_options(
    source: Source, options: Options, evaluate: Evaluate, notes: list[str]
) -> list[str]:
    """Cuts the model and fixes its inputs. Returns the names of those that were symbolic."""
    if options.outputs:
        cut(source, {}, options.outputs)
    shapes, types = dict(options.input_shapes), {}
    given = {value.name for value in source.model.graph.input}
    for name in options.inputs:
        if name in shapes and name not in given:
            types[name] = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, shapes.pop(name))
    if types and len(types) == len(options.inputs):
        cut(source, types, ())
    symbolic = fix_shapes(source, shapes, notes)
    fix_values(source, options.fixed_inputs)
    if len(types) < len(options.inputs):
        tensors = import_graph(source, evaluate).tensors
        for name in (name for name in options.inputs if name not in types):
            if name not in tensors:
                raise unknown("tensor", name, tensors)
            if not tensors[name].static:
                raise UsageError(f'the shape of "{name}" is unknown: give it with --input-shape')
            types[name] = tensors[name].type_proto()
        cut(source, {name: types[name] for name in options.inputs}, ())
    return symbolic


def _input(graph: onnx.GraphProto, name: str) -> onnx.ValueInfoProto:
    inputs = {value.name: value for value in graph.input}
    if name not in inputs:
        raise unknown("input", name, inputs)
    return inputs[name]


def _spelled(value: onnx.ValueInfoProto) -> str:
    dims = value.type.tensor_type.shape.dim
    sizes = [str(d.dim_value) if d.dim_value > 0 else d.dim_param or "?" for d in dims]
    has_words = any(len(dim.dim_param) > 1 for dim in dims)
    return (" x " if has_words else "x").join(sizes)


def _length(symbol: str, given: Sequence[int]) -> int:
    if len(given) != 1 or given[0] < 1:
        raise UsageError(f'"{symbol}" is a symbolic size, and takes one positive number')
    return given[0]


def fix_shapes(source: Source, shapes: Mapping[str, Sequence[int]], notes: list[str]) -> list[str]:
    """Makes every input static, and returns the names of those that were not."""
    graph = source.model.graph
    for value in graph.input:
        if value.type.tensor_type.elem_type not in helper.get_all_tensor_dtypes():
            raise ModelError(f'the input "{value.name}" is not a tensor of a known type')
    symbolic = [value.name for value in graph.input if not Tensor.of_type(value.type).static]
    named = {d.dim_param for value in graph.input for d in value.type.tensor_type.shape.dim}
    named -= {"", *(value.name for value in graph.input)}
    symbols = {name: _length(name, shape) for name, shape in shapes.items() if name in named}
    for name, shape in (each for each in shapes.items() if each[0] not in named):
        if all(value.name != name for value in graph.input):
            raise unknown("input or symbolic size", name, {*named, *(v.name for v in graph.input)})
        kind = (value := _input(graph, name)).type.tensor_type
        if not kind.HasField("shape"):
            kind.shape.SetInParent()
            kind.shape.dim.extend(onnx.TensorShapeProto.Dimension() for _ in shape)
        if not kind.shape.dim and math.prod(shape) == 1 and shape:
            _give_axes(source, value, len(shape))
        pairs = list(zip(kind.shape.dim, shape, strict=False))
        clash = any(size < 1 or 0 < dim.dim_value != size for dim, size in pairs)
        if clash or len(shape) != len(kind.shape.dim):
            given = "x".join(map(str, shape))
            raise UsageError(f'the input "{name}" is {_spelled(value)}, and cannot be {given}')
        for dim, size in pairs:
            if dim.dim_param.isidentifier():
                symbols.setdefault(dim.dim_param, size)
            dim.dim_value = size
    unfixed, wanted = {}, dict[str, None]()
    for value in graph.input:
        kind, spelled = value.type.tensor_type, _spelled(value) or "of unknown rank"
        for dim in kind.shape.dim:
            if dim.dim_param in symbols:
                dim.dim_value = symbols[dim.dim_param]
        free = [axis for axis, dim in enumerate(kind.shape.dim) if dim.dim_value <= 0]
        if free == [0]:
            kind.shape.dim[0].dim_value = 1
            notes.append(f'The symbolic batch of the input "{value.name}" was set to 1.')
        elif free or not kind.HasField("shape"):
            unfixed[value.name] = spelled
            names = [kind.shape.dim[axis].dim_param for axis in free if axis]
            are_named = names and all(name.isidentifier() for name in names)
            wanted |= dict.fromkeys(
                [f"{n}=N" for n in names] if are_named else [f"{value.name}=DIMxDIMx..."]
            )
        if Tensor.of_type(value.type).size > MAX_ELEMENTS:
            raise ModelError(f'the input "{value.name}" has more than {MAX_ELEMENTS} elements')
    if unfixed:
        said = [f'the input "{name}" is {spelled}' for name, spelled in unfixed.items()]
        listed = ", ".join(said[:LISTED_INPUTS])
        flags = " ".join(f"--input-shape {each}" for each in wanted)
        raise UsageError(f"{listed}, and the toolkit needs fixed sizes: give them with {flags}")
    return symbolic


def _give_axes(source: Source, scalar: onnx.ValueInfoProto, rank: int) -> None:
    """The input gets axes of length 1, and its readers a Reshape that takes them off again."""
    graph = source.model.graph
    if any(value.name == scalar.name for value in graph.output):
        raise UsageError(f'the input "{scalar.name}" is an output too, and must keep its shape')
    nodes = [node for scope in graphs(graph) for node in scope.node]
    names = Names([*given_names(graph), *source.weights, *(y for n in nodes for y in n.output)])
    bare, no_axes = (names.fresh(f"{scalar.name}/{part}") for part in ("scalar", "shape"))
    for node in nodes:
        node.input[:] = [bare if name == scalar.name else name for name in node.input]
    source.weights[no_axes] = np.zeros(0, np.int64)
    graph.node.insert(0, helper.make_node("Reshape", [scalar.name, no_axes], [bare], bare))
    scalar.type.tensor_type.shape.dim.extend(
        onnx.TensorShapeProto.Dimension(dim_value=1) for _ in range(rank)
    )


def fix_values(source: Source, values: Mapping[str, Any]) -> None:
    graph = source.model.graph
    for name, given in values.items():
        tensor = Tensor.of_type((value := _input(graph, name)).type)
        try:
            array = np.asarray(given)
            with np.errstate(all="ignore"):
                typed = array.astype(tensor.dtype)
            kept = np.isfinite(typed) == np.isfinite(array.astype(float))
            if not (kept if tensor.dtype.kind == "f" else typed == array).all():
                raise ValueError
            full = array.size == tensor.size
            source.weights[name] = (
                typed.reshape(tensor.shape) if full else np.full(tensor.shape, typed)
            )
        except (ValueError, OverflowError, TypeError):
            raise UsageError(
                f'the input "{name}" is {tensor.dtype} {list(tensor.shape)}, and cannot be {given}'
            ) from None
        graph.input.remove(value)


def cut(source: Source, inputs: Mapping[str, onnx.TypeProto], outputs: Sequence[str]) -> None:
    """Keeps what lies between these tensors. An original input stays while it is still read."""
    graph = source.model.graph
    known = {name for node in graph.node for name in node.output} | given_names(graph)
    for name in (*inputs, *outputs):
        if name not in known:
            raise unknown("tensor", name, known)
    if outputs:
        assign(graph.output, [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(outputs)])
    nodes = needed_nodes(graph, [*given_names(graph), *source.weights, *inputs])
    read = {name for node in nodes for name in reads(node)} | {v.name for v in graph.output}
    if unread := [name for name in inputs if name not in read]:
        raise UsageError(f'no output depends on "{unread[0]}", so it cannot be an input')
    for node in nodes:  # another result of the same node may still be needed
        node.output[:] = [f"{name}/unused" if name in inputs else name for name in node.output]
    kept = [value for value in graph.input if value.name in read and value.name not in inputs]
    assign(graph.input, [helper.make_value_info(*item) for item in inputs.items()] + kept)
    assign(graph.node, nodes)
