"""Conversion of an annotation file's tiers to utterances."""

from collections.abc import Sequence
from dataclasses import replace

from newtongue.audio import Recording
from newtongue.data.manifest import ReadError, SourceLocation, Utterance
from newtongue.data.overlap import measure_overlap
from newtongue.data.readers.annotations import AnnotationFile, Span, Tier
from newtongue.data.readers.media import locate_media
from newtongue.data.readers.options import ReadOptions
from newtongue.data.readers.speaker_audio import assign_recordings
from newtongue.data.readers.tier_selection import (
    append_added_tiers,
    find_other_speakers,
    list_lines,
    select_segment_tiers,
    select_transcript_tiers,
)


def create_utterances(document: AnnotationFile, options: ReadOptions) -> list[Utterance]:
    """Return the spans that `options` selects in time order, or the whole recording if it asks for no spans."""
    if options.transcribed:
        return create_line_utterances(
            document, list_lines(select_transcript_tiers(document, options.tier_patterns)), options
        )
    if options.empty_segments:
        selected = select_spans_to_transcribe(document, options.tier_patterns)
        lines = sorted(((tier, span) for tier, spans in selected for span in spans), key=lambda line: line[1])
        return create_line_utterances(document, lines, options)
    return [Utterance(Recording(locate_media(document, document.links).path), "", SourceLocation(document.path))]


def select_spans_to_transcribe(document: AnnotationFile, patterns: Sequence[str]) -> list[tuple[Tier, list[Span]]]:
    """Return each transcript tier with its untranscribed spans, or with all its spans if no tier has any."""
    tiers = select_segment_tiers(document, patterns)
    # On a tier that newtongue wrote in a TextGrid, the empty intervals are the pauses between utterances.
    tiers = [
        replace(tier, spans=tier.transcribed_spans) if tier.role and document.time_domain else tier for tier in tiers
    ]
    has_untranscribed = any(tier.untranscribed_spans for tier in tiers)
    return [(tier, tier.untranscribed_spans if has_untranscribed else tier.spans) for tier in tiers]


def create_line_utterances(
    document: AnnotationFile, lines: Sequence[tuple[Tier, Span]], options: ReadOptions
) -> list[Utterance]:
    """Return one utterance for each of `lines`, from its speaker's recording and channel."""
    if not lines:
        return []
    tiers = list({tier.name: tier for tier, _ in lines}.values())
    sources = [tier for tier in document.tiers if tier.name in {other.source for other in tiers}]
    # Speakers who are not selected still overlap the others, and show which channel is whose.
    context = list_lines(append_added_tiers(document, find_other_speakers(document, tiers + sources)))
    voices = [span.speaker or tier.voice for tier, span in [*lines, *context]]
    recordings = assign_recordings(document, [*lines, *context], set(voices[: len(lines)]), options)
    located = [(voice, *line) for voice, line in zip(voices, [*lines, *context], strict=True) if voice in recordings]
    utterances = [_create_utterance(document, tier, span, recordings[voice]) for voice, tier, span in located]
    return measure_overlap(utterances, [voice for voice, _, _ in located])[: len(lines)]


def _create_utterance(document: AnnotationFile, tier: Tier, span: Span, recording: Recording) -> Utterance:
    location = SourceLocation(document.path, tier=tier.name, seconds=max(0.0, span.start))
    start, end = round(recording.start + span.start, 6), round(recording.start + span.end, 6)
    if end < 0 and span.text:
        raise ReadError(location, f"the annotation ends at {end:g} s, before the recording starts; shift its times")
    # A TextGrid's time domain may start before its sound.
    audio = replace(recording, start=max(0.0, start), end=max(0.0, end))
    return Utterance(audio, " ".join(span.text.split()), location, span.speaker or tier.speaker, is_draft=span.is_draft)
