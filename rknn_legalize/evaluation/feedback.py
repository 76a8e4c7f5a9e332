"""What a step leaves for the next: its states, and a row in each cache."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from rknn_legalize.decoders.decoder import Decoder, Run
from rknn_legalize.formats.samples import Sample


@dataclass(frozen=True)
class Feedback:
    states: Mapping[str, str] = field(default_factory=dict)
    decoder: Decoder | None = None

    @property
    def pairs(self) -> dict[str, str]:
        """Each input that is fed back, with its output."""
        caches = self.decoder.caches if self.decoder else ()
        return {**self.states, **{cache.input: cache.output for cache in caches}}

    def after(self, feeds: Sample, outputs: Sample) -> Sample:
        carried = {name: outputs[source] for name, source in self.states.items()}
        if decoder := self.decoder:
            position = decoder.position_in(feeds)
            for cache in decoder.caches:
                carried[cache.input] = cache.with_row(
                    feeds[cache.input], position, outputs[cache.output]
                )
        return carried

    def streamed(
        self, run: Run, steps: Iterable[Sample], first: Sample
    ) -> Iterator[tuple[Sample, Sample]]:
        """Each step's inputs and outputs, in a closed loop."""
        carried = first
        for step in steps:
            outputs = run(feeds := step | carried)
            carried = self.after(feeds, outputs)
            yield feeds, outputs
