"""Assignment of each speaker of an annotation file to a recording and a channel."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from newtongue.audio import Recording
from newtongue.audio.microphones import NOISE_FLOOR_POWER, find_own_microphones
from newtongue.data.intervals import IntervalIndex
from newtongue.data.manifest import ReadError
from newtongue.data.output_index import get_output_channel
from newtongue.data.readers.annotations import AnnotationFile, MediaLink, Span, Tier, fold_name, matches_glob
from newtongue.data.readers.media import find_linked_file, locate_media
from newtongue.data.readers.options import ReadOptions
from newtongue.errors import AudioError

# The level of a speaker is measured on at most this many spans, each of at most this duration.
MEASURED_SPAN_COUNT, MEASURED_SPAN_SECONDS = 12, 3.0
MIN_SPAN_SECONDS = 0.2


def assign_recordings(
    document: AnnotationFile, lines: Sequence[tuple[Tier, Span]], required: set[str], options: ReadOptions
) -> dict[str, Recording]:
    """Return the recording of each voice of `lines`. Its `start` is the time origin of the spans.

    A voice that is not in `required` only helps to tell the others apart, and may be missing from the result.
    """
    spans_by_voice: dict[str, list[Span]] = {}
    for tier, span in lines:
        spans_by_voice.setdefault(span.speaker or tier.voice, []).append(span)
    links = _pair_by_name(document, list(spans_by_voice)) | _pair_by_option(document, lines, options)
    recordings = {
        voice: locate_media(document, [link], spans_by_voice[voice], by_stem=False)
        for voice, link in links.items()
        if voice in spans_by_voice and (voice in required or find_linked_file(document.path, link))
    }
    if unpaired := [voice for voice in spans_by_voice if voice not in links]:
        recordings |= _pair_by_level(document, spans_by_voice, unpaired, required)
    if (channel := options.channel or get_output_channel(document.path)) is not None:
        return {voice: replace(recording, channel=channel) for voice, recording in recordings.items()}
    for recording in set(recordings.values()):
        sharing = {voice: spans_by_voice[voice] for voice, other in recordings.items() if other == recording}
        if len(sharing) > 1:
            recordings |= _find_active_sources(_list_channels(recording), sharing)
    return recordings


def _list_audio_links(document: AnnotationFile) -> list[MediaLink]:
    """Return one audio link per stem, as talk.wav and talk.mp3 are one recording. A video is not a speaker's own."""
    links = [link for link in document.links if link.paths and not link.is_video]
    return list({fold_name(link.paths[0].stem): link for link in reversed(links)}.values())[::-1]


def _pair_by_name(document: AnnotationFile, voices: Sequence[str]) -> dict[str, MediaLink]:
    """Return the link of each voice that exactly one of several linked file names contains as a whole word."""
    links = _list_audio_links(document)
    pairs: dict[str, MediaLink] = {}
    # A tier may be named `tx@A` and have the participant `Ana`, so both are tried.
    aliases = {tier.voice: tier.name.partition("@")[2] for tier in document.tiers if "@" in tier.name}
    for voice in voices if len(links) > 1 else ():
        for name in filter(None, (voice, aliases.get(voice))):
            pattern = re.compile(rf"(?<![^\W_]){re.escape(fold_name(name))}(?![^\W_])")
            if len(matches := [link for link in links if pattern.search(fold_name(link.paths[0].stem))]) == 1:
                pairs.setdefault(voice, matches[0])
    return pairs


def _pair_by_option(
    document: AnnotationFile, lines: Sequence[tuple[Tier, Span]], options: ReadOptions
) -> dict[str, MediaLink]:
    """Return the link of each voice whose tier matches a `--tier NAME=RECORDING`."""
    pairs: dict[str, MediaLink] = {}
    for tier_pattern, file_pattern in options.tier_recordings.items():
        matches = (link for link in document.links if any(matches_glob(path.name, file_pattern) for path in link.paths))
        link = next(matches, MediaLink([document.path.parent / file_pattern]))
        pairs |= {
            span.speaker or tier.voice: link
            for tier, span in lines
            if matches_glob(tier.name, tier_pattern) or matches_glob(tier.source, tier_pattern)
        }
    return pairs


