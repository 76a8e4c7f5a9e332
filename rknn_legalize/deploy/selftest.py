"""The samples that a board checks itself on, with the simulator's answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rknn_legalize.deploy.library import Argument, Library, c_type
from rknn_legalize.evaluation.parts import OutputPart, mask_level
from rknn_legalize.evaluation.survey import Run
from rknn_legalize.formats.samples import Sample

# A board and the simulator round otherwise, each by about the simulator's error against floats.
ALLOWED = 4  # times that error's power
LEAST_ERROR = 1e-6  # of the signal's power, for a part in which the simulator has none
MOST_OF_CONSTANT = 0.5  # of the error of constant answers, that one part at least may have
A_STEP = 1.001 / 255  # of a range, with room for the board's own floats
MOST_PARTS = 256  # a byte says which part a value is of


@dataclass(frozen=True)
class StoredRun:
    size: int
    feeds: Sample
    exact: Sample
    simulated: Sample
    nudged: Sequence[Sample]  # if each value from the chip is one int8 step off, in several ways


@dataclass(frozen=True)
class Tolerance:
    label: str
    allowed: float  # a sum of squares, over all steps
    signal: float
    constant: float  # the least error of a board that always answers the same


def nudging(ranges: Mapping[str, Sequence[float]], seed: int) -> Run:
    """Moves each value that the chip gives up or down, by a step of its int8."""
    random = np.random.default_rng(seed)

    def nudged(name: str, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind != "f":
            return values
        finite = values[np.isfinite(values)]
        low, high = ranges.get(name, (finite.min(initial=0), finite.max(initial=0)))
        step = A_STEP * (max(high, 0) - min(low, 0))
        return (values + random.choice((-step, step), values.shape)).astype(values.dtype)

    return lambda outputs: {name: nudged(name, values) for name, values in outputs.items()}


def _sum_of_squares(values: np.ndarray) -> float:
    return float(np.square(np.nan_to_num(values.astype(float), posinf=0, neginf=0)).sum())


def checked_parts(library: Library, known: Sequence[OutputPart]) -> list[OutputPart]:
    """The indices of a part hold for one size only."""
    wholes = [OutputPart(each.port, each.port) for each in library.judged]
    parts = [
        p for whole in wholes for p in [p for p in known if p.output == whole.output] or [whole]
    ]
    return wholes if library.free_axes or len(parts) > MOST_PARTS else parts


def _of_constant_answers(part: OutputPart, steps: Sequence[StoredRun]) -> float:
    by_size = ([s.simulated for s in steps if s.size == size] for size in {s.size for s in steps})
    stacks = map(part.stacked, by_size)
    return sum(_sum_of_squares(stack - stack.mean(axis=0)) for stack in stacks)


def _of_one_step(part: OutputPart, steps: Sequence[StoredRun]) -> float:
    ways = zip(*(step.nudged for step in steps), strict=True)
    return max(_error(part, [step.simulated for step in steps], way) for way in ways)


def _error(part: OutputPart, want: Sequence[Sample], got: Sequence[Sample]) -> float:
    pairs = zip(map(part.of, want), map(part.of, got), strict=True)
    return sum(_sum_of_squares(one.astype(float) - other) for one, other in pairs)


def tolerances(parts: Sequence[OutputPart], steps: Sequence[StoredRun]) -> list[Tolerance]:
    """Wide enough for other rounding, and in one part too narrow for constant answers."""
    exact, simulated = [step.exact for step in steps], [step.simulated for step in steps]
    found, one_step = [], [_of_one_step(part, steps) for part in parts]
    for part, least in zip(parts, one_step, strict=True):
        values = np.concatenate([part.of(each).ravel() for each in exact], dtype=float)
        signal = max(_sum_of_squares(values[values > mask_level(values)]), 1e-30)
        allowed = max(ALLOWED * _error(part, exact, simulated), least, LEAST_ERROR * signal)
        found.append(Tolerance(part.label, allowed, signal, _of_constant_answers(part, steps)))
    for index in np.argsort([each.allowed / (each.constant or 1e-30) for each in found]):
        most = MOST_OF_CONSTANT * found[index].constant
        if one_step[index] < most:
            found[index] = replace(found[index], allowed=min(found[index].allowed, most))
            break
    return found


def notices_constant_answers(found: Sequence[Tolerance]) -> bool:
    return any(each.allowed < each.constant for each in found)


def stored(library: Library, parts: Sequence[OutputPart], steps: Sequence[StoredRun]) -> bytes:
    """For each step the inputs as C takes them, and then a part and an answer for each value."""

    def as_c_takes(argument: Argument, feeds: Sample) -> bytes:
        array = feeds[argument.port]
        if pixels := library.program.pixels.get(argument.port):
            array = np.moveaxis(pixels.as_bytes(array), pixels.axis, 3)
        return array.astype(c_type(array.dtype).newbyteorder("<")).tobytes()

    pieces = [as_c_takes(each, steps[0].feeds) for each in library.held]
    for step in steps:
        pieces += [as_c_takes(each, step.feeds) for each in library.inputs]
        for each in library.judged:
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
