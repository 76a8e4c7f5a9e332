"""A build as one value: all that the toolkit is given."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from rknn_legalize.formats.files import Source
from rknn_legalize.formats.samples import Sample
from rknn_legalize.formats.save import write_scratch
from rknn_legalize.targets import Target
from rknn_legalize.targets.quantized import is_quantized_file

Range = tuple[float, float]


def fingerprint(sources: Sequence[Source], samples: Iterable[Sample], *more: object) -> str:
    digest = hashlib.sha256(repr(more).encode())
    for source in sources:
        digest.update(source.model.SerializeToString(deterministic=True))
    for arrays in chain((source.weights for source in sources), samples):
        for name, array in arrays.items():
            digest.update(repr((name, array.dtype.str, array.shape)).encode())
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


@dataclass(frozen=True)
class Mix:
    """Changes to the toolkit's own quantization, by its names for the tensors."""

    types: Mapping[str, str] = field(default_factory=dict)  # of the layers that make them
    ranges: Mapping[str, Range] = field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    source: Source
    target: Target
    samples: Sequence[Sample]  # to calibrate on, before any mean and deviation
    config: Mapping[str, Any] = field(default_factory=dict)  # for the toolkit's `config`
    mix: Mix | None = None  # None is a build in one step, whose scales cannot be read
    auto_hybrid: bool = False  # the toolkit's own choice of 16-bit layers, to compare with

    @property
    def calibrates(self) -> bool:
        """Whether the toolkit is to quantize it, which it must not do twice."""
        return replace(self.target, quantized_file=is_quantized_file(self.source.model)).calibrates

    @property
    def inputs(self) -> list[str]:
        return [value.name for value in self.source.model.graph.input]

    @property
    def outputs(self) -> list[str]:
        return [value.name for value in self.source.model.graph.output]

    def rows(self, samples: Sequence[Sample]) -> Iterator[list[np.ndarray]]:
        return ([sample[name] for name in self.inputs] for sample in samples)

    def mixed(self, mix: Mix) -> "Recipe":
        other = replace(self, mix=mix)
        vars(other)["fingerprint"] = self.fingerprint  # which takes a pass over all samples
        return other

    @cached_property
    def fingerprint(self) -> str:
        """Of all but the mix: two recipes that share it share their calibration."""
        config = sorted(self.config.items())
        settings = self.target.platform, self.calibrates, self.auto_hybrid, config
        own = ({name: sample[name] for name in self.inputs} for sample in self.samples)
        return fingerprint([self.source], own, settings)

    def write(self, folder: Path) -> None:
        """The files that the toolkit reads: model.onnx, and dataset.txt with its samples."""
        write_scratch(self.source, folder / "model.onnx")
        if not self.calibrates:
            return
        (folder / "samples").mkdir()
        with (folder / "dataset.txt").open("w") as dataset:
            for number, arrays in enumerate(self.rows(self.samples)):
                files = [f"samples/{number}_{position}.npy" for position in range(len(arrays))]
                for file, array in zip(files, arrays, strict=True):
                    np.save(folder / file, array)
                print(*files, file=dataset)
