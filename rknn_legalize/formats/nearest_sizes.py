"""For sizes that a graph cannot take, the nearest that it can."""

from collections.abc import Callable, Mapping, Sequence

from rknn_legalize.formats.files import Source

Shapes = dict[str, list[int]]
STEPS = (2, 4, 8, 16, 32, 64, 128, 256)  # a network that halves n times wants a multiple of 2^n


def nearest_sizes(
    whole: Source, shapes: Mapping[str, Sequence[int]], works: Callable[[Shapes], bool]
) -> list[Shapes]:
    """One smaller and one larger, of those that work. Only symbolic axes move, and no batch."""
    declared = {value.name: value.type.tensor_type.shape.dim for value in whole.model.graph.input}

    def is_free(name: str, axis: int) -> bool:
        dims = declared.get(name, ())
        return axis > 0 and (axis >= len(dims) or dims[axis].dim_value <= 0)

    def moved(step: int, direction: int) -> Shapes:
        return {
            name: [
                max(size + direction * (-direction * size % step), step)
                if is_free(name, axis)
                else size
                for axis, size in enumerate(shape)
            ]
            for name, shape in shapes.items()
        }

    found, tried = [], [{name: list(shape) for name, shape in shapes.items()}]
    for direction in (-1, 1):
        for candidate in (moved(step, direction) for step in STEPS):
            if candidate in found:
                break
            if candidate not in tried:
                tried.append(candidate)
                if works(candidate):
                    found.append(candidate)
                    break
    return found


def as_flags(shapes: Mapping[str, Sequence[int]]) -> str:
    return " ".join(f"{name}={'x'.join(map(str, shape))}" for name, shape in shapes.items())
