"""With --inputs or --outputs, a host flag asks for the part that they cut away."""

from collections.abc import Sequence
from typing import NamedTuple

from rknn_legalize.errors import VerificationError
from rknn_legalize.flow.ending import with_end
from rknn_legalize.flow.job import Job
from rknn_legalize.flow.rewriting import Rewritten
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.interface import fix_values
from rknn_legalize.formats.samples import Sample, spread
from rknn_legalize.ir.graph import Tensor
from rknn_legalize.partition import remainder
from rknn_legalize.verify.inputs import ORDINARY, Input, drawn
from rknn_legalize.verify.runtime import RuntimeFailure
from rknn_legalize.verify.slots import Slot

C_SAMPLES = 16  # they are held in memory until the C is written


class HostParts(NamedTuple):
    head: Source | None
    tail: Source | None
    notes: Sequence[str] = ()

    @property
    def by_role(self) -> dict[str, Source]:
        return {role: part for role, part in (("head", self.head), ("tail", self.tail)) if part}


def host_parts(job: Job, rewritten: Rewritten) -> HostParts:
    """What the options cut away are the original's own nodes, so it is enough that they load."""
    options, head, tail, notes = job.options, rewritten.head, with_end(job, rewritten.tail), []
    wants_head, wants_tail = (
        options.host_head and options.inputs,
        options.host_tail and options.outputs,
    )
    whole = job.whole.copy() if wants_head or wants_tail else job.whole
    if wants_head or wants_tail:
        own = {value.name for value in whole.model.graph.input}
        fix_values(whole, {n: value for n, value in options.fixed_inputs.items() if n in own})
    if wants_head and not head:
        head = _loading(job, "head", remainder.head_of(whole, rewritten.main, options.inputs))
    elif wants_head:
        notes.append("The head starts at --inputs: move those later to get all before them.")
    if wants_tail and not tail and not rewritten.splits:
        part = remainder.tail_of(whole, rewritten.main, options.inputs, options.outputs)
        tail = part and _loading(job, "tail", part)
    elif wants_tail:
        notes.append("The tail ends at --outputs: move those earlier to get all after them.")
    for role, is_wanted, part in (
        ("head", options.host_head, head),
        ("tail", options.host_tail, tail),
    ):
        if is_wanted and not part:
            notes.append(f"No {role} was cut off for the host, so none is written.")
    return HostParts(head, tail, notes)


def host_samples(job: Job, main: Source, parts: HostParts) -> dict[str, list[Sample]]:
    """What reaches each part for the host, to compare its C on. Drawn, where that is not known."""

    def reaching(role: str, part: Source) -> list[Sample]:
        values = {value.name: Tensor.of_type(value.type) for value in part.model.graph.input}
        if role == "head" and job.options.inputs:  # the samples are for the tensors behind it
            return _drawn_for(values, job)
        earlier = [each for each in (parts.head, main) if each and role == "tail"]
        try:
            with Slot(job.runtime, earlier[-1:] if job.options.inputs else earlier) as slot:
                return [slot.run(each).fetch(values) for each in spread(job.samples, C_SAMPLES)]
        except RuntimeFailure:  # as behind a custom operator
            return _drawn_for(values, job)

    return {role: reaching(role, part) for role, part in parts.by_role.items()}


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


def _loading(job: Job, role: str, part: Source) -> Source:
    try:
        with Slot(job.runtime, [part]):
            return part
    except RuntimeFailure as failure:
        raise VerificationError(f"onnxruntime cannot load the {role}: {failure}") from None
