"""--deploy: from the build that was chosen to the files of the board's folder."""

import contextlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from rknn_legalize.csource.checking import compare_c
from rknn_legalize.csource.generator import NoKernel
from rknn_legalize.csource.parts import as_c
from rknn_legalize.deploy import selftest
from rknn_legalize.deploy.folder import board_files, name_for, own_names
from rknn_legalize.deploy.library import Library, c_type, without_float16
from rknn_legalize.deploy.script import folder_of
from rknn_legalize.deploy.selftest import Step
from rknn_legalize.errors import UsageError
from rknn_legalize.evaluation.survey import Run
from rknn_legalize.evaluation.validation import streamed
from rknn_legalize.flow.divisions import output_parts
from rknn_legalize.flow.job import Job
from rknn_legalize.flow.recipes import program_for
from rknn_legalize.flow.references import References
from rknn_legalize.flow.remainders import add_host_samples
from rknn_legalize.flow.result import Result
from rknn_legalize.flow.rewriting import Attempt
from rknn_legalize.formats.folders import require_free
from rknn_legalize.partition.sharing import host_instructions
from rknn_legalize.records import Finding
from rknn_legalize.toolkit.compiler import Compiler
from rknn_legalize.toolkit.runner import Build

STEPS = 32  # of the self-test of a recurrent model
NUDGES = 3  # ways in which the chip's outputs are moved, since a tail may rank them
A_STEP = 1.001 / 255  # of a range, with room for the board's own floats


def require_places(job: Job) -> None:
    """Before the work, and not after it."""
    if folder := job.options.deploy:
        require_free(Path(folder), own_names(name_for(job.name)))
    if script := job.options.script:
        if Path(script).suffix.lower() != ".py":
            raise UsageError(f"the script {script} must end in .py")
        require_free(folder_of(Path(script)), ["model.onnx", "samples.npz", "precision.json"])


def why_no_c(job: Job, attempt: Attempt) -> NoKernel | None:
    try:
        program = program_for(job, attempt.driver.target, attempt, [])
        Library(name_for(job.name), program, job.runtime.evaluate)
    except NoKernel as lacking:
        return lacking
    return None


def _nudging(build: Build, seed: int) -> Run:
    """Moves each value that the chip gives up or down, by a step of its int8."""
    random = np.random.default_rng(seed)

    def nudged(name: str, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind != "f":
            return values
        finite = values[np.isfinite(values)]
        low, high = build.ranges.get(name, (finite.min(initial=0), finite.max(initial=0)))
        step = A_STEP * (max(high, 0) - min(low, 0))
        return (values + random.choice((-step, step), values.shape)).astype(values.dtype)

    return lambda outputs: {name: nudged(name, values) for name, values in outputs.items()}


def _steps(job: Job, size: int, simulated: Sequence[Run]) -> list[Step]:
    """Samples whose answers differ. A state starts from zeros, as on the board."""
    states, survey = job.options.states, job.survey
    zeros = {name: np.zeros(job.types[name].shape, job.types[name].dtype) for name in states}
    clips = job.data.clips or [range(len(job.samples))]
    chosen = survey.liveliest(clips, STEPS) if states else survey.contrasting_pair()
    samples = [job.samples[index] for index in chosen]
    with job.original() as original:
        exact = list(streamed(original, samples, states, zeros))
    answers = ([got for _, got in streamed(run, samples, states, zeros)] for run in simulated)
    rows = zip(exact, *answers, strict=True)
    return [Step(size, feeds, want, got, nudged) for (feeds, want), got, *nudged in rows]


def _compare_host_parts(job: Job, attempt: Attempt, library: Library) -> None:
    result = attempt.result
    add_host_samples(job, result)
    for record in result.report.host_parts:
        source = result.before if record.role == "head" else result.after
        assert source
        part, record.function = without_float16(source), f"{library.name}_{record.role}"
        samples = [
            {name: array.astype(c_type(array.dtype)) for name, array in sample.items()}
            for sample in result.host_samples[record.role]
        ]
        code = as_c(part, record.function, job.runtime.evaluate)
        tolerance = job.options.tolerance
        record.c_error = compare_c(code, record.function, part, samples, job.runtime, tolerance)
        record.memory_bytes = sum(
            e.memory_bytes for e in library.host_parts if e.role == record.role
        )


def board_folder(
    job: Job, compiler: Compiler, references: References, attempt: Attempt, build: Build
) -> dict[str, bytes]:
    program = attempt.result.program
    assert program
    job.options.announce("Writing the board's program")
    library, jobs = Library(name_for(job.name), program, job.runtime.evaluate), [job, *job.others]
    for own_job, own in zip(jobs, (attempt, *attempt.others), strict=True):
        _compare_host_parts(own_job, own, library)
    attempt.report.host_buffer_bytes = library.buffer_bytes
    attempt.report.host_instructions = host_instructions(attempt.parts, job.pixels)
    with contextlib.ExitStack() as stack:
        simulating = partial(program.simulated, compiler.toolkit, job.runtime)
        nudging = (simulating(_nudging(build, seed)) for seed in range(NUDGES))
        runs = [stack.enter_context(each) for each in (simulating(), *nudging)]
        steps = [step for size, each in enumerate(jobs) for step in _steps(each, size, runs)]
    has_data = job.options.data is not None
    known = references.held_out[0].scorer.parts if has_data else output_parts(job)
    parts = selftest.checked_parts(library, known)
    if not selftest.notices_constant_answers(selftest.tolerances(parts, steps)):
        attempt.report.warnings.append(
            "The samples' answers hardly differ, so the self-test would pass on a board that "
            "gets no input. Give samples that show something."
        )
    return board_files(library, build.file, compiler.toolkit.version, parts, steps)


def try_selftest(job: Job, compiler: Compiler, result: Result) -> None:
    """Makes its calls in the runtime library, if that can be asked."""
    report, emulator = result.report, compiler.toolkit.emulator_for(compiler.target)
    if not emulator or not report.runtime:
        return
    job.options.announce("Running the self-test in the runtime library")
    errors = emulator.try_selftest(result.board, name_for(job.name), compiler.target).errors
    report.runtime.ran_selftest = not errors
    if errors:
        message = f"the self-test fails in the runtime library: {errors[-1]}"
        advice = "--rknn writes the file alone, which the library does run"
        report.findings.append(
            Finding("runtime.selftest", "error", "model", "", "", message, advice)
        )
        report.runtime.errors, report.fits = errors[:4], False
