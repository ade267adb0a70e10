"""The current spelling rule: which characters are tokens, and which punctuation separates words."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import filterfalse

from newtongue.text.scripts import TSHEG, is_ideograph, is_unspaced

# The last two apostrophes are the Armenian one and the Hebrew geresh.
HOMOGLYPHS = dict.fromkeys("’‘ʼʻ`´′ꞌꞋ\u055a\u05f3", "'") | dict.fromkeys("‐‑", "-") | {"\u2027": "·", "\u0f0c": TSHEG}
# Inside a word these are orthographic: the hyphens of several scripts, length marks, the Hebrew gershayim and the
# Mongolian vowel separator.
CONNECTORS = "-\u058a\u05be\u1400\u1806:·\u05f4\u180e"
# Myanmar particles, which Unicode classifies as punctuation.
PUNCTUATION_LETTERS = "\u104c\u104d\u104e\u104f"
# Armenian intonation marks, which follow the stressed vowel, and abbreviation signs.
SCRIPT_PUNCTUATION_IN_WORDS = "\u055b\u055c\u055e\u055f\u0970\u09fd\u0af0"
# The zero-width non-joiner and joiner are significant in Indic and Persian orthographies.
NON_JOINER, JOINER, ZERO_WIDTH_SPACE = "\u200c", "\u200d", "\u200b"
# These only affect rendering, although Unicode does not classify them as format characters: the Arabic tatweel and its
# N'Ko and Mongolian equivalents, the grapheme joiner, Hangul and Khmer fillers, and variation selectors.
FILLER_PATTERN = re.compile(
    "[\u0640\u07fa\u180a\u034f\u115f\u1160\u3164\uffa0\u17b4\u17b5\ufe00-\ufe0f\U000e0100-\U000e01ef]"
)
# Ligatures, positional forms and width variants of letters and digits. Only these are normalized to NFKC.
PRESENTATION_FORM_PATTERN = re.compile("[ĳĲ\ufb00-\ufdf9\ufe70-\ufefc０-９Ａ-Ｚａ-ｚ\uff66-\uff9f]+")
# Keyboards substitute `"` for the gershayim, and older Mongolian text attaches suffixes with a narrow space.
CONTEXTUAL_HOMOGLYPHS = (
    ('"', re.compile('(?<=[א-ת])"(?=[א-ת])'), "\u05f4"),
    ("\u202f", re.compile("(?<=[\u180b-\u18aa])\u202f(?=[\u1820-\u18aa])"), "\u180e"),
)
# Cherokee is written in the letters that Unicode classifies as capitals.
SMALL_CHEROKEE_PATTERN = re.compile("[\u13f8-\u13fd\uab70-\uabbf]+")
MISSING_SPACE_PATTERN = re.compile(r"[.,;?!](?<=\w\w.)[.,;?!]*(?=[\"“«]?(\w\w))")
# A comma or semicolon with this many letters on each side is between two words.
MIN_LIST_ITEM_LETTERS = 3
DASH_OR_ELLIPSIS_PATTERN = re.compile(r"--|\.\.")

# Each unit has one class, so that a regular expression on the string of classes can find the units between words.
LETTER, SPACE, SEPARATOR, PUNCTUATION, APOSTROPHE, CONNECTOR, JOIN_CONTROL, SYLLABLE_MARK = "L S.'-JT"
# A run of non-letters, unless it is one space between two letters.
GAP_PATTERN = re.compile(r"(?!(?<=L) L)[^L]+")
WORD_START_PATTERN, WORD_END_PATTERN = re.compile(r"('-?)?\Z"), re.compile(r"(-?'|T|J)?")


def compile_unit_pattern(letters: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches the longest of `letters`, or else any one character."""
    return re.compile("|".join([*map(re.escape, sorted(letters, key=len, reverse=True)), "."]), re.DOTALL)


