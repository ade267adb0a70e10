"""Text normalization and tokenization, shared by training, the language model and scoring."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal

from newtongue.text.markup import (
    PARENTHESIS_PATTERN,
    TRIGGER_PATTERN,
    MarkupResult,
    MarkupRule,
    SpeakerLabels,
    is_event,
    match_speaker_label,
)
from newtongue.text.scripts import get_word_separator, is_ideograph
from newtongue.text.spelling import SpellingRule
from newtongue.text.spelling_v1 import SpellingRuleV1

# `ı` and `İ` are over a third of all the i's in Turkish, and far under this fraction where they occur only in names.
MIN_DOTLESS_I_FRACTION = 0.1
# A colon inside this fraction of the transcripts marks length.
MIN_LENGTH_COLON_FRACTION = 0.05
INNER_COLON_PATTERN = re.compile(r"[^\W\dA-Z]:[^\W\d]")
SLASHED_O_PATTERN = re.compile(r"[^\W\d_][øØ]|[øØ][^\W\d_]")
BRACKETED_TRANSCRIPT_PATTERN = re.compile(r"\s*\[[^\[\]]+\]\W*")


@dataclass
class ParsedText:
    """A normalized transcript, and what normalization removed from it.

    Attributes:
        tokens: The tokens, with one space between words.
        speaker: The first speaker label, or `""`.
        markup: Each mark that was removed.
        untranscribed: The marks that stand for speech that `tokens` lacks.
        removed: Each other character that was removed.
        joined: The part of `removed` that was inside a word.
    """

    tokens: list[str] = field(default_factory=list)
    speaker: str = ""
    markup: list[str] = field(default_factory=list)
    untranscribed: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    joined: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.tokens)

    @property
    def skip_reason(self) -> str | None:
        """Why the transcript can be neither trained on nor scored against, if so."""
        if self.untranscribed:
            return f"{self.untranscribed[0]} marks speech that the transcript lacks"
        if self.tokens:
            return None
        return "it has no transcript, only markup" if self.markup else "it has no transcript"


@dataclass(frozen=True)
class Orthography:
    """The normalization rule of one language. Text is normalized to NFC, never NFKC, which would map `ʰ` to `h`.

    Attributes:
        letters: Each is always kept and is a single token, even if it has several characters.
        keep_markup: Whether to treat transcribers' markup as text.
        version: The rule that the language was trained with. Version 1 ignores `keep_markup` and the fields below.
        dotless_i: Whether the lower case of `I` is `ı`. `fit` sets this and the fields below.
        speaker_labels: Which prefixes of a transcript are speaker labels.
        bracketed_speech: Whether square brackets enclose speech, as in phonetic transcription.
        parenthesized_notes: Whether parentheses enclose notes, even if they name no known event.
    """

    letters: tuple[str, ...] = ()
    keep_case: bool = False
    keep_markup: bool = False
    version: Literal[1, 2] = 2
    dotless_i: bool = False
    speaker_labels: SpeakerLabels = "capitals"
    bracketed_speech: bool = False
    parenthesized_notes: bool = False

    def fit(self, transcripts: Iterable[str]) -> Orthography:
        """Return a copy with the conventions that `transcripts` follow, which one transcript alone cannot show."""
        if self.version == 1:
            return self
        texts = [unicodedata.normalize("NFC", text) for text in transcripts if text.strip()]
        corpus = "\n".join(texts)
        turkic_count, other_count = (sum(map(corpus.count, letters)) for letters in ("ıİ", "iI"))
        # Where `ø` occurs beside other letters, it is not a null morpheme.
        has_slashed_o = "ø" not in self.letters and "ø" in corpus.lower() and SLASHED_O_PATTERN.search(corpus)
        return replace(
            self,
            letters=(*self.letters, "ø") if has_slashed_o else tuple(self.letters),
            dotless_i=turkic_count > MIN_DOTLESS_I_FRACTION * (turkic_count + other_count),
            speaker_labels=_detect_speaker_labels(texts),
            bracketed_speech=_has_bracketed_speech(texts),
            parenthesized_notes=_has_parenthesized_notes(corpus),
        )

    def normalize(self, text: str) -> str:
        return self.parse(text).text

    def tokenize(self, text: str, removed: Counter[str] | None = None) -> list[str]:
        """Return the tokens of `text`, with one space between words. Dropped characters are counted in `removed`."""
        # Language models tokenize each distinct word of a large text, and most of them need no change.
        spelling = _compile_rules(self)[0]
        is_plain = isinstance(spelling, SpellingRule) and text.isalpha() and spelling.is_plain_word(text)
        if is_plain and not TRIGGER_PATTERN.search(text):
            return list(text)
        parsed = self.parse(text)
        if removed is not None:
            removed.update(parsed.removed)
        return parsed.tokens

    def parse(self, text: str) -> ParsedText:
        spelling, markup = _compile_rules(self)
        parsed = ParsedText()
        if isinstance(spelling, SpellingRuleV1):
            parsed.tokens = spelling.tokenize(text, parsed.removed)
            return parsed
        result = markup.remove_markup(text) if markup else MarkupResult(text)
        parsed.speaker, parsed.markup, parsed.untranscribed = result.speaker, result.marks, result.untranscribed
        parsed.tokens = spelling.tokenize(result.text, parsed.removed, parsed.joined)
        # The spelling rule can expose markup, as in `Xxx`, and normalizing a second time must change nothing.
        while markup and parsed.text != text:
            text = parsed.text
            if (result := markup.remove_markup(text)).text == text:
                break
            parsed.markup += result.marks
            parsed.untranscribed += result.untranscribed
            parsed.tokens = spelling.tokenize(result.text, parsed.removed, parsed.joined)
        return parsed

    def remove_markup(self, text: str) -> str:
        """Return `text` without markup, but with its case and punctuation. Call this before splitting it into words."""
        markup = _compile_rules(self)[1]
        result = markup.remove_markup(text) if markup else None
        return result.text if result and result.marks else text

    @property
    def declared_tokens(self) -> frozenset[str]:
        """`letters`, as they appear among tokens."""
        return _compile_rules(self)[0].letters


@lru_cache(maxsize=256)
def _compile_rules(orthography: Orthography) -> tuple[SpellingRule | SpellingRuleV1, MarkupRule | None]:
    letters, keep_case, speaker_labels = orthography.letters, orthography.keep_case, orthography.speaker_labels
    if orthography.version == 1:
        return SpellingRuleV1(letters, keep_case), None
    if any(":" in letter for letter in letters):
        speaker_labels = "none" if keep_case else "codes"
    speech_brackets = (
        "*" + ("" if orthography.parenthesized_notes else "(（") + ("[" if orthography.bracketed_speech else "")
    )
    markup = None if orthography.keep_markup else MarkupRule(letters, speaker_labels, speech_brackets)
    return SpellingRule(letters, keep_case, orthography.dotless_i), markup


def _detect_speaker_labels(texts: Sequence[str]) -> SpeakerLabels:
    with_colon = [text for text in texts if ":" in text or "：" in text]
    matches = [match_speaker_label(text, "names") for text in with_colon]
    labels = [match["label"] for match in matches if match]
    length_count = sum(bool(INNER_COLON_PATTERN.search(text)) for text in with_colon)
    if length_count > MIN_LENGTH_COLON_FRACTION * len(texts):
        # `A:` may be a long vowel, unless a consonant shows that the speakers are lettered.
        return "capitals" if any(label in "BCDQ" for label in labels) else "codes"
    other_count = sum(
        ":" in text[match.end() if match else 0 :] for text, match in zip(with_colon, matches, strict=True)
    )
    return "names" if len(labels) >= max(2, len(texts) / 2, 2 * other_count + 1) else "capitals"


def _has_bracketed_speech(texts: Sequence[str]) -> bool:
    """Return whether nearly all distinct transcripts are enclosed in square brackets. Event tags repeat."""
    distinct_texts = set(texts)
    bracketed_count = sum(bool(BRACKETED_TRANSCRIPT_PATTERN.fullmatch(text)) for text in distinct_texts)
    return bracketed_count >= max(2, 0.8 * len(distinct_texts))


def _has_parenthesized_notes(corpus: str) -> bool:
    """Return whether at least half of the parentheses, and at least two, name known events."""
    groups = PARENTHESIS_PATTERN.findall(corpus)
    return sum(map(is_event, groups)) >= max(2, len(groups) / 2)


def split_words(text: str) -> list[str]:
    """Split `text` at whitespace and around each ideograph."""
    return "".join(f" {character} " if is_ideograph(character) else character for character in text).split()


def join_words(words: Iterable[str]) -> str:
    """Join `words` with the separator of their script: a space, a Tibetan tsheg, or nothing."""
    parts: list[str] = []
    for word in filter(None, words):
        parts.append(get_word_separator(parts[-1][-1], word[0]) + word if parts else word)
    return "".join(parts)


def format_letter(letter: str) -> str:
    """Return `letter` for display: a combining mark on a dotted circle, and an invisible character as `U+200F`."""
    if len(letter) == 1 and unicodedata.category(letter) in ("Cc", "Cf"):
        return f"U+{ord(letter):04X}"
    return f"◌{letter}" if unicodedata.category(letter[0])[0] == "M" else letter
