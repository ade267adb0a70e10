"""Selection of the tiers that hold the transcript, by `--tier` patterns or by their names and contents."""

import re
from collections.abc import Iterable, Sequence

from newtongue.data.intervals import IntervalIndex
from newtongue.data.manifest import ReadError
from newtongue.data.readers.annotations import AnnotationFile, Span, Tier, fold_name, matches_glob, split_words

# Words in the name of a tier that is not a transcript, including the Toolbox, FLEx and DoReCo markers.
NON_TRANSCRIPT_TIER_PATTERN = re.compile(
    r"(trans?lat|tradu|übersetz|gloss|gest|comment|note|morph|confidence|syllable|literal).*"
    r"|ft.?|fn|fe|ge|gn|gl|gls|lit|mb|ps|pos|msa|nt|ref|id|segnum|phones?|phonemes?|noises?|events?"
    r"|title|titre|título|titel|topic|genre|metadata|summary|description|date"
)
WORD_TIER_PATTERN = re.compile("words?|wd|wrd")
# ELAN names the tiers of a FLEx import `[speaker_]level-item-language`. Only the item `txt` is the baseline text.
FLEX_TIER_PATTERN = re.compile(r"(?:.*_)?(interlinear-text|paragraph|phrase|word|morph)-([\w-]+?)-[\w-]+")
# A transcript contains at least this fraction of the words on its speaker's word tier.
MIN_SHARED_WORD_FRACTION = 0.2
MIN_COMPARED_WORDS, MAX_COMPARED_WORDS = 2, 100


class TierError(ReadError):
    """The user must choose a tier. `samples` has the first text of each candidate, by name."""

    samples: dict[str, str]


def is_transcript_name(tier: Tier) -> bool:
    """Return whether the name of `tier` allows it to be a transcript."""
    if match := FLEX_TIER_PATTERN.fullmatch(tier.name):
        return match[1] in ("phrase", "word") and match[2] == "txt"
    return not tier.has_name_word(NON_TRANSCRIPT_TIER_PATTERN)


def select_transcript_tiers(document: AnnotationFile, patterns: Sequence[str]) -> list[Tier]:
    """Return the transcript tiers, each followed by the added tiers that fill it."""
    sources = {tier.source for tier in document.tiers}
    tiers = [tier for tier in document.tiers if tier.first_text or tier.name in sources]
    if patterns:
        return append_added_tiers(document, _match_tiers(document, tiers, patterns))
    names = {tier.name for tier in tiers if is_transcript_name(tier)}
    candidates = [tier for tier in tiers if tier.role in (None, "utterance") and tier.source not in names]
    return append_added_tiers(document, _detect_tiers(document, candidates, prefer_untranscribed=False))


def select_segment_tiers(document: AnnotationFile, patterns: Sequence[str]) -> list[Tier]:
    """Return the tiers whose segments are to be transcribed, preferring those with empty segments."""
    tiers = [tier for tier in document.tiers if tier.spans]
    sources = {tier.source for tier in tiers}
    if patterns:
        return _match_tiers(document, tiers, patterns)
    candidates = [tier for tier in tiers if tier.role in (None, "utterance") and not tier.source]
    if filled := [tier for tier in candidates if tier.name in sources]:
        return filled + [tier for tier in find_other_speakers(document, filled) if tier.untranscribed_spans]
    return _detect_tiers(document, candidates, prefer_untranscribed=True)


def append_added_tiers(document: AnnotationFile, tiers: list[Tier]) -> list[Tier]:
    """Return `tiers`, and then the utterance tiers that fill them."""
    names = {tier.name for tier in tiers}
    return tiers + [tier for tier in document.tiers if tier.source in names and tier.name not in names]


def find_other_speakers(document: AnnotationFile, tiers: Sequence[Tier]) -> list[Tier]:
    """Return the tiers that differ from one of `tiers` only in their speaker."""
    kinds, speakers = {tier.kind for tier in tiers if tier.speaker}, {"", *(tier.speaker for tier in tiers)}
    return [tier for tier in document.tiers if tier.kind in kinds and tier.speaker not in speakers and not tier.role]


def list_lines(tiers: Sequence[Tier]) -> list[tuple[Tier, Span]]:
    """Return the non-empty spans of `tiers` in time order, with one line where a tier and its added tiers overlap.

    A person's line precedes a draft. Then an added tier precedes its source, as it holds the later correction.
    """
    lines: list[tuple[Tier, Span]] = []
    for is_draft in (False, True):
        for tier in sorted(tiers, key=lambda tier: not tier.source):
            family = tier.source or tier.name
            taken = IntervalIndex(
                span for other, span in lines if other is not tier and (other.source or other.name) == family
            )
            spans = (span for span in tier.transcribed_spans if span.is_draft == is_draft)
            lines += [(tier, span) for span in spans if not taken.find_matching(span)]
    return sorted(lines, key=lambda line: line[1])


def _match_tiers(document: AnnotationFile, tiers: list[Tier], patterns: Sequence[str]) -> list[Tier]:
    offered = [tier for tier in tiers if tier.role in (None, "utterance")]
    selected = [
        tier
        for tier in tiers
        if fold_name(tier.name) in map(fold_name, patterns)
        or (tier.role in (None, "utterance") and any(matches_glob(tier.name, glob) for glob in patterns))
    ]
    if offered and not selected:
        raise _create_tier_error(document, f"no tier with segments matches {', '.join(patterns)}", offered)
    return selected


def _detect_tiers(document: AnnotationFile, tiers: list[Tier], prefer_untranscribed: bool) -> list[Tier]:
    if not tiers:
        return []
    selected = [tier for tier in tiers if is_transcript_name(tier)]
    word_tiers = [tier for tier in selected if tier.has_name_word(WORD_TIER_PATTERN)]
    selected = [tier for tier in selected if not tier.has_name_word(WORD_TIER_PATTERN)] or selected
    if prefer_untranscribed:
        selected = [tier for tier in selected if tier.untranscribed_spans] or selected or tiers
    speakers = {tier.speaker for tier in selected} - {""}
    is_unique = len(selected) == 1 or (len({tier.kind for tier in selected}) == 1 and len(speakers) == len(selected))
    is_unique |= {tier.role for tier in selected} == {"utterance"}
    if is_unique and (prefer_untranscribed or _contains_words(selected, word_tiers)):
        return selected
    raise _create_tier_error(document, "cannot determine which tier contains the transcript", tiers)


def _contains_words(tiers: Sequence[Tier], word_tiers: Sequence[Tier]) -> bool:
    """Return False if `word_tiers` show that `tiers` hold something else, such as a title or a translation."""
    text = fold_name(" ".join(span.text for tier in tiers for span in tier.spans))
    vocabulary = {word for tier in word_tiers for span in tier.spans for word in split_words(span.text)}
    # Substring search also covers scripts without spaces. Only long words are unlikely to match by chance.
    words = sorted(vocabulary, key=lambda word: (len(word), word))[-MAX_COMPARED_WORDS:]
    shared_count = sum(word in text for word in words)
    return not text.strip() or len(words) < MIN_COMPARED_WORDS or shared_count >= MIN_SHARED_WORD_FRACTION * len(words)


def _create_tier_error(document: AnnotationFile, reason: str, tiers: Iterable[Tier]) -> TierError:
    samples = {tier.name: " ".join(tier.first_text.split())[:60] for tier in tiers}
    listing = "".join(f"\n  {name}: {text or '(empty)'}" for name, text in samples.items())
    error = TierError(document.path, f"{reason}; pass --tier with a name, or a pattern such as 'tx@*':{listing}")
    error.samples = samples
    return error
