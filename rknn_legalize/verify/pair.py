"""The two models to compare, and the tensors at which they can be."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from onnx import NodeProto, helper

from rknn_legalize.errors import VerificationError
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.protos import assign, reads
from rknn_legalize.formats.tidy import opset_of
from rknn_legalize.ir.graph import Tensor
from rknn_legalize.ir.operators import MICROSOFT, attribute_value, defaults_of
from rknn_legalize.verify.probes import produced
from rknn_legalize.verify.ties import TESTS, ExactTest


def is_custom(node: NodeProto) -> bool:
    return bool(node.domain) and not node.domain.startswith(MICROSOFT)


@dataclass(frozen=True)
class Pair:
    reference: Source
    chain: Sequence[Source]  # the result, in parts that run in turn
    types: Mapping[str, Tensor]  # of the original's tensors
    rewritten: Mapping[str, str]  # the rule behind each
    stand_ins: Mapping[str, Tensor] = field(default_factory=dict)  # drawn, and fed to both
    notes: tuple[str, ...] = ()

    @cached_property
    def outputs(self) -> list[str]:
        return [value.name for value in self.reference.model.graph.output]

    @cached_property
    def shared(self) -> set[str]:
        return produced(self.reference) & set().union(*map(produced, self.chain))

    @cached_property
    def compared(self) -> list[str]:
        probes = [name for name in self.rewritten if name in self.shared]
        return list(dict.fromkeys(self.outputs + probes))

    def in_order(self, names: Iterable[str]) -> list[str]:
        nodes = self.reference.model.graph.node
        order = {name: index for index, node in enumerate(nodes) for name in node.output}
        return sorted(names, key=lambda name: order.get(name, -1))

    def is_real(self, name: str) -> bool:
        """Whether it is a computed tensor of float32 or float64."""
        tensor = self.types.get(name)
        return bool(tensor and tensor.static and tensor.data is None and tensor.dtype in ("f", "d"))

    @cached_property
    def tests(self) -> list[ExactTest]:
        found, opset = [], opset_of(self.reference.model)
        for node in self.reference.model.graph.node:
            if node.op_type in TESTS and not node.domain:
                attrs = defaults_of(node.op_type, opset) | {
                    a.name: attribute_value(a) for a in node.attribute
                }
                result = self.types.get(node.output[0])
                between_floats = (
                    node.op_type == "Cast"
                    and helper.tensor_dtype_to_np_dtype(attrs["to"]).kind == "f"
                )
                if result and not between_floats:
                    found.append(
                        ExactTest(
                            node.op_type, attrs, list(filter(None, node.input)), node.output[0]
                        )
                    )
        return found

    @cached_property
    def conditions(self) -> list[str]:
        nodes = (node for node in self.reference.model.graph.node if node.op_type == "If")
        names = dict.fromkeys(node.input[0] for node in nodes if node.input[0] in self.shared)
        return [name for name in names if self.types[name].static]

    def upstream(self, name: str, stop: Iterable[str] = ()) -> list[str]:
        """The original's tensors that lead to this one, nearest first, short of `stop`."""
        makers = {each: node for node in self.reference.model.graph.node for each in node.output}
        found, seen = [name], {name, *stop}
        for current in found:
            fresh = (
                [n for n in dict.fromkeys(reads(makers[current])) if n not in seen]
                if current in makers
                else []
            )
            seen.update(fresh)
            found += fresh
        return found

    def around_custom_operators(self) -> Pair:
        """Both models get the same random values in place of each custom operator's results."""
        nodes = self.reference.model.graph.node
        custom = list(filter(is_custom, nodes))
        results = {name: self.types[name] for node in custom for name in node.output if name}
        stand_ins = {name: tensor for name, tensor in results.items() if tensor.static}
        lost = results.keys() - stand_ins.keys()
        for node in nodes:
            lost.update(node.output if lost.intersection(node.input) else ())
        skipped = [name for name in self.compared if name in lost]
        if unproved := [name for name in skipped if name in self.rewritten]:
            raise VerificationError(
                f'"{unproved[0]}" was rewritten and cannot be verified, since it follows a custom '
                "operator of unknown shape: add that shape to the model's value_info"
            )
        names = ", ".join(f'{node.op_type} "{node.name}"' for node in custom)
        notes = [
            f"Not checked, since onnxruntime cannot run them: {names}. They are unchanged, and "
            "the regions around them were compared on their own."
        ]
        if skipped:
            notes.append(f"Not checked either, for lack of a shape: {', '.join(skipped)}.")
        feeding = (name for node in custom for name in node.input)
        reference, *chain = (
            _without_custom(each, stand_ins, lost) for each in (self.reference, *self.chain)
        )
        rewritten = dict.fromkeys(feeding, "") | dict(self.rewritten)
        return replace(
            self,
            reference=reference,
            chain=chain,
            rewritten=rewritten,
            stand_ins=stand_ins,
            notes=tuple(notes),
        )


def _without_custom(source: Source, stand_ins: Mapping[str, Tensor], lost: set[str]) -> Source:
    source, made = source.copy(), produced(source)
    graph = source.model.graph
    nodes = [
        node for node in graph.node if not is_custom(node) and not lost.intersection(node.input)
    ]
    assign(graph.node, nodes)
    assign(graph.output, [v for v in graph.output if v.name not in lost | stand_ins.keys()])
    for name in sorted(stand_ins.keys() & made):
        graph.input.append(helper.make_value_info(name, stand_ins[name].type_proto()))
    return source
