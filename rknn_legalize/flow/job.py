"""A loaded model, which can be checked or legalized for any number of targets."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import onnx

from rknn_legalize.decoders.decoder import Decoder
from rknn_legalize.decoders.sizing import with_fixed_sizes
from rknn_legalize.emulator.sdk import Sdk
from rknn_legalize.errors import LegalizeError, ModelError, UsageError, VerificationError, unknown
from rknn_legalize.evaluation import states
from rknn_legalize.evaluation.feedback import Feedback
from rknn_legalize.evaluation.splitting import Split
from rknn_legalize.evaluation.survey import Run, Survey
from rknn_legalize.formats.data import Data, MissingInput, at_size, read_data
from rknn_legalize.formats.files import Source, read
from rknn_legalize.formats.importer import Imported, import_graph
from rknn_legalize.formats.nearest_sizes import Shapes, as_flags, nearest_sizes
from rknn_legalize.formats.pixels import Pixels, pixel_inputs
from rknn_legalize.formats.samples import Sample
from rknn_legalize.formats.save import write_scratch
from rknn_legalize.formats.sounds import require_rate
from rknn_legalize.formats.spilling import spill
from rknn_legalize.formats.tidy import opset_of, tidy
from rknn_legalize.formats.ultralytics import Detector
from rknn_legalize.ir.builder import Declined
from rknn_legalize.ir.graph import OPSET, Graph, Tensor
from rknn_legalize.options import Options
from rknn_legalize.passes import RULES
from rknn_legalize.precision.bench import Bench
from rknn_legalize.targets import LIMITS, Target, boards
from rknn_legalize.targets.layout_traps import LAYOUT_TRAPS
from rknn_legalize.targets.profile import nearest_toolkit, toolkit_named
from rknn_legalize.targets.quantized import suited_to
from rknn_legalize.targets.settings import configured
from rknn_legalize.targets.traps.register import TRAP_NAMES
from rknn_legalize.toolkit.runner import find_python, installed_version, version_in
from rknn_legalize.verify.inputs import ORDINARY, Input, drawn
from rknn_legalize.verify.reference import reference_of
from rknn_legalize.verify.runtime import Runtime, RuntimeFailure
from rknn_legalize.verify.slots import Slot

# The search holds its samples in memory and runs them many times, so a larger model gets fewer.
SAMPLED_VALUES = 200_000_000  # computed or read, over all of them
STEPS_FOR_A_SAMPLE = 3  # of a decoder, which shows each layer only one token in a step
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


def sdk_for(options: Options, target: Target) -> Sdk | None:
    """That of the option is checked even where nothing is built."""
    given = options.sdk or (os.environ.get("RKNN_SDK") if options.builds else None)
    return Sdk.at(given) if given and boards.has_public_runtime(target.family) else None


def target_for(platform: str, options: Options) -> Target:
    target = Target.of(platform, options.precision, _release(options))
    target, known = (
        configured(target, options.config, options.precision),
        {*LIMITS, *RULES, *TRAP_NAMES, *LAYOUT_TRAPS},
    )
    if options.sizes[1:] and not boards.switches_sizes(target.family):
        raise UsageError(
            f"the runtime of {target.platform} cannot switch between sizes, although the toolkit "
            "would build such a file: make a file for each size"
        )
    ignore = {id_.strip().lower() for id_ in options.ignore}
    enforce = {id_.strip().lower() for id_ in options.enforce}
    for id_ in sorted((ignore | enforce) - known):
        raise unknown("limit, rule or trap", id_, known)
    if both := sorted(ignore & enforce):
        raise UsageError(f'"{both[0]}" is both ignored and enforced')
    sdk_for(options, target)  # so that what is missing is said before the work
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
    decoder: Decoder | None = None  # if `source` is its fixed form
    end: Source | None = None  # it selects rows from this job's outputs, on the host
    final_outputs: list[str] = field(default_factory=list)  # of the whole, if there is an end
    detector: Detector | None = None  # if --nms made that end
    quantized: Source | None = None  # the file as given, if `source` is its float twin
    others: list["Job"] = field(default_factory=list)  # the same at each smaller size
    largest: "Job | None" = None  # whose data is cut to this size
    name: str = "model"  # of its file
    peaks: dict[str, float] = field(default_factory=dict)  # of the tensors that were asked about
    began: float = field(default_factory=time.monotonic)
    _unused: Imported | None = None

    @classmethod
    def load(cls, model: onnx.ModelProto | str | Path, options: Options, runtime: Runtime) -> "Job":
        options.validate()
        options.progress("Reading the model")
        source, notes = read(model), list[str]()
        with cls(source, options, runtime).explaining_faults():
            tidy(source, notes)
            spill(source)
        job, *others = (cls._sized(source, options, size, runtime, notes) for size in options.sizes)
        job.others, job.name = (
            others,
            "model" if isinstance(model, onnx.ModelProto) else Path(model).stem,
        )
        for other in others:
            other.largest = job
            if any(other.types[name].shape != job.types[name].shape for name in options.states):
                raise UsageError("a state must have one shape at every size")
        if others and (options.host_head or options.host_tail) and not options.deploy:
            raise UsageError("with several sizes, only --deploy cuts off parts for the host")
        states.require_pairs(options.states, job.input_types, job.output_types)
        if not job.feedback.pairs and (pairs := job.likely_states):
            job.notes.append(f"If the model carries a state from step to step, give {pairs}.")
        return job

    @classmethod
    def _sized(
        cls, whole: Source, options: Options, shapes: Shapes, runtime: Runtime, notes: list[str]
    ) -> "Job":
        def at(size: Shapes) -> Job:
            job = cls(whole.copy(), replace(options, input_shapes=size), runtime, list(notes))
            with job.explaining_faults():
                job.whole = whole
                job.source, job.decoder, job.symbolic = with_fixed_sizes(
                    job.source, job.options, runtime, job.notes
                )
                if (opset := opset_of(whole.model)) != OPSET:
                    job.notes.append(f"Opset {opset} was converted to {OPSET}.")
                job.take(job.source)
            return job

        def works(size: Shapes) -> bool:
            with contextlib.suppress(LegalizeError):
                return bool(at(size))
            return False

        try:
            return at(shapes)
        except ModelError as error:
            if not (nearest := nearest_sizes(whole, shapes, works)):
                raise
            raise UsageError(
                f"the model cannot take {as_flags(shapes)}, since {error}. "
                f"The nearest sizes that work: {', or '.join(map(as_flags, nearest))}"
            ) from None

    @property
    def size_label(self) -> str:
        return as_flags(self.options.input_shapes)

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

    @property
    def graph(self) -> Graph:
        """Of the original, only to look at, since it is the one that `imported` gives next."""
        self._unused = self.imported()
        return self._unused.graph

    def calibrates_for(self, target: Target) -> bool:
        """Whether the toolkit will quantize the result itself."""
        return suited_to(self.graph, target).calibrates

    @property
    def input_types(self) -> dict[str, Tensor]:
        return {name: self.types[name] for name in self.inputs}

    @property
    def output_types(self) -> dict[str, Tensor]:
        return {value.name: self.types[value.name] for value in self.source.model.graph.output}

    @property
    def feedback(self) -> Feedback:
        return Feedback(self.options.states, self.decoder)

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
        options, inputs, decoder = self.options, self.input_types, self.decoder
        if options.data is None:
            pixels = pixel_inputs(inputs, options, {}, []) if options.keeps_build else {}
            return Data([drawn(self.inputs, kind, options.seed) for kind in ORDINARY], pixels)
        if self.largest:
            return at_size(self.largest.data, inputs)
        try:
            made = [*options.states, *(decoder.made if decoder else ())]
            given = {name: tensor for name, tensor in inputs.items() if name not in made}
            spare = [*decoder.followers, *decoder.unread, decoder.position] if decoder else []
            data = read_data(options, given, [other.input_types for other in self.others], spare)
            require_rate(data.sample_rate, options.fixed_inputs, self.whole.model)
        except MissingInput as error:
            if self.feedback.pairs or not self.likely_states:
                raise
            raise UsageError(f"{error}; for a recurrent model, give {self.likely_states}") from None
        if not self.feedback.pairs:
            return data
        with self.original() as run:
            return states.with_feedback(data, self.feedback, inputs, run)

    @property
    def samples(self) -> Sequence[Sample]:
        return self.data.samples

    @property
    def pixels(self) -> Mapping[str, Pixels]:
        return self.data.pixels

    @property
    def held(self) -> list[str]:
        """A decoder's inputs that hold for a clip. Without data, all but the token."""
        if not (decoder := self.decoder):
            return []
        if self.options.data is not None:
            return list(self.data.held)
        given = [name for name in self.inputs if name not in (*decoder.made, *self.options.states)]
        tokens = [name for name in given if self.inputs[name].table]
        return [name for name in given if name not in (tokens or given[:1])]

    @property
    def caches(self) -> list[str]:
        return [cache.input for cache in self.decoder.caches] if self.decoder else []

    @property
    def unpacked(self) -> list[str]:
        """The inputs that the host does not pack for each run."""
        return [*self.pixels, *self.caches, *self.held]

    def _affordable(self, fewest: int, most: int) -> int:
        values = sum(tensor.size for tensor in set(self.types.values()))
        fewest *= STEPS_FOR_A_SAMPLE if self.decoder else 1
        return min(max(SAMPLED_VALUES // max(values, 1), fewest), most)

    @cached_property
    def survey(self) -> Survey:
        try:
            with self.original() as run:
                return Survey.of(self.samples, run)
        except RuntimeFailure:  # verification reports why
            return Survey.of(self.samples, lambda sample: {})

    @cached_property
    def split(self) -> Split:
        most = self._affordable(*JUDGING)
        if self.feedback.pairs and self.data.clips:
            return Split.of_clips(self.survey, self.data.clips, most)
        return Split.of_samples(self.survey, most)

    @cached_property
    def bench(self) -> Bench:
        """On the samples that may set a scale."""
        steps = self.split.calibration_steps(self._affordable(*CALIBRATING))
        return Bench(self.runtime, self.source, [self.samples[index] for index in steps])

    @cached_property
    def whole_bench(self) -> Bench:
        """Once every choice is made, the samples that judged may set scales too."""
        most = 2 * self._affordable(*CALIBRATING)
        return self.bench.on([self.samples[index] for index in self.split.all_steps(most)])

    @property
    def data_files(self) -> Sequence[Path]:
        return self.data.files if "data" in vars(self) else ()

    @contextlib.contextmanager
    def explaining_faults(self) -> Iterator[None]:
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
