"""For each trap of the layout: a model that meets it, and a chip and a release that then fail."""

from functools import partial

import numpy as np

from sketches import parts
from sketches.cases.blocks import padded_attention
from sketches.draws.attention import attention_model, move_model
from sketches.probes.spellings import SPELLINGS
from sketches.probes.traps import of_case, on_input
from sketches.sketch import sketch


def quantized_tokens(s, x):
    patches = s.conv(x, 3, 32, (16, 16), strides=[16, 16])
    x = parts.requantized(s, s.Transpose(s.Reshape(patches, [1, 32, 16]), perm=[0, 2, 1]))
    for activation in (lambda y: parts.requantized(s, s.Relu(y)), lambda y: y):
        weights = s.DequantizeLinear(np.eye(32, dtype=np.int8), np.float32(0.5), np.int8(0))
        x = activation(parts.requantized(s, s.MatMul(x, weights)))
    return x


def attention_with_flags(s):
    return padded_attention(s, s.features(1, 48, 64), lambda s, on: s.Mul(s.Sub(1.0, on), -100.0))


OLDER, NEWER = ("rv1106", "2.3.2"), ("rk3588", "2.5.0")
LAYOUT_PROBES = {
    "vector-cut": (SPELLINGS["cut-vector"], *NEWER),
    "divided-scores": (lambda: sketch(attention_with_flags), *OLDER),
    "both-broadcast": (SPELLINGS["column-with-row"], *OLDER),
    "ragged-heads": (of_case("lay-out ragged heads"), *OLDER),
    "scaled-part": (of_case("lay-out scaled keys"), *OLDER),
    "constant-in-attention": (partial(attention_model, 12), *OLDER),
    "softmax-second": (SPELLINGS["transposed-softmax"], *NEWER),
    "quantized-tokens": (on_input(quantized_tokens, 1, 3, 64, 64), *NEWER),
    "planes-turned": (partial(move_model, 58), *OLDER),
    "column-of-batch": (of_case("lay-out frames"), *OLDER),
    "reshape-absorbed": (SPELLINGS["deviation-over-batch"], *NEWER),
    "transposes-merged": (of_case("lay-out ragged heads"), *OLDER),
    "rows-turned": (partial(move_model, 79), *OLDER),
}
