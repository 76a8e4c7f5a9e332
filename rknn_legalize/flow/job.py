"""A loaded model, which can be checked or legalized for any number of targets."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import onnx

from rknn_legalize.errors import LegalizeError, ModelError, UsageError, VerificationError, unknown
from rknn_legalize.flow import states
from rknn_legalize.formats import interface
from rknn_legalize.formats.data import Data, MissingInput, read_data
from rknn_legalize.formats.files import Source, read
from rknn_legalize.formats.importer import Imported, import_graph
from rknn_legalize.formats.pixels import Pixels, pixel_inputs
from rknn_legalize.formats.samples import Sample, spread
from rknn_legalize.formats.save import write_scratch
from rknn_legalize.formats.spilling import spill
from rknn_legalize.formats.tidy import opset_of, tidy
from rknn_legalize.ir.builder import Declined
from rknn_legalize.ir.graph import OPSET, Tensor
from rknn_legalize.options import Options
from rknn_legalize.passes import RULES
from rknn_legalize.precision.bench import Bench
from rknn_legalize.precision.exam import Division, Run
from rknn_legalize.targets import LIMITS, Target
from rknn_legalize.targets.profile import nearest_toolkit, toolkit_named
from rknn_legalize.targets.quantized import suited_to
from rknn_legalize.toolkit.runner import find_python, installed_version, version_in
from rknn_legalize.verify.inputs import ORDINARY, Input, drawn
from rknn_legalize.verify.reference import reference_of
from rknn_legalize.verify.runtime import Runtime, RuntimeFailure
from rknn_legalize.verify.slots import Slot

# The search holds its samples in memory and runs them many times, so a larger model gets fewer.
SAMPLED_VALUES = 200_000_000  # computed or read, over all of them
CALIBRATING, JUDGING = (24, 400), (12, 600)  # the fewest and the most


def _release(options: Options) -> str | None:
    """The toolkit's version: that which will build, or the one asked for, or the one at hand."""
    if not options.builds:
        at_hand = None if options.toolkit else installed_version(options.toolkit_python)
        return nearest_toolkit(at_hand) if at_hand else options.toolkit
    found = version_in(python := find_python(options.toolkit_python))
    if options.toolkit and toolkit_named(options.toolkit) != found:
        raise UsageError(f"--toolkit is {options.toolkit}, but {python} has rknn-toolkit2 {found}")
    return nearest_toolkit(found)


def target_for(platform: str, options: Options) -> Target:
    target, known = Target.of(platform, options.precision, _release(options)), {*LIMITS, *RULES}
    ignore = {id_.strip().lower() for id_ in options.ignore}
    enforce = {id_.strip().lower() for id_ in options.enforce}
    for id_ in sorted((ignore | enforce) - known):
        raise unknown("limit or rule", id_, known)
    if both := sorted(ignore & enforce):
        raise UsageError(f'"{both[0]}" is both ignored and enforced')
    return replace(target, off=target.off - enforce | ignore)


