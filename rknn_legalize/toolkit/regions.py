"""Parts of a result, small enough to build in a second, and the smallest that still fails."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from rknn_legalize.formats.files import Source
from rknn_legalize.formats.protos import reads
from rknn_legalize.formats.surgery import between
from rknn_legalize.ir.graph import Graph, Node, Tensor
from rknn_legalize.ir.quantized import is_constant
from rknn_legalize.toolkit.compiler import Compiler
from rknn_legalize.toolkit.findings import symptoms
from rknn_legalize.toolkit.recipe import Recipe
from rknn_legalize.toolkit.runner import Build
from rknn_legalize.toolkit.shrinking import fewest
from rknn_legalize.verify.inputs import Input, drawn

HANG_SECONDS = 6  # for the smallest region, ten times what it takes when it builds


@dataclass
class Regions:
    """Of one result. Its graph and its file name nodes and tensors alike."""

    graph: Graph
    source: Source
    compiler: Compiler

    def __post_init__(self) -> None:
        self.nodes = [node for node in self.graph.nodes() if not is_constant(node.y)]
        self.written = {node.name: node for node in self.source.model.graph.node}

    def _name(self, tensor: Tensor) -> str:
        """In the file, where an output's name wins."""
        node = tensor.producer
        return self.written[node.name].output[node.outputs.index(tensor)] if node else tensor.name

    def cut(self, nodes: Collection[Node]) -> tuple[Source, dict[str, Input]]:
        members = set(nodes)
        # The toolkit takes no integer input, so DequantizeLinear keeps its source.
        integers = (node.x for node in nodes if node.kind == "DequantizeLinear")
        members.update(filter(None, (each.made_by("QuantizeLinear") for each in integers)))
        ordered = [node for node in self.nodes if node in members]
        read = (t for node in ordered for t in node.inputs if not t.absent and not is_constant(t))
        inputs = {self._name(t): t for t in read if t.producer not in members}
        results = (tensor for node in ordered for tensor in node.outputs)
        outputs = {self._name(t): t for t in results if not members.issuperset(t.readers)}
        ends = ({name: t.type_proto() for name, t in each.items()} for each in (inputs, outputs))
        return between(self.source, *ends), {name: Input.of(t) for name, t in inputs.items()}

    def build(self, nodes: Collection[Node], what: str) -> Build:
        self.compiler.spend()
        part, inputs = self.cut(nodes)
        share = len(nodes) / len(self.nodes)
        patience = HANG_SECONDS + self.compiler.toolkit.timeout * share * min(len(nodes) / 500, 1)
        recipe = Recipe(part, self.compiler.target, [drawn(inputs)], self.compiler.config)
        subject = f"{len(nodes)} of {len(self.nodes)} nodes, {what},"
        return self.compiler.start(recipe, subject, timeout=patience)()

    def of_origins(self, origins: Collection[str]) -> list[Node]:
        return [node for node in self.nodes if node.origin in origins]

    def around(self, nodes: Collection[Node], steps: int = 1) -> list[Node]:
        near = set(nodes)
        for _ in range(steps):
            near |= {t.producer for node in near for t in node.inputs if t.producer} | {
                reader for node in near for t in node.outputs for reader in t.readers
            }
        return [node for node in self.nodes if node in near]

    def named_in(self, text: str) -> Node | None:
        """The toolkit names a layer after a node or a tensor, and adds to that."""
        names = {
            name: node
            for node in self.nodes
            for name in (node.name, *map(self._name, node.outputs))
        }
        found = max((name for name in names if name and name in text), key=len, default=None)
        return names[found] if found and (len(found) > 3 or text.startswith(found)) else None

    def hinted(self, failed: Build) -> Node | None:
        texts = [*failed.log.errors, *(failed.transcript.errors if failed.transcript else ())]
        texts += [layer.name for layer, _ in failed.refused_layers(self.compiler.target)]
        return next(filter(None, map(self.named_in, texts)), None)

    def fails_like(self, failed: Build, nodes: Collection[Node]) -> bool:
        if len(nodes) == len(self.nodes):
            return True
        build = self.build(nodes, "to find the cause")
        return bool(symptoms(build, self.compiler.target) & symptoms(failed, self.compiler.target))

    def smallest_failing(self, failed: Build) -> list[Node]:
        def fails(nodes: Sequence[Node]) -> bool:
            return self.fails_like(failed, nodes)

        hint = self.hinted(failed)
        near = (self.around([hint], steps) for steps in (0, 1, 2, 4)) if hint else ()
        return fewest(next(filter(fails, near), self.nodes), fails)


def anonymous(part: Source) -> Source:
    """With random weights and plain names, so that it can be sent to anyone."""
    random, graph = np.random.default_rng(0), part.model.graph
    names = {"": ""}
    for name in (
        *(v.name for v in graph.input),
        *(n for node in graph.node for n in (*reads(node), *node.output)),
    ):
        names.setdefault(name, f"t{len(names)}")
    plain = onnx.GraphProto(name="region")
    for index, node in enumerate(graph.node):
        ends = {"input": [names[n] for n in node.input], "output": [names[n] for n in node.output]}
        plain.node.add(
            name=f"n{index}",
            op_type=node.op_type,
            domain=node.domain,
            attribute=node.attribute,
            **ends,
        )
    for field, values in ((plain.input, graph.input), (plain.output, graph.output)):
        field.extend(onnx.ValueInfoProto(name=names[v.name], type=v.type) for v in values)
    weights = {}
    for name, array in part.weights.items():
        weights[names[name]] = _disguised(array, random)
    model = onnx.ModelProto(
        ir_version=part.model.ir_version, opset_import=part.model.opset_import, graph=plain
    )
    return Source(model, weights)


def _disguised(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Sizes, scales and selections stay, since they are structure and the failure may need them."""
    learned = array.dtype.kind == "f" or array.dtype in (np.int8, np.uint8, np.int32)
    if (
        not learned
        or array.size <= 4
        or np.isin(array, (0, 1)).all()
        or not np.isfinite(array).all()
    ):
        return array
    return random.uniform(array.min(), array.max(), array.shape).astype(array.dtype)
