"""--state: inputs that are the last step's outputs."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from rknn_legalize.errors import UsageError, VerificationError, unknown
from rknn_legalize.formats.data import Data
from rknn_legalize.formats.samples import Sample, Samples
from rknn_legalize.ir.graph import Tensor
from rknn_legalize.precision.exam import Run, evenly, streamed
from rknn_legalize.verify.runtime import RuntimeFailure

Ports = Mapping[str, Tensor]
STORED_VALUES = 1 << 27  # of the states of all steps, which are held in memory
MOST_STEPS = 8192
SHORTEST_CLIP = 256  # steps, to which a clip may be cut; past that, clips are left out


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


def with_states(data: Data, states: Mapping[str, str], inputs: Ports, original: Run) -> Data:
    """Each step gets the state that the float model has there. Each clip starts from zero."""
    zeros = {name: np.zeros(inputs[name].shape, inputs[name].dtype) for name in states}
    most = min(MOST_STEPS, STORED_VALUES // sum(each.size for each in zeros.values()))
    clips = list(data.clips)
    if len(data.samples) > most:
        clips = [clips[index] for index in evenly(range(len(clips)), most // SHORTEST_CLIP + 1)]
        clips = [clip[: max(most // len(clips), 1)] for clip in clips]

    def load(index: int, carried: Sample) -> Sample:
        return data.samples[index] | carried

    loaders, kept = [], []
    try:
        for clip in clips:
            steps = streamed(original, Samples.picked(data.samples, clip), states, zeros)
            for index, (feeds, _) in zip(clip, steps, strict=True):
                loaders.append(partial(load, index, {name: feeds[name] for name in states}))
            kept.append(range(len(loaders) - len(clip), len(loaders)))
    except RuntimeFailure as failure:
        raise VerificationError(f"onnxruntime cannot run the original: {failure}") from None
    return replace(data, samples=Samples(list(loaders)), clips=kept)
