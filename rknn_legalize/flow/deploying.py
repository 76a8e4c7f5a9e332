"""--deploy: from the build that was chosen to the files of the board's folder."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from rknn_legalize.csource.bounds import NoKernel
from rknn_legalize.csource.checking import compare_in_turn
from rknn_legalize.deploy import selftest
from rknn_legalize.deploy.detecting import Decoding
from rknn_legalize.deploy.folder import board_files, name_for, own_names
from rknn_legalize.deploy.library import Library, c_type
from rknn_legalize.deploy.program import inputs_of, outputs_of
from rknn_legalize.deploy.script import folder_of
from rknn_legalize.deploy.selftest import StoredRun
from rknn_legalize.errors import UsageError, VerificationError
from rknn_legalize.evaluation.splitting import evenly
from rknn_legalize.evaluation.survey import Run
from rknn_legalize.flow.candidate import Candidate
from rknn_legalize.flow.divisions import output_parts
from rknn_legalize.flow.job import Job
from rknn_legalize.flow.remainders import C_SAMPLES
from rknn_legalize.flow.rewriting import Rewritten
from rknn_legalize.formats.folders import require_free
from rknn_legalize.formats.samples import Sample, spread
from rknn_legalize.partition.ends import around_sorting
from rknn_legalize.verify.probes import GRAIN
from rknn_legalize.verify.slots import Slot

STEPS = 32  # of the self-test of a recurrent model
DECODER_STEPS = 6  # each stores a logit for every word
CHECKED_CELLS = 97  # of each level; a prime, so that they lie in all rows and columns
MAPPED_SAMPLES = 4  # that C is compared on, if each comes with a table
NUDGES = 3  # ways in which the chip's outputs are moved, since a tail may rank them


def require_places(job: Job) -> None:
    """Before the work, and not after it."""
    if folder := job.options.deploy:
        require_free(Path(folder), own_names(name_for(job.name)))
    if script := job.options.script:
        if Path(script).suffix.lower() != ".py":
            raise UsageError(f"the script {script} must end in .py")
        require_free(folder_of(Path(script)), ["model.onnx", "samples.npz", "precision.json"])


def why_no_c(candidate: Candidate) -> NoKernel | None:
    job = candidate.context.job
    try:
        Library(name_for(job.name), candidate.quantizer.plain, job.runtime.evaluate)
    except NoKernel as lacking:
        return lacking
    return None


def _chosen(job: Job) -> Sequence[int]:
    """Samples whose answers differ."""
    clips = job.data.clips or [range(len(job.samples))]
    if job.decoder:
        return max(clips, key=len)[:DECODER_STEPS]
    return (
        job.survey.liveliest(clips, STEPS) if job.options.states else job.survey.contrasting_pair()
    )


def _steps(job: Job, size: int, simulated: Sequence[Run]) -> list[StoredRun]:
    """A state and a cache start from zeros, as on the board."""
    feedback, samples = job.feedback, [job.samples[index] for index in _chosen(job)]
    zeros = {n: np.zeros(job.types[n].shape, job.types[n].dtype) for n in feedback.pairs}
    if decoder := job.decoder:
        held = {name: samples[0][name] for name in job.held}
        samples = [each | held | decoder.at(position) for position, each in enumerate(samples)]
    with job.original() as original:
        exact = list(feedback.streamed(original, samples, zeros))
    answers = ([got for _, got in feedback.streamed(run, samples, zeros)] for run in simulated)
    rows = zip(exact, *answers, strict=True)
    return [StoredRun(size, feeds, want, got, nudged) for (feeds, want), got, *nudged in rows]


def _reaching(job: Job, own: Rewritten) -> list[Sample]:
    """Some samples, each with all that the parts make of it."""
    names = [name for part in own.chain for name in outputs_of(part)]
    with Slot(job.runtime, own.chain) as slot:
        return [each | slot.run(each).fetch(names) for each in spread(job.samples, C_SAMPLES)]


def _require_equal_columns(job: Job, decodings: Sequence[Decoding], known: Sample) -> None:
    """An anchor that is decoded alone must be what the whole tail makes of it."""
    assert job.detector
    whole, first = known[job.detector.output][0], 0
    allowed = job.options.tolerance * np.abs(whole).max(axis=1)
    for decoding in decodings:
        cells = evenly(range(decoding.cells), CHECKED_CELLS)
        with Slot(job.runtime, [decoding.source]) as slot:
            rows = slot.run_each(
                [decoding.feeds(known, cell) for cell in cells], outputs_of(decoding.source)
            )
        for cell, row in zip(cells, rows, strict=True):
            (column,) = row.values()
            if not (np.abs(column.ravel() - whole[:, first + cell]) <= allowed + GRAIN).all():
                raise VerificationError(
                    f"anchor {first + cell} is another when it is decoded alone"
                )
        first += decoding.cells


def _c_errors(size: Candidate, library: Library) -> dict[str, float | None]:
    """The largest for the head and for all behind the chip, among the functions for this size."""
    job, own, errors = size.context.job, size.rewritten, dict[str, float | None]()
    known = _reaching(job, own) if library.host_parts else []
    by_level = {f"{library.name}_level{n}": e.decoding for n, e in enumerate(library.levels)}
    for part in library.host_parts:
        wanted = {n: t.shape for n, t in inputs_of(part.source).items() if n not in part.weights}
        given = known
        if decoding := by_level.get(part.function):
            given = list(map(decoding.feeds, known, evenly(range(decoding.cells), len(known))))
        elif any(given[0][name].shape != shape for name, shape in wanted.items()):
            continue
        samples = [
            {name: each[name].astype(c_type(each[name].dtype)) for name in wanted} | part.weights
            for each in spread(given, MAPPED_SAMPLES if part.weights else len(given))
        ]
        stages = around_sorting(part.source, job.runtime.evaluate)
        error = compare_in_turn(part.function, stages, samples, job.runtime, job.options.tolerance)
        role = "head" if part.role == "head" else "tail"
        errors[role] = None if error is None else max(error, errors.get(role) or 0)
    if library.levels:
        _require_equal_columns(job, [level.decoding for level in library.levels], known[0])
    return errors


@dataclass(frozen=True)
class Deployment:
    library: Library
    files: dict[str, bytes]  # all but the reports
    c_errors: dict[str, float | None]  # of the host's parts, by role
    notices_no_input: bool  # whether the self-test does
    complaints: list[str] | None  # of the runtime library on the self-test, if it was asked


def deployed(candidate: Candidate) -> Deployment:
    context, program, build = candidate.context, candidate.program, candidate.build
    job, sizes = context.job, [candidate, *candidate.others]
    job.options.announce("Writing the board's program")
    library = Library(name_for(job.name), program, job.runtime.evaluate)
    c_errors, *_ = [_c_errors(size, library) for size in sizes]
    toolkit = context.compiler.pool.free_for(program.recipe)
    with contextlib.ExitStack() as stack:
        simulating = partial(program.simulated, toolkit, job.runtime)
        nudging = (simulating(selftest.nudging(build.ranges, seed)) for seed in range(NUDGES))
        runs = [stack.enter_context(each) for each in (simulating(), *nudging)]
        steps = [step for n, size in enumerate(sizes) for step in _steps(size.context.job, n, runs)]
    has_data = job.options.data is not None
    known = context.references.held_out[0].scorer.parts if has_data else output_parts(job)
    parts = selftest.checked_parts(library, known)
    files, complaints = (
        board_files(library, build.file, toolkit.version, parts, steps, job.options.letterbox),
        None,
    )
    if emulator := toolkit.emulator_for(context.target):
        job.options.announce("Running the self-test in the runtime library")
        complaints = emulator.try_selftest(files, library.name, context.target).errors
    is_alert = selftest.notices_constant_answers(selftest.tolerances(parts, steps))
    return Deployment(library, files, c_errors, is_alert, complaints)
