"""What `legalize` returns."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from rknn_legalize.csource.checking import compare_in_turn, with_shapes_of
from rknn_legalize.csource.parts import as_c
from rknn_legalize.csource.text import identifier
from rknn_legalize.deploy.folder import REPORTS
from rknn_legalize.deploy.program import Program
from rknn_legalize.deploy.script import folder_of, script_files, script_text
from rknn_legalize.errors import UsageError
from rknn_legalize.evaluation.survey import Run
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.importer import import_graph
from rknn_legalize.formats.samples import Sample
from rknn_legalize.formats.save import Transaction, assemble, transaction
from rknn_legalize.options import Options
from rknn_legalize.partition.ends import around_sorting, halves_of
from rknn_legalize.records import Report
from rknn_legalize.reports.page import page
from rknn_legalize.toolkit.runner import Toolkit
from rknn_legalize.verify.runtime import Runtime

REBUILD_SECONDS = 3600  # it has been built once, so it does not hang


def refuse_rknn_name(path: str | Path | None) -> None:
    if path and Path(path).suffix.lower() == ".rknn":
        raise UsageError(f"{path} would hold an ONNX model: give that name as the option rknn")


@dataclass
class Result:
    """A verified model. `report.fits` says whether it fits. It unpacks as `model, report`."""

    report: Report
    main: Source
    before: Source | None = None
    after: Source | None = None
    rknn: bytes = b""  # the file that the toolkit built, if it was asked for and the model fits
    region: Source | None = None
    flexible: Source | None = None  # `main` with symbolic sizes, if there are several
    options: Options = Options()
    name: str = "model"
    board: dict[str, bytes] = field(default_factory=dict)  # the files of --deploy, but the reports
    is_delivered: bool = False
    host_samples: dict[str, list[Sample]] = field(default_factory=dict)  # by role, to check C on
    program: Program | None = None  # if the build was kept

    @contextlib.contextmanager
    def simulator(self) -> Iterator[Run]:
        """Gives run(feeds): the original's outputs, as the board will compute them."""
        if not self.program:
            raise UsageError("the simulator needs a build that was kept: give rknn or deploy")
        with (
            Toolkit(self.options.toolkit_python, REBUILD_SECONDS) as toolkit,
            Runtime() as runtime,
            self.program.simulated(toolkit, runtime) as run,
            self.program.as_original(run, runtime) as whole,
        ):
            yield whole

    def __iter__(self) -> Iterator[Any]:
        return iter((self.model, self.report))

    @functools.cached_property
    def model(self) -> onnx.ModelProto:
        return assemble(self.flexible or self.main)

    @functools.cached_property
    def head(self) -> onnx.ModelProto | None:
        return assemble(self.before) if self.before else None

    @functools.cached_property
    def tail(self) -> onnx.ModelProto | None:
        return assemble(self.after) if self.after else None

    @property
    def failing_region(self) -> onnx.ModelProto | None:
        """After a repair that failed: the smallest part that does not build."""
        return assemble(self.region) if self.region else None

    def save(
        self, path: str | Path, head: str | Path | None = None, tail: str | Path | None = None
    ) -> None:
        """Writes all the files or none, with external data where the input had it or needs it."""
        with transaction() as files:
            self.write(files, path, head, tail)

    def write(self, files: Transaction, *paths: str | Path | None) -> None:
        refuse_rknn_name(paths[0])
        read = [file.resolve() for file in self.main.files]
        in_place = paths[0] and Path(paths[0]).resolve() in read[:1]
        files.spare([] if in_place else read)
        parts = {"main": self.flexible or self.main, "head": self.before, "tail": self.after}
        for (role, source), path in zip(parts.items(), paths, strict=True):
            if source and not path and not self.options.deploy and role != "main":
                raise UsageError("the model has a part for the host, which needs a path too")
            if source and path and role != "main" and Path(path).suffix.lower() == ".c":
                files.open(Path(path)).write(self._in_c(role, source, Path(path).stem).encode())
            elif source and path:
                files.model(source, Path(path))
        if self.rknn and isinstance(self.options.rknn, str | Path):
            files.open(Path(self.options.rknn)).write(self.rknn)
        self.deliver(files)

    def deliver(self, files: Transaction) -> None:
        """The folder and the script that were asked for, once."""
        if self.is_delivered or not self.rknn or not self.program:
            return
        if folder := self.options.deploy:
            texts = f"{self.report.to_json()}\n", page(self.report, self.name)
            reports = {name: text.encode() for name, text in zip(REPORTS, texts, strict=True)}
            files.folder(Path(folder), self.board | reports)
        if self.options.script:
            recipe, script = self.program.recipe, Path(self.options.script)
            files.folder(folder_of(script), script_files(recipe))
            text = script_text(recipe, self.report.toolkit, script, f"{script.stem}.rknn")
            files.open(script).write(text)
        self.is_delivered = True

    def _in_c(self, role: str, part: Source, wanted: str) -> str:
        """Notes the function's name in the report, and how near it is to the ONNX."""
        records = {each.role: each for each in self.report.host_parts}
        taken = [each.function for each in records.values() if each.role != role]
        record, samples = records[role], self.host_samples[role]
        if not samples:
            raise UsageError(f"C needs fixed sizes: give the {role}'s with --input-shape")
        record.function = identifier(wanted, role, taken)
        assert self.report.verification
        tolerance = self.report.verification.tolerance
        with Runtime() as runtime:
            sized = with_shapes_of(part, samples[0])
            outputs = [value.name for value in sized.model.graph.output]
            halves = halves_of(sized, import_graph(sized, runtime.evaluate).graph)
            parts = halves or around_sorting(sized, runtime.evaluate)
            record.c_error = compare_in_turn(record.function, parts, samples, runtime, tolerance)
            return as_c(parts, record.function, runtime.evaluate, outputs)
