"""Transcribers' markup: event tags, pause labels, speaker labels, editorial brackets and morpheme boundaries.

The conventions are those of CHAT, DoReCo, conversation analysis, the Leipzig glossing rules, speech corpora and
captions. Stored languages were trained on this module's output, so a change to it needs a new rule version.
"""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from newtongue.text.scripts import is_unspaced

# Which prefixes are speaker labels: "codes" are `ANA:` and `SP1:`, "capitals" adds `B:`, and "names" adds `Ana:`.
type SpeakerLabels = Literal["none", "codes", "capitals", "names"]

# In brackets, these words stand for speech that the transcript lacks.
UNTRANSCRIBED_PATTERN = re.compile(
    r"\b(unclear|not (clear|audible)|(un|in)[ -]?intell?ig[ií][bv]\w+|inaud[ií][bv]\w+|incompr\w+ible"
    r"|indistinct\w*|indiscernible|undecipherable|unidentifi\w+|untranscribed|not transcribed|garbled|mumbl\w+"
    r"|cross[ -]?talk|overlapping|foreign$|foreign (language|word|speech)s?|speak(s|ing) (in )?\w+|redacted"
    r"|unverständlich|onverstaanbaar|niezrozumiałe|tidak jelas"
    r"|неразборчиво|нрзб|spoken.noise|x{3,})\b|听不清|聽不清|不明"
    r"|^(unk|unknown|oov|spn|ui|unint|inaud|unv|overlap|x+|yyy|www|\?+|\*+)\.?$",
    re.IGNORECASE,
)
# Parentheses also enclose speech, so they are a note only if they hold one of these words, and few others.
EVENT_PATTERN = re.compile(
    r"\b(laugh(s|ter|ing|ed)?|(cough|sigh|sniff|gasp|groan|grunt|yawn|whisper|shout|scream|sing|cheer|bark)(s|ing)?"
    r"|(ring|knock|crow|snort|burp|honk|beep|point)(s|ing)|slams|hums|humming|spits|nods|smiles|smiling|gestures"
    r"|(chuckl|giggl|sneez|inhal|exhal|whistl|hesitat)(e|es|ing|ion)|breath(s|es|ing)?|clears? throat|cries|crying"
    r"|sobs|sobbing|clap(s|ping)|applause|music( playing)?|noises?|silence|pause|lip.?smack|sic"
    r"|rires?|rit|toux|tousse|soupirs?|bruits?|musique|applaudissements|risas?|risos?|r[ií]e|tose|tosse|ru[ií]dos?"
    r"|pausa|silencio|silêncio|m[uú]sica|aplausos|lacht|lachen|gelächter|hustet|seufzt|musik|tertawa"
    r"|смех|сме[её]тся|кашель|пауза|шум|музыка)\b|^(笑|笑声|笑聲|咳|咳嗽|拍手|掌声|音楽|音乐|웃음|ضحك)$",
    re.IGNORECASE,
)
MAX_PARENTHESIZED_NOTE_WORDS = 3
# Pauses and timestamps: `(.)`, `(--)`, `(0.5)`, `(2s)` and `(1:05)`.
PAUSE_PATTERN = re.compile(r"[.…]{1,3}|-{1,3}|\d*([.:]\d*){1,3}|\d+([.,]\d+)? ?(s|sec|ms)")
# Without content, the first group of DoReCo's labels marks untranscribed words, and the second other sounds.
DORECO_WORD_LABELS, DORECO_SOUND_LABELS = ("ui", "fs", "fm", "sg", "id", "on"), ("fp", "pr", "bc", "wip")
MAX_NESTING_DEPTH = 3

