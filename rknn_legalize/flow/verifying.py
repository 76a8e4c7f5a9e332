"""Whether a rewritten model computes what the original does."""

from rknn_legalize.decoders.sequences import error_over_sequence
from rknn_legalize.flow.approximation import BOUND, DEQUANTIZED_BOUND, largest_error
from rknn_legalize.flow.context import Context
from rknn_legalize.flow.job import Job
from rknn_legalize.flow.rewriting import Rewritten
from rknn_legalize.flow.trials import Trials
from rknn_legalize.formats.samples import Sample
from rknn_legalize.precision import float16
from rknn_legalize.verify.inputs import drawn
from rknn_legalize.verify.pair import Pair
from rknn_legalize.verify.verifier import Verdict, verify


def verdict_on(context: Context, exact: Rewritten) -> Verdict:
    job, target = context.job, context.target
    job.options.progress("Verifying in onnxruntime")
    rules = dict.fromkeys(exact.converted, "opset conversion")
    rules |= {name: each.taken.rule for each in exact.driver.decisions for name in each.tensors}
    pair = Pair(job.reference, exact.chain, job.types, rules)
    watched = float16.watched(exact.graph, target)
    return verify(
        pair, job.runtime, Trials(job, context.spot_checks), job.options.tolerance, watched
    )


def approximation_error(job: Job, rewritten: Rewritten) -> tuple[float, float] | None:
    """With its bound, if the result is not exact. Raises VerificationError beyond that."""
    found = None
    if rewritten.approximations:
        found = largest_error(job, job.reference, rewritten.chain, BOUND), BOUND
    if job.quantized:
        bound = DEQUANTIZED_BOUND
        found = largest_error(job, job.quantized, rewritten.chain, bound), bound
    return found


def sequence_error(job: Job, exact: Rewritten) -> float:
    """Of a decoder, on the user's longest clip over and over, or else on drawn tokens."""
    assert job.decoder
    clip = max(job.data.clips, key=len, default=None)

    def step(position: int) -> Sample:
        if clip:
            return job.samples[clip[position % len(clip)]]
        return drawn(job.inputs, seed=job.options.seed + position)

    job.options.progress("Verifying a whole sequence")
    return error_over_sequence(job.decoder, exact.chain, step, job.runtime, job.options.tolerance)
