"""What the toolkit is given for a result, or for the original."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rknn_legalize.deploy.program import Program, Size, inputs_of
from rknn_legalize.errors import ToolkitError
from rknn_legalize.flow.job import Job
from rknn_legalize.flow.rewriting import Rewritten
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.pixels import Pixels, as_pixels, toolkit_scaling, with_channels_first
from rknn_legalize.formats.samples import Sample, Samples, spread
from rknn_legalize.targets import Target
from rknn_legalize.toolkit.recipe import Mix, Recipe
from rknn_legalize.verify.runtime import RuntimeFailure
from rknn_legalize.verify.slots import Slot

TRIAL_SAMPLES = 16  # calibrate a build that is not kept, and are simulated in it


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


def _size_of(job: Job, rewritten: Rewritten) -> Size:
    place = next(n for n, part in enumerate(rewritten.chain) if part is rewritten.main)
    parts = rewritten.head, rewritten.main, rewritten.chain[place + 1 :]
    return Size(job.input_types, job.output_types, *parts, job.end, job.final_outputs)


def program_for(
    job: Job, target: Target, sizes: Sequence[Rewritten], flexible: Source | None
) -> Program:
    """In the toolkit's own int8. At every size, if `flexible` is a form for them all."""
    first, options = sizes[0], job.options
    is_judged = options.keeps_build and options.data is not None
    samples = job.bench.samples if is_judged else spread(job.samples, TRIAL_SAMPLES)
    recipe = recipe_for(job, target, first.main, behind_head(job, first.head, samples))
    if flexible:
        pixels = pixels_of(job, first.main)
        mains = (with_channels_first(each.main, pixels) for each in sizes)
        shapes = [[list(tensor.shape) for tensor in inputs_of(main).values()] for main in mains]
        config = {**recipe.config, "dynamic_input": shapes}
        # The toolkit's hybrid steps keep only the first size.
        recipe = replace(
            recipe, source=with_channels_first(flexible, pixels), config=config, mix=None
        )
    own = [_size_of(*pair) for pair in zip((job, *job.others), sizes, strict=True)]
    return Program(recipe, own, job.pixels, job.feedback, job.held, detector=job.detector)


def recipe_as_written(job: Job, target: Target) -> Recipe:
    return replace(
        recipe_for(job, target, job.source, spread(job.samples, TRIAL_SAMPLES)), mix=None
    )


def as_the_toolkit_takes(job: Job, source: Source, samples: Sequence[Sample]) -> Sequence[Sample]:
    return Samples.mapped(samples, partial(as_pixels, pixels=pixels_of(job, source)))


def recipe_for(job: Job, target: Target, source: Source, samples: Sequence[Sample]) -> Recipe:
    """A file that is kept is built in the two steps that show its scales."""
    pixels = pixels_of(job, source)
    unscaled, source = (
        as_the_toolkit_takes(job, source, samples),
        with_channels_first(source, pixels),
    )
    recipe = Recipe(source, target, unscaled, toolkit_scaling(source, pixels) | toolkit_config(job))
    by_itself = target.quantization or job.options.config.get("quantized_hybrid_level")
    in_steps = job.options.keeps_build and recipe.calibrates and not by_itself
    return replace(recipe, mix=Mix()) if in_steps else recipe


def toolkit_config(job: Job) -> dict[str, Any]:
    return {key: value for key, value in job.options.config.items() if key != "target_platform"}
