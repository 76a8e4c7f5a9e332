"""The job goes on with a twin whose masks are only as low as its samples need."""

from rknn_legalize.flow.job import Job
from rknn_legalize.flow.trials import Trials
from rknn_legalize.formats.export import export
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.samples import spread
from rknn_legalize.precision.bench import Bench
from rknn_legalize.precision.masks import least_depth, masks_of, softened
from rknn_legalize.verify.pair import Pair
from rknn_legalize.verify.verifier import verify

SAFE_DEPTH = 1e4  # where there is no data; float16 holds it
MEASURED_SAMPLES = 64


def _is_equal(job: Job, twin: Source) -> bool:
    """A build that is kept holds only for inputs like the data, so the hard ones do not count."""
    options, has_data = job.options, job.options.data is not None
    trials = list(Trials(job, is_spot_check=has_data))
    if has_data and options.keeps_build:
        trials = [trial for trial in trials if trial.ordinary]
    pair = Pair(job.reference, [twin], job.types, {})
    return not verify(pair, job.runtime, trials, options.tolerance).fault


def soften_masks(job: Job) -> None:
    options, evaluate = job.options, job.runtime.evaluate
    has_data, sizes = options.data is not None, (job, *job.others)
    if not (has_data or options.host_head or options.deploy) or job.quantized:
        return
    if all(node.op_type != "Softmax" for node in job.source.model.graph.node):
        return
    samples = list(spread(job.samples, MEASURED_SAMPLES))
    graphs = [size.imported().graph for size in sizes]
    masks = [masks_of(graph, samples) for graph in graphs]
    if not masks[0].softmaxes:
        return
    bench = Bench(job.runtime, job.source, samples)
    depths = [least_depth(graphs[0], masks[0], bench)] if has_data else []
    for depth in (*depths, SAFE_DEPTH):
        twins = [
            export(softened(graph, own, depth, evaluate), size.source)
            for size, graph, own in zip(sizes, graphs, masks, strict=True)
        ]
        if all(map(_is_equal, sizes, twins)):
            for size, twin in zip(sizes, twins, strict=True):
                size.take(twin)
            job.notes.append(f"Attention masks go down to -{depth:g}, which hides a key as well.")
            return
