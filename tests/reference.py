"""Window operators from their definitions, in float64, sharing no code with the product."""

import math

import numpy as np


def _geometry(kernel, attrs):
    rank = len(kernel)
    strides, dilations = (attrs.get(key, [1] * rank) for key in ("strides", "dilations"))
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    return strides, dilations, spans


def _pads(attrs, totals):
    mode, rank = attrs.get("auto_pad", "NOTSET"), len(totals)
    if not mode.startswith("SAME"):
        pads = attrs.get("pads", [0] * 2 * rank)
        return list(zip(pads[:rank], pads[rank:], strict=True))
    halves = [(max(total, 0) // 2, (max(total, 0) + 1) // 2) for total in totals]
    return halves if mode == "SAME_UPPER" else [pair[::-1] for pair in halves]


def _strided(tap, strides, dilations, counts):
    steps = zip(tap, strides, dilations, counts, strict=True)
    return (..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, s, d, n in steps))


def _taps(x, kernel, attrs, fill):
    """What each tap sees. Positions that only ceil_mode adds are NaN."""
    strides, dilations, spans = _geometry(kernel, attrs)
    axes = list(zip(x.shape[2:], strides, spans, strict=True))
    pads = _pads(attrs, [(math.ceil(n / s) - 1) * s + span - n for n, s, span in axes])
    counts = []
    for (n, s, span), (before, after) in zip(axes, pads, strict=True):
        count = (math.ceil if attrs.get("ceil_mode") else math.floor)(
            (n + before + after - span) / s
        ) + 1
        counts.append(count - bool(attrs.get("ceil_mode") and (count - 1) * s >= n + before))
    x = np.pad(x.astype(float), [(0, 0), (0, 0), *pads], constant_values=fill)
    x = np.pad(x, [(0, 0), (0, 0), *((0, s) for s in strides)], constant_values=np.nan)
    return {tap: x[_strided(tap, strides, dilations, counts)] for tap in np.ndindex(*kernel)}


def _mixed(x, matrix, group):
    """matrix is [group, out, in]."""
    grouped = x.reshape(len(x), group, matrix.shape[2], -1)
    return (matrix @ grouped).reshape(len(x), -1, *x.shape[2:])


def _biased(y, bias):
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


def conv(x, weight, bias=None, group=1, **attrs):
    grouped = weight.reshape(group, -1, *weight.shape[1:])
    taps = _taps(x, weight.shape[2:], attrs, 0)
    return _biased(
        sum(_mixed(seen, grouped[(..., *tap)], group) for tap, seen in taps.items()), bias
    )


def conv_transpose(x, weight, bias=None, group=1, **attrs):
    strides, dilations, spans = _geometry(weight.shape[2:], attrs)
    extra = attrs.get("output_padding", [0] * len(spans))
    full = [
        (n - 1) * s + k + e for n, s, k, e in zip(x.shape[2:], strides, spans, extra, strict=True)
    ]
    y = np.zeros((len(x), weight.shape[1] * group, *full))
    grouped = weight.reshape(group, -1, *weight.shape[1:]).swapaxes(1, 2)
    for tap in np.ndindex(weight.shape[2:]):
        y[_strided(tap, strides, dilations, x.shape[2:])] += _mixed(x, grouped[(..., *tap)], group)
    pads = _pads(
        attrs, [size - n * s for size, n, s in zip(full, x.shape[2:], strides, strict=True)]
    )
    return _biased(y[(..., *(slice(a, n - z) for (a, z), n in zip(pads, full, strict=True)))], bias)


def max_pool(x, kernel_shape, **attrs):
    return np.nanmax(list(_taps(x, kernel_shape, attrs, -np.inf).values()), axis=0)


def average_pool(x, kernel_shape, count_include_pad=0, **attrs):
    taps = _taps(x, kernel_shape, attrs, 0 if count_include_pad else np.nan)
    return np.nanmean(list(taps.values()), axis=0)


OPERATORS = {
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "MaxPool": max_pool,
    "AveragePool": average_pool,
}
