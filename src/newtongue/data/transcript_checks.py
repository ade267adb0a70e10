"""Statistics and problems of one language's transcripts, for `check` and `add`."""

import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain

from newtongue.data.manifest import SourceLocation, Utterance
from newtongue.results import Problem
from newtongue.text.markup import PARENTHESIS_PATTERN, match_speaker_label
from newtongue.text.normalizer import Orthography, ParsedText, format_letter
from newtongue.text.scripts import is_ideograph

logger = logging.getLogger(__name__)

# A token is rare if it is below both thresholds.
RARE_TOKEN_COUNT = 5
RARE_TOKEN_FRACTION = 0.001
# A colon that ends this fraction of the words, and at least two, marks length.
MIN_LENGTH_MARK_FRACTION = 0.05
# So does one that occurs inside words, unless that is this much rarer than at their ends.
MIN_INNER_MARK_RATIO = 0.1
MAX_LOGGED_MARKS = 20
MIN_LABEL_COUNT = 3
# Groups of distinct tokens with the same glyph, which keyboards and fonts substitute for each other.
HOMOGLYPH_GROUPS = (
    *map(tuple, ("ɛεԑє", "ɔͻↄ", "əǝә", "ŋη", "gɡ", "ɣγ", "ɩι", "ʋυ", "ɖđ", "şș", "ţț", "ʔɂˀ?", ":ː꞉", "ɑα", "βꞵ")),
    *map(tuple, ("χꭓ", "aа", "eе", "oоο", "pрρ", "cс", "xх", "yу", "iі", "jј", "sѕ", "hһ", "vν", "يی", "كک")),
    *map(tuple, ("!ǃ", "|ǀ∣", "ǂ‡≠", "ʘ⊙", "=꞊", "·ꞏ∙")),
    ("||", "ǁ", "‖", "∥"),
)
# Practical orthographies write clicks, glottal stops and vowels with these, also at the start of a word.
INITIAL_SIGN_PATTERN = re.compile(r"(?<!\S)([!?/#@%‡‖])\1?(?=[^\W\d])")
FINAL_LENGTH_MARK_PATTERN = re.compile(r"(?<=[^\s\d])[:·](?!\w)")
MORPHEME_MARKS = {"=": "a clitic", "~": "a reduplicant", "∅": "a null morpheme", "ø": "a null morpheme"}
# Repeated connectors, brackets, quotation marks and Armenian intonation marks occur in words, but never as letters.
NON_LETTER_SIGNS = "-·()[]{}“”«»\u055b\u055c\u055e"


def create_problem(kind: str, location: SourceLocation, message: str) -> Problem:
    return Problem(kind, str(location.path), location.line, str(location), message)