class SpellingRule:
    """Combining marks, digits and symbols are kept. Punctuation is removed, and never splits a word.

    `letters` holds the declared letters in canonical form. With `dotless_i`, the lower case of `I` is `ı`.
    """

    def __init__(self, letters: Sequence[str], keep_case: bool, dotless_i: bool) -> None:
        self._keep_case, self._dotless_i = keep_case, dotless_i
        # Declaring `ʻ` keeps it distinct from `'`. Declaring `kʼ` only makes the sequence a single token.
        self._homoglyphs = {variant: base for variant, base in HOMOGLYPHS.items() if variant not in letters}
        self._declared_characters = frozenset("".join(letters))
        self.letters = frozenset(self._canonicalize_text(letter, []) for letter in letters if letter.strip())
        self._unit_pattern = compile_unit_pattern(letter for letter in self.letters if len(letter) > 1)
        self._has_multigraphs = any(len(letter) > 1 for letter in self.letters)
        self._get_class = cache(lambda unit: LETTER if unit in self.letters else _classify_character(unit))
        self._is_plain = cache(
            lambda unit: self._get_class(unit) == LETTER and self._canonicalize_text(unit, []) == unit
        )

    def is_plain_word(self, text: str) -> bool:
        """Return whether `text` is one word whose characters are already its tokens."""
        return not self._has_multigraphs and all(map(self._is_plain, text)) and unicodedata.is_normalized("NFC", text)

    def tokenize(self, text: str, removed: list[str], joined: list[str]) -> list[str]:
        """Return the tokens of `text`. Append removed characters to `removed`, and those in words to `joined` too."""
        text = self._canonicalize_text(text, removed)
        units: Sequence[str] = self._unit_pattern.findall(text) if self._has_multigraphs else text
        tokens: list[str] = []
        position, has_joined = 0, False
        classes = "".join(map(self._get_class, units))
        for gap in GAP_PATTERN.finditer(classes):
            start, end = gap.span()
            tokens += units[position:start]
            left, right = units[start - 1][-1] if start else "", units[end][0] if end < len(units) else ""
            # Every unit of a gap is one character.
            signs, position = "".join(units[start:end]), end
            if _is_inside_word(left, signs, gap[0], right):
                kept, dropped = _filter_inner_signs(signs, gap[0])
                has_joined |= bool(dropped)
                joined += filter(str.isprintable, dropped)
            else:
                kept, dropped = _filter_outer_signs(left, signs, gap[0], right)
            tokens += kept
            removed += filterfalse(str.isspace, dropped)
        tokens += units[position:]
        # Characters that have become adjacent may compose, or form a declared letter.
        return self.tokenize("".join(tokens), removed, joined) if has_joined else tokens

    def _canonicalize_text(self, text: str, removed: list[str]) -> str:
        if not text.isascii():
            text = self._unify_characters(text, removed)
        elif "`" in self._homoglyphs:
            text = text.replace("`", "'")
        text = MISSING_SPACE_PATTERN.sub(self._restore_space, text)
        return text if self._keep_case else unicodedata.normalize("NFC", self._convert_to_lower_case(text))

    def _unify_characters(self, text: str, removed: list[str]) -> str:
        text = PRESENTATION_FORM_PATTERN.sub(lambda match: self._decompose_forms(match[0]), text)
        text = unicodedata.normalize("NFC", text)
        for character in set(text) - self._declared_characters:
            if _is_invisible(character):
                removed += character * text.count(character)
                text = text.replace(character, "")
        for variant in self._homoglyphs.keys() & text:
            text = text.replace(variant, self._homoglyphs[variant])
        for variant, pattern, base in CONTEXTUAL_HOMOGLYPHS:
            if variant in text and variant not in self._declared_characters:
                text = pattern.sub(base, text)
        return unicodedata.normalize("NFC", text)

    def _decompose_forms(self, forms: str) -> str:
        # The isolated form of an Arabic vowel sign decomposes to a space and the sign.
        return "".join(
            form if form in self._declared_characters else unicodedata.normalize("NFKC", form).lstrip()
            for form in forms
        )

    def _restore_space(self, match: re.Match[str]) -> str:
        """Add the space that `end.Next` and `first,second` lack."""
        signs, text, start, end = match[0], match.string, match.start(), match.start(1)
        starts_sentence = text[start - 1].islower() and match[1].istitle() and match[1][1].islower()
        context = text[max(start - MIN_LIST_ITEM_LETTERS, 0) : start] + text[end : end + MIN_LIST_ITEM_LETTERS]
        is_list = (
            signs[-1] in ",;"
            and sum(_classify_character(character) == LETTER for character in context) == 2 * MIN_LIST_ITEM_LETTERS
        )
        return f"{signs} " if (starts_sentence or is_list) and self._declared_characters.isdisjoint(signs) else signs

    def _convert_to_lower_case(self, text: str) -> str:
        # `str.lower` maps `İ` to `i` and a combining dot.
        text = text.replace("İ", "i")
        text = (text.replace("I", "ı") if self._dotless_i else text).lower()
        return SMALL_CHEROKEE_PATTERN.sub(lambda match: match[0].upper(), text)


