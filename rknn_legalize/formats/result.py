"""What `legalize` returns."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from rknn_legalize.errors import UsageError
from rknn_legalize.formats.c_source import as_c
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.save import Transaction, assemble, transaction
from rknn_legalize.ir.graph import OPSET
from rknn_legalize.records import Report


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
    rknn_path: str | Path | None = None  # where `save` writes it

    def __iter__(self) -> Iterator[Any]:
        return iter((self.model, self.report))

    @functools.cached_property
    def model(self) -> onnx.ModelProto:
        return assemble(self.main)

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
        for source, path in zip((self.main, self.before, self.after), paths, strict=True):
            if source and not path:
                raise UsageError("the model has a part for the host, which needs a path too")
            if source and path and source is not self.main and Path(path).suffix.lower() == ".c":
                files.open(Path(path)).write(as_c(source, Path(path).stem))
            elif source and path:
                files.model(source, Path(path))
        if self.rknn and self.rknn_path:
            files.open(Path(self.rknn_path)).write(self.rknn)

    def chain(self) -> list[Source]:
        """The models that, run in turn, give the original's outputs."""
        parts = [part for part in (self.before, self.main, self.after) if part]
        if splits := self.report.split_outputs:
            declared = {v.name: v for part in parts for v in part.model.graph.output}
            graph = helper.make_graph(
                [helper.make_node("Concat", s.parts, [s.output], axis=s.axis) for s in splits],
                "join",
                [declared[name] for split in splits for name in split.parts],
                [onnx.ValueInfoProto(name=split.output) for split in splits],
            )
            opsets = [helper.make_opsetid("", OPSET)]
            parts.append(Source(helper.make_model(graph, ir_version=9, opset_imports=opsets), {}))
        return parts
