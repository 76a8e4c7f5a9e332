"""Which inputs a model is verified on."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from rknn_legalize.flow.job import Job
from rknn_legalize.formats.samples import Samples
from rknn_legalize.ir.facts import EXACT_TESTS
from rknn_legalize.verify.inputs import HARD, ORDINARY, drawn
from rknn_legalize.verify.probes import GRAIN
from rknn_legalize.verify.runtime import RuntimeFailure
from rknn_legalize.verify.slots import Slot
from rknn_legalize.verify.verifier import GIVEN, Trial

# Values computed for the hard inputs of a plain network: 0.1 s, as for a MobileNet on all five.
BUDGET = 25_000_000
# A model with one of these gets every hard input, whatever that takes.
DELICATE = (EXACT_TESTS - {"Cast"}).union("If Where IsNaN Log Max Min ReduceMax ReduceMin".split())
SPOT_CHECKS = 32  # samples
QUIET = 0.5  # a Sigmoid whose results stay below this is tried on more inputs
FAINT = 16  # of onnxruntime's steps; a change of rounding was seen to move a Sigmoid by 3
MORE_DRAWS = 12  # of which one in four shows that rounding moves PP-OCR's detector


def _hard_kinds(job: Job) -> list[str]:
    nodes = job.reference.model.graph.node
    tensors = (job.types.get(name) for node in nodes for name in node.output)
    computed = [tensor for tensor in tensors if tensor and tensor.data is None]
    integers = any(tensor.dtype is not None and tensor.dtype.kind != "f" for tensor in computed)
    masks = len(job.inputs) > 1 or any(each.dtype.kind != "f" for each in job.inputs.values())
    if integers or masks or any(node.op_type in DELICATE for node in nodes):
        return list(HARD)
    count = max(BUDGET // max(sum(tensor.size for tensor in computed), 1), 1)
    return (
        list(HARD) if count >= len(HARD) else ["0 to 255", "zeros", "int16 scale", "ties"][:count]
    )


@dataclass
class Trials:
    """Drawn or read anew on each pass, so that only one is in memory."""

    job: Job
    is_spot_check: bool = False

    def __iter__(self) -> Iterator[Trial]:
        job = self.job
        samples = job.samples
        if self.is_spot_check:
            samples = Samples.picked(samples, job.split.all_steps(SPOT_CHECKS))
        kinds = list(ORDINARY) if job.options.data is None else [GIVEN] * len(samples)
        for kind, sample in zip(kinds, samples, strict=True):
            yield Trial(kind, sample, ordinary=True)
        for kind in _hard_kinds(job):
            yield Trial(kind, drawn(job.inputs, kind, job.options.seed), ordinary=False)


def faint_output(job: Job) -> str | None:
    """A Sigmoid that is so near 0 on some random input that rounding passes the tolerance."""
    graph, options = job.reference.model.graph, job.options
    gates = {node.output[0] for node in graph.node if node.op_type == "Sigmoid"}
    names = [value.name for value in graph.output if value.name in gates]
    if not names or options.data is not None:
        return None
    with contextlib.suppress(RuntimeFailure), Slot(job.runtime, [job.reference]) as original:
        for seed in range(options.seed, options.seed + MORE_DRAWS):
            ranges = original.run(drawn(job.inputs, seed=seed)).extremes(names)
            name, peak = min(
                ((name, high) for name, (_, high) in ranges.items()), key=lambda pair: pair[1]
            )
            if not peak < QUIET:
                break
            if peak * options.tolerance < FAINT * GRAIN:
                return name
    return None
