"""Comparing class names that different people typed."""

import re
import unicodedata
from collections.abc import Sequence


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip()).casefold()


def plain(name: str) -> str:
    """Without case, or the spaces, hyphens and underscores between words. A sign, as in "A-", stays."""
    return re.sub(r"(?<=\w)[\s_\-\u2010-\u2013]+(?=\w)", "", folded(name))


def match_by_name(categories: dict[int, str], classes: Sequence[str]) -> dict[int, int]:
    """Each category's index in `classes`, if it has one. The closer spelling wins."""
    matched: dict[int, int] = {}
    for spelling in (plain, folded):
        index_of = {spelling(name): index for index, name in enumerate(classes) if index}
        matched |= {key: index_of[spelling(name)] for key, name in categories.items() if spelling(name) in index_of}
    return matched


def numbered(count: int) -> dict[int, str]:
    """Categories from 1 that have no names."""
    return {category: str(category) for category in range(1, count + 1)}


def nameless(names: dict[int, str]) -> bool:
    return all(name == str(number) for number, name in names.items())


def has_names(classes: Sequence[str]) -> bool:
    return not nameless(dict(enumerate(classes[1:], 1)))
