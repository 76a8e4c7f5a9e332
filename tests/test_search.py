"""Plans, the stages that candidates share, and goals."""

import dataclasses
import io
import json
import threading
from unittest.mock import Mock, patch

import numpy as np
import pytest

from rknn_legalize.evaluation.scoring import Score
from rknn_legalize.flow.candidate import Candidate
from rknn_legalize.flow.judging import Simulation
from rknn_legalize.flow.replaying import recorded, replayed
from rknn_legalize.passes import RULES
from rknn_legalize.reports import terminal
from rknn_legalize.rewrite.decisions import Choice, Plan, Remedy, Share, Undoing
from rknn_legalize.search.accuracy import Accurate
from rknn_legalize.search.loop import Goal, search
from sketches import tasks
from sketches.judges.harness import assert_close, by_plan, candidate, ops, run
from sketches.sketch import evaluate, sketch


def unlike_channels(s):
    """Behind a Swish, which no factor passes."""
    gains = np.where(np.arange(32) % 4, 1, 60).astype("f")[:, None, None, None]
    x = s.Conv(s.input(1, 16, 24, 24), s.noise(32, 16, 1, 1) * gains)
    x = s.Conv(s.Mul(x, s.Sigmoid(x)), s.noise(32, 1, 3, 3), group=32)
    x = s.Conv(s.Relu(x), s.noise(64, 32, 1, 1) / gains.swapaxes(0, 1), s.noise(64))
    for _ in range(3):
        x = s.conv(s.Tanh(x), 64, 64, (3, 3))
    return x


MODEL = sketch(unlike_channels)
DATA = tasks.noise_for(MODEL)


def test_change_late_in_the_plan_repeats_nothing_before_it():
    steps = []
    plan = Plan().tuned(fold=True, strength=0.8)
    first = candidate(MODEL, "rv1106", plan, data=DATA, progress=steps.append)
    wide, stronger = first.trying(plan.quantized(fitted=True)), first.trying(plan.tuned(strength=1))
    assert (wide.rewritten, wide.verdict) == (first.rewritten, first.verdict)
    assert stronger.rewritten.fingerprint != first.rewritten.fingerprint
    assert (steps.count("Rewriting"), steps.count("Verifying in onnxruntime")) == (1, 1)
    alone = candidate(MODEL, "rv1106", stronger.plan, data=DATA)
    assert alone.rewritten.fingerprint == stronger.rewritten.fingerprint


def test_search_keeps_the_best_and_asks_for_no_more_once_it_is_met():
    class Strongest(Goal):
        def proposals(self, progress):
            yield [Plan().tuned(strength=each) for each in (0.5, 0.2)]
            assert [each.plan.tuning.strength for each in progress.latest] == [0.5, 0.2]
            yield [progress.best.plan.tuned(strength=2 * progress.best.plan.tuning.strength)]
            pytest.fail("it was met")

        def is_better(self, one, other):
            return one.plan.tuning.strength > other.plan.tuning.strength

        def is_met(self, each):
            return each.plan.tuning.strength == 1

    assert search(candidate(MODEL, "rv1106", Plan()), Strongest()).plan.tuning.strength == 1


@pytest.mark.parametrize("count", [2, 4])
def test_groups_of_channels_are_exact_and_gain(count):
    plain = candidate(MODEL, "rv1103b", Plan(), data=DATA)
    plan = Plan().tuned(
        groups=((next(n.name for n in MODEL.graph.node if n.op_type == "Relu"), count),)
    )
    result = by_plan(MODEL, "rv1103b", plan, data=DATA)
    assert ops(result.model).count("Relu") == count and not result.report.notes
    assert_close(evaluate(result.model), evaluate(MODEL))
    assert plain.trying(plan).estimate.merit > plain.estimate.merit + 10


def test_plan_survives_a_report(tmp_path):
    plan = Plan(head=Share.CHEAP, undone=(Undoing((("a", "b"),), "why"),), why_no_tuning="so")
    plan = plan.barring([Choice("a", "b", 1)], "why").applying(Remedy("a", "split-kernel", 0, "so"))
    plan = plan.tuned(gates=("Swish",), groups=(("a", 2),), strength=0.85)
    plan = plan.quantized(wide=frozenset("ab"), ranges={"a": (0.5, 2.0)}, fitted=True)
    context = candidate(MODEL, "rv1106", plan, data=DATA).context
    context.job.options = dataclasses.replace(context.job.options, rknn=True)
    job, target = context.job, context.target
    (path := tmp_path / "report.json").write_text(json.dumps({"plan": recorded(job, target, plan)}))
    assert replayed(job, target, path) == plan


def two_regions(s):
    def region(x):
        return s.Softmax(s.MatMul(s.Tanh(x), s.noise(24, 24)), axis=2)

    return [region(s.input(1, 10, 24)), region(s.input(1, 12, 24))]


def test_region_that_is_undone_leaves_the_others_laid_out_and_does_not_fit(monkeypatch):
    rule = RULES["lay-out"]

    def spoiled(node, target, b):
        results = rule.rewrite(node, target, b)
        is_first = results and node.y.shape[1] == 10
        return {old: b.Mul(new, 1.0002) for old, new in results.items()} if is_first else results

    monkeypatch.setitem(RULES._rules, rule.id, dataclasses.replace(rule, rewrite=spoiled))
    result, report = run(sketch(two_regions), "rk3588")
    assert [each.rule for each in report.undone] == ["lay-out"]
    assert (ops(result).count("MatMul"), ops(result).count("Conv")) == (1, 1)
    assert {each.id for each in report.errors} == {"layer.form"}


def test_what_was_undone_stays_in_the_report_of_a_later_plan():
    plan = Plan().undoing(Undoing((("conv0", "split-kernel"),), "it differed")).tuned(fold=True)
    assert [each.reason for each in by_plan(MODEL, "rv1106", plan).report.undone] == ["it differed"]


def test_log_says_what_is_going_on_after_a_silence(monkeypatch):
    class Log(io.StringIO):
        def write(self, text):
            if "still at work" in text and "Rewriting" in text:
                said.set()
            return len(text)

    said = threading.Event()
    monkeypatch.setattr(terminal, "SILENCE", 0.01)
    with terminal.Terminal(Log(), 0).progress() as progress:
        progress("Rewriting")
        assert said.wait(60)


@pytest.mark.parametrize(("cycles", "is_preferred"), [(1020, True), (1040, False)])
def test_goal_that_is_met_beyond_doubt_is_worth_a_trifle(cycles, is_preferred):
    def built(decibels, cycles):
        own = candidate(MODEL, "rv1106", Plan())
        build = Mock(cycles=cycles, runs_on=lambda target: True)
        simulation = Simulation({"out": Score(decibels, uncertainty=5)}, decibels)
        vars(own).update(build=build, simulation=simulation)
        return own

    with patch.object(Candidate, "cost", property(lambda own: own.build.cycles)):
        assert Accurate().is_better(built(30, cycles), built(25, 1000)) == is_preferred
