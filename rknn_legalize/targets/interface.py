"""What the toolkit asks of a model's inputs and outputs."""

from collections.abc import Iterator

from rknn_legalize.ir.graph import Graph
from rknn_legalize.targets import Target, chips
from rknn_legalize.targets.violation import Violation, at_most


def interface_violations(graph: Graph, target: Target) -> Iterator[tuple[Violation, str, str]]:
    """Each with "input" or "output", and that tensor's name."""
    for tensor in graph.inputs:
        found = [] if tensor.readers else [Violation("model.unused_input", "nothing reads it")]
        if tensor.rank == 4 and tensor.shape[1] in chips.PICTURE_CHANNELS:  # it adds a first layer
            found += at_most(target, "model.input_width", "width", tensor.shape[3])
            found += at_most(target, "model.input_batch", "batch", tensor.shape[0])
        yield from ((violation, "input", tensor.name) for violation in found)
    outputs = graph.outputs
    for index, (name, tensor) in enumerate(zip(graph.output_names, outputs, strict=True)):
        found = []
        if tensor.rank == 3 and (last := tensor.made_by("Reshape")) and last.x.rank == 4:
            found += at_most(target, "model.output_length", "length", last.x.shape[2])
        if tensor.data is None and tensor in outputs[:index]:
            found.append(Violation("model.repeated_output", "it repeats an output"))
        yield from ((violation, "output", name) for violation in found)