SPEAKER_PATTERN = re.compile(
    r"(?<!\S)[-–>*\ufeff\u200e\u200f]{0,3}(?P<label>[^\W\d_][\w'’.-]{0,23}(?: [\w'’.-]{1,24}){0,2}?) {0,3}"
    r"(?::\s|：|(?<=[A-Z\d]{2}):(?=[a-z]))(?=\s*\S)"
)
LINE_PREFIX_PATTERN = re.compile(r"\s*([-–>]{1,3} +)?")
NUMBERED_SPEAKER_PATTERN = re.compile(r"(speaker|spk|spkr)[ _-]?(\d+|[a-z])", re.IGNORECASE)
# A CHAT utterance ends with a terminator after a space, and perhaps with postcodes and times.
CHAT_TERMINATOR_PATTERN = re.compile(r"\s([.?!]|\+[./?!\"]+)\s*(\[\+[^\[\]]*\]\s*)*(\x15[^\x15]*\x15\s*)?\Z")
MAX_CHAT_ENDING_LENGTH = 200
# Angle brackets before one of these codes enclose the speech that it applies to.
CHAT_CODE_PATTERN = re.compile(r" ?\[[/<>:=*!?%]")
INLINE_TAG_NAMES = ("i", "b", "u", "c", "font")
# The content of parentheses that hold words, and are not part of one.
PARENTHESIS_PATTERN = re.compile(r"(?<!\S)\(([^\W\d][^()]*)\)(?!\w)")
CLOSING_TAG_PATTERN = re.compile(r"</([\w-]+)>")
BRACKET_PATTERNS = {
    "<>": r"<<(?P<label>[^<>]+)>(?P<labeled>[^<>]*)>|(?<!<)<(?!\s)[^<>]+>",
    "()": r"\(\([^()]*\)\)|\([^()]*\)",
    "[]": r"\[[^\[\]]*\]",
    "{}": r"\{[^{}]*\}",
    "*": r"(?<!\S)\*[^*]+\*(?!\w)",
    "（）": r"（[^（）]*）",
    "【】": r"【[^【】]*】",
    "［］": r"［[^［］]*］",
}
# Most text has no markup, and one search for these finds that out.
TRIGGER_PATTERN = re.compile(r"[\[({<>（【［*&+@#=~∅øØ♪♫\x15_]|\?\?\?|\b0|xx|XX|yyy|YYY|www|WWW")


@dataclass(frozen=True)
class Convention:
    """Markup that `pattern` matches and `replacement` replaces. Declaring one of `signs` a letter disables it."""

    signs: tuple[str, ...]
    pattern: re.Pattern[str]
    replacement: str = " "
    is_untranscribed: bool = False
    requires_chat: bool = False


def _create_word_convention(letter: str, pattern: str, replacement: str = " ") -> Convention:
    """Match `pattern` as a whole word. Thai, Lao, kana and Han do not continue it, and a host name is not one."""
    word_character = r"(?:[^\W\u0e00-\u0eff\u3040-\u9fff]|['’\u0300-\u036f])"
    word_pattern = re.compile(rf"(?<!{word_character}){pattern}(?!{word_character}|\.\w+\.\w)")
    return Convention((letter, letter * 2, letter * 3), word_pattern, replacement, is_untranscribed=True)


CONVENTIONS = (
    Convention(("*",), re.compile(r"(?<!\S)\*{3,}(?![\w*])"), is_untranscribed=True),
    Convention(("?",), re.compile(r"(?<!\S)\?{3,}(?![\w?])"), is_untranscribed=True),
    Convention((), re.compile(r"(?i:ignore_time_segment_in_scoring)"), is_untranscribed=True),
    # CHAT: events, another speaker's words, times, the prefixes of fillers and fragments, terminators and linkers.
    Convention(("&",), re.compile(r"(?<!\S)&(=|\*|[{}][ln]=)[\w:+'-]+")),
    Convention((), re.compile(r"\x15[^\x15]*\x15")),
    Convention(("&",), re.compile(r"(?<!\S)&[-+~](?=\w)")),
    Convention(("+",), re.compile(r"(?<!\S)\+[./?!\",<^+]+(?!\S)")),
    # CHAT: omitted words, and the suffixes of special forms. Elsewhere `0` and `@` may be letters.
    Convention(("0",), re.compile(r"(?<!\S)0[^\W\d]*(?!\S)"), requires_chat=True),
    Convention(("@",), re.compile(r"(?<=\w)@[a-z]{1,3}(:[a-z+&]+)?(?!\S)"), "", requires_chat=True),
    Convention(("@",), re.compile(r"(?<=\w)@s:[a-z]{2,3}\b"), ""),
    Convention(("#",), re.compile(r"#\d\d:\d\d:\d\d-\d#")),
    Convention(("♪", "♫"), re.compile(r"[♪♫]+")),
    # Null morphemes, and the boundaries of clitics and reduplicants.
    Convention(("∅",), re.compile(r"[-=]∅|∅[-=]?"), ""),
    Convention(("ø",), re.compile(r"(?<=\w)[-=][øØ](?![\w\u0300-\u036f])|(?<!\w)[øØ][-=](?=\w)|(?<!\S)Ø(?!\S)"), ""),
    *(Convention((sign,), re.compile(sign), "") for sign in "=~<>"),
    _create_word_convention("x", "(x{3,}|X{3,})"),
    _create_word_convention("y", "(yyy|YYY)"),
    _create_word_convention("w", "(www|WWW)"),
    # This stays in the text, because it is also the lower case of a Roman numeral.
    _create_word_convention("x", "xx", "xx"),
)


