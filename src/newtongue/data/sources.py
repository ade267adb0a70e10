"""Reading of DATA arguments: paths in any supported format, with optional language labels."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from newtongue.audio import Recording
from newtongue.data.arrays import MemoryTable
from newtongue.data.duplicates import remove_duplicate_lines
from newtongue.data.manifest import SourceLocation, Utterance
from newtongue.data.overlap import measure_overlap
from newtongue.data.readers.directory import read_directory
from newtongue.data.readers.dispatch import read_file
from newtongue.data.readers.options import ReadOptions
from newtongue.data.readers.splits import select_split
from newtongue.data.selection_log import log_selections
from newtongue.data.speakers import get_speaker_key, list_named_recordings, unify_speakers
from newtongue.errors import DataError
from newtongue.filesystem import expand_path

logger = logging.getLogger(__name__)

DEFAULT_OPTIONS = ReadOptions()
DRAFT_REMEDY = "correct them, mark them on the checked tier, or pass --checked if you have checked them all"
LABEL_PATTERN = re.compile(r"\w[\w-]{0,63}")

PathSource = str | PathLike[str]
# `{"hau": "train.tsv"}`, or one or more strings such as `"hau=train.tsv"` and `"has-a-language-column.tsv"`.
DataSources = PathSource | Iterable[PathSource] | Mapping[str, PathSource | Iterable[PathSource]]


def read_utterances(source: PathSource | Recording, options: ReadOptions = DEFAULT_OPTIONS) -> list[Utterance]:
    """Return the utterances of a file or directory. Without `options.transcribed`, an audio file is valid too.

    The result includes machine drafts and overlapped speech, which `read_languages` leaves out.
    """
    if isinstance(source, Recording):
        return [Utterance(replace(source, channel=options.channel), "", SourceLocation(source.path))]
    utterances = source.utterances if isinstance(source, MemoryTable) else _read_path(expand_path(source), options)
    if options.channel is None:
        return utterances
    return [replace(utterance, audio=replace(utterance.audio, channel=options.channel)) for utterance in utterances]


def _read_path(path: Path, options: ReadOptions) -> list[Utterance]:
    if not path.exists():
        raise DataError(f"{path}: no such file or directory")
    utterances = read_directory(path, options) if path.is_dir() else read_file(path, options)
    utterances = select_split(utterances, options.split, path)
    if not utterances and not options.errors:
        raise DataError(f"{path}: contains no recordings{' with transcripts' if options.transcribed else ''}")
    return utterances


def read_recordings(
    sources: PathSource | Iterable[PathSource], options: ReadOptions = DEFAULT_OPTIONS
) -> list[Recording]:
    """Return the recordings of audio files, directories and manifests. Transcripts are not required."""
    options = replace(options, transcribed=False)
    return list_named_recordings([item for source in as_sources(sources) for item in read_utterances(source, options)])


def read_languages(
    data: DataSources, options: ReadOptions = DEFAULT_OPTIONS, default: str = ""
) -> dict[str, list[Utterance]]:
    """Return utterances by language: the source's label, else the utterance's `language`, else `default`.

    The label of a multilingual source selects that language's utterances. Machine drafts are left out unless
    `options.checked` is set, and overlapped speech is left out of the training split.
    """
    corpora: dict[str, list[Utterance]] = {}
    for label, source in parse_labeled_sources(data):
        utterances = read_utterances(source, options)
        # The annotation readers measure overlap themselves, as they also see the tiers that are not selected.
        voices = [get_speaker_key(item.speaker) if item.location.tier is None else "" for item in utterances]
        utterances = measure_overlap(utterances, voices)
        source_languages = {utterance.language for utterance in utterances} - {""}
        if label and len(source_languages) > 1:
            if label not in source_languages:
                raise DataError(
                    f"{source}: contains the languages {', '.join(sorted(source_languages))}, not {label}; "
                    "use one of these labels, or omit the label to read every language"
                )
            utterances = [utterance for utterance in utterances if utterance.language == label]
        for utterance in utterances:
            if not (language := label or utterance.language or default):
                remedy = "{LANG: clips}" if isinstance(source, MemoryTable) else f"LANG={source}"
                raise DataError(f"{utterance.origin}: cannot determine which language this is; pass {remedy}")
            corpora.setdefault(validate_label(language), []).append(utterance)
    if not corpora and not options.errors:
        raise DataError("no data was given")
    for language, corpus in corpora.items():
        utterances = remove_duplicate_lines(unify_speakers(corpus))
        _warn_about_similar_speakers(language, utterances)
        utterances = utterances if options.checked else _remove_drafts(language, utterances, options)
        corpora[language] = remove_overlapped(language, utterances) if options.split == "train" else utterances
        log_selections(corpora[language])
    return corpora


def remove_overlapped(language: str, utterances: Sequence[Utterance]) -> list[Utterance]:
    """Return the utterances that have one voice, and log how many have more."""
    if overlapped := [utterance for utterance in utterances if utterance.is_overlapped]:
        seconds = sum(utterance.overlap_seconds for utterance in overlapped)
        summary = f"{len(overlapped)} lines that another speaker overlaps for {seconds:.1f} s in total"
        if len(overlapped) == len(utterances):
            raise DataError(f"{language}: there are only {summary}; if each speaker has a channel, pass --channel")
        logger.warning("%s: left out %s, such as %s", language, summary, overlapped[0].origin)
    return [utterance for utterance in utterances if not utterance.is_overlapped]


def validate_label(label: str) -> str:
    """Return `label`, or raise `DataError` if it is not a valid language label."""
    if not LABEL_PATTERN.fullmatch(label):
        raise DataError(f"invalid language label {label!r}; use up to 64 letters, digits, - and _")
    return label


def parse_labeled_sources(data: DataSources) -> list[tuple[str, PathSource]]:
    """Return `(label, path)` pairs. The label is empty if the source has none."""
    if isinstance(data, Mapping):
        return [(validate_label(label), source) for label, sources in data.items() for source in as_sources(sources)]
    pairs: list[tuple[str, PathSource]] = []
    for source in as_sources(data):
        label, _, path = str(source).partition("=")
        # The name of an existing file may contain "=".
        pairs.append((validate_label(label), path) if path and not Path(source).exists() else ("", source))
    return pairs


def as_sources(sources: PathSource | Iterable[PathSource]) -> Iterable[PathSource]:
    """Wrap a single path in a list, and return an iterable of paths unchanged."""
    return [sources] if isinstance(sources, str | PathLike) else sources


def _remove_drafts(language: str, utterances: list[Utterance], options: ReadOptions) -> list[Utterance]:
    if not (drafts := [utterance for utterance in utterances if utterance.is_draft]):
        return utterances
    manual = [utterance for utterance in utterances if not utterance.is_draft]
    if not any(utterance.text for utterance in manual):
        location = drafts[0].location.path
        raise DataError(
            f"{location}: all {len(drafts)} lines of {language} are unchanged machine drafts; {DRAFT_REMEDY}"
        )
    if options.drafts is None:
        message = "%s: left out %d of %d lines, which are unchanged machine drafts; %s"
        logger.warning(message, language, len(drafts), len(utterances), DRAFT_REMEDY)
    else:
        options.drafts.extend(drafts)
    return manual


def _warn_about_similar_speakers(language: str, utterances: Iterable[Utterance]) -> None:
    """Log the speaker names that differ only in trailing punctuation.

    A misspelled name can put one speaker in both training and validation.
    """
    groups: dict[str, list[str]] = {}
    for speaker in dict.fromkeys(utterance.speaker for utterance in utterances if utterance.speaker):
        groups.setdefault(get_speaker_key(speaker).rstrip(" .,;:"), []).append(speaker)
    if similar := [" and ".join(map(repr, names)) for names in groups.values() if len(names) > 1]:
        message = "%s: similar names are treated as different speakers (%s%s); use one spelling per speaker"
        logger.warning(message, language, "; ".join(similar[:3]), "; ..." if len(similar) > 3 else "")
