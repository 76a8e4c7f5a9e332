"""What a board runs: the host's head, the build, and the host's tail."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rknn_legalize.errors import UsageError
from rknn_legalize.evaluation.feedback import Feedback
from rknn_legalize.evaluation.survey import Run
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.pixels import Pixels, as_pixels
from rknn_legalize.formats.samples import Sample
from rknn_legalize.formats.ultralytics import Detector
from rknn_legalize.ir.graph import Tensor
from rknn_legalize.targets import boards
from rknn_legalize.toolkit.recipe import Recipe
from rknn_legalize.toolkit.runner import Toolkit
from rknn_legalize.verify.runtime import Runtime
from rknn_legalize.verify.slots import Slot

Ports = Mapping[str, Tensor]


def inputs_of(part: Source) -> dict[str, Tensor]:
    return {value.name: Tensor.of_type(value.type) for value in part.model.graph.input}


def outputs_of(part: Source) -> dict[str, Tensor]:
    return {value.name: Tensor.of_type(value.type) for value in part.model.graph.output}


@dataclass(frozen=True)
class Size:
    """The parts at one size of the inputs. The ports are the original's."""

    inputs: Ports
    outputs: Ports
    head: Source | None
    main: Source
    tails: Sequence[Source]  # that run in turn
    end: Source | None = None  # it selects rows from those outputs
    final_outputs: Sequence[str] = ()  # which are then these

    def takes(self, feeds: Sample) -> bool:
        return all(np.shape(feeds[name]) == t.shape for name, t in self.inputs.items())


@dataclass(frozen=True)
class Program:
    recipe: Recipe
    sizes: Sequence[Size]  # the largest first
    pixels: Mapping[str, Pixels]
    feedback: Feedback
    held: Sequence[str] = ()  # the inputs of a decoder that are set once for a clip
    tables: str = ""  # the type that the head's are rounded to
    detector: Detector | None = None  # with --nms

    @contextlib.contextmanager
    def as_original(self, run: Run, runtime: Runtime) -> Iterator[Run]:
        """With a decoder's own ports, and with the end that selects rows."""
        with contextlib.ExitStack() as stack:
            ends = [
                each.end and stack.enter_context(Slot(runtime, [each.end])) for each in self.sizes
            ]

            def whole(feeds: Sample) -> Sample:
                outputs, index = run(feeds), self._size_for(feeds)
                if not (end := ends[index]):
                    return outputs
                size = self.sizes[index]
                return end.run(self._as_on_the_board(feeds, size) | outputs).fetch(
                    size.final_outputs
                )

            decoder = self.feedback.decoder
            yield decoder.as_original(whole) if decoder else whole

    @property
    def is_zero_copy(self) -> bool:
        """Where the runtime has nothing else, and where a buffer is to be filled in place."""
        stays = self.feedback.decoder or self.detector or (self.picture and not self.sizes[1:])
        return boards.is_zero_copy(self.recipe.target.family) or bool(stays)

    @property
    def picture(self) -> str | None:
        """The one input that a camera's frame can fill."""
        shapes = [self.sizes[0].inputs[name].shape for name in self.pixels if name not in self.held]
        return (
            next(iter(self.pixels))
            if len(self.pixels) == len(shapes) == 1 == shapes[0][0]
            else None
        )

    def _size_for(self, feeds: Sample) -> int:
        if missing := [name for name in self.sizes[0].inputs if name not in feeds]:
            raise UsageError(f'the simulator needs the input "{missing[0]}"')
        for index, size in enumerate(self.sizes):
            if size.takes(feeds):
                return index
        shapes = ({n: list(t.shape) for n, t in size.inputs.items()} for size in self.sizes)
        raise UsageError(f"the inputs' shapes must be {' or '.join(map(str, shapes))}")

    def _as_on_the_board(self, feeds: Sample, size: Size) -> Sample:
        """Pixels are whole numbers there."""
        given = {
            name: np.asarray(feeds[name], tensor.dtype) for name, tensor in size.inputs.items()
        }
        for name, pixels in self.pixels.items():
            given[name] = pixels.normalized(pixels.as_bytes(given[name])).astype(given[name].dtype)
        return given

    def _on_chip(self, toolkit: Toolkit, known: Sample, size: Size) -> Sample:
        pixels = {name: each for name, each in self.pixels.items() if name in self.recipe.inputs}
        answers, results = toolkit.simulate(as_pixels(known, pixels)), {}
        for name, declared in outputs_of(size.main).items():
            array = answers[name] if declared.dtype.kind == "f" else np.rint(answers[name])
            results[name] = array.astype(declared.dtype).reshape(declared.shape)
        return results

    @contextlib.contextmanager
    def simulated(
        self, toolkit: Toolkit, runtime: Runtime, disturbed: Run = lambda outputs: outputs
    ) -> Iterator[Run]:
        """`disturbed` may change what the chip gives."""
        toolkit.start_simulator(self.recipe)
        with contextlib.ExitStack() as stack:

            def on_host(parts: Sequence[Source]) -> Run:
                if not parts:
                    return lambda known: {}
                slot = stack.enter_context(Slot(runtime, parts))
                names = [name for part in parts for name in outputs_of(part)]
                return lambda known: slot.run(known).fetch(names)

            heads = [on_host([size.head] if size.head else []) for size in self.sizes]
            tails = [on_host(size.tails) for size in self.sizes]

            def run(feeds: Sample) -> Sample:
                size = self.sizes[index := self._size_for(feeds)]
                known = self._as_on_the_board(feeds, size)
                known |= heads[index](known)
                known |= disturbed(self._on_chip(toolkit, known, size))
                known |= tails[index](known)
                return {name: known[name] for name in size.outputs}

            yield run
