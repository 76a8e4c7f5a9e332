"""--nms in C: for each level, where an anchor's values lie, and which of them are its scores."""

from dataclasses import dataclass

import numpy as np

from rknn_legalize.csource.bounds import NoKernel
from rknn_legalize.deploy.program import Size, outputs_of
from rknn_legalize.formats.export import export
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.importer import import_graph
from rknn_legalize.formats.samples import Sample
from rknn_legalize.formats.ultralytics import BOX, Detector
from rknn_legalize.ir.builder import Declined
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.partition.columns import NO_GATE, Anchors, gates_of, levels_of


@dataclass(frozen=True)
class Decoding:
    """Of one level. An anchor's values are numbered through all its ports."""

    cells: int
    ports: list[Anchors]
    source: Source
    gates: list[int]  # for each class, the value that its score rises with; none if any has none

    @property
    def starts(self) -> list[int]:
        """Of each port's values, and then their number."""
        return np.cumsum([0, *(len(port.places) for port in self.ports)]).tolist()

    def feeds(self, from_chip: Sample, cell: int) -> Sample:
        columns = [
            from_chip[port.tensor.name]
            .ravel()[port.places + cell * port.stride]
            .reshape(port.column_shape)
            for port in self.ports
        ]
        names = (value.name for value in self.source.model.graph.input)
        return dict(zip(names, [*columns, np.array([cell])], strict=True))


def decodings_of(detector: Detector, size: Size, evaluate: Evaluate) -> list[Decoding]:
    """Where the chip gives the output itself, an anchor's column is only copied."""
    outputs = outputs_of(size.main)
    for name, tensor in outputs.items():
        tensor.name = name
    for tail in size.tails:
        graph = import_graph(tail, evaluate).graph
        outputs |= zip(graph.output_names, graph.outputs, strict=True)
    try:
        levels = levels_of(outputs[detector.output], evaluate)
    except Declined as reason:
        raise NoKernel(f"the host cannot decode one anchor alone: {reason}") from None
    found = []
    for level in levels:
        gates = gates_of(level, evaluate)[BOX : BOX + len(detector.names)]
        decoding = Decoding(level.cells, level.ports, export(level.graph, size.main), [])
        are_in_one_port = len(set(np.searchsorted(decoding.starts, gates, "right"))) == 1
        if NO_GATE not in gates and are_in_one_port and len(set(gates)) == len(gates):
            decoding.gates.extend(gates.tolist())
        found.append(decoding)
    return found
