"""The samples that a board checks itself on, with the simulator's answers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rknn_legalize.deploy.library import Library, c_type
from rknn_legalize.formats.samples import Sample
from rknn_legalize.precision.measure import OutputPart

# A board and the simulator round otherwise, each by about the simulator's error against floats.
ALLOWED = 4  # times that error's power
LEAST_ERROR = 1e-6  # of the signal's power, for a part in which the simulator has none
MOST_PARTS = 256  # a byte says which part a value is of


@dataclass(frozen=True)
class Step:
    size: int
    feeds: Sample
    exact: Sample
    simulated: Sample


@dataclass(frozen=True)
class Tolerance:
    label: str
    allowed: float  # a sum of squares, over all steps
    signal: float


def _sum_of_squares(values: np.ndarray) -> float:
    return float(np.square(np.nan_to_num(values.astype(float), posinf=0, neginf=0)).sum())


def checked_parts(library: Library, known: Sequence[OutputPart]) -> list[OutputPart]:
    """The indices of a part hold for one size only."""
    wholes = [OutputPart(each.port, each.port) for each in library.outputs]
    parts = [
        p for whole in wholes for p in [p for p in known if p.output == whole.output] or [whole]
    ]
    return wholes if library.free_axes or len(parts) > MOST_PARTS else parts


def tolerances(parts: Sequence[OutputPart], steps: Sequence[Step]) -> list[Tolerance]:
    found = []
    for part in parts:
        pairs = [(part.of(step.exact).astype(float), part.of(step.simulated)) for step in steps]
        signal = max(sum(_sum_of_squares(want) for want, _ in pairs), 1e-30)
        error = sum(_sum_of_squares(want - got) for want, got in pairs)
        found.append(Tolerance(part.label, max(ALLOWED * error, LEAST_ERROR * signal), signal))
    return found


def stored(library: Library, parts: Sequence[OutputPart], steps: Sequence[Step]) -> bytes:
    """For each step the inputs as C takes them, and then a part and an answer for each value."""
    pieces = []
    for step in steps:
        for each in library.inputs:
            array = step.feeds[each.port]
            if pixels := library.program.pixels.get(each.port):
                array = np.moveaxis(pixels.as_bytes(array), pixels.axis, 3)
            pieces.append(array.astype(c_type(array.dtype).newbyteorder("<")).tobytes())
        for each in library.outputs:
            answer = step.simulated[each.port]
            records = np.zeros(answer.shape, [("part", "u1"), ("value", "<f4")])
            records["value"] = answer
            for number, part in enumerate(parts):
                if part.output == each.port and part.indices is None:
                    records["part"] = number
                elif part.output == each.port:
                    np.moveaxis(records["part"], part.axis, 0)[list(part.indices or ())] = number
            pieces.append(records.tobytes())
    return b"".join(pieces)
