"""Cutting transcripts at changes of speaker, and naming the speakers."""

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, groupby, islice

from newtongue.audio import Recording
from newtongue.data.intervals import Interval
from newtongue.data.speakers import get_speaker_key
from newtongue.errors import AudioError, DataError
from newtongue.inference.batching import AudioSource, ErrorHandler
from newtongue.inference.diarization.channels import cluster_channels
from newtongue.inference.diarization.clustering import Labels
from newtongue.inference.diarization.voices import MAX_SPEAKERS, cluster_voices
from newtongue.inference.diarization.word_features import WordFeatures, concatenate_word_features, read_word_features
from newtongue.transcript import Segment, Transcript

logger = logging.getLogger(__name__)

Transcriber = Callable[[Sequence[AudioSource], ErrorHandler], Iterable[Transcript]]


def transcribe_with_speakers(
    transcribe: Transcriber, sources: Sequence[AudioSource], on_error: ErrorHandler, speakers: int | str | None
) -> Iterator[Transcript]:
    """Return `transcribe(sources, on_error)`, with the segments cut and labelled by speaker unless `speakers` is None.

    `speakers` is the number of speakers in each recording, or "auto". The intervals of one file share their labels.
    """
    if speakers is None:
        return iter(transcribe(sources, on_error))
    if speakers != "auto" and not (isinstance(speakers, int) and 1 <= speakers <= MAX_SPEAKERS):
        raise DataError(f"--speakers must be auto or a number from 1 to {MAX_SPEAKERS}; got {speakers!r}")
    return _iter_labeled_transcripts(transcribe, sources, on_error, speakers if isinstance(speakers, int) else None)


def cluster_words(features: WordFeatures, speaker_count: int | None) -> Labels:
    """Return a label for each word: by channel if each speaker has a microphone, and otherwise by voice."""
    clusters = cluster_channels(features)
    if clusters is None or speaker_count not in (None, clusters.labels.max() + 1):
        return cluster_voices(features, speaker_count)
    if speaker_count is None and not clusters.is_certain:
        # Each side of a stereo pair may have several speakers.
        voice_labels = cluster_voices(features, None)
        return voice_labels if voice_labels.max() > clusters.labels.max() else clusters.labels
    return clusters.labels


def _iter_labeled_transcripts(
    transcribe: Transcriber, sources: Sequence[AudioSource], on_error: ErrorHandler, speaker_count: int | None
) -> Iterator[Transcript]:
    """Yield in input order. A transcript is held until the last interval of its file has been transcribed."""
    keys = [_get_file_key(source, index) for index, source in enumerate(sources)]
    last_indices = {key: index for index, key in enumerate(keys)}
    pending_by_key: dict[Hashable, dict[int, Transcript]] = defaultdict(dict)
    pending_indices: deque[int] = deque()
    labeled: dict[int, Transcript] = {}
    for index, transcript in enumerate(_iter_results(transcribe, sources, on_error)):
        if transcript is not None:
            pending_by_key[keys[index]][index] = transcript
            pending_indices.append(index)
        if index == last_indices[keys[index]]:
            group = pending_by_key.pop(keys[index], {})
            indices = sorted(group, key=lambda index: sources[index].start)
            try:
                transcripts = _label_file([(sources[index], group[index]) for index in indices], speaker_count)
                labeled.update(zip(indices, transcripts, strict=True))
            except AudioError as error:
                # The file was changed or removed after it was transcribed.
                if on_error is None:
                    raise
                on_error(error)
                pending_indices = deque(index for index in pending_indices if index not in group)
        while pending_indices and pending_indices[0] in labeled:
            yield labeled.pop(pending_indices.popleft())


def _iter_results(
    transcribe: Transcriber, sources: Sequence[AudioSource], on_error: ErrorHandler
) -> Iterator[Transcript | None]:
    """Yield one result per source, with None for a source that cannot be decoded."""
    failures: list[None] = []

    def record_failure(error: AudioError) -> None:
        if on_error is None:
            raise error
        on_error(error)
        failures.append(None)

    for transcript in transcribe(sources, record_failure):
        yield from failures
        failures.clear()
        yield transcript
    yield from failures


def _get_file_key(source: AudioSource, index: int) -> Hashable:
    """Return a key that is equal only for the intervals of one channel of one file."""
    if isinstance(source, Recording) and (source.start or source.end is not None):
        return replace(source, start=0.0, end=None)
    return index


def _label_file(intervals: Sequence[tuple[AudioSource, Transcript]], speaker_count: int | None) -> list[Transcript]:
    """Return the labelled transcripts of the intervals of one file. An interval with a speaker's name keeps it."""
    words = [(source, _list_words(transcript.segments)) for source, transcript in intervals if transcript.segments]
    given_names = [source.speaker if isinstance(source, Recording) else "" for source, items in words for _ in items]
    names = iter(given_names)
    if not all(given_names):
        features = concatenate_word_features([read_word_features(source, items) for source, items in words])
        labels = cluster_words(features, speaker_count).tolist()
        if speaker_count and (found_count := len(set(labels))) < speaker_count:
            logger.warning("%s: found only %d of %d speakers", intervals[0][0], found_count, speaker_count)
        names = iter(_name_speakers(labels, given_names))
    return [
        replace(transcript, segments=tuple(part for item in transcript.segments for part in _cut_segment(item, names)))
        for _, transcript in intervals
    ]


def _list_words(segments: Iterable[Segment]) -> list[Interval]:
    """A segment without words counts as one word."""
    return [word for segment in segments for word in segment.words or (segment,)]


def _name_speakers(labels: Sequence[int], given_names: Sequence[str]) -> list[str]:
    """Return each word's given name, or else the name of its cluster.

    A cluster that has most words of a named speaker has that name. The others are numbered by their first words.
    """
    word_counts = Counter(given_names)
    pair_counts = Counter(zip(labels, given_names, strict=True))
    names = {
        label: name
        for (label, name), pair_count in reversed(pair_counts.most_common())
        if name and 2 * pair_count > word_counts[name]
    }
    used_keys = set(map(get_speaker_key, word_counts))
    new_names = (name for number in count(1) if get_speaker_key(name := f"Speaker {number}") not in used_keys)
    for label, given_name in pair_counts:
        if not given_name and label not in names:
            names[label] = next(new_names)
    return [given_name or names[label] for label, given_name in zip(labels, given_names, strict=True)]


def _cut_segment(segment: Segment, names: Iterator[str]) -> list[Segment]:
    """Return a part of `segment` for each turn, consuming the speaker of each of its words from `names`."""
    turns = [(name, len(list(group))) for name, group in groupby(islice(names, len(segment.words) or 1))]
    if len(turns) == 1:
        return [replace(segment, speaker=turns[0][0])]
    parts, remaining_words, text = [], iter(segment.words), segment.text
    for name, word_count in turns:
        words = tuple(islice(remaining_words, word_count))
        # The text is sliced instead of joined from the words, as some scripts have spaces only between phrases.
        length = 0
        for word in words:
            length = max(text.find(word.word, length), length) + len(word.word)
        start, end = words[0].start, words[-1].end
        parts.append(replace(segment, start=start, end=end, text=text[:length].strip(), words=words, speaker=name))
        text = text[length:]
    return parts
