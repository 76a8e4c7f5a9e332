"""--deploy: from the build that was chosen to the files of the board's folder."""

from pathlib import Path

import numpy as np

from rknn_legalize.csource.checking import compare_c
from rknn_legalize.csource.generator import NoKernel
from rknn_legalize.csource.parts import as_c
from rknn_legalize.deploy.folder import board_files, name_for, own_names
from rknn_legalize.deploy.library import Library, c_type, without_float16
from rknn_legalize.deploy.script import folder_of
from rknn_legalize.deploy.selftest import Step
from rknn_legalize.errors import UsageError
from rknn_legalize.flow.divisions import output_parts
from rknn_legalize.flow.job import Job
from rknn_legalize.flow.recipes import program_for
from rknn_legalize.flow.remainders import add_host_samples
from rknn_legalize.flow.result import Result
from rknn_legalize.flow.rewriting import Attempt
from rknn_legalize.formats.folders import require_free
from rknn_legalize.formats.samples import spread
from rknn_legalize.partition.sharing import host_instructions
from rknn_legalize.precision.exam import Run, streamed
from rknn_legalize.records import Finding
from rknn_legalize.toolkit.compiler import Compiler
from rknn_legalize.toolkit.runner import Build

SAMPLES, STEPS = 2, 32  # of the self-test: at each size, or of one clip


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


def _steps(job: Job, size: int, simulated: Run) -> list[Step]:
    """From a state of zeros, as the board starts."""
    states = job.options.states
    zeros = {name: np.zeros(job.types[name].shape, job.types[name].dtype) for name in states}
    samples = list(job.samples[:STEPS] if states else spread(job.samples, SAMPLES))
    with job.original() as original:
        exact, near = (list(streamed(run, samples, states, zeros)) for run in (original, simulated))
    return [
        Step(size, feeds, want, got) for (feeds, want), (_, got) in zip(exact, near, strict=True)
    ]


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


def board_folder(job: Job, compiler: Compiler, attempt: Attempt, build: Build) -> dict[str, bytes]:
    program = attempt.result.program
    assert program
    job.options.announce("Writing the board's program")
    library, jobs = Library(name_for(job.name), program, job.runtime.evaluate), [job, *job.others]
    for own_job, own in zip(jobs, (attempt, *attempt.others), strict=True):
        _compare_host_parts(own_job, own, library)
    attempt.report.host_buffer_bytes = library.buffer_bytes
    attempt.report.host_instructions = host_instructions(attempt.parts, job.pixels)
    with program.simulated(compiler.toolkit, job.runtime) as run:
        steps = [step for size, each in enumerate(jobs) for step in _steps(each, size, run)]
    return board_files(library, build.file, compiler.toolkit.version, output_parts(job), steps)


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
