"""Operators that compute each value from those at the same place, as C expressions."""

from rknn_legalize.csource import text
from rknn_legalize.csource.function import Function
from rknn_legalize.ir.graph import FLOAT, Node

_LIBRARY = "Exp Log Sqrt Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Erf Floor Ceil"
_ON_FLOATS = {op: f"{op.lower()}f(a)" for op in _LIBRARY.split()} | {
    "Round": "rintf(a)",
    "Reciprocal": "1 / a",
    "Sigmoid": "1 / (1 + expf(-a))",
    "Softplus": "fmaxf(a, 0) + log1pf(expf(-fabsf(a)))",
    "Softsign": "a / (1 + fabsf(a))",
    "Mish": "a * tanhf(fmaxf(a, 0) + log1pf(expf(-fabsf(a))))",
    "HardSwish": "a * fminf(fmaxf(a / 6 + 0.5f, 0), 1)",
    "HardSigmoid": "fminf(fmaxf({alpha} * a + {beta}, 0), 1)",
    "LeakyRelu": "a < 0 ? {alpha} * a : a",
    "Elu": "a < 0 ? {alpha} * expm1f(a) : a",
    "Selu": "{gamma} * (a < 0 ? {alpha} * expm1f(a) : a)",
    "PRelu": "a < 0 ? b * a : a",
    "Pow": "powf(a, (float)b)",
    "IsNaN": "isnan(a)",
}
_ON_ANY = {
    "Add": "a + b",
    "Sub": "a - b",
    "Mul": "a * b",
    "Div": "a / b",
    "Neg": "-a",
    "Abs": "a < 0 ? -a : a",
    "Sign": "(a > 0) - (a < 0)",
    "Relu": "a < 0 ? 0 : a",
    "Max": "a < b ? b : a",
    "Min": "a > b ? b : a",
    "Equal": "a == b",
    "Less": "a < b",
    "LessOrEqual": "a <= b",
    "Greater": "a > b",
    "GreaterOrEqual": "a >= b",
    "And": "a && b",
    "Or": "a || b",
    "Xor": "a != b",
    "Not": "!a",
    "Where": "a ? b : c",
    "Cast": "a",
}
_POWERS = {2: "a * a", 0.5: "sqrtf(a)", -0.5: "1 / sqrtf(a)"}  # powf is many times slower


def expression_of(node: Node) -> str | None:
    """In the operands a, b and c."""
    if node.kind in ("Max", "Min") and len(node.inputs) != 2:
        return None
    if node.kind == "Mod" and node.x.dtype == FLOAT:
        return "fmodf(a, b)"
    if node.kind == "Mod" and node.x.dtype.kind in "iu":
        return "a % b" if node.attrs["fmod"] else "(a % b + b) % b"
    if node.kind in _ON_FLOATS and node.x.dtype == FLOAT:
        if node.kind == "Pow" and node.inputs[1].scalar in _POWERS:
            return _POWERS[node.inputs[1].scalar]
        numbers = {name: text.literal(value) for name, value in node.attrs.items()}
        return _ON_FLOATS[node.kind].format(**numbers)
    return _ON_ANY.get(node.kind)


def pointwise(f: Function, node: Node) -> None:
    expression, y = expression_of(node) or "", f.result(node.y, node.inputs)
    used = node.inputs[:1] if expression in _POWERS.values() else node.inputs
    with f.loops(y.shape) as index:
        for letter, operand in zip("abc", used, strict=False):
            f.line(f"const {text.TYPES[operand.dtype]} {letter} = {f.value(operand, index)};")
        if node.kind in ("Div", "Mod") and node.y.dtype.kind != "f":
            f.line("if (!b) return -1;")
        f.line(f"{y.at(index)} = ({text.TYPES[node.y.dtype]})({expression});")