def _pair_by_level(
    document: AnnotationFile, spans_by_voice: Mapping[str, Sequence[Span]], voices: Sequence[str], required: set[str]
) -> dict[str, Recording]:
    """Return the only recording, or for each of `voices` the linked recording in which it is active."""
    links = [link for link in _list_audio_links(document) if find_linked_file(document.path, link)]
    is_partly_paired = len(voices) < len(spans_by_voice) and len(_list_audio_links(document)) > 1
    if len(spans_by_voice) == 1 or (len(links) < 2 and not is_partly_paired):
        spans = [span for voice in voices for span in spans_by_voice[voice]]
        return dict.fromkeys(voices, locate_media(document, document.links, spans))
    sources = [locate_media(document, [link], by_stem=False) for link in links]
    active = _find_active_sources(sources, spans_by_voice)
    if unclear := [voice for voice in voices if voice in required and voice not in active]:
        names = [link.paths[0].name for link in _list_audio_links(document)]
        tier_name = next((tier.name for tier in document.tiers if tier.voice == unclear[0]), "*")
        raise ReadError(
            document.path,
            f"cannot determine which of {', '.join(names)} contains the speech of {', '.join(unclear)}; "
            f"pair each tier with its recording, as in --tier '{tier_name}={names[0]}'",
        )
    return {voice: active[voice] for voice in voices if voice in active}


def _list_channels(recording: Recording) -> list[Recording]:
    """Return `recording` once for each of its channels, or an empty list if it cannot be decoded."""
    channels = []
    for channel in count(1):
        try:
            if not len(replace(recording, start=0.0, end=0.1, channel=channel).load()):
                break
        except AudioError:
            break
        channels.append(replace(recording, channel=channel))
    return channels


def _find_active_sources(
    sources: Sequence[Recording], spans_by_voice: Mapping[str, Sequence[Span]]
) -> dict[str, Recording]:
    """Return the source of each voice that is clearly louder in one of `sources` than the other voices are."""
    if len(sources) < 2:
        return {}
    levels = np.array(
        [
            [_measure_level(source, solo_spans) for source in sources]
            for solo_spans in (_sample_solo_spans(voice, spans_by_voice) for voice in spans_by_voice)
        ]
    )
    indices = zip(spans_by_voice, find_own_microphones(levels), strict=True)
    active = {voice: sources[index] for voice, index in indices if index is not None}
    return active if len(set(active.values())) > 1 else {}


def _sample_solo_spans(voice: str, spans_by_voice: Mapping[str, Sequence[Span]]) -> list[Span]:
    """Return evenly spaced intervals in which only `voice` is annotated, or its own spans if there are none."""
    others = IntervalIndex(span for other, spans in spans_by_voice.items() if other != voice for span in spans)
    solo_spans = []
    for span in spans_by_voice[voice]:
        cursor = span.start
        for other in [*others.find_overlapping(span), Span(span.end, span.end, "")]:
            if other.start - cursor >= MIN_SPAN_SECONDS:
                solo_spans.append(Span(cursor, other.start, ""))
            cursor = max(cursor, other.end)
    spans = solo_spans or list(spans_by_voice[voice])
    return spans[:: -(-len(spans) // MEASURED_SPAN_COUNT)]


def _measure_level(source: Recording, spans: Sequence[Span]) -> float:
    """Return the mean power of `spans` in dB."""
    powers = []
    for span in spans:
        start, end = max(0.0, source.start + span.start), source.start + span.end
        try:
            samples = replace(source, start=start, end=max(start, min(end, start + MEASURED_SPAN_SECONDS))).load()
        except AudioError:
            # The clip is reported when it is decoded for training.
            continue
        powers.append(float(samples.var()) if len(samples) else 0.0)
    return float(10 * np.log10(NOISE_FLOOR_POWER + sum(powers) / max(len(powers), 1)))
