"""Frames deeper than 8 bits. One range serves a whole camera, so that no frame's content changes its own scaling."""

import math

import numpy as np

PixelRange = tuple[float, float]
"""The raw values that become black and white."""

SAMPLES_PER_FRAME = 20_000
BULK, TAILS = (10, 90), (0.05, 99.95)  # percentiles
FENCE = 4  # widths of the bulk; beyond lies an exhaust or the sun, which may as well be white


def to_bytes(values: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    low, high = pixel_range
    return np.nan_to_num((values.astype(np.float32) - low) * (255 / (high - low))).clip(0, 255).round().astype(np.uint8)


def thinned(values: np.ndarray) -> np.ndarray:
    step = max(1, math.isqrt(values.size // SAMPLES_PER_FRAME))
    kept = values[::step, ::step].astype(np.float32)
    return kept[np.isfinite(kept)]


def measure(samples: np.ndarray) -> PixelRange:
    low, high = np.percentile(samples, BULK)
    reach = FENCE * (high - low) or math.inf
    low, high = np.percentile(samples[(samples >= low - reach) & (samples <= high + reach)], TAILS, method="nearest")
    return float(low), float(high if high > low else low + 1)


def covers(pixel_range: PixelRange, measured: PixelRange) -> bool:
    """Whether at least half of what was measured lies inside."""
    return 2 * (min(pixel_range[1], measured[1]) - max(pixel_range[0], measured[0])) >= measured[1] - measured[0]
