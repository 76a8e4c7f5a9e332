"""The command. Modules that import onnx are imported late, so that listings answer at once."""

import argparse
import gc
import json
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rknn_legalize.cli.arguments import parser
from rknn_legalize.errors import LegalizeError, ToolkitError, UsageError
from rknn_legalize.options import Options
from rknn_legalize.reports.listings import limits_listing, rules_listing
from rknn_legalize.reports.terminal import Terminal
from rknn_legalize.targets import PLATFORMS, precisions_of
from rknn_legalize.targets.chips import EXAMPLE, precision_named
from rknn_legalize.targets.profile import TOOLKITS, toolkit_named
from rknn_legalize.toolkit.install import Unsupported, install
from rknn_legalize.verify.runtime import Runtime

if TYPE_CHECKING:
    from rknn_legalize.records import Report
    from rknn_legalize.result import Result

STDOUT = Path("-")
WORTH_FREEING = 100_000_000  # bytes; a collection takes a twentieth of a small model's run
BROKEN_PIPE = 141  # as a shell reports SIGPIPE, which Windows lacks


def run() -> None:
    gc.set_threshold(1_000_000, 20, 20)  # graphs are large and long-lived
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    status = main()
    sys.stderr.flush()
    os._exit(status)  # freeing a large graph takes seconds


def main(arguments: Sequence[str] | None = None) -> int:
    errors = Terminal(sys.stderr)
    try:
        status = _dispatch(parser().parse_intermixed_args(arguments))
        sys.stdout.flush()
        return status
    except LegalizeError as error:
        errors.error(str(error))
        return error.exit_status
    except MemoryError:
        errors.error("out of memory: the model's tensors are too large for this machine")
    except BrokenPipeError:
        return BROKEN_PIPE
    except OSError as error:
        errors.error(f"{error.strerror}: {error.filename or 'a temporary file'}")
    except KeyboardInterrupt:
        errors.error("interrupted")
        return 128 + signal.SIGINT
    return 2


def _dispatch(args: argparse.Namespace) -> int:
    everywhere = (args.platform or "").strip().lower() == "all"
    if args.install_toolkit:
        return _install(toolkit_named(args.toolkit or TOOLKITS[0]))
    if args.list_limits:
        print(limits_listing(None if everywhere else args.platform, args.toolkit))
    if args.list_rules:
        print(rules_listing())
    if args.list_limits or args.list_rules:
        return 0
    _validate(args, everywhere)
    terminal = Terminal(sys.stderr if STDOUT in args.report else sys.stdout, _verbosity(args))
    precision = args.precision and precision_named(args.precision)
    chips = [c for c in PLATFORMS if not precision or precision in precisions_of(PLATFORMS[c])]
    result = None
    with (
        Runtime() as runtime,
        Terminal(sys.stderr, min(_verbosity(args), 0)).progress() as progress,
    ):
        from rknn_legalize import pipeline
        from rknn_legalize.flow.job import Job, target_for

        options = _options(args, progress)
        targets = [
            target_for(c, options) for c in (chips if everywhere and chips else [args.platform])
        ]
        job = Job.load(args.input, options, runtime)
        if args.check:
            reports = [pipeline.check(job, target) for target in targets]
        else:
            reports = [(result := pipeline.legalize(job, targets[0])).report]
        read, data = job.source.files, job.data_files
        del job
    if sum(file.stat().st_size for file in read) > WORTH_FREEING:
        gc.collect()  # the original's weights, before the result is serialized
    writes = result is not None and (result.report.fits or args.best_effort)
    _write(args, reports, result, writes, everywhere, read, data)
    if everywhere:
        terminal.platforms(reports)
    else:
        built = [args.rknn, args.deploy, args.script] if result and result.rknn else []
        written = [path for path in (args.output, *built) if path and writes]
        terminal.summary(reports[0], args.input, written, bool(args.rknn and built))
    return 0 if all(report.fits for report in reports) else 1


def _verbosity(args: argparse.Namespace) -> int:
    return -1 if args.quiet else 1 if args.verbose else 0


def _install(version: str) -> int:
    try:
        print(install(version))
    except Unsupported as reason:
        raise ToolkitError(str(reason)) from None
    except subprocess.CalledProcessError:
        raise ToolkitError(f"cannot install rknn-toolkit2 {version}: see above") from None
    return 0


