"""The measure of accuracy, and the choice of the samples that it is taken on."""

import numpy as np
import onnx
import pytest
import soundfile

from rknn_legalize import Options, UsageError
from rknn_legalize.evaluation.comparing import simulated_accuracy
from rknn_legalize.evaluation.kinds import holds_classes, ranked_axes
from rknn_legalize.evaluation.parts import OutputPart, by_spread
from rknn_legalize.evaluation.scoring import NOISE, PERFECT, UNDEFINED, Scorer
from rknn_legalize.evaluation.splitting import Split
from rknn_legalize.evaluation.survey import Survey
from rknn_legalize.flow.job import Job
from rknn_legalize.reports import wording
from rknn_legalize.reports.advice import still_open
from sketches.judges.harness import run, shared_runtime
from sketches.sketch import evaluate, feeds_for, sketch


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def rows(values):
    return [{"y": each} for each in values]


def scorer_for(want, **kind):
    return Scorer.of(by_spread(OutputPart("y", "y", **kind), rows(want)), rows(want))


def figures(want, got, **kind):
    scores = scorer_for(want, **kind).scores(rows(want), rows(got))
    return [score.decibels for score in scores.values()]


def agreements(want, got, parts=None):
    exact, near = (each if parts else rows(each) for each in (want, got))
    scorer = Scorer.of(parts, exact) if parts else scorer_for(want)
    found = simulated_accuracy("legalized", scorer, exact, near)
    return {each.name: each.share for output in found for each in output.agreements}


WANT = normal(200, 1, 10)
NEAR = WANT + 0.1 * normal(200, 1, 10, seed=1)


@pytest.mark.parametrize("offset", [0, 1e4])
def test_error_counts_against_the_variation_at_any_offset(offset):
    assert figures(WANT + offset, NEAR + offset) == [pytest.approx(20, abs=0.3)]


@pytest.mark.parametrize("flaw", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("classes", [False, True])
def test_one_value_that_is_not_finite_rules_out(flaw, classes):
    got = np.rint(WANT)
    got[3, 0, 4] = flaw
    assert figures(np.rint(WANT), got, holds_classes=classes) == [UNDEFINED]


@pytest.mark.parametrize("mask", [-1e4, -1e9, -3.4e38, -np.inf])
@pytest.mark.parametrize("where", [np.arange(10) < 2, normal(200, 1, 10, seed=2) > 1])
def test_mask_is_no_signal_and_need_only_stay_low(mask, where):
    want = np.where(where, mask, WANT)
    assert figures(want, np.where(where, -60000, NEAR)) == [pytest.approx(20, abs=0.4)]
    assert figures(want, np.where(where, mask, 0 * WANT))[0] < NOISE
    assert figures(want, NEAR)[0] < NOISE


@pytest.mark.parametrize(
    ("shape", "axis", "small"),
    [
        ((1, 5), 1, [4]),
        ((1, 30, 6), 2, [0, 5]),
        ((1, 85, 7, 7), 1, [*range(4, 85)]),
        ((1, 51), 1, [*range(2, 51, 3)]),
    ],
)
def test_small_values_beside_large_ones_are_a_part(shape, axis, small):
    want = normal(40, *shape) * 100
    np.moveaxis(want, axis + 1, 0)[small] /= 500
    parts = scorer_for(want).parts
    assert tuple(small) in [part.indices for part in parts] and len(parts) == 2
    assert min(figures(want, np.rint(want))) < NOISE


def test_classes_that_are_never_likely_and_dead_channels_are_no_parts():
    logits = normal(40, 1, 10) - np.arange(10) * 3
    assert len(scorer_for(np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)).parts) == 1
    maps = np.maximum(normal(40, 1, 4, 8, 8) - np.reshape([0, 0, 3, 9], (4, 1, 1)), 0)
    assert len(scorer_for(maps).parts) == 1


def test_token_that_is_steady_but_large_is_no_part():
    tokens = normal(40, 1, 50, 300)
    tokens[:, :, 0] = 2 + tokens[:, :, 0] / 100
    assert len(scorer_for(tokens).parts) == 1


