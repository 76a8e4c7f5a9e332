"""Finds out why two models differ on a sample: by a fault, or by what any rounding would do.

Three runs tell. The original shows what each test, such as Equal or ArgMax, was given. The result
runs with its tests given the same, so that a tipped test hides nothing behind it. And the original
runs with noise in the last places of every tensor, which shows how far rounding alone moves it.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from rknn_legalize.formats.samples import Sample
from rknn_legalize.verify.pair import Pair
from rknn_legalize.verify.probes import forced_name, noise_feed, produced, with_noise, with_probes
from rknn_legalize.verify.runtime import Runtime
from rknn_legalize.verify.slots import Gap, Slot, over_peaks
from rknn_legalize.verify.ties import ExactTest, tipped

NOISY_RUNS = 4
MARGIN = 16  # between an error and the noise's effect; the property test needs no less
ILL_CONDITIONED = 1e-4  # of a tensor's peak: the default tolerance, which sound tensors meet


@dataclass
class Fault:
    """`tensor` is the first that is wrong; `suspects` are the tensors to undo, in tiers."""

    tensor: str
    message: str
    suspects: list[list[str]]
    gross: bool = False  # a rewrite's own result is off, on an ordinary input


@dataclass
class Examined:
    gaps: dict[str, Gap]  # with the tests given the original's values
    unstable: list[str] = field(default_factory=list)  # which rounding alone moves as far
    tipped: int = 0  # near ties
    fault: Fault | None = None


class Examiner:
    def __init__(self, pair: Pair, runtime: Runtime, stack: ExitStack, pins: list[str]) -> None:
        self.pair = pair
        operands = dict.fromkeys(name for test in pair.tests for name in test.inputs)
        self.given = [name for name in operands if name in pair.shared and pair.is_real(name)]
        self.names = pair.in_order({*pair.compared, *self.given})
        pinned = {name: pair.types[name] for name in pins}
        forced = pinned | {name: pair.types[name] for name in self.given}
        inputs = [value.name for value in pair.reference.model.graph.input]
        unshared = [name for name in operands if name not in pair.shared]
        rounded = [
            n
            for n in (*inputs, *sorted(produced(pair.reference)))
            if pair.is_real(n) and n not in unshared
        ]
        models = (
            [with_probes(pair.reference, [*self.names, *operands], pinned)],
            [with_probes(part, self.names, forced) for part in pair.chain],
            [with_noise(with_probes(pair.reference, self.names, forced), rounded)],
        )
        self.original, self.result, self.noisy = (
            stack.enter_context(Slot(runtime, parts)) for parts in models
        )

    def examine(
        self, sample: Sample, tolerance: float, kind: str, peaks: Mapping[str, float]
    ) -> Examined:
        loans = {forced_name(name): name for name in self.given}
        self.original.run(sample)
        gaps = self.result.run(sample, self.original, loans).gaps(self.original, self.names)
        gaps, outputs = over_peaks(gaps, peaks), self.pair.outputs
        off = [
            n
            for n, gap in gaps.items()
            if gap.relative > tolerance and (gap.finite or n in outputs)
        ]
        reach = dict.fromkeys(off, 0.0)
        for seed in range(NOISY_RUNS if off else 0):
            self.noisy.run(sample | noise_feed(seed), self.original, loans)
            for name, gap in self.noisy.gaps(self.original, off).items():
                reach[name] = max(reach[name], MARGIN * gap.error)
        found = Examined(gaps)
        found.unstable = [
            n for n in off if reach[n] >= max(gaps[n].error, ILL_CONDITIONED * gaps[n].peak)
        ]
        if wrong := next((name for name in off if name not in found.unstable), None):
            found.fault = self.difference(wrong, gaps, tolerance, kind)
            return found
        for test in self.pair.tests:
            if any(name in self.given and gaps[name].error for name in test.inputs):
                verdict = tipped(test, *self.operands(test))
                found.tipped += verdict.values
                if (
                    verdict.destroyed
                    and not set(test.inputs) & set(found.unstable)
                    and not found.fault
                ):
                    message = f'exact ties at {test.op} "{test.output}" are lost on {kind}'
                    found.fault = Fault(
                        test.output, message, [self.changed_before(test.output, gaps)]
                    )
        return found

    def operands(self, test: ExactTest) -> tuple[list[np.ndarray], list[np.ndarray]]:
        known = {name: self.pair.types[name].data for name in test.inputs}
        want = known | self.original.fetch(name for name in test.inputs if known[name] is None)
        got = want | self.result.fetch(name for name in test.inputs if name in self.given)
        return [np.asarray(want[n]) for n in test.inputs], [np.asarray(got[n]) for n in test.inputs]

    def changed_before(self, name: str, gaps: dict[str, Gap]) -> list[str]:
        """The tensors that lead to this one, short of those that are equal in every bit."""
        return self.pair.upstream(name, (each for each, gap in gaps.items() if not gap.error))

    def difference(self, name: str, gaps: dict[str, Gap], tolerance: float, kind: str) -> Fault:
        rule = self.pair.rewritten.get(name)
        message = (
            f'the result differs from the original, first at "{name}"'
            + (f" (rewritten by {rule})" if rule else "")
            + f", on {kind}: the error is {gaps[name].relative:.1e} of its largest value, and the "
            f"tolerance {tolerance:g}"
        )
        local = self.pair.upstream(name, gaps)
        return Fault(name, message, [local, self.changed_before(name, gaps)], gross=bool(rule))
