"""What the toolkit fails on among layers in known forms. `lay-out` avoids each, on every chip."""

from typing import NamedTuple

from rknn_legalize.targets import Target


class LayoutTrap(NamedTuple):
    name: str
    message: str

    def is_avoided(self, target: Target) -> bool:
        return target.enforces(self.name)


LAYOUT_TRAPS: dict[str, LayoutTrap] = {}


def _trap(name: str, message: str) -> LayoutTrap:
    return LAYOUT_TRAPS.setdefault(name, LayoutTrap(name, message))


VECTOR_CUT = _trap("vector-cut", "it cuts a reshaped vector in place of the map, and loops")
DIVIDED_SCORES = _trap("divided-scores", "its layer of attention fails on a Div before a mask")
BOTH_BROADCAST = _trap("both-broadcast", "it crashes if one of two broadcast maps lacks channels")
RAGGED_HEADS = _trap(
    "ragged-heads", "it merges a product's Transpose with a Reshape that parts a block of channels"
)
SCALED_PART = _trap("scaled-part", "it raises as it moves a product's scale ahead of a cut")
CONSTANT_IN_ATTENTION = _trap(
    "constant-in-attention", "its layer of attention refuses constant queries, keys or values"
)
SOFTMAX_SECOND = _trap("softmax-second", "it raises if a Softmax is a product's second factor")
QUANTIZED_TOKENS = _trap(
    "quantized-tokens", "it loops on a move from a map to tokens that are then quantized"
)
PLANES_TURNED = _trap(
    "planes-turned", "it drops the Reshapes around a Transpose of channels, and turns the planes"
)
COLUMN_OF_BATCH = _trap(
    "column-of-batch", "a Transpose between batch and rows fails at a width of 1, also behind a cut"
)
RESHAPE_ABSORBED = _trap(
    "reshape-absorbed", "with a Reshape, a Transpose of batch and rows becomes one of channels"
)
TRANSPOSES_MERGED = _trap("transposes-merged", "it merges two Transposes into one of many axes")
ROWS_TURNED = _trap(
    "rows-turned", "it moves a batch of rows into the height across a Conv, and turns too many"
)
