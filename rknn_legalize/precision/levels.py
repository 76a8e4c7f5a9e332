"""The toolkit's int8 levels for a range of values, as its quantization config shows them."""

import numpy as np
from numpy.typing import ArrayLike


def scale_and_zero_point(low: ArrayLike, high: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """value = scale (level - zero point), for levels from -128 to 127 over a range that holds 0."""
    low, high = np.minimum(low, 0), np.maximum(high, 0)
    scale = np.where(high > low, (high - low) / 255, 1)
    return scale, np.rint(-128 - low / scale)
