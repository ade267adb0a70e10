"""`erase`: deleting recordings and speakers from everything that a model directory stores besides its weights."""

import os
import re
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from newtongue.data import PathSource
from newtongue.data.speakers import get_speaker_key
from newtongue.errors import DataError
from newtongue.models.config import LanguageConfig
from newtongue.results import Erasure
from newtongue.storage import UNTRANSCRIBED_KEY, ModelState, ModelStore, Weights
from newtongue.storage.documents import DocumentErasure, erase_documents
from newtongue.storage.erasure import ErasureFinder, ErasureSelection
from newtongue.storage.identity import fill_fingerprints
from newtongue.storage.inheritance import read_inheritance, write_inheritance
from newtongue.storage.replay import (
    ARCHIVED_MANIFEST,
    TRAIN_MANIFEST,
    VALIDATION_MANIFEST,
    ClipRecord,
    ReplayClip,
    ReplaySet,
    read_replay_set,
    write_replay_clips,
    write_replay_texts,
)
from newtongue.storage.search_index import delete_indexes, get_cache_directory, list_indexed_paths
from newtongue.training.data.corrections import remove_sentences
from newtongue.training.data.dataset import LanguageDataset
from newtongue.training.postprocess.language_model import build_language_models

# The files of a `FeatureCache`, finished or not. Its directory may hold others of the user's.
CACHE_FILE_PATTERN = re.compile(r"[0-9a-f]{24}\.(frames|[0-9a-f]{32})")


def erase_data(
    store: ModelStore, recordings: Sequence[PathSource], speakers: Sequence[str], dry_run: bool = False
) -> Erasure:
    """Erase the matching clips and documents, the undo state, interrupted runs, caches and search indexes.

    If names are given and none matches, the undo state stays. After a kill, the same call completes the erasure.
    """
    if not all(str(name).strip() for name in (*recordings, *speakers)):
        raise DataError("--recording and --speaker need names that are not empty")
    with store.lock_for_writing(clears_leftovers=not dry_run):
        state, *previous = store.read_states()
        # The replay sets of the current state come first.
        keys = {store.get_replay_directory(each, key): key for each in (state, *previous) for key in each.samples}
        replay_sets = [_load_records(directory) for directory in keys]
        records = [record for replay_set in replay_sets for record in replay_set.records]
        # An index names no speakers, and may hold a recording in another encoding, so all of it goes.
        index_directories = [store.search_directory, get_cache_directory(store.directory)]
        indexed_paths = list_indexed_paths(index_directories)
        selection = ErasureFinder(records, store.documents_directory, indexed_paths).select(recordings, speakers)
        erased = {records[index] for index in selection.record_indices}
        current = dict(zip(state.samples, replay_sets, strict=False))
        counts = {key: sum(record in erased for record in replay_set.records) for key, replay_set in current.items()}
        affected = {key: current[key] for key, clip_count in counts.items() if clip_count}
        is_found = len(selection.not_found) < len(recordings) + len(speakers) or not selection.not_found
        speaker_keys = set(map(get_speaker_key, speakers))

        def erase_pages(paths: Collection[Path], dry_run: bool = False) -> DocumentErasure:
            return erase_documents(
                store.documents_directory,
                lambda path, _: path in paths,
                lambda name: get_speaker_key(name) in speaker_keys,
                dry_run,
            )

        documents = erase_pages(selection.recording_paths | selection.speaker_paths, dry_run=True)
        cache_paths = _list_cache_files(store)
        result = Erasure(
            clips={key: clip_count for key, clip_count in counts.items() if clip_count and key != UNTRANSCRIBED_KEY},
            untranscribed_clips=counts.get(UNTRANSCRIBED_KEY, 0),
            ngrams=tuple(label for label in affected if store.load_ngram(state, label)),
            page_recordings=documents.recording_count,
            page_lines=documents.line_count,
            undo_state=bool(previous) and is_found,
            interrupted_runs=len(store.list_workspaces()),
            cached_files=len(cache_paths),
            not_found=tuple(selection.not_found),
            unidentified_clips=_count_unidentified(state, current, selection, bool(recordings or speakers)),
            dry_run=dry_run,
            indexed_recordings=len(indexed_paths),
        )
        if dry_run:
            return result

        # Each step is found from data that a later step erases, so a repeated command finds whatever a kill left.
        for path in cache_paths:
            path.unlink(missing_ok=True)
        delete_indexes(index_directories)
        erase_pages(selection.speaker_paths)
        if affected or result.undo_state:
            _commit_erasure(store, state, affected, erased, result.ngrams)
        store.delete_unused_files()
        erase_pages(selection.recording_paths)
        return result