def _validate(args: argparse.Namespace, everywhere: bool) -> None:
    if not args.input or not args.platform:
        raise UsageError(
            "give a model and a chip: rknn-legalize IN.onnx OUT.onnx --platform " + EXAMPLE
        )
    if not args.check and (
        everywhere or not (args.output or args.deploy or args.rknn or args.script)
    ):
        raise UsageError(
            "--platform all needs --check"
            if everywhere
            else "give OUT.onnx, --rknn FILE, --deploy DIR or --check"
        )
    for path in (path for path in args.report if path != STDOUT):
        if path.suffix.lower() not in ((".json",) if everywhere else (".json", ".html", ".htm")):
            raise UsageError(f"the report {path} must end in .json or, for one platform, .html")
    if not args.check and args.output and args.output.suffix.lower() == ".rknn":
        right = [
            args.input,
            args.output.with_suffix(".legal.onnx"),
            "-p",
            args.platform,
            "--data",
            args.data or "PICTURES",
            "--rknn",
            args.output,
        ]
        raise UsageError(
            f"OUT is an ONNX file. For an .rknn file: rknn-legalize {shlex.join(map(str, right))}"
        )
    if args.check and (args.rknn or args.deploy or args.script):
        raise UsageError("--check writes nothing: leave it out for --rknn, --deploy or --script")
    if args.check and args.plan:
        raise UsageError("--check makes no choices: leave it out for --plan")
    if args.failing_region and not (args.confirm or args.rknn or args.deploy or args.script):
        raise UsageError("--failing-region needs --confirm")
    models = (
        []
        if args.check
        else [
            args.output,
            args.host_head,
            args.host_tail,
            args.rknn,
            args.failing_region,
            args.script,
        ]
    )
    paths = [path for path in (*models, *args.report) if path and path != STDOUT]
    for path in paths:
        if not path.resolve().parent.is_dir():
            raise UsageError(f"cannot write {path}: its folder does not exist")
        if path.exists() and not path.is_file():
            raise UsageError(f"cannot write {path}: it is not a regular file")
    others = [path.resolve() for path in paths if path is not args.output]
    if len({path.resolve() for path in paths}) < len(paths) or args.input.resolve() in others:
        raise UsageError("OUT, the other outputs and the reports need paths of their own")


def _options(args: argparse.Namespace, progress: Callable[[str], object]) -> Options:
    shapes: dict[str, list[list[int]]] = {}
    for name, shape in args.input_shape:
        shapes.setdefault(name, []).append(shape)
    for flag, pairs in (
        ("--config", args.config),
        ("--state", args.state),
        ("--fix-input", args.fix_input),
    ):
        if repeated := [key for key, value in pairs if dict(pairs)[key] != value]:
            raise UsageError(f'{flag} gives "{repeated[0]}" two values')
    renamed: dict[str, Any] = {
        "input_shapes": shapes,
        "config": dict(args.config),
        "fixed_inputs": dict(args.fix_input),
        "states": dict(args.state),
        "host_head": bool(args.host_head),
        "host_tail": bool(args.host_tail),
        "progress": progress,
    }
    same = {key: value for key, value in vars(args).items() if key in Options.__annotations__}
    return Options.of(same | renamed)


def _write(
    args: argparse.Namespace,
    reports: list["Report"],
    result: "Result | None",
    writes: bool,
    many: bool,
    read: Sequence[Path],
    data: Sequence[Path],
) -> None:
    from rknn_legalize.formats.save import transaction

    def as_json() -> str:
        return (
            json.dumps([r.to_dict() for r in reports], indent=1) if many else reports[0].to_json()
        )

    with transaction() as files:
        files.spare(data)
        if result and writes:
            result.write(files, args.output, args.host_head, args.host_tail)
        files.spare(read)
        if result and result.region and args.failing_region:
            files.model(result.region, args.failing_region)
        for path in args.report:
            if path.suffix.lower() == ".json":
                files.open(path).write(f"{as_json()}\n".encode())
            elif path != STDOUT:
                from rknn_legalize.reports.page import page

                files.open(path).write(page(reports[0], args.input.name).encode())
    if STDOUT in args.report:
        print(as_json())
