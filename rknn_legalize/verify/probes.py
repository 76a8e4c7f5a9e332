"""Copies of a model that show its inner tensors, take values in their place, or round otherwise."""

import zlib
from collections.abc import Iterable, Mapping

import numpy as np
import onnx
from onnx import helper, parser

from rknn_legalize.formats.files import Source
from rknn_legalize.formats.protos import assign, graphs
from rknn_legalize.formats.tidy import opset_of
from rknn_legalize.ir.folding import RANDOM
from rknn_legalize.ir.graph import Tensor

NOISE = 2.0**-20  # 8 of float32's last places: what a long sum gathers in rounding
GRAIN = 2.0**-24  # onnxruntime computes these in such steps, which is much near 0
_COARSE = frozenset("Sigmoid Softplus Elu Selu Celu Mish Gelu RNN GRU LSTM".split())
# Past this opset, older releases of onnxruntime have no random operator. Noise is then fed.
LAST_RANDOM_OPSET = 21
_TABLE, _TABLE_SIZE = "noise/table", 65521  # a prime, so that no axis is in step with it
_FED_NOISE = """<domain: "noise", opset_import: ["": %d]>
RandomUniformLike <low, high, seed> (x, table) => (y) {
    low = Constant <value_float: float = @low> ()
    high = Constant <value_float: float = @high> ()
    seed = Constant <value_float: float = @seed> ()
    one = Constant <value_int = 1> ()
    first = Cast <to = 7> (seed)
    count = Size (x)
    end = Add (first, count)
    places = Range (first, end, one)
    rows = Size (table)
    wrapped = Mod (places, rows)
    shares = Gather (table, wrapped)
    width = Sub (high, low)
    offsets = Mul (shares, width)
    flat = Add (offsets, low)
    shape = Shape (x)
    shaped = Reshape <allowzero = 1> (flat, shape)
    y = CastLike (shaped, x)
}"""


def produced(source: Source) -> set[str]:
    return {name for node in source.model.graph.node for name in node.output}


def forced_name(name: str) -> str:
    return f"{name}/forced"


def _redirect(graph: onnx.GraphProto, renamed: Mapping[str, str]) -> None:
    for scope in graphs(graph) if renamed else ():
        for node in scope.node:
            node.input[:] = [renamed.get(name, name) for name in node.input]


def with_probes(
    source: Source, probes: Iterable[str], forced: Mapping[str, Tensor] | None = None
) -> Source:
    """With the probes as outputs, and with the readers of `forced` reading new inputs."""
    source, made = source.copy(), produced(source)
    graph = source.model.graph
    _redirect(graph, {name: forced_name(name) for name in forced or ()})
    for name, tensor in (forced or {}).items():
        graph.input.append(helper.make_value_info(forced_name(name), tensor.type_proto()))
    hidden = made - {value.name for value in graph.output}
    graph.output.extend(onnx.ValueInfoProto(name=n) for n in dict.fromkeys(probes) if n in hidden)
    return source


def with_noise(source: Source, names: Iterable[str]) -> Source:
    """Each of these tensors is off in its last places, as if it had been computed otherwise."""
    source, made = source.copy(), produced(source)
    graph, chosen = source.model.graph, list(names)
    _redirect(graph, {name: f"{name}/noisy" for name in chosen if name not in made})
    clean = {name: f"{name}/clean" for name in chosen if name in made}
    for node in graph.node:
        node.output[:] = [clean.get(name, name) for name in node.output]
    coarse = {name for node in graph.node if node.op_type in _COARSE for name in node.output}
    for seed, name in enumerate(chosen):
        before, after = (clean[name], name) if name in made else (name, f"{name}/noisy")
        if before in coarse:
            graph.node.extend(_disturbed("Add", before, f"{name}/shifted", 0, GRAIN, seed))
            before = f"{name}/shifted"
        graph.node.extend(_disturbed("Mul", before, after, 1, NOISE, seed))
    if opset_of(source.model) > LAST_RANDOM_OPSET:
        _feed_noise(source.model)
    return source


def _feed_noise(model: onnx.ModelProto) -> None:
    model.functions.append(parser.parse_function(_FED_NOISE % opset_of(model)))
    model.opset_import.append(helper.make_opsetid("noise", 1))
    model.ir_version = max(model.ir_version, 8)  # the first with functions
    table = helper.make_tensor_value_info(_TABLE, onnx.TensorProto.FLOAT, [_TABLE_SIZE])
    model.graph.input.append(table)
    for node in model.graph.node:
        if node.op_type == "RandomUniformLike" and node.output[0].endswith("/by"):
            node.domain = "noise"
            node.input.append(_TABLE)


def noise_feed(seed: int) -> dict[str, np.ndarray]:
    return {_TABLE: np.random.default_rng(seed).random(_TABLE_SIZE, np.float32)}


def _disturbed(
    op: str, before: str, after: str, centre: float, spread: float, seed: int
) -> list[onnx.NodeProto]:
    low, high, by = float(centre - spread), float(centre + spread), f"{after}/by"
    own_seed = float(seed * 7919 + 1)  # neighbouring seeds start with nearly the same draw
    draw = helper.make_node("RandomUniformLike", [before], [by], low=low, high=high, seed=own_seed)
    return [draw, helper.make_node(op, [before, by], [after])]


def with_seeds(source: Source) -> Source:
    """A random operator keeps its name through a run, so the name gives both models one draw."""
    source = source.copy()
    opset = max(entry.version for entry in source.model.opset_import if not entry.domain)
    for node in (node for scope in graphs(source.model.graph) for node in scope.node):
        dropout = node.op_type == "Dropout" and opset >= 12
        if (node.op_type in RANDOM or dropout) and node.name and not node.domain:
            seed = zlib.crc32(node.name.encode()) % (1 << 24)
            others = [attribute for attribute in node.attribute if attribute.name != "seed"]
            assign(
                node.attribute,
                [*others, helper.make_attribute("seed", seed if dropout else float(seed))],
            )
    return source
