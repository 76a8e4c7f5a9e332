"""With --inputs or --outputs, a host flag asks for the part that they cut away."""

from rknn_legalize.errors import VerificationError
from rknn_legalize.flow.job import Job
from rknn_legalize.flow.result import Result
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.interface import fix_values
from rknn_legalize.formats.samples import Sample, spread
from rknn_legalize.ir.graph import Tensor
from rknn_legalize.partition import remainder
from rknn_legalize.records import HostPart
from rknn_legalize.verify.inputs import ORDINARY, Input, drawn
from rknn_legalize.verify.runtime import RuntimeFailure
from rknn_legalize.verify.slots import Slot

C_SAMPLES = 16  # they are held in memory until the C is written


def add_remainders(job: Job, result: Result) -> None:
    """These are the original's own nodes, so it is enough that they load."""
    options, report, whole = job.options, result.report, job.whole.copy()
    head, tail = options.host_head and options.inputs, options.host_tail and options.outputs
    if head or tail:
        own = {value.name for value in whole.model.graph.input}
        fix_values(
            whole, {name: value for name, value in options.fixed_inputs.items() if name in own}
        )
    if head and not result.before:
        result.before = _listed(
            job, result, "head", remainder.head_of(whole, result.main, options.inputs)
        )
    elif head:
        report.notes.append("The head starts at --inputs: move those later to get all before them.")
    if tail and not result.after and not report.split_outputs:
        part = remainder.tail_of(whole, result.main, options.inputs, options.outputs)
        result.after = part and _listed(job, result, "tail", part)
    elif tail:
        report.notes.append("The tail ends at --outputs: move those earlier to get all after them.")
    for role, part in (("head", result.before), ("tail", result.after)):
        if getattr(options, f"host_{role}") and not part:
            report.notes.append(f"No {role} was cut off for the host, so none is written.")


def add_host_samples(job: Job, result: Result) -> None:
    """What reaches each part for the host, to compare its C on. Drawn, where that is not known."""
    for role, part in (("head", result.before), ("tail", result.after)):
        if not part:
            continue
        values = {value.name: Tensor.of_type(value.type) for value in part.model.graph.input}
        earlier = [each for each in (result.before, result.main) if each and role == "tail"]
        if role == "head" and job.options.inputs:  # the samples are for the tensors behind it
            result.host_samples[role] = _drawn_for(values, job)
            continue
        earlier = earlier[-1:] if job.options.inputs else earlier
        try:
            with Slot(job.runtime, earlier) as slot:
                samples = spread(job.samples, C_SAMPLES)
                result.host_samples[role] = [slot.run(each).fetch(values) for each in samples]
        except RuntimeFailure:  # as behind a custom operator
            result.host_samples[role] = _drawn_for(values, job)


def _drawn_for(values: dict[str, Tensor], job: Job) -> list[Sample]:
    """None, if a shape is symbolic."""
    known = {}
    for name, tensor in values.items():
        shape = job.options.input_shapes.get(name)
        known[name] = Tensor(tensor.dtype, shape) if shape else job.types.get(name, tensor)
    if not all(tensor.static for tensor in known.values()):
        return []
    inputs = {name: Input.of(tensor) for name, tensor in known.items()}
    return [drawn(inputs, kind, job.options.seed) for kind in ORDINARY]


def _listed(job: Job, result: Result, role: str, part: Source) -> Source:
    try:
        with Slot(job.runtime, [part]):
            graph = part.model.graph
    except RuntimeFailure as failure:
        raise VerificationError(f"onnxruntime cannot load the {role}: {failure}") from None
    inputs, outputs = ([value.name for value in values] for values in (graph.input, graph.output))
    result.report.host_parts.append(HostPart(role, inputs, outputs, len(graph.node)))
    return part
