"""The host's large weights, in a file that the program maps."""

import hashlib
from dataclasses import dataclass, field

import numpy as np
from onnx import helper

from rknn_legalize.csource import text
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.samples import Sample
from rknn_legalize.ir.integers import round_up

SUFFIX = ".weights"
LEAST_TABLE = 1 << 12  # bytes, of what ids pick rows from
LEAST_OTHER = 1 << 20  # bytes; below that, as for a detector's anchors, C text compiles in seconds
ALIGNMENT = 64  # bytes, and the length of the digest that the file starts with
_READ_AS_THEY_ARE = ("Gather", "MatMul", "Add", "Sub", "Mul", "Div")


def with_weights_as_inputs(part: Source) -> tuple[Source, Sample]:
    part, least = part.copy(), dict[str, float]()
    for node in part.model.graph.node:
        for place, name in enumerate(node.input):
            own: float = LEAST_TABLE if (node.op_type, place) == ("Gather", 0) else LEAST_OTHER
            own = own if node.op_type in _READ_AS_THEY_ARE else np.inf
            least[name] = max(least.get(name, 0), own)
    large = [n for n, array in part.weights.items() if array.nbytes >= least.get(n, np.inf)]
    taken = {name: part.weights.pop(name) for name in large}
    for name, array in taken.items():
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        part.model.graph.input.append(helper.make_tensor_value_info(name, element, array.shape))
    return part, taken


@dataclass
class WeightFile:
    offsets: dict[bytes, int] = field(default_factory=dict)  # by content
    size: int = ALIGNMENT

    def pointer_to(self, array: np.ndarray) -> str:
        content = array.astype(array.dtype.newbyteorder("<")).tobytes()
        if content not in self.offsets:
            self.offsets[content] = self.size
            self.size += round_up(len(content), ALIGNMENT)
        element = text.TYPES[array.dtype]
        return f"(const {element} *)(const void *)(model->weights + {self.offsets[content]})"

    @property
    def digest(self) -> str:
        """In hexadecimal, by which the program knows its own file."""
        digests = b"".join(hashlib.sha256(each).digest() for each in self.offsets)
        return hashlib.sha256(digests).hexdigest()

    @property
    def content(self) -> bytes:
        padded = (each.ljust(round_up(len(each), ALIGNMENT), b"\0") for each in self.offsets)
        return b"".join([self.digest.encode(), *padded])
