"""The sizes at which a Transpose builds.

The manual's table does not predict this. Each envelope below holds no failure among random
Transposes built with the compiler (benchmarks/agreement.py --draw transposes).
"""

from collections.abc import Callable, Sequence

from rknn_legalize.ir.graph import Node
from rknn_legalize.ir.integers import round_up
from rknn_legalize.ir.operators import merged
from rknn_legalize.targets import Target, chips

BATCH_TO_ROWS, CHANNELS_TO_COLUMNS = (2, 1, 0, 3), (0, 3, 2, 1)
UNTURNED_BATCH = 16  # from a Conv on more rows or columns, the toolkit may move them into one map
Envelope = Callable[[int, int, int], bool]  # of the input's C, H and W


def _up(size: int, unit: int = 16) -> int:
    return round_up(size, unit)


_ENVELOPES: dict[str, dict[str, Envelope]] = {
    "rv1103b": {
        "0321": lambda c, h, w: h == 1 or h % 8 == 0 or _up(h, 8) * _up(w, 8) <= 8192,
        "0132": lambda c, h, w: w % 8 == 0 or _up(h, 8) * _up(w, 8) <= 8192,
    },
    "rv1106": {
        "0132": lambda c, h, w: h * _up(w) <= 1024 and _up(h) * w <= 1024,
        "0321": lambda c, h, w: (
            h == 1
            or h * _up(w) <= 1024
            or (h % 16 == 0 and h * _up(w) < 4096 and _up(c) * h * _up(w) <= 65536)
        ),
        "0213": lambda c, h, w: _up(h) * _up(w) <= 16384 and _up(c) * h * w <= 131072,
        "0231": lambda c, h, w: c * w <= 131072 and _up(h) * w <= 8192,
        "0312": lambda c, h, w: _up(c) * h <= 8192 and _up(c) * h * w <= 131072,
        "1023": lambda c, h, w: h * w <= 8192,
        "1203": lambda c, h, w: _up(h) * _up(w) <= 16384,
        "1230": lambda c, h, w: _up(h) * _up(w) <= 16384,
        "2013": lambda c, h, w: c * h * w <= 131072,
    },
    "rk3566": {},  # its Transposes run on the CPU
    "rk3562": {"0321": lambda c, h, w: h == 1 or h % 16 == 0 or w <= 1024},
    "rk3576": {
        "0321": lambda c, h, w: h == 1 or (h % 16 == 0 and h <= 256) or h * _up(w) <= 512,
        "0132": lambda c, h, w: h * _up(w) <= 512 and _up(h) * w <= 512,
        "0213": lambda c, h, w: h <= 512,
    },
    "rk3588": dict.fromkeys(("0321", "0132"), lambda c, h, w: h == 1 or w <= 1024),
    "rk2118": {
        "0321": lambda c, h, w: h == 1 or (h <= 1024 and (h % 8 == 0 or _up(h, 8) * w <= 8192)),
        "0132": lambda c, h, w: h <= 1024,
        "0213": lambda c, h, w: h <= 1024,
        "0312": lambda c, h, w: h * w <= 8192 and c * h <= 2048,
    },
}


def swaps_batch_and_rows(batch: int, channels: int, height: int, width: int) -> bool:
    """On rv1106 and rk3588, a large batch overflows, and many rows go to the CPU."""
    if batch > 1:
        return width % 16 > 0 or batch * width <= 16384
    return height <= 512 or min(channels, width) < 16


def transpose_fits(shape: Sequence[int], perm: Sequence[int], target: Target) -> bool:
    sizes, order = merged(shape, perm)
    if len(sizes) < 2 or not target.enforces("transpose.size"):
        return True
    if max(shape) > target.bound("tensor.channels"):
        on_cpu = "Transpose" in target.cpu_layers
        return on_cpu and order == [1, 0] and list(perm) != [0, 1, 3, 2]
    if len(shape) != 4:
        return True
    if tuple(perm) == BATCH_TO_ROWS and target.family in ("rv1106", "rk3588"):
        return swaps_batch_and_rows(*shape)
    envelope = _ENVELOPES[target.family].get("".join(map(str, perm)))
    batch, channels, height, width = shape
    if target.family not in chips.RV110X:  # the compiler folds the batch into the height
        height *= batch
    return not envelope or envelope(channels, height, width)


def _unit_axis_fits(before: Sequence[int], after: Sequence[int], target: Target) -> bool:
    """For one axis of length 1 that becomes the channels, or stops being them."""
    batch, *old = before
    new = list(after[1:])
    long_axes = [[size for size in shape if size > 1] for shape in (old, new)]
    if long_axes[0] != long_axes[1] or len(long_axes[0]) != 2:
        return True
    places = old.index(1), new.index(1)
    if places == (0, 1) and batch == 1:  # with a batch, it is merged with the next layer's turn
        return True
    perm = {(0, 1): "0213", (1, 0): "0213", (0, 2): "0231", (2, 0): "0312"}.get(places, "")
    envelope = _ENVELOPES[target.family].get(perm)
    return not envelope or envelope(*old)


def reshape_fits(before: Sequence[int], after: Sequence[int], target: Target) -> bool:
    """The toolkit makes a Transpose of a Reshape that only moves axes of length 1."""
    if not target.enforces("transpose.size"):
        return True
    if before[0] == after[0]:
        return target.family not in chips.RV110X or _unit_axis_fits(before, after, target)
    return all(
        envelope(*before[1:])
        for perm, envelope in _ENVELOPES[target.family].items()
        if [before[int(axis)] for axis in perm] == list(after) and 1 in (before[0], after[0])
    )


def is_of_a_product(move: Node) -> bool:
    """The toolkit has a layout of its own for a product of two tensors, and drops such moves."""
    neighbours = filter(None, (move.x.producer, *move.y.readers))
    return any(neighbour.kind == "MatMul" for neighbour in neighbours)
