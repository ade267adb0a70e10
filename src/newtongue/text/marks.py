"""Classification of the punctuation marks of all scripts, by their Unicode names."""

import re
import unicodedata
from functools import cache

from newtongue.text.width import count_columns

SENTENCE_MARK_PATTERN = re.compile(
    r"(?!INVERTED).*(FULL STOP|QUESTION MARK|EXCLAMATION MARK|DANDA)|MYANMAR SIGN SECTION|KHMER SIGN KHAN"
    r"|TIBETAN MARK SHAD|OL CHIKI PUNCTUATION|MEETEI MAYEK CHEIKHEI"
)
CLAUSE_MARK_PATTERN = re.compile(r".*(COMMA|COLON)|MYANMAR SIGN LITTLE SECTION")
# These Armenian marks follow the stressed vowel of a word, and do not end the sentence.
INTONATION_MARKS = "\u055c\u055e"
OPENING_MARKS = "¿¡"


@cache
def is_punctuation(character: str) -> bool:
    return unicodedata.category(character)[0] == "P"


@cache
def is_sentence_mark(character: str) -> bool:
    """Return whether `character` ends a sentence, as `.`, `?`, `።` and `。` do."""
    is_candidate = is_punctuation(character) and character not in INTONATION_MARKS
    return is_candidate and bool(SENTENCE_MARK_PATTERN.match(unicodedata.name(character)))


@cache
def is_clause_mark(character: str) -> bool:
    """Return whether `character` separates the parts of a sentence, as `,`, `;`, `፣` and `，` do."""
    return is_punctuation(character) and bool(CLAUSE_MARK_PATTERN.match(unicodedata.name(character)))


def is_opening_mark(character: str) -> bool:
    """Return whether `character` attaches to the following word."""
    return character in OPENING_MARKS or unicodedata.category(character) in ("Ps", "Pi")


def is_wide_mark(character: str) -> bool:
    """Return whether `character` is a mark such as `。`, whose glyph includes the space after it."""
    return is_punctuation(character) and count_columns(character) == 2


def get_trailing_punctuation(text: str) -> str:
    index = len(text)
    while index and is_punctuation(text[index - 1]):
        index -= 1
    return text[index:]
