"""The width of text in display columns, by Unicode Standard Annex 11."""

import unicodedata
from functools import cache

# Hangul vowels and final consonants, which join the preceding initial consonant in decomposed text.
JOINING_JAMO = range(0x1160, 0x1200)


def count_columns(text: str) -> int:
    """Return the width of `text`. A nonspacing mark or format character has 0 columns, and a wide character has 2."""
    return sum(map(_get_character_width, text))


@cache
def _get_character_width(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me", "Cf") or ord(character) in JOINING_JAMO:
        return 0
    return 2 if unicodedata.east_asian_width(character) in ("W", "F") else 1