class Interpretation(NamedTuple):
    """How a bracketed group is counted, or `""` if it is text, and what replaces it."""

    mark: str
    replacement: str
    is_untranscribed: bool = False


@dataclass
class MarkupResult:
    """`marks` holds the markup that was found, and `untranscribed` the marks that stand for missing speech."""

    text: str
    speaker: str = ""
    marks: list[str] = field(default_factory=list)
    untranscribed: list[str] = field(default_factory=list)


class MarkupRule:
    """Removes markup, except that whose signs are among `letters`.

    A group in one of `speech_brackets` is speech, unless it names an event. Any other group is a note.
    """

    def __init__(self, letters: Collection[str], speaker_labels: SpeakerLabels, speech_brackets: str) -> None:
        self._speaker_labels, self._speech_brackets = speaker_labels, speech_brackets
        # A sign in a declared sequence, such as the `~` of `a~`, is not markup either.
        signs = {letter.lower() for letter in letters}
        signs |= {character for letter in signs for character in letter if not character.isalpha()}
        self._conventions = [convention for convention in CONVENTIONS if signs.isdisjoint(convention.signs)]
        self._bracket_patterns = [
            re.compile(pattern) for brackets, pattern in BRACKET_PATTERNS.items() if signs.isdisjoint(brackets)
        ]

    def remove_markup(self, text: str) -> MarkupResult:
        result = MarkupResult(unicodedata.normalize("NFC", text))
        self._remove_speaker_labels(result)
        if TRIGGER_PATTERN.search(result.text):
            self._remove_brackets(result)
            # A note or a timestamp may have hidden the label.
            if not result.speaker:
                self._remove_speaker_labels(result)
            self._apply_conventions(result, bool(CHAT_TERMINATOR_PATTERN.search(text[-MAX_CHAT_ENDING_LENGTH:])))
        return result

    def _apply_conventions(self, result: MarkupResult, is_chat: bool) -> None:
        for convention in self._conventions:
            if convention.requires_chat and not is_chat:
                continue
            if marks := [match[0] for match in convention.pattern.finditer(result.text)]:
                result.text = convention.pattern.sub(convention.replacement, result.text)
                result.marks += marks
                result.untranscribed += marks if convention.is_untranscribed else []

    def _remove_speaker_labels(self, result: MarkupResult) -> None:
        if ":" not in result.text and "：" not in result.text:
            return
        lines = result.text.split("\n")
        for index, line in enumerate(lines):
            if not (match := match_speaker_label(line, self._speaker_labels)):
                continue
            result.speaker = result.speaker or match["label"]
            result.marks.append(f"{match['label']}:")
            # A caption or a paragraph that starts with a label may hold more turns.
            words = line[match.end() :].split()
            labels = {word for word in words if word.endswith(":") and word.isupper() and word[:-1].isalnum()}
            labels = {label for label in labels if len(label) > 2 or self._speaker_labels != "codes"}
            labels |= {f"{match['label']}:"}
            result.marks += (word for word in words if word in labels)
            lines[index] = " ".join(word for word in words if word not in labels)
        result.text = "\n".join(lines)

    def _remove_brackets(self, result: MarkupResult) -> None:
        tag_names = set(CLOSING_TAG_PATTERN.findall(result.text))

        def replace_group(match: re.Match[str]) -> str:
            mark, replacement, is_untranscribed = self._interpret_group(match, tag_names)
            if mark:
                result.marks.append(mark)
                result.untranscribed += [mark] if is_untranscribed else []
            return replacement

        for _ in range(MAX_NESTING_DEPTH):
            previous_text = result.text
            for pattern in self._bracket_patterns:
                result.text = pattern.sub(replace_group, result.text)
            if result.text == previous_text:
                break

    def _interpret_group(self, match: re.Match[str], tag_names: Collection[str]) -> Interpretation:
        if label := match.groupdict().get("label"):
            return _interpret_label(label, match["labeled"])
        group, text, (start, end) = match[0], match.string, match.span()
        bracket = "((" if group.startswith("((") else group[0]
        content = group[len(bracket) : -len(bracket)].strip()
        mark, words = " ".join(group.split()), content.split()
        neighbors = [character for character in text[start - 1 : start] + text[end : end + 1] if _is_letter(character)]
        is_in_word = bool(neighbors) and not any(map(is_unspaced, neighbors))
        # Removing a note must neither split a word of a script without spaces nor join two words of another.
        separator = "" if neighbors and not is_in_word else " "
        is_chat_scope = bracket == "<" and bool(CHAT_CODE_PATTERN.match(text, end))
        may_be_speech = is_chat_scope or bracket in self._speech_brackets
        may_be_note = not may_be_speech or len(words) <= MAX_PARENTHESIZED_NOTE_WORDS
        # A few letters in a word, as in `ta[x]i`, are part of it even if they spell a note.
        may_be_note &= not (is_in_word and content.isalpha() and len(content) <= 3 and content != "xxx")

        if bracket == "[" and content.startswith(tuple(":=%+*")) and content.strip("*"):
            # CHAT's codes, such as `[: replacement]`, may hold any word.
            return Interpretation(mark, separator)
        is_omission = bracket in ("(", "((", "[") if not content else bracket == "[" and content in ("...", "…")
        if is_omission or (may_be_note and UNTRANSCRIBED_PATTERN.search(content)):
            return Interpretation(mark, separator, is_untranscribed=True)
        if bracket == "<" and words and (tag_name := words[0].lstrip("/")) in tag_names:
            return Interpretation(mark, "" if tag_name in INLINE_TAG_NAMES else separator)
        if PAUSE_PATTERN.fullmatch(content):
            return Interpretation(mark, "" if neighbors else " ")
        if bracket == "((" or content.startswith("\\") or (may_be_note and not is_chat_scope and is_event(content)):
            return Interpretation(mark, separator)
        if not (is_in_word or may_be_speech):
            return Interpretation(mark, separator)
        if not (is_in_word or is_chat_scope):
            return Interpretation("", group)
        if bracket == "（" or (bracket == "(" and len(words) > 1 and not text[end : end + 1].isalpha()):
            # A parenthesis that lacks the space before it.
            return Interpretation("", f" {group}")
        return Interpretation(group[0] + group[-1], content)


