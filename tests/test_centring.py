"""Attention's keys and values without their means, and a turn that a patch embedding takes in."""

import numpy as np
import pytest

from rknn_legalize.precision.attention import has_attention
from rknn_legalize.rewrite.decisions import Plan
from sketches import tasks
from sketches.draws.attention import attention_model
from sketches.judges.harness import candidate, ops, shared_runtime
from sketches.parts import linear
from sketches.sketch import sketch

CENTRED = Plan().tuned(centred=True)
TOKENS, HEADS, WIDTH = 21, 2, 32


def attention(s, packed=False, weigh=lambda s, x: s.Softmax(x, axis=-1), keys=None, shows=False):
    """With large biases. `keys` changes those, and with `shows` the values are an output too."""
    x, biases = s.input(1, TOKENS, WIDTH), 20 * s.noise(3, WIDTH) * [[0], [1], [1]]
    if packed:
        whole = s.Add(s.MatMul(x, s.noise(3 * WIDTH, WIDTH).T), biases.ravel())
        parts = s.Split(whole, [WIDTH] * 3, axis=2, count=3)
    else:
        parts = [s.Add(s.MatMul(x, s.noise(WIDTH, WIDTH)), bias) for bias in biases]
    q, k, v = (s.Transpose(s.Reshape(p, [1, TOKENS, HEADS, -1]), perm=[0, 2, 1, 3]) for p in parts)
    scores = s.MatMul(q, s.Transpose(keys(s, k) if keys else k, perm=[0, 1, 3, 2]))
    mixed = s.Transpose(s.MatMul(weigh(s, s.Mul(scores, 0.25)), v), perm=[0, 2, 1, 3])
    y = linear(s, s.Reshape(mixed, [1, TOKENS, WIDTH]), WIDTH, WIDTH)
    return [y, parts[2]] if shows else y


def with_plan(model, platform, plan=CENTRED):
    return candidate(model, platform, plan, data=tasks.noise_for(model, 8))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("platform", ["rv1103b", "rv1106"])
def test_centring_is_exact_free_and_gains(platform, packed):
    centred = with_plan(sketch(lambda s: attention(s, packed)), platform)
    plain = centred.trying(Plan())
    assert not centred.at_fault and centred.rewritten.cost.cycles == plain.rewritten.cost.cycles
    assert centred.estimate.merit > plain.estimate.merit + 3


def causal(s, scores):
    return s.Softmax(s.Add(scores, np.triu(np.full((TOKENS, TOKENS), -np.inf), 1)), axis=-1)


DEPARTURES = {
    "a mask": {"weigh": causal},
    "a Softmax over the queries": {"weigh": lambda s, x: s.Softmax(x, axis=2)},
    "a Sigmoid": {"weigh": lambda s, x: s.Sigmoid(x)},
    "a cap": {"weigh": lambda s, x: s.Softmax(s.Tanh(x), axis=-1)},
    "a gain for each key": {"weigh": lambda s, x: s.Softmax(s.Mul(x, s.noise(TOKENS)), axis=-1)},
    "weights that fade": {"weigh": lambda s, x: s.Mul(s.Softmax(x, axis=-1), s.noise(TOKENS))},
    "rotary keys": {"keys": lambda s, k: s.Mul(k, s.noise(TOKENS, WIDTH // HEADS))},
    "values as an output": {"shows": True, "packed": True},
}


@pytest.mark.parametrize("name", DEPARTURES)
def test_what_an_offset_would_change_keeps_its_mean(name):
    assert not with_plan(sketch(lambda s: attention(s, **DEPARTURES[name])), "rv1106").at_fault


def test_attention_of_any_spelling_stays_equal():
    drawn = [with_plan(attention_model(seed), "rv1103b") for seed in range(20)]
    assert not [each for each in drawn if each.at_fault]
    assert sum(has_attention(e.rewritten.graph, shared_runtime().evaluate) for e in drawn) > 3


def test_patch_embedding_takes_in_the_turn_of_the_stream():
    def draw(s):
        patches = s.conv(s.input(1, 3, 20, 28), 3, WIDTH, (4, 4), strides=[4, 4])
        x = s.Transpose(s.Reshape(patches, [1, WIDTH, -1]), perm=[0, 2, 1])
        x = s.Add(x, s.noise(35, WIDTH))
        for _ in range(2):
            x = s.Add(x, linear(s, s.LayerNormalization(x, s.noise(WIDTH)), WIDTH, WIDTH))
        return linear(s, s.LayerNormalization(x, s.noise(WIDTH)), WIDTH, 8)

    turned = with_plan(sketch(draw), "rk3588", Plan().tuned(stream="turned"))
    layers = [op for op in ops(turned.rewritten.main.model) if op in ("Conv", "MatMul")]
    assert not turned.at_fault and len(layers) == 4