@dataclass
class Job:
    source: Source
    options: Options
    runtime: Runtime
    notes: list[str] = field(default_factory=list)
    symbolic: list[str] = field(default_factory=list)  # the inputs whose shapes were
    types: dict[str, Tensor] = field(init=False)  # of the original's tensors
    inputs: dict[str, Input] = field(init=False)
    reference: Source = field(init=False)
    whole: Source = field(init=False)  # before any option cut it or fixed its inputs
    quantized: Source | None = None  # the file as given, if `source` is its float twin
    _unused: Imported | None = None

    @classmethod
    def load(cls, model: onnx.ModelProto | str | Path, options: Options, runtime: Runtime) -> "Job":
        options.validate()
        options.progress("Reading the model")
        job = cls(read(model), options, runtime)
        with job.guarded():
            tidy(job.source, job.notes)
            spill(job.source)
            job.whole = job.source.copy()
            job.symbolic = interface.apply_options(job.source, options, runtime.evaluate, job.notes)
            if (opset := opset_of(job.source.model)) != OPSET:
                job.notes.append(f"Opset {opset} was converted to {OPSET}.")
            job.take(job.source)
            states.require_pairs(options.states, job.input_types, job.output_types)
            if not options.states and (pairs := job.likely_states):
                job.notes.append(f"If the model carries a state from step to step, give {pairs}.")
        return job

    def take(self, source: Source) -> None:
        """Makes this the model that is rewritten, and that results are compared with."""
        self.source, self._unused = source, (first := import_graph(source, self.runtime.evaluate))
        self.types = first.tensors
        self.inputs = {tensor.name: Input.of(tensor) for tensor in first.graph.inputs}
        self.reference = reference_of(source, first.windows, self.notes)

    def imported(self) -> Imported:
        """A graph of the original that no rule has touched."""
        first, self._unused = self._unused, None
        return first or import_graph(self.source, self.runtime.evaluate)

    def calibrates_for(self, target: Target) -> bool:
        """Whether the toolkit will quantize the result itself."""
        return suited_to(self.imported().graph, target).calibrates

    @property
    def input_types(self) -> dict[str, Tensor]:
        return {name: self.types[name] for name in self.inputs}

    @property
    def output_types(self) -> dict[str, Tensor]:
        return {value.name: self.types[value.name] for value in self.source.model.graph.output}

    @property
    def likely_states(self) -> str:
        return states.suggested_pairs(self.input_types, self.output_types)

    @contextlib.contextmanager
    def original(self) -> Iterator[Run]:
        outputs = list(self.output_types)
        with Slot(self.runtime, [self.reference]) as slot:
            yield lambda sample: slot.run(sample).fetch(outputs)

    @cached_property
    def data(self) -> Data:
        """The user's, or else the ordinary random samples."""
        options, inputs = self.options, self.input_types
        if options.data is None:
            pixels = pixel_inputs(inputs, options, {}, []) if options.keeps_build else {}
            return Data([drawn(self.inputs, kind, options.seed) for kind in ORDINARY], pixels)
        try:
            data = read_data(options, {n: t for n, t in inputs.items() if n not in options.states})
        except MissingInput as error:
            if options.states or not self.likely_states:
                raise
            raise UsageError(f"{error}; for a recurrent model, give {self.likely_states}") from None
        if not options.states:
            return data
        with self.original() as run:
            return states.with_states(data, options.states, inputs, run)

    @property
    def samples(self) -> Sequence[Sample]:
        return self.data.samples

    @property
    def pixels(self) -> Mapping[str, Pixels]:
        return self.data.pixels

    def _affordable(self, fewest: int, most: int) -> int:
        values = sum(tensor.size for tensor in set(self.types.values()))
        return min(max(SAMPLED_VALUES // max(values, 1), fewest), most)

    @cached_property
    def division(self) -> Division:
        alone = [range(index, index + 1) for index in range(len(self.samples))]
        clips = self.data.clips if self.options.states else ()
        return Division.of(clips or alone, self._affordable(*JUDGING))

    @cached_property
    def bench(self) -> Bench:
        """On the samples that may set a scale."""
        steps = self.division.calibrating_steps(self._affordable(*CALIBRATING))
        return Bench(self.runtime, self.source, [self.samples[index] for index in steps])

    def on_all_samples(self) -> "Job":
        """Once every choice is made, the samples that judged may set scales too."""
        job = copy.copy(self)
        most = 2 * self._affordable(*CALIBRATING)
        job.bench = self.bench.on(list(spread(self.samples, most)))
        return job

    @property
    def data_files(self) -> Sequence[Path]:
        return self.data.files if "data" in vars(self) else ()

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """The steps assume a valid model. If one trips, onnxruntime says whose fault that is."""
        try:
            yield
        except Declined as error:
            raise ModelError(f"the model is too large: {error}") from None
        except UnicodeDecodeError:
            raise ModelError("the model has text that is not UTF-8: the file is damaged") from None
        except MemoryError:
            raise ModelError("out of memory: the model's tensors are too large here") from None
        except (LegalizeError, OSError):
            raise
        except Exception as error:
            try:
                path = write_scratch(self.source, self.runtime.scratch / "suspect.onnx")
                inputs = {v.name: Tensor.of_type(v.type) for v in self.source.model.graph.input}
                static = {
                    name: Input.of(tensor) for name, tensor in inputs.items() if tensor.static
                }
                self.runtime.call("try_out", str(path), drawn(static))
            except RuntimeFailure as failure:
                raise ModelError(f"the model is not valid: {failure}") from error
            raise VerificationError(
                f"cannot process this model ({type(error).__name__}: {error}); "
                "if it runs in onnxruntime, this is a fault of rknn-legalize"
            ) from error