def match_speaker_label(line: str, speaker_labels: SpeakerLabels) -> re.Match[str] | None:
    """Return the match of the label that starts `line`. Its group `label` is the speaker."""
    prefix = LINE_PREFIX_PATTERN.match(line)
    if speaker_labels == "none" or not prefix or not (match := SPEAKER_PATTERN.match(line, prefix.end())):
        return None
    label, speech = match["label"], line[match.end() :]
    if speaker_labels == "names":
        is_label = not any(word[0].islower() for word in label.split())
    elif len(label) == 1:
        is_label = label.isupper() and speaker_labels == "capitals"
    else:
        # In a transcript that is all capitals, they do not distinguish a label from a word.
        is_marked = (not label.isalpha() and " " not in label) or "*" in match[0] or ">" in line[: match.end()]
        is_label = label.isupper() and (is_marked or not speech.isupper() or len(speech) <= 3)
    return match if is_label or NUMBERED_SPEAKER_PATTERN.fullmatch(label) else None


def _interpret_label(label: str, content: str) -> Interpretation:
    """Interpret `<<label>content>`."""
    mark = f"<<{label}>>"
    if UNTRANSCRIBED_PATTERN.search(label) or (label in DORECO_WORD_LABELS and not content.strip()):
        return Interpretation(mark, " ", is_untranscribed=True)
    # With any other label and no content, the brackets are quotation marks.
    is_quotation = not content and label not in DORECO_SOUND_LABELS and not EVENT_PATTERN.fullmatch(label)
    return Interpretation("<<>>", label) if is_quotation else Interpretation(mark, content)


def is_event(content: str) -> bool:
    """Return whether `content` ends with an event or has one as a verb, unlike `music hall`."""
    matches = EVENT_PATTERN.finditer(content.rstrip(".!"))
    return any(match.end() == len(match.string) or match[0].lower().endswith(("s", "ing")) for match in matches)


def _is_letter(character: str) -> bool:
    category = unicodedata.category(character)
    return category[0] in "LMN" or category == "Sk"
