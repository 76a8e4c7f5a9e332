"""What the toolkit is given for a result, or for the original."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rknn_legalize.deploy.program import Program, Size, inputs_of
from rknn_legalize.errors import ToolkitError
from rknn_legalize.flow.job import Job
from rknn_legalize.flow.result import Result
from rknn_legalize.flow.rewriting import Attempt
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


def _size_of(job: Job, result: Result) -> Size:
    chain = result.chain()
    tails = chain[next(i for i, part in enumerate(chain) if part is result.main) + 1 :]
    return Size(job.input_types, job.output_types, result.before, result.main, tails)


def program_for(job: Job, target: Target, attempt: Attempt, samples: Sequence[Sample]) -> Program:
    """Calibrated on these samples of the original's inputs."""
    pairs = zip((job, *job.others), (attempt, *attempt.others), strict=False)
    sizes = [_size_of(own_job, own.result) for own_job, own in pairs]
    recipe = recipe_of(job, target, attempt, behind_head(job, attempt.result.before, samples))
    return Program(recipe, sizes, job.pixels, job.options.states)


def recipe_of(job: Job, target: Target, attempt: Attempt, samples: Sequence[Sample]) -> Recipe:
    """At every size, if the result has a form for them all."""
    result = attempt.result
    recipe = recipe_for(job, target, result.main, samples)
    if not result.flexible:
        return recipe
    pixels = pixels_of(job, result.main)
    mains = (with_channels_first(each.result.main, pixels) for each in (attempt, *attempt.others))
    shapes = [[list(tensor.shape) for tensor in inputs_of(main).values()] for main in mains]
    source, config = with_channels_first(result.flexible, pixels), {"dynamic_input": shapes}
    # The toolkit's hybrid steps keep only the first size.
    return replace(recipe, source=source, config={**recipe.config, **config}, mix=None)


def recipe_for(job: Job, target: Target, source: Source, samples: Sequence[Sample]) -> Recipe:
    """A file that is kept is built in the two steps that show its scales."""
    pixels = pixels_of(job, source)
    source = with_channels_first(source, pixels)
    unscaled = Samples.mapped(samples, partial(as_pixels, pixels=pixels))
    recipe = Recipe(source, target, unscaled, toolkit_scaling(source, pixels) | toolkit_config(job))
    by_itself = target.quantization or job.options.config.get("quantized_hybrid_level")
    in_steps = job.options.keeps_build and recipe.calibrates and not by_itself
    return replace(recipe, mix=Mix()) if in_steps else recipe


def toolkit_config(job: Job) -> dict[str, Any]:
    return {key: value for key, value in job.options.config.items() if key != "target_platform"}
