"""Removal of the lines that several annotation files share, such as a filled copy and its original."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from newtongue.data.intervals import IntervalIndex
from newtongue.data.manifest import Utterance
from newtongue.data.readers.dispatch import ANNOTATION_SUFFIXES, get_suffix
from newtongue.data.tier_names import COPY_QUALIFIER

logger = logging.getLogger(__name__)


class _Line(NamedTuple):
    start: float
    end: float
    utterance_index: int


def remove_duplicate_lines(utterances: Sequence[Utterance]) -> list[Utterance]:
    """Return `utterances` with one transcript for each interval that several files annotate for one speaker.

    A person's line precedes a draft. Then the order of `ANNOTATION_SUFFIXES` decides, and then the newer file.
    """
    resolve_path, get_rank = cache(Path.resolve), cache(_get_file_rank)
    lines_by_recording: dict[Path, dict[tuple[bool, Path], list[_Line]]] = defaultdict(lambda: defaultdict(list))
    for index, utterance in enumerate(utterances):
        if utterance.location.tier is not None and (audio := utterance.audio).end is not None:
            groups = lines_by_recording[resolve_path(audio.path)]
            groups[utterance.is_draft, utterance.location.path].append(_Line(audio.start, audio.end, index))
    removed: set[int] = set()
    conflicts: list[tuple[Utterance, Utterance]] = []
    for groups in lines_by_recording.values():
        kept: list[_Line] = []
        paths = {path for _, path in groups}
        for is_draft, path in sorted(groups, key=lambda key: (key[0], get_rank(key[1]))):
            # A copy supersedes all drafts of its original, also those that a person deleted from the copy.
            if is_draft and path.with_stem(path.stem + COPY_QUALIFIER) in paths:
                removed.update(line.utterance_index for line in groups[is_draft, path])
                continue
            kept_index = IntervalIndex(kept)
            for line in groups[is_draft, path]:
                utterance = utterances[line.utterance_index]
                others = [utterances[other.utterance_index] for other in kept_index.find_matching(line)]
                if not (others := [other for other in others if _is_same_speech(utterance, other)]):
                    kept.append(line)
                    continue
                removed.add(line.utterance_index)
                if not utterance.is_draft and utterance.text not in (other.text for other in others):
                    conflicts.append((others[0], utterance))
    if removed:
        logger.info("%d lines are in more than one annotation file, and are used once", len(removed))
    if conflicts:
        message = "%d lines differ between annotation files of one recording; for example, using %s, and not %s"
        logger.warning(message, len(conflicts), *(utterance.origin for utterance in conflicts[0]))
    return [utterance for index, utterance in enumerate(utterances) if index not in removed]


def _get_file_rank(path: Path) -> tuple[int, int]:
    return ANNOTATION_SUFFIXES.index(get_suffix(path)), -path.stat().st_mtime_ns


def _is_same_speech(first: Utterance, second: Utterance) -> bool:
    speakers = {first.speaker.casefold(), second.speaker.casefold()} - {""}
    channels = {first.audio.channel, second.audio.channel} - {None}
    return first.location.path != second.location.path and len(speakers) < 2 and len(channels) < 2