def detections(boxes, scores):
    best = np.argsort(-scores, axis=1)[:, :50, None]
    table = np.concatenate([boxes, scores[..., None]], axis=2)
    return np.take_along_axis(table, best, axis=1)[:, None]


def test_sorted_rows_are_a_set():
    boxes, scores = normal(12, 200, 4) * 50, 1 / (1 + np.exp(-normal(12, 200, seed=1)))
    want = detections(boxes, scores)
    swapped = detections(boxes, scores + 0.002 * normal(12, 200, seed=2))
    assert min(figures(want, swapped)) < 12 < 20 < min(figures(want, swapped, ranked_axis=1))
    assert figures(want, swapped, ranked_axis=1)[0] == PERFECT
    assert figures(want, np.roll(want, 1, axis=0), ranked_axis=1)[0] < NOISE
    assert figures(want, want[:, :, :1].repeat(50, 2), ranked_axis=1)[0] < NOISE


def graph_of(draw):
    return Job.load(sketch(draw), Options(), shared_runtime()).imported().graph


@pytest.mark.parametrize(
    ("draw", "is_class"),
    [
        (lambda s, x: s.ArgMax(x, axis=1), True),
        (lambda s, x: s.Cast(s.ArgMax(x, axis=1), to=1), True),
        (lambda s, x: s.Greater(x, 0.0), True),
        (lambda s, x: s.Cast(s.Mul(x, 255.0), to=6), False),
        (lambda s, x: s.ReduceSum(s.Cast(s.Greater(x, 0.0), to=7), [2, 3]), False),
        (lambda s, x: s.ArgMax(s.Reshape(x, [1, 8, 36]), axis=2), False),
    ],
)
def test_integer_is_a_class_or_a_quantity_by_what_made_it(draw, is_class):
    graph = graph_of(lambda s: draw(s, s.features(1, 8, 6, 6)))
    assert holds_classes(graph.outputs[0]) == is_class and not ranked_axes(graph)


def test_quantity_may_be_one_off_and_a_class_may_not():
    want = np.rint(WANT * 40)
    assert figures(want, want + 1)[0] > 30 > NOISE > figures(want, want + 1, holds_classes=True)[0]


def test_users_figures():
    assert agreements(WANT, NEAR) == {"top-1": (WANT.argmax(-1) == NEAR.argmax(-1)).mean()}
    scores = np.where(np.arange(200) < 10, 0.9, 0.1).reshape(200, 1, 1)
    assert agreements(scores, np.roll(scores, 2)) == {"decisions": 0.8}
    pairs = normal(6, 1, 64).repeat(2, 0) + 0.01 * normal(12, 1, 64)
    assert agreements(pairs, pairs[[*range(10), 0, 1]])["nearest neighbours"] == 10 / 12


@pytest.mark.parametrize("box", [[10, 10, 30, 30], [40, 40, 20, 20]])
def test_boxes_are_matched_as_corners_or_as_centres(box):
    def found(shift):
        boxes = np.float32([[box, np.add(box, [shift, 0, 0, 0]), box]])
        return [{"boxes": boxes + n, "scores": np.float32([[0.1, 0.9, 0.2]])} for n in range(4)]

    parts = [OutputPart(name, name) for name in ("boxes", "scores")]
    assert agreements(found(0), found(1)[:3] + found(9)[3:], parts)["boxes"] == 0.75


def survey_of(values):
    return Survey.of([{"x": each} for each in values], lambda sample: sample)


def steps(runs):
    return {step for run in runs for step in run}


def test_rare_events_both_set_scales_and_judge():
    values, events = normal(300, 64) * 0.01, {3, 60, 120, 291}
    values[list(events)] *= 100
    split = Split.of_samples(survey_of(values), 12)
    assert events & steps(split.validation) and events & set(split.calibration_steps(24))
    assert not steps(split.validation) & steps(split.calibration) and split.is_ample
    assert events & set(survey_of(values).contrasting_pair())


