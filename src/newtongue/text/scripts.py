"""Which scripts separate their words, and with what."""

import unicodedata

TSHEG = "\u0f0b"
# Prefixes of character names.
IDEOGRAPHIC_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA")
UNSPACED_SCRIPTS = (
    *IDEOGRAPHIC_SCRIPTS,
    *("IDEOGRAPHIC", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN", "TAI THAM", "NEW TAI LUE", "JAVANESE", "BALINESE"),
    "YI SYLLABLE",
)


def is_ideograph(letter: str) -> bool:
    """Return whether `letter` is Han or kana. These scripts have no spaces, so each character is timed as a word."""
    return unicodedata.name(letter[0], "").startswith(IDEOGRAPHIC_SCRIPTS)


def is_unspaced(character: str) -> bool:
    """Return whether `character` belongs to a script that has no spaces between words."""
    return unicodedata.name(character, "").startswith(UNSPACED_SCRIPTS)


def get_word_separator(left: str, right: str) -> str:
    """Return the text between a word that ends in the character `left` and one that starts with `right`."""
    if not (is_unspaced(left) and is_unspaced(right)):
        return " "
    if left == TSHEG or not all(unicodedata.name(character).startswith("TIBETAN") for character in (left, right)):
        return ""
    if unicodedata.category(left)[0] == "P":
        return " "
    return "" if unicodedata.category(right)[0] == "P" else TSHEG
