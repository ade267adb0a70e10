"""Version 1 of the spelling rule. Stored languages were trained on its output, so that output must never change."""

import unicodedata
from collections.abc import Sequence

from newtongue.text.spelling import compile_unit_pattern

HOMOGLYPHS = dict.fromkeys("'’‘ʼʻ`´′ꞌꞋ", "'") | dict.fromkeys("‐‑", "-")
CONNECTORS = "-:·"
JOIN_CONTROLS = "\u200c\u200d"
ZERO_WIDTH_SPACE = "\u200b"


class SpellingRuleV1:
    """Combining marks, digits and symbols are kept, and punctuation becomes a space, even inside a word."""

    def __init__(self, letters: Sequence[str], keep_case: bool) -> None:
        self._keep_case = keep_case
        self._homoglyph_table = {ord(variant): base for variant, base in HOMOGLYPHS.items() if variant not in letters}
        self.letters = frozenset(self._canonicalize_text(letter) for letter in letters if letter.strip())
        self._unit_pattern = compile_unit_pattern(self.letters)

    def tokenize(self, text: str, removed: list[str]) -> list[str]:
        invisible = [character for character in text if _is_invisible(character)]
        removed += invisible
        visible_text = text.translate(dict.fromkeys(map(ord, invisible)))
        units = self._unit_pattern.findall(self._canonicalize_text(visible_text))
        tokens: list[str] = []
        for previous_unit, unit, next_unit in zip([" ", *units], units, [*units[1:], " "], strict=False):
            if self._is_token(previous_unit, unit, next_unit):
                tokens.append(unit)
                continue
            if not unit.isspace():
                removed.append(unit)
            if tokens and tokens[-1] != " ":
                tokens.append(" ")
        return tokens[:-1] if tokens[-1:] == [" "] else tokens

    def _is_token(self, previous_unit: str, unit: str, next_unit: str) -> bool:
        if unit in self.letters:
            return True
        if unit == "'":
            return self._is_letter(previous_unit) or self._is_letter(next_unit)
        if unit in CONNECTORS:
            return self._is_letter(previous_unit) and self._is_letter(next_unit)
        category = unicodedata.category(unit)
        return unit in JOIN_CONTROLS or category[0] in "LMNS" or category in ("Co", "Cn")

    def _is_letter(self, unit: str) -> bool:
        return unit in self.letters or unicodedata.category(unit)[0] in "LM"

    def _canonicalize_text(self, text: str) -> str:
        text = unicodedata.normalize("NFC", text).translate(self._homoglyph_table)
        return unicodedata.normalize("NFC", text if self._keep_case else text.lower())


def _is_invisible(character: str) -> bool:
    return unicodedata.category(character) == "Cf" and character not in JOIN_CONTROLS + ZERO_WIDTH_SPACE