class TranscriptSurvey:
    """The normalized `transcripts` of `utterances`, in the same order, with counts of what normalization removed.

    `token_counts` covers only the transcripts that can be trained on.
    """

    def __init__(self, utterances: Sequence[Utterance], orthography: Orthography) -> None:
        self.utterances, self.orthography = utterances, orthography
        parsed = {text: orthography.parse(text) for text in {utterance.text for utterance in utterances}}
        self.transcripts = [parsed[utterance.text] for utterance in utterances]
        self.markup = Counter(chain.from_iterable(transcript.markup for transcript in self.transcripts))
        self.removed = Counter(chain.from_iterable(transcript.removed for transcript in self.transcripts))
        self.token_counts = Counter(
            chain.from_iterable(transcript.tokens for transcript in self.transcripts if not transcript.skip_reason)
        )

    def iter_problems(self) -> Iterator[Problem]:
        flagged_tokens = self._flag_tokens()
        for utterance, transcript in zip(self.utterances, self.transcripts, strict=True):
            if transcript.untranscribed:
                remedy = "so the clip is left out; complete the transcript, or use --keep-markup if that is text"
                yield create_problem("unintelligible", utterance.location, f"{transcript.skip_reason}, {remedy}")
            elif not transcript.tokens:
                message = f"there is no transcript{', only markup' if transcript.markup else ''}"
                yield create_problem("empty", utterance.location, message)
            else:
                tokens = flagged_tokens.keys() & transcript.tokens
                for kind, message in sorted({flagged_tokens[token] for token in tokens}):
                    yield create_problem(kind, utterance.location, message)
        yield from self.iter_sign_problems()

    def iter_sign_problems(self) -> Iterator[Problem]:
        """Yield one problem for each sign that may have been misread, at the first transcript that has it."""
        locations: dict[tuple[str, str], list[SourceLocation]] = defaultdict(list)
        for utterance, transcript in zip(self.utterances, self.transcripts, strict=True):
            for finding in dict.fromkeys(self._iter_findings(utterance.text, transcript)):
                locations[finding].append(utterance.location)
        for (kind, message), (first, *others) in locations.items():
            if kind != "speaker-label" or 1 + len(others) >= MIN_LABEL_COUNT:
                suffix = f" (also in {len(others):,} more transcript{'s' if others[1:] else ''})" if others else ""
                yield create_problem(kind, first, message + suffix)

    def log_summary(self, language: str) -> None:
        if self.markup:
            logger.info("%s: markup, so removed: %s (--keep-markup keeps it)", language, _format_counts(self.markup))
        if self.removed:
            counts = _format_counts(self.removed)
            logger.info("%s: not letters, so removed: %s (--letters keeps any)", language, counts)
        for problem in self.iter_sign_problems():
            logger.warning("%s: %s", problem.origin, problem.message)

    def _iter_findings(self, text: str, transcript: ParsedText) -> Iterator[tuple[str, str]]:
        """Yield the kind and the message of each sign problem in one transcript."""
        orthography, removed = self.orthography, transcript.removed
        if orthography.version == 1:
            if Orthography(orthography.letters, orthography.keep_case).remove_markup(text) != text:
                yield "markup", "this language's stored rule treats markup as speech; remove it, or use add --replace"
            return
        if transcript.skip_reason or not (removed or transcript.markup):
            return
        text = orthography.remove_markup(text) if transcript.markup else text
        if not orthography.keep_markup:
            if ":" in removed and not self.token_counts[":"] and (match := match_speaker_label(text, "names")):
                yield "speaker-label", f"{match['label']}: is trained on as speech; write a speaker's name in capitals"
                text = text[match.end() :]
            if "(" in removed and PARENTHESIS_PATTERN.search(text):
                yield "parentheses", "words in parentheses are trained on as speech; put any note in [square brackets]"
        for sign in (*transcript.joined, *INITIAL_SIGN_PATTERN.findall(text)):
            if sign in removed and sign not in NON_LETTER_SIGNS:
                yield "sign", f"{format_letter(sign)} is removed from a word; {_format_remedy(sign)}"
        for sign in FINAL_LENGTH_MARK_PATTERN.findall(text):
            if sign in removed and self._is_length_mark(sign):
                yield "sign", f"{sign} is removed from the end of a word; {_format_remedy(sign, 'marks length')}"
        for mark in transcript.markup:
            if (sign := mark.lower().strip("-=") or mark) in MORPHEME_MARKS:
                yield "morpheme", f"{mark} marks {MORPHEME_MARKS[sign]}, so it is removed; {_format_remedy(sign)}"

    def _is_length_mark(self, sign: str) -> bool:
        """Return whether `sign` also occurs inside words, or is too frequent to be punctuation."""
        word_count = self.token_counts[" "] + len(self.transcripts)
        is_frequent = self.removed[sign] >= max(2, MIN_LENGTH_MARK_FRACTION * word_count)
        return is_frequent or self.token_counts[sign] > MIN_INNER_MARK_RATIO * self.removed[sign]

    def _flag_tokens(self) -> dict[str, tuple[str, str]]:
        """Return the kind and the message of the problem with each digit, homoglyph or rare token."""
        flagged_tokens, counts = {}, self.token_counts
        rare_threshold = min(RARE_TOKEN_COUNT, RARE_TOKEN_FRACTION * counts.total())
        for token, count in counts.items():
            homoglyphs = (other for group in HOMOGLYPH_GROUPS if token in group for other in group)
            dominant = next((other for other in homoglyphs if (counts[other], other) > (count, token)), None)
            if token.isdecimal() and token not in self.orthography.declared_tokens:
                message = "write numbers as words; if the digit is a letter or a tone, declare it with --letters"
                flagged_tokens[token] = "digit", message
            elif dominant:
                frequency = "more" if counts[dominant] > count else "equally"
                message = f"{_describe_token(token)} looks like the {frequency} frequent {_describe_token(dominant)}"
                flagged_tokens[token] = "look-alike", message
            elif count < rare_threshold and not is_ideograph(token) and token != " ":
                flagged_tokens[token] = "rare", f"{_describe_token(token)} occurs only {count}×"
        return flagged_tokens


def _format_remedy(sign: str, condition: str = "is a letter") -> str:
    return f"if it {condition}, add --letters '{sign}'"


def _format_counts(counts: Counter[str]) -> str:
    listing = ", ".join(f"{mark[:40]!r} ×{count}" for mark, count in counts.most_common(MAX_LOGGED_MARKS))
    omitted_count = len(counts) - MAX_LOGGED_MARKS
    return f"{listing} and {omitted_count} more, which --json lists" if omitted_count > 0 else listing


def _describe_token(token: str) -> str:
    names = ", ".join(f"U+{ord(character):04X} {unicodedata.name(character, '')}".strip() for character in token)
    return f"{format_letter(token)} ({names})"
