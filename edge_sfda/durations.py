"""Lengths of time as options give them."""

import re

from edge_sfda.errors import InputError

PART = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(h|min|m|s)\s*", re.IGNORECASE)
SECONDS = {"h": 3600, "min": 60, "m": 60, "s": 1}


def parse_duration(duration: str | float, option: str) -> float:
    """Seconds, from a number of them or from text such as "1h30m"."""
    if isinstance(duration, str):
        parts = [] if PART.sub("", duration) else PART.findall(duration)
        seconds = sum(float(amount) * SECONDS[unit.lower()] for amount, unit in parts)
    else:
        seconds = duration
    if not seconds > 0:
        raise InputError(f"{option} {duration} is not a length of time with its unit, such as 90s, 10m or 1h30m.")
    return seconds
