"""One node of a file, on its way into the graph."""

from dataclasses import dataclass
from typing import Any

from rknn_legalize.errors import ModelError
from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.graph import OPSET, Tensor


@dataclass
class Call:
    op: str
    opset: int
    inputs: list[Any]
    attrs: dict[str, Any]
    count: int

    @property
    def x(self) -> Tensor:
        return self.inputs[0]

    def input(self, index: int) -> Any:
        given = self.inputs[index] if self.inputs[index:] else None
        return None if getattr(given, "absent", False) else given

    @property
    def static(self) -> bool:
        return all(tensor.static or tensor.absent for tensor in self.inputs)


def inexpressible(b: Builder, call: Call, detail: str = "") -> ModelError:
    return ModelError(
        f'{call.op} "{b.origin}"{detail} has no form at opset {OPSET}, the newest that the '
        "toolkit reads: cut it off with --outputs, or export the model without it"
    )


def static_input(b: Builder, call: Call) -> Tensor:
    if not call.x.static:
        raise inexpressible(b, call, " on a tensor of unknown shape")
    return call.x
