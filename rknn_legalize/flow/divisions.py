"""The parts of the original's outputs, by its graph and by the values that they take."""

from rknn_legalize.evaluation.kinds import holds_classes, ranked_axes
from rknn_legalize.evaluation.parts import OutputPart
from rknn_legalize.flow.job import Job
from rknn_legalize.ir.graph import Graph
from rknn_legalize.partition.outputs import Division, content_of, joined_outputs
from rknn_legalize.verify.probes import produced, with_probes
from rknn_legalize.verify.runtime import RuntimeFailure
from rknn_legalize.verify.slots import Slot

MOST_JUDGED = 16  # parts of one output; more are the steps of a sequence, and all of one kind


def _peaks_of_original(job: Job, names: list[str]) -> dict[str, float]:
    """The largest magnitude of these tensors on the samples, where they can be computed."""
    peaks = dict.fromkeys(sorted({*produced(job.reference), *job.inputs} & set(names)), 0.0)
    if not peaks:
        return {}
    try:
        with Slot(job.runtime, [with_probes(job.reference, peaks)]) as original:
            for sample in job.samples[:1] if job.options.data is None else job.bench.samples:
                for name, (low, high) in original.run(sample).extremes(peaks).items():
                    peaks[name] = max(peaks[name], -low, high)
    except RuntimeFailure:
        return {}  # verification reports why
    return peaks


def divisions_of(job: Job, graph: Graph) -> list[Division]:
    joined = joined_outputs(graph)
    leaves = {leaf.name for each in joined for leaf in each.leaves}
    job.peaks |= _peaks_of_original(job, sorted(leaves - job.peaks.keys()))
    return [each.divided(job.peaks) for each in joined]


def output_parts(job: Job) -> list[OutputPart]:
    graph = job.imported().graph
    ranked = ranked_axes(graph)
    parts = {
        name: [OutputPart(name, name, 0, None, holds_classes(tensor), ranked.get(name))]
        for name, tensor in zip(graph.output_names, graph.outputs, strict=True)
    }
    for each in divisions_of(job, graph):
        if len(each.parts) > 1 and (len(each.parts) <= MOST_JUDGED or each.is_unlike):
            parts[each.output] = [
                OutputPart(
                    each.output,
                    f"{each.output}, part {number} ({content_of(part)})",
                    each.axis,
                    tuple(part.indices.tolist()),
                    all(map(holds_classes, part.leaves)),
                    ranked.get(each.output),
                )
                for number, part in enumerate(each.parts)
            ]
    return [part for own in parts.values() for part in own]