@pytest.mark.parametrize(("scenes", "is_ample"), [(3, False), (12, True)])
def test_frames_of_one_scene_stay_on_one_side(scenes, is_ample):
    frames = normal(scenes, 64).repeat(8, 0) + 0.02 * normal(8 * scenes, 64, seed=1)
    split = Split.of_samples(survey_of(frames), 600)
    judging, scaling = ({s // 8 for s in steps(e)} for e in (split.validation, split.calibration))
    assert not judging & scaling and split.is_ample == is_ample


@pytest.mark.parametrize("clips", [1, 40])
def test_late_sound_of_long_clips_sets_scales_and_judges(clips):
    def draw(s):
        state = s.Add(s.Tanh(s.input(1, 8)), s.Mul(s.input(1, 8), 0.5))
        return [s.Neg(state), state]

    model, length = sketch(draw), 10_000 // clips
    loudness = np.where(np.arange(length) < 0.85 * length, 0.01, 1)[:, None, None]
    data = [{"in0": normal(length, 1, 8, seed=n) * loudness} for n in range(clips)]
    options = Options(data=data, states={"in1": model.graph.output[1].name})
    job = Job.load(model, options, shared_runtime())
    lively = job.survey.liveliest(job.data.clips, 32)
    for chosen in (steps(job.split.validation), job.split.calibration_steps(24), lively):
        assert max(np.abs(job.samples[step]["in0"]).max() for step in chosen) > 0.5


def test_rate_of_sounds_is_shown_and_held_to_the_models(tmp_path):
    def draw(s):
        rate = s.Cast(s.input(dtype="int64"), to=1)
        return s.Mul(s.Tanh(s.input(1, 64)), rate)

    model, sound = sketch(draw), tmp_path / "a.wav"
    soundfile.write(sound, normal(200) / 9, 44100)
    report = run(model, data=sound, fixed_inputs={"in0": 44100}).report
    assert "44,100 Hz" in wording.data_lines(report)[0]
    with pytest.raises(UsageError, match='44100 Hz, but the input "in0" is 16000'):
        run(model, data=sound, fixed_inputs={"in0": 16000})
    onnx.helper.set_model_props(model, {"sample_rate": "8000"})
    with pytest.raises(UsageError, match='"sample_rate" is 8000'):
        run(model, data=sound, fixed_inputs={"in0": 1})
    soundfile.write(sound, np.zeros(0), 8000)
    with pytest.raises(UsageError, match="a.wav has no samples"):
        run(model, data=tmp_path, fixed_inputs={"in0": 1})


def test_advice_leaves_out_what_was_done():
    advice = "--confirm, which searches, or --host-head or --host-tail; --outputs cuts it off"
    assert still_open(advice, Options()) == advice
    assert still_open(advice, Options(confirm=True)).startswith("--host-head or --host-tail; ")
    assert still_open(advice, Options(deploy="board")) == "--outputs cuts it off"


@pytest.mark.parametrize("platform", ["rv1106", "rk3588"])
@pytest.mark.parametrize(
    "move",
    [
        lambda s, y: s.Slice(y, [0], [10], [2], [2]),
        lambda s, y: s.Gather(y, [7, 0, 3], axis=2),
        lambda s, y: s.ReduceMax(s.Slice(y, [9], [0], [2], [-3]), [1]),
    ],
)
def test_minus_infinity_that_an_input_adds_stays_so(move, platform):
    def draw(s):
        y = s.Add(s.MatMul(s.input(1, 12, 16), s.noise(16, 10)), s.noise(10))
        return move(s, s.Add(y, s.input(1, 12, 10)))

    model = sketch(draw)
    feeds = feeds_for(model)
    feeds["in1"][:, 9:, 1:] = -np.inf
    got, want = (evaluate(each, feeds)[0] for each in (run(model, platform).model, model))
    np.testing.assert_allclose(got, want, atol=1e-4)
