"""Compares two models at their outputs and at every rewritten tensor."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rknn_legalize.errors import ModelError, VerificationError
from rknn_legalize.formats.samples import Sample
from rknn_legalize.records import Comparison, Verification, Waiver
from rknn_legalize.verify.examiner import Examiner, Fault
from rknn_legalize.verify.inputs import Input, drawn
from rknn_legalize.verify.pair import Pair, is_custom
from rknn_legalize.verify.probes import forced_name, produced, with_probes
from rknn_legalize.verify.runtime import MissingKernel, Runtime, RuntimeFailure
from rknn_legalize.verify.slots import Gap, Slot, over_peaks

GIVEN = "given"
_PRODUCTS = ("Mul", "Conv", "MatMul", "Gemm")


class Trial(NamedTuple):
    kind: str  # GIVEN, or one of those in verify.inputs
    sample: Sample
    ordinary: bool  # whether the model is meant for it, or it is only meant to find faults

    @property
    def label(self) -> str:
        return "the given data" if self.kind == GIVEN else f'the sample "{self.kind}"'


@dataclass
class Verdict:
    pair: Pair
    verification: Verification
    fault: Fault | None = None
    tipped_ordinarily: bool = False  # whether an output was waived on an ordinary input
    peaks: dict[str, float] = field(default_factory=dict)  # of the watched tensors


class _CannotLoad(Exception):
    """The original has a custom operator, which may be why onnxruntime refused it."""


def verify(
    pair: Pair,
    runtime: Runtime,
    trials: Iterable[Trial],
    tolerance: float,
    watched: Iterable[str] = (),
) -> Verdict:
    """`trials` is read once for each branch of each If. `watched` are tensors of the result."""
    try:
        return _Verifier(pair, runtime, tolerance, list(watched)).run(trials)
    except _CannotLoad:
        return _Verifier(pair.around_custom_operators(), runtime, tolerance, list(watched)).run(
            trials
        )


class _Verifier:
    def __init__(self, pair: Pair, runtime: Runtime, tolerance: float, watched: list[str]) -> None:
        self.pair, self.runtime, self.tolerance = pair, runtime, tolerance
        made = {
            name for part in pair.chain for node in part.model.graph.node for name in node.output
        }
        self.watched = [name for name in watched if name in made]
        self.record = Verification(0.0, tolerance, 0, [], list(pair.notes))
        self.verdict = Verdict(pair, self.record)
        self.errors = dict.fromkeys(pair.compared, 0.0)
        self.used = Counter[str]()
        self.skipped: dict[str, str] = {}  # by kind, the reason
        self.data_peaks: dict[str, float] | None = None

    def run(self, trials: Iterable[Trial]) -> Verdict:
        branches = [{name: taken} for name in self.pair.conditions for taken in (True, False)]
        for pins in ({}, *branches) if self.errors else ():
            if not self.verdict.fault:
                self.compare(trials, pins)
        if self.errors and not self.used.keys() - {"zeros"} and not self.verdict.fault:
            reason = next(iter(self.skipped.values()))
            raise VerificationError(f"{reason} on random inputs; give realistic inputs with --data")
        record = self.record
        record.notes += [
            f'Both branches that "{name}" chooses between were compared.'
            for name in self.pair.conditions
        ]
        for reason in dict.fromkeys(self.skipped.values()):
            kinds = ", ".join(kind for kind, why in self.skipped.items() if why == reason)
            record.notes.append(f"Left out, since {reason}: {kinds}.")
        record.tensors = [
            Comparison(n, error, n in self.pair.outputs) for n, error in self.errors.items()
        ]
        record.max_error = max(self.errors.values(), default=0.0)
        record.samples, record.kinds = self.used[GIVEN] or self.used.total(), list(self.used)
        return self.verdict

    def load(self, stack: ExitStack, pins: Mapping[str, bool]) -> tuple[Slot, Slot]:
        pair = self.pair
        pinned = {name: pair.types[name] for name in pins}
        try:
            reference = with_probes(pair.reference, pair.compared, pinned)
            original = stack.enter_context(Slot(self.runtime, [reference], "reference"))
        except RuntimeFailure as failure:
            if any(map(is_custom, pair.reference.model.graph.node)):
                raise _CannotLoad from None
            kind = VerificationError if isinstance(failure, MissingKernel) else ModelError
            raise kind(f"onnxruntime cannot load the original model: {failure}") from None
        parts = [with_probes(part, pair.compared + self.watched, pinned) for part in pair.chain]
        try:
            return original, stack.enter_context(Slot(self.runtime, parts))
        except RuntimeFailure as failure:
            raise VerificationError(f"onnxruntime cannot load the result: {failure}") from None

    def completed(self, trials: Iterable[Trial], pins: Mapping[str, bool]) -> Iterator[Trial]:
        types = self.pair.types
        stand_ins = {name: Input.of(tensor) for name, tensor in self.pair.stand_ins.items()}
        pinned = {
            forced_name(name): np.full(types[name].shape, taken) for name, taken in pins.items()
        }
        for seed, trial in enumerate(trials):
            yield trial._replace(sample=trial.sample | drawn(stand_ins, seed=seed) | pinned)

    def compare(self, trials: Iterable[Trial], pins: Mapping[str, bool]) -> None:
        with ExitStack() as stack:
            (original, result), examiner = self.load(stack, pins), None
            for trial in self.completed(trials, pins):
                if reason := self.unusable(original, trial):
                    if trial.kind == GIVEN and not pins:
                        raise VerificationError(f"{reason} on the given data")
                    self.skipped |= {} if pins else {trial.kind: reason}
                    continue
                try:
                    gaps = result.run(trial.sample).gaps(original, self.errors)
                    if trial.kind == GIVEN and self.past_tolerance(gaps):
                        gaps = over_peaks(gaps, self.peaks_on_data(original, trials, pins))
                    if off := self.past_tolerance(gaps):
                        examiner = examiner or Examiner(self.pair, self.runtime, stack, list(pins))
                        gaps = self.examine(examiner, trial, off)
                except RuntimeFailure as failure:
                    raise VerificationError(
                        f"onnxruntime cannot run the result: {failure}"
                    ) from None
                if self.verdict.fault:
                    return
                for name in self.errors.keys() & gaps.keys():
                    if gaps[name].relative <= self.tolerance:
                        self.errors[name] = max(self.errors[name], gaps[name].relative)
                if gaps and not pins:
                    self.used[trial.kind] += 1
                if trial.ordinary and not pins:
                    self.watch(result)

    def peaks_on_data(
        self, original: Slot, trials: Iterable[Trial], pins: Mapping[str, bool]
    ) -> dict[str, float]:
        """The outputs' scale is that of all the user's samples, however quiet one of them is."""
        if self.data_peaks is None:
            self.data_peaks = peaks = dict.fromkeys(self.pair.outputs, 0.0)
            for trial in self.completed(trials, pins):
                if trial.kind == GIVEN:
                    for name, gap in original.run(trial.sample).gaps(original, peaks).items():
                        peaks[name] = max(peaks[name], gap.peak)
        return self.data_peaks

    def unusable(self, original: Slot, trial: Trial) -> str:
        try:
            undefined = original.run(trial.sample).undefined(self.pair.outputs)
        except RuntimeFailure as failure:
            return f"onnxruntime cannot run the original model ({failure})"
        return f'the original model gives NaN in "{undefined[0]}"' if undefined else ""

    def past_tolerance(self, gaps: Mapping[str, Gap]) -> dict[str, Gap]:
        """An inner tensor that is not finite is judged by what the outputs make of it."""
        judged = {n: gap for n, gap in gaps.items() if gap.finite or n in self.pair.outputs}
        return {name: gap for name, gap in judged.items() if gap.relative > self.tolerance}

    def examine(self, examiner: Examiner, trial: Trial, off: Mapping[str, Gap]) -> dict[str, Gap]:
        peaks = self.data_peaks if trial.kind == GIVEN else None
        found = examiner.examine(trial.sample, self.tolerance, trial.label, peaks or {})
        if found.fault and trial.kind != GIVEN and (name := self.overflowing(trial.sample)):
            self.skipped[trial.kind] = f'the original model overflows in "{name}"'
            return {}
        if found.fault:
            found.fault.gross &= trial.ordinary
            self.verdict.fault = found.fault
            return {}
        for name in (name for name in off if name in self.pair.outputs):
            near_tie = found.tipped and name not in found.unstable
            if near_tie or trial.ordinary:
                cause = "near tie" if near_tie else "rounding"
                error = min(off[name].relative, 1.0)
                self.record.waived.append(Waiver(name, trial.kind, cause, found.tipped, error))
                self.verdict.tipped_ordinarily |= trial.ordinary
            else:
                self.skipped[trial.kind] = "rounding alone moves the original past the tolerance"
        if found.tipped and _TIPPED not in self.record.notes:
            self.record.notes.append(_TIPPED)
        return found.gaps

    def overflowing(self, sample: Sample) -> str | None:
        """A product of finite values that is infinite in the original."""
        pair = self.pair
        names = [name for name in produced(pair.reference) if pair.is_real(name)]
        with Slot(self.runtime, [with_probes(pair.reference, names, {})]) as original:
            ranges = original.run(sample).extremes(names)
        infinite = {n for n, (low, high) in ranges.items() if low == -np.inf or high == np.inf}
        given = sample | {n: t.data for n, t in pair.types.items() if t.data is not None}
        infinite |= {
            n for n, data in given.items() if data.dtype.kind == "f" and np.isinf(data).any()
        }
        for node in pair.reference.model.graph.node:
            if node.op_type in _PRODUCTS and infinite.isdisjoint(node.input):
                if node.output[0] in infinite:
                    return str(node.output[0])
        return None

    def watch(self, result: Slot) -> None:
        peaks = self.verdict.peaks
        for name, (low, high) in result.extremes(self.watched).items():
            peaks[name] = max(peaks.get(name, 0.0), -low, high)


_TIPPED = (
    "Rounding tipped a step, such as ArgMax, at a near tie. Each step was compared at its input, "
    "and then given the original's values."
)
