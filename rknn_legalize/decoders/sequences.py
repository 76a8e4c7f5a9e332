"""Compares a result with the original decoder at every position, each on its own cache."""

from collections.abc import Callable, Sequence

import numpy as np

from rknn_legalize.decoders.decoder import Decoder
from rknn_legalize.errors import VerificationError
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.samples import Sample
from rknn_legalize.verify.runtime import Runtime, RuntimeFailure
from rknn_legalize.verify.slots import Gap, Slot

LITTER = 3e4  # in the unused rows; float16 holds it


def _first_caches(decoder: Decoder, litter: float) -> Sample:
    random = np.random.default_rng(0)
    like = {cache.input: decoder.inputs[cache.input] for cache in decoder.caches}
    return {n: (litter * random.uniform(-1, 1, t.shape)).astype(t.dtype) for n, t in like.items()}


def _gaps(
    decoder: Decoder, slots: Sequence[Slot], outputs: list[str], step: Callable[[int], Sample]
) -> dict[str, Gap]:
    original, result = slots
    exact, own = (_first_caches(decoder, each) for each in (0, LITTER if decoder.grows else 0))
    gaps = dict.fromkeys(outputs, Gap(0, 0, True))
    for position in range(decoder.length):
        feeds = step(position) | decoder.at(position)
        want = original.run(decoder.for_original(feeds | exact)).fetch(outputs)
        got = result.run(feeds | own).fetch(outputs)
        for cache in decoder.caches:
            want[cache.output] = cache.rows(want[cache.output], position, position + 1)
            for caches, answers in ((exact, want), (own, got)):
                cache.rows(caches[cache.input], position, position + 1)[...] = answers[cache.output]
        for name, known in gaps.items():
            gap = Gap(*original.runtime.call("gap", want[name], got[name]))
            gaps[name] = Gap(max(gap.error, known.error), max(gap.peak, known.peak), True)
    return gaps


def error_over_sequence(
    decoder: Decoder,
    chain: Sequence[Source],
    step: Callable[[int], Sample],
    runtime: Runtime,
    tolerance: float,
) -> float:
    """From an empty cache to a full one. `step` gives the other inputs at each position."""
    declared = decoder.original.model.graph.output
    outputs = [value.name for value in declared if value.name not in decoder.constants]
    try:
        with Slot(runtime, [decoder.original]) as original, Slot(runtime, chain) as result:
            gaps = _gaps(decoder, (original, result), outputs, step)
    except RuntimeFailure as failure:
        raise VerificationError(f"onnxruntime cannot run a whole sequence: {failure}") from None
    name, error = max(((n, gap.relative) for n, gap in gaps.items()), key=lambda pair: pair[1])
    if error > tolerance:
        raise VerificationError(
            f'with a fixed cache, "{name}" is off by {error:.1e} of its largest value: the model '
            "uses its cache in some other way than attention does"
        )
    return error
