"""The float model that a quantized file rounds, for files that the toolkit cannot take."""

import numpy as np

from rknn_legalize.errors import ModelError
from rknn_legalize.ir.copying import Copy
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.ir.graph import Graph, Node, Tensor
from rknn_legalize.ir.operators import MOVES
from rknn_legalize.ir.quantized import is_constant
from rknn_legalize.passes.blocks.quantization import dequantized

_PLAIN = MOVES | {"MaxPool", "Concat", "Resize"}  # these work on levels as they do on values
_UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")


def _values(levels: Tensor, scale: np.ndarray, zero: Tensor | None, axis: int) -> np.ndarray:
    shape = [-1 if each == axis % levels.rank else 1 for each in range(levels.rank)]
    offset = zero.array.reshape(shape) if zero else 0
    return np.asarray((dequantized(levels).astype("f") - offset) * scale.reshape(shape), "f")


class _Twins:
    """Each tensor of levels gets a twin that holds the values which they stand for."""

    def __init__(self, graph: Graph, evaluate: Evaluate) -> None:
        self.copy = Copy(graph, evaluate)
        self.b, self.twins = self.copy.b, dict[Tensor, Tensor]()

    def operand(self, node: Node, index: int, axis: int = 0) -> Tensor | np.ndarray:
        """The values of the input at `index`, which its scale and zero point follow."""
        levels = node.inputs[index]
        if is_constant(levels):
            return _values(levels, node.inputs[index + 1].array, node.input(index + 2), axis)
        return self.twins[levels]

    def saturated(self, node: Node, y: Tensor, index: int) -> Tensor:
        """A quantizer drops a Relu or a Clip that the levels' range implies."""
        scale, zero = node.input(index), node.input(index + 1)
        if not scale or scale.scalar is None or node.y.dtype.kind not in "iu":
            return y
        ends = np.iinfo(node.y.dtype)
        offset = (zero.scalar or 0) if zero else 0
        return self.b.Clip(y, *((end - offset) * scale.scalar for end in (ends.min, ends.max)))

    def twin(self, node: Node) -> Tensor | None:
        b, op = self.b, node.op.removeprefix("QLinear")
        attrs = {k: v for k, v in node.attrs.items() if k not in ("channels_last", "opset")}
        if node.op in ("QuantizeLinear", "DynamicQuantizeLinear"):
            return None if is_constant(node.y) else self.saturated(node, self.copy[node.x], 1)
        if node.kind in _PLAIN and node.x in self.twins:
            return self.copy.same(node, *(self.twins.get(t, self.copy[t]) for t in node.inputs))[0]
        if node.op == op and op != "QGemm" or node.attrs.get("channels_last"):
            return None
        if op in _UNARY:
            return self.saturated(node, b.op(op, self.operand(node, 0), **attrs), 3)
        if op == "Concat":
            parts = [self.operand(node, index) for index in range(2, len(node.inputs), 3)]
            return self.saturated(node, b.Concat(*parts, **attrs), 0)
        filters = 0 if op == "Conv" or attrs.get("transB") else -1
        operands = [self.operand(node, 0), self.operand(node, 3, filters)]
        if bias := node.input({"Conv": 8, "QGemm": 6}.get(op, len(node.inputs))):
            operands.append(_values(bias, node.inputs[1].array * node.inputs[4].array, None, 0))
        return self.saturated(
            node, b.op(op.removeprefix("Q"), *operands, **attrs), 7 if op == "QGemm" else 6
        )

    def dynamic_layer(self, node: Node) -> Tensor | None:
        """Cast(MatMulInteger(x, W)) (x's scale, W's scale), in which x's scale cancels."""
        for product, scales in (node.inputs, node.inputs[::-1]) if node.kind == "Mul" else ():
            layer = (cast := product.made_by("Cast")) and cast.x.made_by(
                "MatMulInteger", "ConvInteger"
            )
            both = scales.made_by("Mul")
            if layer and both and layer.x in self.twins and layer.data(1) is not None:
                scale = next(each.array for each in both.inputs if each.data is not None)
                op = layer.op.removesuffix("Integer")
                weight = _values(layer.inputs[1], scale, layer.input(3), 0 if op == "Conv" else -1)
                return self.b.op(op, self.twins[layer.x], weight, **layer.attrs)
        if node.op in ("DynamicQuantizeMatMul", "MatMulIntegerToFloat"):
            whole = node.op == "DynamicQuantizeMatMul"
            scale, zero, bias = map(node.input, (2, 3, 4) if whole else (3, 5, 6))
            assert scale
            x = self.copy[node.x] if whole else self.twins[node.x]
            y = self.b.MatMul(x, _values(node.inputs[1], scale.array, zero, -1))
            return self.b.Add(y, self.copy[bias]) if bias else y
        return None

    def change(self, node: Node) -> list[Tensor] | None:
        if node.op == "DequantizeLinear" and (is_constant(node.y) or node.x in self.twins):
            return [self.twins.get(node.x) or Tensor.constant(dequantized(node.y))]
        if y := self.dynamic_layer(node):
            return [y]
        if y := self.twin(node):
            if node.y.dtype.kind == "f":
                return [y]
            self.twins[node.y] = y
        return None  # the levels are still made, and dropped if nothing reads them


def without_quantization(graph: Graph, evaluate: Evaluate) -> Graph:
    twins = _Twins(graph, evaluate)
    try:
        return twins.copy.finish(twins.change)
    except (KeyError, StopIteration) as error:
        raise ModelError(
            "the file is quantized in a way that cannot be undone: use the float model"
        ) from error
