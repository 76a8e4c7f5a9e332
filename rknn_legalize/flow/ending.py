"""An end that selects rows. Given a host, the job is what lies before it, and is judged there."""

from rknn_legalize.errors import UsageError
from rknn_legalize.flow.job import Job
from rknn_legalize.formats.export import export
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.importer import import_graph
from rknn_legalize.formats.ultralytics import ROWS, Detector, detector_in, suppression
from rknn_legalize.partition.ends import halves_of
from rknn_legalize.partition.parts import in_turn

MOST_ROTATED = 1024  # candidates, in a tail that has room for the overlap of each with each


def set_end_apart(job: Job) -> None:
    options, evaluate = job.options, job.runtime.evaluate
    has_host = options.deploy or options.host_tail
    if options.nms and (job.others or not has_host):
        raise UsageError("--nms runs on the host, at one size: give --deploy or --host-tail")
    if options.nms:
        job.detector = found = detector_in(job.source.model, job.output_types)
        most = found.anchors if options.deploy else MOST_ROTATED
        job.end = suppression(found, job.source, evaluate, False, most)
        job.final_outputs = _with_rows(found, job)
    for size in (job, *job.others) if has_host and not options.nms else ():
        if halves := halves_of(size.source, size.imported().graph):
            size.final_outputs, size.end = list(size.output_types), halves.end
            size.take(halves.front)


def _with_rows(detector: Detector, job: Job) -> list[str]:
    return [ROWS if name == detector.output else name for name in job.output_types]


def with_end(job: Job, tail: Source | None) -> Source | None:
    """As one model."""
    if not job.end:
        return tail
    graphs = [import_graph(each, job.runtime.evaluate).graph for each in (tail, job.end) if each]
    joined = in_turn(graphs, job.final_outputs, job.runtime.evaluate)
    return export(joined, job.source) if joined else None
