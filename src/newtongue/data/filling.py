"""Transcription of the segments of an ELAN or Praat file onto newtongue's own tiers."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from newtongue.audio import Recording
from newtongue.data.drafts import has_same_characters
from newtongue.data.intervals import IntervalIndex, has_same_times
from newtongue.data.output_index import get_output_channel
from newtongue.data.readers.annotations import AnnotationFile, Span, Tier
from newtongue.data.readers.dispatch import get_suffix, read_annotations
from newtongue.data.readers.media import locate_media
from newtongue.data.readers.options import ReadOptions
from newtongue.data.readers.tier_utterances import create_line_utterances, select_spans_to_transcribe
from newtongue.data.tier_names import ADDED_TIER_PREFIX, get_tier_name
from newtongue.data.writers.elan import extend_eaf
from newtongue.data.writers.lines import create_lines, shift_segment
from newtongue.data.writers.textgrid import extend_textgrid
from newtongue.data.writers.tiers import TierUpdate, group_by_speaker, make_unique_name
from newtongue.errors import DataError
from newtongue.transcript import Segment, Transcript

logger = logging.getLogger(__name__)

Transcriber = Callable[[Sequence[Recording]], Iterable[Transcript]]


def fill_annotation_file(transcribe: Transcriber, path: Path, options: ReadOptions, output_directory: Path) -> str:
    """Return the contents of a copy of an ELAN or Praat file, with its empty segments transcribed on our tiers.

    A file without segments gets the transcript of its whole recording. In a file that was filled before, unchanged
    drafts are replaced, and every line that a person changed, checked or deleted stays as it is.
    """
    document = read_annotations(path)
    selected = [pair for pair in select_spans_to_transcribe(document, options.tier_patterns) if pair[0].spans]
    if selected:
        updates, media_paths = _transcribe_segments(transcribe, document, selected, options)
    else:
        recording = locate_media(document, document.links)
        transcripts = _transcribe_all(
            transcribe, path, [replace(recording, channel=options.channel or get_output_channel(path))]
        )
        lines = create_lines([shift_segment(segment, recording.start) for segment in transcripts[0].segments])
        updates, media_paths = group_by_speaker(lines, document), [recording.path]
    if get_suffix(path) == ".eaf":
        return extend_eaf(document, updates, media_paths, output_directory)
    return extend_textgrid(document, updates)


def _transcribe_segments(
    transcribe: Transcriber, document: AnnotationFile, selected: list[tuple[Tier, list[Span]]], options: ReadOptions
) -> tuple[list[TierUpdate], list[Path]]:
    """Return an update for each of our utterance tiers, and the paths of the recordings."""
    tiers = {tier.name: tier for tier in document.tiers if tier.role == "utterance"}
    pending: list[tuple[Tier, Span]] = []
    for source, spans in selected:
        target = source if source.role == "utterance" else _find_target(source, tiers, len(selected) == 1)
        tiers[target.name] = target
        targets = [target, *(tier for tier in tiers.values() if _is_speaker_tier(tier, source))]
        pending += ((tier, span) for tier in targets for span in _list_replaceable_drafts(document, tier))
        pending += _list_new_lines(document, targets, [] if source.role else spans)
    utterances = create_line_utterances(document, pending, options)
    recordings = [replace(utterance.audio, speaker=utterance.speaker) for utterance in utterances]
    segments: dict[str, list[Segment]] = defaultdict(list)
    unlabeled_count, existing_spans = 0, {span for tier in tiers.values() for span in tier.spans}
    transcripts = _transcribe_all(transcribe, document.path, recordings)
    for (tier, span), recording, transcript in zip(pending, recordings, transcripts, strict=True):
        if not transcript.text:
            continue
        if len(selected) == 1 and not tier.speaker and (speaker := _find_main_speaker(transcript)):
            # A line that is already on a tier stays there, as a person's own tiers may refer to it.
            if span in existing_spans:
                unlabeled_count += 1
            else:
                tier = _get_or_add_speaker_tier(tiers, tier.source, speaker)
        offset = (recording.end or 0) - span.end
        words = tuple(word for segment in transcript.segments for word in shift_segment(segment, offset).words)
        segments[tier.name].append(Segment(span.start, span.end, transcript.text, transcript.language, words))
    if unlabeled_count:
        message = "%s: %d lines stay on a tier without a speaker; for --speakers, pass the recording or the original"
        logger.warning(message, document.path, unlabeled_count)
    if kept_count := sum(not span.is_draft for tier in tiers.values() for span in tier.transcribed_spans):
        logger.info("%s: kept %d corrected or checked lines", document.path, kept_count)
    # A new tier without a speaker is not written if all its lines went to speaker tiers.
    divided_sources = {tier.source for tier in tiers.values() if tier.speaker}
    updates = [
        TierUpdate(name, tier.speaker, create_lines(segments[name]))
        for name, tier in tiers.items()
        if segments[name] or tier.speaker or tier.spans or tier.source not in divided_sources
    ]
    return updates, list(dict.fromkeys(recording.path for recording in recordings))


def _find_target(source: Tier, tiers: dict[str, Tier], is_only_source: bool) -> Tier:
    """Return the utterance tier that fills `source`: one of `tiers`, or a new one."""
    name = ADDED_TIER_PREFIX if is_only_source else f"{ADDED_TIER_PREFIX}@{source.voice}"
    for tier in tiers.values():
        if tier.source == source.name and not _is_speaker_tier(tier, source):
            return tier
    if name in tiers and not tiers[name].source and not tiers[name].first_text:
        return replace(tiers[name], speaker=source.speaker, source=source.name)
    name = make_unique_name(f"{ADDED_TIER_PREFIX}@{source.voice}" if name in tiers else name, tiers)
    return Tier(name, [], source.speaker, role="utterance", source=source.name)


def _is_speaker_tier(tier: Tier, source: Tier) -> bool:
    """Return whether `tier` holds one speaker's share of the segments of `source`."""
    return tier.source == source.name and tier.speaker != source.speaker


