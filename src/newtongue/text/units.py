"""The units that receive times: words or, in a script without spaces, characters or syllable-like clusters.

No dictionary is used, so a Thai, Lao, Khmer or Burmese unit is often smaller than a word. It never separates a
consonant from its vowel signs, tone marks or stacked consonants.
"""

import unicodedata

from newtongue.text.scripts import TSHEG, is_ideograph, is_unspaced

# Thai, Lao and New Tai Lue vowels written before their consonant, and the signs that stack the next consonant.
PREFIX_CHARACTERS = "เแโใไເແໂໃໄᦵᦶᦷᦺ\u17d2\u1039\u1a60\ua9c0\u1b44"
# Thai and Lao vowels and repetition signs that follow their consonant, but are not combining marks.
SUFFIX_CHARACTERS = "ะาำๅๆฯະາຳຽໆຯ"


def is_unit_boundary(left: str, right: str) -> bool:
    """Return whether a unit ends between the adjacent letters `left` and `right`, with no space between them."""
    last, first = left[-1], right[0]
    if unicodedata.category(first)[0] == "M" or first in SUFFIX_CHARACTERS or last in PREFIX_CHARACTERS:
        return False
    if is_ideograph(last) or is_ideograph(first):
        return True
    if not (is_unspaced(first) and first.isalpha()):
        return False
    if unicodedata.name(first).startswith("TIBETAN"):
        return last == TSHEG or unicodedata.category(last)[0] == "P"
    return is_unspaced(last) or last == "\u200b"


def split_units(word: str) -> list[str]:
    """Split text without whitespace into its units."""
    starts = [index for index in range(len(word)) if not index or is_unit_boundary(word[index - 1], word[index])]
    return [word[start:end] for start, end in zip(starts, [*starts[1:], None], strict=False)]
