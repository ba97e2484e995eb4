"""Name order as people read it, which stands for time: 2.jpg comes before 10.jpg."""

import re
from collections.abc import Iterable
from pathlib import Path

# After a Unix time, a dot starts a fraction of a second, whose digits already sort as text.
NUMBER = re.compile(r"([0-9]{9,})(\.[0-9]+)|([0-9]+)")


def in_natural_order(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: (NUMBER.sub(_sortable, "\0".join(path.parts)), path))


def _sortable(number: re.Match[str]) -> str:
    """Its length goes first, after a digit that keeps its place among other characters."""
    digits = (number[1] or number[3]).lstrip("0")
    return f"0{len(digits):03d}{digits}{number[2] or ''}"
