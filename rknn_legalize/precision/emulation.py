"""The toolkit's int8 build, emulated in onnxruntime with a switch for each rounding."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper

from rknn_legalize.evaluation.validation import ValidationSet
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.protos import graphs
from rknn_legalize.formats.samples import Sample
from rknn_legalize.ir.graph import Graph, Node, Tensor
from rknn_legalize.precision.levels import scale_and_zero_point
from rknn_legalize.precision.rounding import rounded_constants
from rknn_legalize.toolkit.recipe import Range
from rknn_legalize.verify.runtime import Runtime
from rknn_legalize.verify.slots import Slot

Cause = Tensor | Node  # of noise: a result that is rounded, or a layer whose constants are
_SWITCHES, _SCALES, _ZEROS = (f"emulation/{name}" for name in ("switches", "scales", "zeros"))


class Emulation:
    """Use it in a `with` block. `main` is the graph's file, and `chain` has it among the parts."""

    def __init__(
        self,
        runtime: Runtime,
        graph: Graph,
        main: Source,
        chain: Sequence[Source],
        ranges: Mapping[Tensor, Range],
        fitted: Mapping[Node, np.ndarray] = {},
    ) -> None:
        self.ranges = {t: span for t, span in ranges.items() if np.isfinite(span).all()}
        constants = {
            node: found
            for node in graph.nodes()
            if (found := rounded_constants(node, fitted.get(node)))
        }
        self.causes: list[Cause] = [*self.ranges, *constants]
        switched = _switched(main, list(self.ranges), constants)
        self._slot = Slot(runtime, [switched if part is main else part for part in chain])

    def __enter__(self) -> "Emulation":
        self._slot.__enter__()
        return self

    def __exit__(self, *failure: object) -> None:
        self._slot.__exit__(*failure)

    def answers(
        self, samples: ValidationSet, active: Collection[Cause], ranges: Mapping[Tensor, Range] = {}
    ) -> list[Sample]:
        """With only these rounded. `ranges` replace the usual ones."""
        spans = np.array(list((self.ranges | dict(ranges)).values())).reshape(-1, 2)
        scales, zeros = scale_and_zero_point(*spans.T)
        chosen = set(active)
        settings = {
            _SWITCHES: np.array([cause in chosen for cause in self.causes], bool),
            _SCALES: scales.astype("f"),
            _ZEROS: zeros.astype(np.int8),
        }
        return samples.answers_in_step(
            lambda feeds: self._slot.run_each([each | settings for each in feeds], samples.outputs)
        )

    def noises(
        self, samples: ValidationSet, active: Collection[Cause], ranges: Mapping[Tensor, Range] = {}
    ) -> np.ndarray:
        return samples.noises(self.answers(samples, active, ranges))


def _branch(*nodes: onnx.NodeProto) -> onnx.GraphProto:
    result = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)
    return helper.make_graph(nodes, "branch", [], [result])


def _switched(
    main: Source, tensors: list[Tensor], constants: dict[Node, dict[int, np.ndarray]]
) -> Source:
    source = main.copy()
    graph = source.model.graph
    written = {node.name: node for node in graph.node}
    kinds = {_SWITCHES: TensorProto.BOOL, _SCALES: TensorProto.FLOAT, _ZEROS: TensorProto.INT8}
    graph.input.extend(helper.make_tensor_value_info(n, kind, [None]) for n, kind in kinds.items())

    def entry(table: str, number: int) -> onnx.NodeProto:
        source.weights[index := f"emulation/{number}"] = np.array(number, np.int64)
        return helper.make_node("Gather", [table, index], [f"{table}/{number}"])

    def choice(
        number: int, result: str, on: onnx.GraphProto, off: onnx.GraphProto
    ) -> onnx.NodeProto:
        graph.node.append(switch := entry(_SWITCHES, number))
        return helper.make_node("If", switch.output, [result], then_branch=on, else_branch=off)

    for number, tensor in enumerate(tensors):
        own = f"emulation/{number}"
        if node := tensor.producer:
            results, position = written[node.name].output, node.outputs.index(tensor)
            exact, rounded = f"{own}/exact", results[position]
            results[position] = exact
        else:
            exact, rounded = tensor.name, f"{own}/rounded"
            for reader in (each for scope in graphs(graph) for each in scope.node):
                reader.input[:] = [rounded if name == exact else name for name in reader.input]
        scale, zero = entry(_SCALES, number), entry(_ZEROS, number)
        levels = [*scale.output, *zero.output]
        on = _branch(
            scale,
            zero,
            helper.make_node("QuantizeLinear", [exact, *levels], [f"{own}/levels"]),
            helper.make_node("DequantizeLinear", [f"{own}/levels", *levels], [f"{own}/on"]),
        )
        off = _branch(helper.make_node("Identity", [exact], [f"{own}/off"]))
        graph.node.append(choice(number, rounded, on, off))
    for number, (node, arrays) in enumerate(constants.items(), len(tensors)):
        layer, own = written[node.name], f"emulation/{number}"
        on_layer, off_layer = onnx.NodeProto(), onnx.NodeProto()
        for twin, state in ((on_layer, "on"), (off_layer, "off")):
            twin.CopyFrom(layer)
            twin.output[0] = f"{own}/{state}"
        for position, array in arrays.items():
            on_layer.input[position] = f"{own}/constant{position}"
            source.weights[on_layer.input[position]] = array
        layer.CopyFrom(choice(number, layer.output[0], _branch(on_layer), _branch(off_layer)))
    return source
