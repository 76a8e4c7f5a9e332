"""What a board runs: the host's head, the build, and the host's tail."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rknn_legalize.errors import UsageError
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.pixels import Pixels, as_pixels
from rknn_legalize.formats.samples import Sample
from rknn_legalize.ir.graph import Tensor
from rknn_legalize.precision.exam import Run
from rknn_legalize.toolkit.recipe import Recipe
from rknn_legalize.toolkit.runner import Toolkit
from rknn_legalize.verify.runtime import Runtime
from rknn_legalize.verify.slots import Slot


@dataclass(frozen=True)
class Program:
    recipe: Recipe
    head: Source | None
    tails: Sequence[Source]  # that run in turn
    inputs: Mapping[str, Tensor]  # of the original, and so are its outputs and its pixels
    outputs: Mapping[str, Tensor]
    pixels: Mapping[str, Pixels]
    states: Mapping[str, str]

    def _checked(self, feeds: Mapping[str, object]) -> Sample:
        """Pixels are whole numbers on the board."""
        given = {}
        for name, tensor in self.inputs.items():
            if name not in feeds:
                raise UsageError(f'the simulator needs the input "{name}"')
            given[name] = array = np.asarray(feeds[name], tensor.dtype)
            if array.shape != tensor.shape:
                raise UsageError(f'"{name}" is {list(array.shape)}, and not {list(tensor.shape)}')
            if pixels := self.pixels.get(name):
                given[name] = pixels.normalized(pixels.as_bytes(array)).astype(tensor.dtype)
        return given

    def _on_chip(self, toolkit: Toolkit, known: Sample) -> Sample:
        recipe = self.recipe
        pixels = {name: each for name, each in self.pixels.items() if name in recipe.inputs}
        answers = toolkit.simulate(as_pixels(known, pixels))
        results = {}
        for value in recipe.source.model.graph.output:
            declared, array = Tensor.of_type(value.type), answers[value.name]
            array = array if declared.dtype.kind == "f" else np.rint(array)
            results[value.name] = array.astype(declared.dtype).reshape(declared.shape)
        return results

    @contextlib.contextmanager
    def simulated(self, toolkit: Toolkit, runtime: Runtime) -> Iterator[Run]:
        toolkit.start_simulator(self.recipe)
        with contextlib.ExitStack() as stack:

            def on_host(parts: Sequence[Source]) -> Run:
                if not parts:
                    return lambda known: {}
                slot = stack.enter_context(Slot(runtime, parts))
                names = [value.name for part in parts for value in part.model.graph.output]
                return lambda known: slot.run(known).fetch(names)

            head, tail = on_host([self.head] if self.head else []), on_host(self.tails)

            def run(feeds: Sample) -> Sample:
                known = self._checked(feeds)
                known |= head(known)
                known |= self._on_chip(toolkit, known)
                known |= tail(known)
                return {name: known[name] for name in self.outputs}

            yield run
