"""Compares two models at their outputs and at every rewritten tensor."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rknn_legalize.errors import ModelError, VerificationError
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.samples import Sample, random_sample
from rknn_legalize.formats.save import write_scratch
from rknn_legalize.ir.graph import Tensor
from rknn_legalize.records import Comparison, Verification
from rknn_legalize.verify.probes import produced, with_probes, without_custom_operators
from rknn_legalize.verify.runtime import Runtime, RuntimeFailure

# Rounding in the last bit of their input can move these operators' results by a whole step.
# onnxruntime's Sigmoid moves in steps of 6e-8, which is much when all its results are near 0.
STEPS = frozenset(
    """ArgMax ArgMin TopK Hardmax Floor Ceil Round Sign Greater GreaterOrEqual Less LessOrEqual
    Equal Cast QuantizeLinear DynamicQuantizeLinear NonMaxSuppression NonZero ThresholdedRelu
    Shrink Mod Sigmoid""".split()
)
MORE_DRAWS = 12
ASK_FOR_DATA = "give realistic inputs with --data"


@dataclass
class Verifier:
    runtime: Runtime
    reference: Source
    types: Mapping[str, Tensor]  # of the original's tensors
    samples: list[Sample]
    given: bool  # whether the samples are the user's
    tolerance: float
    peaks: dict[str, float] = field(default_factory=dict)
    first_peaks: dict[str, float] = field(default_factory=dict)  # the original's, on one sample
    notes: list[str] = field(default_factory=list)

    def peaks_of_original(self, names: Sequence[str]) -> dict[str, float]:
        """The largest magnitude of these tensors on the samples, where they can be computed."""
        if not (names := sorted(produced(self.reference).intersection(names))):
            return {}
        source = with_probes(self.reference, (), {}, names)
        path = str(write_scratch(source, self.runtime.scratch / "reference.onnx"))
        try:
            rows = [self.runtime.call("evaluate", path, s)[-len(names) :] for s in self.samples]
        except RuntimeFailure:
            return {}  # `run` reports why
        return dict(zip(names, np.max(rows, axis=0).tolist(), strict=True))

    def run(
        self, chain: Sequence[Source], rewritten: Mapping[str, str], watched: Sequence[str] = ()
    ) -> Verification:
        """`chain` is the result, in parts that run in turn. `rewritten` gives each tensor's rule.

        The largest magnitudes of the `watched` tensors are left in `peaks`.
        """
        self.chain, self.rewritten, self.watched = chain, rewritten, watched
        self.outputs = [value.name for value in self.reference.model.graph.output]
        self.shared = produced(self.reference) & set().union(*map(produced, self.chain))
        probes = [name for name in self.rewritten if name in self.shared]
        self.compared = list(dict.fromkeys(self.outputs + probes))
        try:
            errors = self.compare()
        except _CannotLoad:
            self.isolate_custom_operators()
            errors = self.compare()
        steps = self.inputs_of(STEPS, "f")
        if max(errors.values(), default=0) > self.tolerance and steps:
            self.compared = list(dict.fromkeys(self.compared + steps))
            errors = self.compare(synchronized=steps)
            self.notes.append(
                "Rounding tipped a step, such as ArgMax or QuantizeLinear, so each was compared "
                "at its input and then given the original's values."
            )
        for condition in self.inputs_of({"If"}, "b"):
            for value in (True, False):
                for name, error in self.compare(pinned={condition: value}).items():
                    errors[name] = max(errors[name], error)
            self.notes.append(f'Both branches that "{condition}" chooses between were compared.')
        self.judge(errors)
        rows = [Comparison(name, error, name in self.outputs) for name, error in errors.items()]
        worst = max(errors.values(), default=0.0)
        return Verification(worst, self.tolerance, len(self.samples), rows, self.notes)

    def sensitive_output(self, seed: int) -> str | None:
        """An output that is past the tolerance on some random input, measured on that input alone.

        Only a Sigmoid whose results are all near 0 is known to be, so only that is tried further.
        """
        gates = [n for n in self.reference.model.graph.node if n.op_type == "Sigmoid"]
        quiet = [
            name
            for node in gates
            for name in node.output
            if 0 < self.first_peaks.get(name, 1) < 0.5
        ]
        self.compared = [name for name in quiet if name in self.outputs]
        if self.given or not self.compared:
            return None
        inputs = {name: self.types[name] for name in self.samples[0]}
        for first in range(seed + 1, seed + 1 + MORE_DRAWS, 3):
            self.samples = [random_sample(inputs, first + offset) for offset in range(3)]
            for (row, _), name in itertools.product(self.measure(), self.compared):
                if row[name][0] > self.tolerance * row[name][1]:
                    return name
        return None

    def judge(self, errors: dict[str, float]) -> None:
        order = [name for node in self.reference.model.graph.node for name in node.output]
        for name in (*order, *errors):
            if errors.get(name, 0) > self.tolerance:
                rule = f" (rewritten by {self.rewritten[name]})" if name in self.rewritten else ""
                raise VerificationError(
                    f'the result differs from the original, first at "{name}"{rule}: the error is '
                    f"{errors[name]:.1e} of its largest value, and the tolerance {self.tolerance:g}"
                )

    def inputs_of(self, ops: set[str] | frozenset[str], kind: str) -> list[str]:
        nodes = (node for node in self.reference.model.graph.node if node.op_type in ops)
        names = dict.fromkeys(name for node in nodes for name in node.input if name in self.shared)
        return [n for n in names if self.types[n].static and self.types[n].dtype.kind == kind]

    def isolate_custom_operators(self) -> None:
        """Both models get the same random values in place of each custom operator's results."""
        nodes = self.reference.model.graph.node
        custom = [node for node in nodes if node.domain]
        results = {name: self.types[name] for node in custom for name in node.output if name}
        stand_ins = {name: tensor for name, tensor in results.items() if tensor.static}
        lost = results.keys() - stand_ins.keys()
        for node in nodes:
            lost.update(node.output if lost.intersection(node.input) else ())
        feeding = [name for node in custom for name in node.input if name in self.shared]
        skipped = [name for name in self.compared if name in lost]
        wanted = dict.fromkeys(self.compared + feeding)
        self.compared = [name for name in wanted if name not in lost and name not in results]
        if unproved := [name for name in skipped if name in self.rewritten]:
            raise VerificationError(
                f'"{unproved[0]}" was rewritten and cannot be verified, since it follows a custom '
                "operator of unknown shape: add that shape to the model's value_info"
            )
        self.reference = without_custom_operators(self.reference, stand_ins, lost)
        self.chain = [without_custom_operators(part, stand_ins, lost) for part in self.chain]
        self.shared -= lost | results.keys()
        for seed, sample in enumerate(self.samples):
            self.samples[seed] = sample | random_sample(stand_ins, seed)
        names = ", ".join(f'{node.op_type} "{node.name}"' for node in custom)
        self.notes.append(
            f"Not checked, since onnxruntime cannot run them: {names}. They are unchanged, and "
            "the regions around them were compared on their own."
        )
        if skipped:
            self.notes.append(f"Not checked either, for lack of a shape: {', '.join(skipped)}.")

    def measure(
        self, synchronized: Sequence[str] = (), pinned: Mapping[str, bool] | None = None
    ) -> list[Any]:
        """Per sample: each tensor's error, peak and whether it has NaN; and the watched peaks."""
        pinned = pinned or {}
        forced = {name: self.types[name] for name in (*synchronized, *pinned)}
        probed = with_probes(self.reference, self.compared, {n: forced[n] for n in pinned}, ())
        reference = write_scratch(probed, self.runtime.scratch / "reference.onnx")
        parts = [with_probes(part, self.compared, forced, self.watched) for part in self.chain]
        paths = [
            str(write_scratch(part, self.runtime.scratch / f"part{index}.onnx"))
            for index, part in enumerate(parts)
            if part.model.graph.output
        ]
        pins = {f"{name}/forced": np.full(forced[name].shape, v) for name, v in pinned.items()}
        samples = [sample | pins for sample in self.samples]
        copies = {f"{name}/forced": name for name in synchronized}
        try:
            return list(self.runtime.call("compare", str(reference), paths, samples, copies))
        except RuntimeFailure as failure:
            raise self.explain(str(failure)) from None

    def compare(
        self, synchronized: Sequence[str] = (), pinned: Mapping[str, bool] | None = None
    ) -> dict[str, float]:
        if not self.compared:
            return {}
        rows = self.measure(synchronized, pinned)
        self.first_peaks = self.first_peaks or {name: row[1] for name, row in rows[0][0].items()}
        outputs = [name for name in self.compared if name in self.outputs]
        undefined = [[name for name in outputs if row[name][2]] for row, _ in rows]
        if names := next(filter(None, undefined if self.given else undefined[:1]), None):
            if not pinned:
                where = "the given data" if self.given else f"random inputs; {ASK_FOR_DATA}"
                raise VerificationError(f'the original model gives NaN in "{names[0]}" on {where}')
        for _, peaks in rows if not pinned else ():
            for name, peak in peaks.items():
                name = name.removesuffix("/peak")
                self.peaks[name] = max(self.peaks.get(name, 0.0), float(peak))
        errors = {}
        for name in self.compared:
            error, scale = (max(row[name][column] for row, _ in rows) for column in (0, 1))
            errors[name] = error / scale if scale else np.inf if error else 0.0
        return errors

    def explain(self, failure: str) -> Exception:
        stage, _, reason = failure.partition("\n")
        reason = " ".join(reason.split())
        if stage == "load original":
            if any(node.domain for node in self.reference.model.graph.node):
                return _CannotLoad()
            kind = VerificationError if "NOT_IMPLEMENTED" in reason else ModelError
            return kind(f"onnxruntime cannot load the original model: {reason}")
        if stage == "run original":
            hint = "" if self.given else f"; {ASK_FOR_DATA}"
            return VerificationError(f"onnxruntime cannot run the original model ({reason}){hint}")
        return VerificationError(f"onnxruntime cannot {stage}: {reason}" if reason else failure)


class _CannotLoad(Exception):
    """The original has a custom operator, which may be why onnxruntime refused it."""
