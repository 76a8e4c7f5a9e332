"""The inputs that are drawn for verification: two ordinary kinds, and those that find faults."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from rknn_legalize.formats.samples import Sample
from rknn_legalize.ir.facts import is_additive_mask, table_size
from rknn_legalize.ir.graph import Tensor

Shape = tuple[int, ...]
Values = Callable[[np.random.Generator, Shape], np.ndarray]


def _normal(random: np.random.Generator, shape: Shape) -> np.ndarray:
    return random.standard_normal(shape, np.float32)


def _whole(low: int, high: int) -> Values:
    return lambda random, shape: random.integers(low, high + 1, shape, np.int32)


def _padded(random: np.random.Generator, shape: Shape) -> np.ndarray:
    """Ones, then a third of zeros along the longest axis."""
    mask = np.ones(shape, np.float32)
    if shape:
        axis = max(range(len(shape))[::-1], key=shape.__getitem__)
        np.moveaxis(mask, axis, 0)[shape[axis] - shape[axis] // 3 :] = 0
    return mask


ORDINARY: dict[str, Values] = {
    "random": _normal,
    # These tell zero padding from minus infinity, and Relu from Identity.
    "negative": lambda random, shape: -np.abs(_normal(random, shape)),
}
HARD: dict[str, Values] = {
    "zeros": lambda random, shape: np.zeros(shape, np.float32),
    "0 to 255": _whole(0, 255),
    "padded masks": _padded,
    "int16 scale": _whole(-32768, 32767),
    "ties": _whole(-2, 2),
}


@dataclass(frozen=True)
class Input:
    dtype: np.dtype
    shape: Shape
    table: int = 0  # the rows that it picks from, if it holds token ids
    additive: bool = False  # whether it is added to attention scores

    @classmethod
    def of(cls, tensor: Tensor) -> "Input":
        return cls(tensor.dtype, tensor.shape, table_size(tensor), is_additive_mask(tensor))


def drawn(inputs: Mapping[str, Input], kind: str = "random", seed: int = 0) -> Sample:
    kinds = ORDINARY | HARD
    random, sample = np.random.default_rng([seed, list(kinds).index(kind)]), {}
    signals = [
        name for name, each in inputs.items() if each.dtype.kind == "f" and not each.additive
    ]
    main = max(signals, key=lambda name: np.prod(inputs[name].shape), default="")
    for name, each in inputs.items():
        if each.table and kind not in ("zeros", "negative"):
            values = _token_ids(random, each)
        elif each.dtype.kind in "iub" and kind not in ("zeros", "padded masks"):
            values = _integers(random, each, kinds[kind] if kind in HARD else None)
        elif kind == "padded masks" and each.additive:
            values = np.where(_padded(random, each.shape), 0, -np.inf)
        elif kind == "padded masks" and name == main and len(inputs) > 1:
            values = _normal(random, each.shape)
        else:
            values = kinds[kind](random, each.shape)
        with np.errstate(invalid="ignore"):  # some 8-bit floats have no sign
            sample[name] = np.asarray(values).astype(each.dtype, copy=False)
    return sample


def _token_ids(random: np.random.Generator, given: Input) -> np.ndarray:
    rows = given.table if given.dtype.kind == "f" else min(given.table, np.iinfo(given.dtype).max)
    ids = np.array(random.integers(0, rows, given.shape))
    if ids.size > 1:
        ids.flat[-1] = rows - 1
    return ids


def _integers(random: np.random.Generator, given: Input, values: Values | None) -> np.ndarray:
    """Wide integers are lengths, indices or masks, for all of which 0 and 1 are valid."""
    if given.dtype == np.uint8:
        return _whole(0, 255)(random, given.shape)
    signal = values and given.dtype in (np.int8, np.int16)
    return (values if values and signal else _whole(0, 1))(random, given.shape)