def erase_cached_index(model_name: str, store: ModelStore, has_names: bool, dry_run: bool) -> Erasure | None:
    """Erase the search index of a checkpoint, a hub model or a read-only model, which is in the cache directory.

    Return `None` if there is no such index, or if `erase_data` has to run.
    """
    directories = [get_cache_directory(model_name)]
    if store.is_initialized() and (has_names or os.access(store.directory, os.W_OK)):
        return None
    if not directories[0].is_dir():
        return None
    path_count = len(list_indexed_paths(directories))
    if not dry_run:
        delete_indexes(directories)
    return Erasure({}, 0, (), 0, 0, False, 0, 0, (), 0, dry_run, indexed_recordings=path_count)


def _load_records(directory: Path) -> ReplaySet:
    replay_set = read_replay_set(directory)
    train, validation = map(fill_fingerprints, (replay_set.train_records, replay_set.validation_records))
    return replace(replay_set, train_records=train, validation_records=validation)


def _list_cache_files(store: ModelStore) -> list[Path]:
    """A cache's keys are digests that do not show their recordings, so all its files go."""
    paths = (path for directory in store.list_cache_directories() for path in directory.glob("*"))
    return [path for path in paths if CACHE_FILE_PATTERN.fullmatch(path.name)]


def _count_unidentified(
    state: ModelState,
    replay_sets: Mapping[str, ReplaySet],
    selection: ErasureSelection,
    has_names: bool,
) -> int:
    """Count the current state's remaining clips that could match unnoticed, with those whose records were deleted."""
    current_count = sum(len(replay_set.records) for replay_set in replay_sets.values())
    unrecorded = [label for label in state.ngrams if has_names and not replay_sets[label].records]
    unrecorded_count = sum(state.languages[label].utterances for label in unrecorded)
    return unrecorded_count + sum(index < current_count for index in selection.unidentified_indices)


def _commit_erasure(
    store: ModelStore,
    state: ModelState,
    replay_sets: Mapping[str, ReplaySet],
    erased: Collection[ClipRecord],
    ngram_labels: Collection[str],
) -> None:
    """Replace `replay_sets` and the n-grams with copies that lack the `erased` clips, in one step and with no undo."""
    workspace, languages = store.create_workspace("erase"), dict(state.languages)
    directories = {key: Path(tempfile.mkdtemp(dir=workspace)) for key in replay_sets}
    ngrams: dict[str, Weights] = {}
    for key, replay_set in replay_sets.items():
        for manifest_name, records in (
            (TRAIN_MANIFEST, replay_set.train_records),
            (VALIDATION_MANIFEST, replay_set.validation_records),
            (ARCHIVED_MANIFEST, replay_set.archived_records),
        ):
            clips = (ReplayClip(record) for record in records if record not in erased)
            write_replay_clips(directories[key], manifest_name, clips)
        if not (config := languages.get(key)):
            continue
        sentences = {record.text for record in replay_set.records if record in erased}
        texts = remove_sentences(replay_set.read_texts(), sentences, config.orthography)
        write_replay_texts(directories[key], (text for _, text in texts))
        write_inheritance(directories[key], read_inheritance(replay_set.directory))
        if any(record in erased for record in replay_set.validation_records):
            languages[key] = replace(config, best_cer=LanguageConfig.best_cer)
        if key in ngram_labels:
            dataset = LanguageDataset.from_replay_set(key, read_replay_set(directories[key]), config.orthography)
            ngrams[key] = build_language_models(dataset, config, [dataset.archived_text, *texts]).full.to_tensors()
    store.commit(replace(state, languages=languages), {}, directories, ngrams, allows_undo=False)
