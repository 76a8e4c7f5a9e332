"""What the toolkit is given for a result, or for the original."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from rknn_legalize.errors import ToolkitError
from rknn_legalize.flow.job import Job
from rknn_legalize.flow.program import Program
from rknn_legalize.flow.result import Result
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.pixels import Pixels, as_pixels, toolkit_scaling, with_channels_first
from rknn_legalize.formats.samples import Sample, Samples
from rknn_legalize.targets import Target
from rknn_legalize.toolkit.recipe import Mix, Recipe
from rknn_legalize.verify.runtime import RuntimeFailure
from rknn_legalize.verify.slots import Slot


def outputs_of(job: Job, source: Source, samples: Sequence[Sample]) -> list[Sample]:
    names = [value.name for value in source.model.graph.output]
    try:
        with Slot(job.runtime, [source]) as slot:
            return [slot.run(sample).fetch(names) for sample in samples]
    except RuntimeFailure as failure:
        raise ToolkitError(f"onnxruntime cannot compute data for the toolkit: {failure}") from None


def behind_head(job: Job, head: Source | None, samples: Sequence[Sample]) -> Sequence[Sample]:
    """With what the host's head makes of each."""
    if not head:
        return samples
    computed = outputs_of(job, head, samples)
    return [sample | results for sample, results in zip(samples, computed, strict=True)]


def pixels_of(job: Job, source: Source) -> dict[str, Pixels]:
    """Those of the original's inputs that are pixels, and that this part reads."""
    own = {value.name for value in source.model.graph.input}
    return {name: each for name, each in job.pixels.items() if name in own}


def program_for(job: Job, target: Target, result: Result, samples: Sequence[Sample]) -> Program:
    """Calibrated on these samples of the original's inputs."""
    recipe = recipe_for(job, target, result.main, behind_head(job, result.before, samples))
    chain = result.chain()
    tails = chain[next(i for i, part in enumerate(chain) if part is result.main) + 1 :]
    ends = job.input_types, job.output_types
    return Program(recipe, result.before, tails, *ends, job.pixels, job.options.states)


def recipe_for(job: Job, target: Target, source: Source, samples: Sequence[Sample]) -> Recipe:
    """A file that is kept takes pixels, and is built in the two steps that show its scales."""
    config = dict(job.options.config)
    if not job.options.keeps_build:
        return Recipe(source, target, samples, config)
    pixels = pixels_of(job, source)
    source = with_channels_first(source, pixels)
    unscaled = Samples.mapped(samples, partial(as_pixels, pixels=pixels))
    recipe = Recipe(source, target, unscaled, toolkit_scaling(source, pixels) | config)
    return replace(recipe, mix=Mix()) if recipe.calibrates else recipe
