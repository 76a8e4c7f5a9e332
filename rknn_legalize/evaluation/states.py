"""--state and --max-length: samples with the inputs that earlier steps leave."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from rknn_legalize.decoders.decoder import Decoder
from rknn_legalize.errors import UsageError, VerificationError, unknown
from rknn_legalize.evaluation.feedback import Feedback
from rknn_legalize.evaluation.splitting import evenly, pieces
from rknn_legalize.evaluation.survey import Run
from rknn_legalize.formats.data import Data
from rknn_legalize.formats.samples import Sample, Samples
from rknn_legalize.ir.graph import Tensor
from rknn_legalize.verify.runtime import RuntimeFailure

Ports = Mapping[str, Tensor]
STORED_VALUES = 1 << 27  # of the states of all steps, which are held in memory
MOST_STEPS = 8192
MOST_SEQUENCES = 24  # of a decoder
SHORTEST_PIECE, LONGEST_PIECE = 64, 256  # steps of a clip, if there are too many to keep
GOLDEN = 0.618  # whose multiples never fall into step with the clips' lengths


def require_pairs(states: Mapping[str, str], inputs: Ports, outputs: Ports) -> None:
    for name, source in states.items():
        if name not in inputs:
            raise unknown("input", name, inputs)
        if source not in outputs:
            raise unknown("output", source, outputs)
        given, made = inputs[name], outputs[source]
        if (given.dtype, given.shape) != (made.dtype, made.shape):
            raise UsageError(
                f'the state "{name}" is {given.dtype} {list(given.shape)}, '
                f'and "{source}" is {made.dtype} {list(made.shape)}'
            )
    if states and (len(states) == len(inputs) or set(states.values()) == outputs.keys()):
        raise UsageError("besides its states, the model needs an input and an output")


def suggested_pairs(inputs: Ports, outputs: Ports) -> str:
    """As flags. Exporters list states after the signal, and in the same order on both sides."""
    free, pairs = dict(outputs), list[str]()
    for name, given in reversed(list(inputs.items())):
        alike = [
            n for n, made in free.items() if (made.dtype, made.shape) == (given.dtype, given.shape)
        ]
        if alike and len(pairs) + 1 < min(len(inputs), len(outputs)):
            del free[alike[-1]]
            pairs.insert(0, f"--state {name}={alike[-1]}")
    return " ".join(pairs)


def _drawn_from(clips: list[range], most: int) -> list[range]:
    """Pieces from the whole of the clips, one from each stretch of equal length."""
    length = min(int(np.clip(most // (2 * len(clips)), SHORTEST_PIECE, LONGEST_PIECE)), most or 1)
    every = [piece for clip in clips for piece in pieces(clip, length)]
    stretches = np.array_split(range(len(every)), min(max(most // length, 1), len(every)))
    return [every[own[int(n * GOLDEN % 1 * len(own))]] for n, own in enumerate(stretches)]


def _whole_sequences(data: Data, decoder: Decoder) -> Data:
    """Each clip from its start, as far as the cache reaches, and each step with its position."""
    clips = evenly([clip[: decoder.length] for clip in data.clips], MOST_SEQUENCES)

    def load(index: int, position: int) -> Sample:
        return data.samples[index] | decoder.at(position)

    loaders, kept = [], []
    for clip in clips:
        loaders += [partial(load, index, position) for position, index in enumerate(clip)]
        kept.append(range(len(loaders) - len(clip), len(loaders)))
    return replace(data, samples=Samples(list(loaders)), clips=kept)


def with_feedback(data: Data, feedback: Feedback, inputs: Ports, original: Run) -> Data:
    """Each step gets what the float model has there. Each clip starts from zero.

    Of a cache only the clip's last is kept, since each step's is a part of that.
    """
    zeros = {name: np.zeros(inputs[name].shape, inputs[name].dtype) for name in feedback.pairs}
    decoder, states = feedback.decoder, feedback.states
    most = min(MOST_STEPS, STORED_VALUES // max(sum(zeros[name].size for name in states), 1))
    given = _whole_sequences(data, decoder) if decoder else data
    clips = list(given.clips)
    if len(given.samples) > most and not decoder:
        clips = _drawn_from(clips, most)

    def load(index: int, carried: Sample, last: Sample) -> Sample:
        sample = given.samples[index] | carried
        return sample | (decoder.as_it_was(last, decoder.position_in(sample)) if decoder else {})

    loaders, kept = [], []
    try:
        for clip in clips:
            steps, last = (
                feedback.streamed(original, Samples.picked(given.samples, clip), zeros),
                Sample(),
            )
            for index, (feeds, _) in zip(clip, steps, strict=True):
                last.update({name: feeds[name] for name in feedback.pairs})
                loaders.append(partial(load, index, {name: feeds[name] for name in states}, last))
            kept.append(range(len(loaders) - len(clip), len(loaders)))
    except RuntimeFailure as failure:
        raise VerificationError(f"onnxruntime cannot run the original: {failure}") from None
    return replace(data, samples=Samples(list(loaders)), clips=kept)
