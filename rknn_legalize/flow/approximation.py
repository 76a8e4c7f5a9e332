"""--approximate: holds what is not exact to a bound, at the outputs and on the user's data."""

from rknn_legalize.errors import VerificationError
from rknn_legalize.flow.divisions import output_parts
from rknn_legalize.flow.job import Job
from rknn_legalize.formats.export import export
from rknn_legalize.formats.files import Source
from rknn_legalize.passes import RULES
from rknn_legalize.precision.dequantizing import without_quantization
from rknn_legalize.rewrite.driver import Driver
from rknn_legalize.targets import Target
from rknn_legalize.targets.quantized import quantization_violations
from rknn_legalize.verify.runtime import RuntimeFailure
from rknn_legalize.verify.slots import Gap, Slot

BOUND = 0.05  # of an output's peak; a build in int8 is seldom nearer
DEQUANTIZED_BOUND = 0.5  # here the difference is the file's own rounding, which is taken away


def largest_error(job: Job, reference: Source, chain: list[Source], bound: float) -> float:
    """Over every sample, for each part of an output relative to its own peak."""
    parts = output_parts(job)
    names = list(dict.fromkeys(part.output for part in parts))
    errors, peaks = dict.fromkeys(parts, 0.0), dict.fromkeys(parts, 0.0)
    try:
        with Slot(job.runtime, [reference]) as original, Slot(job.runtime, chain) as result:
            for sample in job.samples:
                want, got = (each.run(sample).fetch(names) for each in (original, result))
                for part in parts:
                    gap = Gap(*job.runtime.call("gap", part.of(want), part.of(got)))
                    errors[part], peaks[part] = (
                        max(errors[part], gap.error),
                        max(peaks[part], gap.peak),
                    )
    except RuntimeFailure as failure:
        raise VerificationError(
            f"onnxruntime cannot compare the approximation: {failure}"
        ) from None
    relative = {part.label: Gap(errors[part], peaks[part], True).relative for part in parts}
    if relative[worst := max(relative, key=relative.__getitem__)] > bound:
        raise VerificationError(
            f'approximated, "{worst}" is off by {relative[worst]:.2g} of its largest value, '
            f"and the bound is {bound}"
        )
    return relative[worst]


def dequantize(job: Job, target: Target) -> None:
    """If the toolkit cannot take the file's quantization, the job goes on with its float twin."""
    graph = job.imported().graph
    Driver(RULES, target, job.runtime.evaluate).simplify(graph, "collapse")
    if not any(quantization_violations(graph, target)):
        return
    job.quantized = job.reference
    job.take(export(without_quantization(graph, job.runtime.evaluate), job.source))
    job.notes.append(
        "The file's own quantization was taken out, so that the toolkit can quantize it."
    )
