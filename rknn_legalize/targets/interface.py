"""What the toolkit asks of a model's inputs and outputs."""

from collections.abc import Iterator

from rknn_legalize.ir.graph import Graph, Tensor
from rknn_legalize.targets import Target, chips
from rknn_legalize.targets.profile import trap
from rknn_legalize.targets.violation import Violation, at_most

UNCALIBRATED_SCALAR = trap("uncalibrated-scalar")  # calibration fails on it in every release


def interface_violations(graph: Graph, target: Target) -> Iterator[tuple[Violation, str, str]]:
    """Each with "input" or "output", and that tensor's name."""
    takes_scalars = not target.calibrates and not target.has_trap(UNCALIBRATED_SCALAR)
    for tensor in graph.inputs:
        is_dropped = target.calibrates and not tensor.readers
        found = [Violation("model.unused_input", "nothing reads it")] if is_dropped else []
        if tensor.static and not tensor.rank and tensor.readers and not takes_scalars:
            found.append(
                Violation("model.scalar_input", "the toolkit fails on an input with no axis")
            )
        if tensor.rank == 4 and tensor.shape[1] in chips.PICTURE_CHANNELS:  # it adds a first layer
            found += at_most(target, "model.input_width", "width", tensor.shape[3])
            found += at_most(target, "model.input_height", "height", tensor.shape[2])
            found += at_most(target, "model.input_batch", "batch", tensor.shape[0])
        yield from ((violation, "input", tensor.name) for violation in found)
    outputs, repeated = graph.outputs, repeated_outputs(graph)
    for index, (name, tensor) in enumerate(zip(graph.output_names, outputs, strict=True)):
        found = list(at_most(target, "model.output_rank", "the number of axes", tensor.rank))
        if tensor.rank == 3 and (last := tensor.made_by("Reshape")) and last.x.rank == 4:
            found += at_most(target, "model.output_length", "length", last.x.shape[2])
        if index in repeated:
            found.append(Violation("model.repeated_output", "it repeats an output"))
        yield from ((violation, "output", name) for violation in found)


def repeated_outputs(graph: Graph) -> list[int]:
    """Those that are an earlier one again, or an input, but for Casts between floats."""
    sources = [_uncast(tensor) for tensor in graph.outputs]
    return [
        index
        for index, (output, source) in enumerate(zip(graph.outputs, sources, strict=True))
        if source.data is None
        and (source in sources[:index] or (output.producer and not source.producer))
    ]


def _uncast(tensor: Tensor) -> Tensor:
    while (cast := tensor.made_by("Cast")) and cast.x.dtype.kind == tensor.dtype.kind == "f":
        tensor = cast.x
    return tensor
