"""CHAT transcripts, the format of CLAN and TalkBank."""

import logging
import re
from pathlib import Path

from rustling.chat import CHAT

from newtongue.audio import SUFFIXES
from newtongue.data.manifest import ReadError
from newtongue.data.readers.annotations import AnnotationFile, MediaLink, Span, Tier
from newtongue.data.readers.textfile import read_text

logger = logging.getLogger(__name__)

TIME_BULLET_PATTERN = re.compile(r"\x15[^\x15]*?(\d+)_(\d+)-?\x15")
# The codes that rustling keeps in the audible text, with their replacements.
CODE_REPLACEMENTS = (
    # Events such as `&=laughs`, and terminators and linkers such as `+...`.
    (re.compile(r"(?<!\S)(&=|\+)\S*"), ""),
    # Unintelligible and untranscribed speech, and another speaker's interposed word, make a transcript incomplete.
    (re.compile(r"(?<!\S)(yyy|www|\*\S+)(?!\S)"), "xxx"),
    # Compounds and multiword names.
    (re.compile(r"(?<=\w)[+_](?=\w)"), " "),
    # Conversation analysis marks for prosody and voice quality.
    (re.compile("[„‡°↑↓⇗↗→↘⇘∞≈≋≡∆∇⁎⁇◉▁▔☺♋∬∮§∙⤇⤆]"), ""),
)


def read_chat(path: Path) -> AnnotationFile:
    """Return one tier per participant, with what is audible in each utterance that has a time bullet."""
    text = re.sub(r"\r\n?", "\n", read_text(path))
    try:
        chat = CHAT.from_strs([text], parallel=False, strict=False, mor_tier=None, gra_tier=None)
    except ValueError as error:
        raise ReadError(path, f"the CHAT file is malformed ({error})") from error
    spans_by_speaker: dict[str, list[Span]] = {}
    untimed_count = 0
    for utterance in chat.utterances():
        if utterance.participant is None:
            continue
        # An utterance may have a bullet after each of its lines or words.
        if not (bullets := TIME_BULLET_PATTERN.findall(utterance.annotated or "")):
            untimed_count += 1
        elif words := _remove_codes(utterance.audible or ""):
            span = Span(int(bullets[0][0]) / 1000, int(bullets[-1][1]) / 1000, words)
            spans_by_speaker.setdefault(utterance.participant, []).append(span)
    if not spans_by_speaker:
        raise ReadError(path, "no utterance has a time bullet; link the transcript to its recording in CLAN")
    if untimed_count:
        logger.warning("%s: left out %d utterances with no time bullet", path, untimed_count)
    # The @Media header gives the file name without its suffix.
    stem = Path((chat.headers()[0].media or {}).get("filename") or path.stem).name
    link = MediaLink([path.parent / f"{stem}{suffix}" for suffix in dict.fromkeys((".wav", *SUFFIXES))])
    return AnnotationFile(path, [Tier(speaker, spans, speaker) for speaker, spans in spans_by_speaker.items()], [link])


def _remove_codes(text: str) -> str:
    """Return `text` without CHAT codes, or an empty string if it has no word, as in an action without speech."""
    for pattern, replacement in CODE_REPLACEMENTS:
        text = pattern.sub(replacement, text)
    return " ".join(text.split()) if any(map(str.isalpha, text)) else ""