def _get_or_add_speaker_tier(tiers: dict[str, Tier], source_name: str, speaker: str) -> Tier:
    for tier in tiers.values():
        if (tier.source, tier.speaker) == (source_name, speaker):
            return tier
    name = make_unique_name(f"{ADDED_TIER_PREFIX}@{speaker}", tiers)
    return tiers.setdefault(name, Tier(name, [], speaker, role="utterance", source=source_name))


def _find_main_speaker(transcript: Transcript) -> str | None:
    """Return the speaker of the most words. A segment that a person marked is never cut."""
    speakers = Counter(segment.speaker for segment in transcript.segments for _ in segment.words)
    return max(speakers, key=speakers.__getitem__, default=None)


def _list_replaceable_drafts(document: AnnotationFile, target: Tier) -> list[Span]:
    """Return the unchanged drafts of `target`."""
    words = IntervalIndex(document.get_spans(get_tier_name(target.name, "word")))
    # Replacing a draft replaces its words, which a person may have corrected, or annotated on a tier of their own.
    child_names = {get_tier_name(target.name, role) for role in ("word", "confidence")}
    dependents = IntervalIndex(span for tier in document.tiers if tier.parent in child_names for span in tier.spans)

    def is_replaceable(span: Span) -> bool:
        texts = [word.text for word in words.find_matching(span)]
        return not dependents.find_matching(span) and (not texts or has_same_characters(span.text, texts))

    return [span for span in target.spans if span.is_draft and is_replaceable(span)]


def _list_new_lines(
    document: AnnotationFile, targets: Sequence[Tier], source_spans: Sequence[Span]
) -> list[tuple[Tier, Span]]:
    """Return the segments that were never drafted: the empty ones of `targets`, and `source_spans` on the first."""
    recorded = IntervalIndex(document.drafts or () if any(target.first_text for target in targets) else ())

    def is_deleted(span: Span) -> bool:
        return any(has_same_times(draft, span) for draft in recorded.find_overlapping(span))

    # In a TextGrid, the empty intervals of our tiers are pauses and not segments.
    lines = [] if document.time_domain else [(tier, span) for tier in targets for span in tier.untranscribed_spans]
    occupied = IntervalIndex(span for tier in targets for span in tier.spans if span.text or not document.time_domain)
    lines += [(targets[0], span) for span in source_spans if not occupied.find_overlapping(span)]
    return [(tier, span) for tier, span in lines if not is_deleted(span)]


def _transcribe_all(transcribe: Transcriber, path: Path, recordings: Sequence[Recording]) -> list[Transcript]:
    transcripts = list(transcribe(recordings)) if recordings else []
    if len(transcripts) < len(recordings):
        raise DataError(f"{path}: no copy was written, because some segments cannot be read from {recordings[0].path}")
    return transcripts
