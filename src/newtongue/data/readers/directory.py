"""Directories: recordings with sidecar transcripts or annotation files, or a corpus with manifests."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from pathlib import Path

from newtongue.audio import SUFFIXES, Recording
from newtongue.data.drafts import has_same_characters
from newtongue.data.duplicates import remove_duplicate_lines
from newtongue.data.manifest import ReadError, SourceLocation, Utterance
from newtongue.data.output_index import get_output_channel, is_draft_file
from newtongue.data.readers.dispatch import (
    ANNOTATION_SUFFIXES,
    SUBTITLE_SUFFIXES,
    TABLE_SUFFIXES,
    get_suffix,
    read_file,
)
from newtongue.data.readers.options import ReadOptions
from newtongue.data.readers.splits import HELD_OUT_SPLITS, SPLIT_ALIASES, infer_split, is_training_subset
from newtongue.data.readers.textfile import read_text

logger = logging.getLogger(__name__)

SIDECAR_SUFFIXES = (".txt", ".lab")
# The manifest file names of toolkits and published corpora.
MANIFEST_NAME_PATTERN = re.compile(
    rf"wav\.scp|.*\.trans\.txt|.*\.parquet|({'|'.join(SPLIT_ALIASES)}|validated|metadata)\.(tsv|csv|jsonl?|xlsx?|ods)"
    r"|.*(manifest|cuts|supervisions).*\.jsonl?(\.gz)?|ss-corpus-[\w-]+\.tsv"
)


def read_directory(directory: Path, options: ReadOptions) -> list[Utterance]:
    """Read the sidecar transcripts and annotation files of the tree, or its manifests if no person wrote a sidecar."""
    files = sorted(_walk_visible_files(directory))
    audio_paths = [path for path in files if path.suffix.lower() in SUFFIXES]
    if audio_paths and not options.transcribed:
        if options.split and (held_out := _find_held_out_paths(directory, files, options)):
            audio_paths = [path for path in audio_paths if path.resolve() not in held_out]
        return _assign_splits(directory, [Utterance(Recording(path), "", SourceLocation(path)) for path in audio_paths])
    text_paths = {_strip_suffix(path): path for path in files if path.suffix.lower() in SIDECAR_SUFFIXES}
    pairs = [(path, text_paths[stem]) for path in audio_paths if (stem := _strip_suffix(path)) in text_paths]
    sidecars = options.collect_utterances(pairs, lambda pair: [_read_sidecar(*pair)])
    manual_stems = {_strip_suffix(sidecar.audio.path) for sidecar in sidecars if not sidecar.is_draft}
    if manifests := _find_manifests(files):
        if not manual_stems:
            return _read_manifests(directory, manifests, options)
        logger.warning(
            "%s: using the .txt files; to use a list such as %s, pass its path", directory, manifests[0].name
        )
    annotation_paths = _find_annotation_files(files, {stem: text_paths[stem] for stem in manual_stems})
    if pairs or annotation_paths:
        utterances = _merge_sidecars(directory, sidecars, _read_annotation_files(annotation_paths, options))
        if manual_stems:
            # A recording without a transcript is reported, not ignored.
            used_paths = {path.resolve() for path in {utterance.audio.path for utterance in utterances}}
            unused = (path for path in audio_paths if _strip_suffix(path) not in text_paths)
            utterances += (
                Utterance(Recording(path), "", SourceLocation(path))
                for path in unused
                if path.resolve() not in used_paths
            )
        return _assign_splits(directory, sorted(utterances, key=lambda utterance: utterance.location.path))
    if audio_paths:
        tables = [str(path) for path in files if get_suffix(path) in TABLE_SUFFIXES and get_suffix(path) != ".txt"]
        if len(tables) == 1:
            logger.info("%s: reading its only table, %s", directory, Path(tables[0]).name)
            return read_file(Path(tables[0]), options)
        hint = f"; to use a table, pass its path: {', '.join(tables[:5])}" if tables else ""
        raise ReadError(directory, f"no recording has a .txt, annotation or subtitle file with the same stem{hint}")
    return []


def _walk_visible_files(directory: Path) -> Iterator[Path]:
    # Hidden files include the AppleDouble `._name.wav` files that macOS writes to memory cards.
    for root, subdirectories, names in os.walk(directory):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        yield from (path for name in names if not name.startswith(".") and (path := Path(root, name)).is_file())


def _read_sidecar(audio_path: Path, text_path: Path) -> Utterance:
    text, recording = read_text(text_path), Recording(audio_path, channel=get_output_channel(text_path))
    return Utterance(recording, text, SourceLocation(audio_path), is_draft=is_draft_file(text_path, text))


def _merge_sidecars(directory: Path, sidecars: list[Utterance], lines: list[Utterance]) -> list[Utterance]:
    """Return for each recording either its annotated `lines` or its sidecar.

    A sidecar may be a draft that has no record, so it is used only if the lines are drafts or aligned words.
    """
    if not sidecars or not lines:
        return sidecars + lines
    lines_by_stem: dict[str, list[Utterance]] = defaultdict(list)
    get_stem = cache(lambda path: _strip_suffix(path.parent.resolve() / path.name))
    for line in lines:
        lines_by_stem[get_stem(line.audio.path)].append(line)
    selected, unused_count = [], 0
    for sidecar in sidecars:
        group = lines_by_stem[get_stem(sidecar.audio.path)]
        is_aligned = all(
            get_suffix(line.location.path) == ".textgrid" and (line.location.tier or "").endswith("words")
            for line in group
        )
        is_drafted = all(line.is_draft for line in group)
        is_draft = sidecar.is_draft or (is_drafted and has_same_characters(sidecar.text, (line.text for line in group)))
        if not group or (not is_draft and (is_aligned or is_drafted)):
            selected.append(sidecar)
            group.clear()
        else:
            unused_count += not is_draft
    if unused_count:
        logger.warning(
            "%s: %d .txt files are not used, as their recordings have annotation files", directory, unused_count
        )
    return selected + [line for group in lines_by_stem.values() for line in group]


def _assign_splits(directory: Path, utterances: list[Utterance]) -> list[Utterance]:
    """Return `utterances`, each with the split that the subdirectory names of its file indicate."""
    paths = {utterance.location.path for utterance in utterances}
    splits = {path: infer_split(*path.relative_to(directory).parts[:-1]) for path in paths}
    # Without a training directory, a name such as `stimulus test` does not denote a split.
    if "train" not in splits.values():
        return utterances
    return [replace(utterance, split=splits[utterance.location.path]) for utterance in utterances]


def _find_manifests(files: list[Path]) -> list[Path]:
    """Return the manifests, without redundant ones: supervisions next to cuts, and `validated` next to `train`."""
    manifests = {path for path in files if MANIFEST_NAME_PATTERN.fullmatch(path.name.lower())}
    cut_directories = {path.parent for path in manifests if "cuts" in path.name}
    return sorted(
        path
        for path in manifests
        if not ("supervisions" in path.name and path.parent in cut_directories)
        and not (path.name == "validated.tsv" and path.with_name("train.tsv") in manifests)
    )


def _find_held_out_paths(directory: Path, files: list[Path], options: ReadOptions) -> set[Path]:
    """Return the resolved audio paths in the development and test manifests."""
    return {
        utterance.audio.path.resolve()
        for path in _find_manifests(files)
        if (split := infer_split(*path.relative_to(directory).parts)) in HELD_OUT_SPLITS or "ss-corpus-" in path.name
        for utterance in read_file(path, replace(options, split=""))
        if (split or utterance.split) in HELD_OUT_SPLITS
    }


def _read_manifests(directory: Path, manifests: list[Path], options: ReadOptions) -> list[Utterance]:
    """Return the utterances of `manifests`, deduplicated by audio and split."""
    splits = {path: infer_split(*path.relative_to(directory).parts) for path in manifests}
    # The audio of other splits may be absent, so they are read only if a manifest with no split could overlap them.
    if options.split in splits.values() and all(splits.values()):
        if other_splits := sorted(set(splits.values()) - {options.split}):
            logger.info("%s: using the %s split, and not %s", directory, options.split, " or ".join(other_splits))
        # Kaldi recipes copy `train_dev` out of `train`, so it is read too, for `select_split` to hold it out.
        manifests = [
            path
            for path in manifests
            if splits[path] == options.split or is_training_subset(*path.relative_to(directory).parts)
        ]
    read = partial(read_file, options=replace(options, split=""))
    unique: dict[tuple[Recording, str], Utterance] = {}
    for path in manifests:
        for utterance in options.collect_utterances([path], read):
            split = splits[path] or utterance.split
            unique.setdefault((utterance.audio, split), replace(utterance, split=split))
    return list(unique.values())


def _find_annotation_files(files: list[Path], sidecar_paths: dict[str, Path]) -> list[Path]:
    """Return the annotation files, except those that rank below the manual sidecar of their stem."""
    paths = [path for path in files if get_suffix(path) in ANNOTATION_SUFFIXES]
    superseded = {
        path
        for path in paths
        if (sidecar_path := sidecar_paths.get(_get_recording_key(path)))
        # Beside a .lab file, a TextGrid is a forced aligner's output.
        if get_suffix(path) in SUBTITLE_SUFFIXES
        or (get_suffix(path), get_suffix(sidecar_path)) == (".textgrid", ".lab")
    }
    if superseded:
        message = "using the .txt or .lab files; to use the %d annotation files such as %s, pass their paths"
        logger.warning(message, len(superseded), min(superseded))
    return [path for path in paths if path not in superseded]


def _read_annotation_files(paths: list[Path], options: ReadOptions) -> list[Utterance]:
    """Read each recording's files by the priority of `ANNOTATION_SUFFIXES`, until one is entirely a person's."""
    paths = sorted(paths, key=lambda path: (_get_recording_key(path), ANNOTATION_SUFFIXES.index(get_suffix(path))))
    utterances = []
    for _, group in groupby(paths, _get_recording_key):
        for _, (first, *others) in groupby(group, get_suffix):
            if others:
                names = ", ".join(path.name for path in others)
                raise ReadError(first, f"{names} annotates the same recording; pass one language's files")
            lines = options.collect_utterances([first], partial(read_file, options=options))
            utterances += lines
            if lines and not any(line.is_draft for line in lines):
                break
    return remove_duplicate_lines(utterances)


def _get_recording_key(path: Path) -> str:
    """Return `path` without its suffix, and for subtitles without a language code."""
    stem = _strip_suffix(path)
    return re.sub(r"\.[a-z]{2,3}(-\w+)?$", "", stem) if get_suffix(path) in SUBTITLE_SUFFIXES else stem


def _strip_suffix(path: Path) -> str:
    return unicodedata.normalize("NFC", str(path.with_suffix("")))
