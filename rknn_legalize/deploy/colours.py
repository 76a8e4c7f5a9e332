"""From NV12 to RGB by three tables, whose words hold all three channels as frame.c packs them."""

import numpy as np

SHIFTS, FRACTION_BITS = np.array([0, 10, 22]), np.array([0, 2, 0])  # of red, green and blue
BIAS = 256  # levels, so that no sum is negative
# BT.601 in its limited range: what a level of each adds to red, green and blue.
LUMA, U, V = np.array([[1.164383] * 3, [0, -0.391762, 2.017232], [1.596027, -0.812968, 0]])


def _packed(colours: np.ndarray) -> list[str]:
    words = (np.rint(colours * 2**FRACTION_BITS).astype(np.int64) << SHIFTS).sum(axis=1)
    return [f"0x{word % 2**32:08x}" for word in words.tolist()]


def colour_tables() -> dict[str, list[str]]:
    levels, to_round = np.arange(256.0)[:, None], np.array([0, 0.375, 0])
    return {
        "luma": _packed((levels - 16).clip(0) * LUMA + BIAS + to_round),
        "u": _packed(((levels - 128) * U).clip(-BIAS)),
        "v": _packed((levels - 128) * V),
    }