def _is_inside_word(left: str, signs: str, classes: str, right: str) -> bool:
    """Return whether the non-letters `signs`, between the characters `left` and `right`, are part of one word."""
    if not (left and right) or SPACE in classes or SEPARATOR in classes or DASH_OR_ELLIPSIS_PATTERN.search(signs):
        return False
    if ZERO_WIDTH_SPACE in signs and (is_unspaced(left) or is_unspaced(right)):
        return False
    is_between_numbers = left.isdecimal() and right.isdecimal()
    return not (PUNCTUATION in classes and (is_between_numbers or is_ideograph(left) or is_ideograph(right)))


def _filter_inner_signs(signs: str, classes: str) -> tuple[str, str]:
    """Return the kept and the removed characters of `signs`, which are inside a word."""
    kept, dropped = [""], []
    for sign, sign_class in zip(signs, classes, strict=True):
        if sign_class == PUNCTUATION or (sign == kept[-1] and sign not in "':"):
            dropped.append(sign)
        else:
            kept.append(sign)
    return "".join(kept), "".join(dropped)


def _filter_outer_signs(left: str, signs: str, classes: str, right: str) -> tuple[str, str]:
    """Return the replacement of `signs`, which are outside words, and the removed characters."""
    word_end = WORD_END_PATTERN.match(classes)
    start = word_end.end() if word_end and left else 0
    # At the end of a word, the non-joiner has an effect only after a virama.
    if signs.startswith(NON_JOINER) and left and not unicodedata.combining(left):
        start = 0
    word_start = WORD_START_PATTERN.search(classes, start)
    end = word_start.start() if word_start and right else len(signs)
    return signs[:start] + (" " if left and right else "") + signs[end:], signs[start:end]


def _classify_character(character: str) -> str:
    category = unicodedata.category(character)
    if character in CONNECTORS:
        return CONNECTOR
    # Community fonts encode letters in the private use area, and new scripts postdate Python's Unicode database.
    if category[0] in "LMNS" or category in ("Co", "Cn") or character in PUNCTUATION_LETTERS:
        return LETTER
    special_classes = {
        " ": SPACE,
        "'": APOSTROPHE,
        TSHEG: SYLLABLE_MARK,
        NON_JOINER: JOIN_CONTROL,
        JOINER: JOIN_CONTROL,
    }
    if character in special_classes:
        return special_classes[character]
    # The punctuation of a particular script is often written with no space after it.
    is_generic = character <= "ÿ" or "\u2000" <= character <= "\u2e7f" or character in SCRIPT_PUNCTUATION_IN_WORDS
    is_separator = category[0] == "Z" or category in ("Cc", "Pd") or character in "…‥" or not is_generic
    return SEPARATOR if is_separator else PUNCTUATION


@cache
def _is_invisible(character: str) -> bool:
    if character in (NON_JOINER, JOINER, ZERO_WIDTH_SPACE, *CONNECTORS):
        return False
    return unicodedata.category(character) == "Cf" or bool(FILLER_PATTERN.match(character))
