"""Selection of the reader for a file, by its name and contents."""

from dataclasses import replace
from pathlib import Path

from newtongue.audio import Recording
from newtongue.data.manifest import ReadError, SourceLocation, Utterance
from newtongue.data.readers.annotations import AnnotationFile
from newtongue.data.readers.chat import read_chat
from newtongue.data.readers.draft_tiers import mark_drafts
from newtongue.data.readers.elan import read_elan
from newtongue.data.readers.fleurs import is_fleurs, read_fleurs
from newtongue.data.readers.flex import read_flextext
from newtongue.data.readers.json_drafts import is_draft_record
from newtongue.data.readers.kaldi import read_kaldi
from newtongue.data.readers.lhotse import is_lhotse, read_lhotse
from newtongue.data.readers.librispeech import read_librispeech
from newtongue.data.readers.options import ReadOptions
from newtongue.data.readers.segment_labels import remove_segment_labels
from newtongue.data.readers.splits import HELD_OUT_SPLITS
from newtongue.data.readers.subtitles import read_subtitles
from newtongue.data.readers.table import read_delimited_table, read_json_table
from newtongue.data.readers.textfile import parse_json_records, read_text
from newtongue.data.readers.textgrid import read_textgrid
from newtongue.data.readers.tier_utterances import create_utterances

SUBTITLE_SUFFIXES = (".srt", ".vtt")
# In order of priority for one recording: manual annotations before subtitles.
ANNOTATION_SUFFIXES = (".eaf", ".textgrid", ".cha", ".flextext", *SUBTITLE_SUFFIXES)
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLE_SUFFIXES = (".tsv", ".csv", ".tab", ".txt", *JSON_SUFFIXES, *SPREADSHEET_SUFFIXES)


def get_suffix(path: Path) -> str:
    """Return the lowercase suffix of `path`, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_annotations(path: Path) -> AnnotationFile:
    """Read a file with one of `ANNOTATION_SUFFIXES`, and mark its machine drafts."""
    match get_suffix(path):
        case ".eaf":
            return mark_drafts(remove_segment_labels(read_elan(path)))
        case ".textgrid":
            return mark_drafts(remove_segment_labels(read_textgrid(path)))
        case ".cha":
            return read_chat(path)
        case ".flextext":
            return read_flextext(path)
    return mark_drafts(read_subtitles(path))


def read_file(path: Path, options: ReadOptions) -> list[Utterance]:
    """Return the utterances of a manifest or annotation file. Any other file is treated as audio."""
    suffix = get_suffix(path)
    if suffix in ANNOTATION_SUFFIXES:
        return create_utterances(read_annotations(path), options)
    if suffix == ".scp":
        return read_kaldi(path, options)
    if suffix == ".parquet":
        from newtongue.data.readers.parquet import read_parquet

        return read_parquet(path, options)
    if suffix in SPREADSHEET_SUFFIXES:
        from newtongue.data.readers.spreadsheet import read_spreadsheet

        return read_spreadsheet(path, options)
    if path.name.lower().endswith(".trans.txt"):
        return read_librispeech(path, options)
    if suffix in TABLE_SUFFIXES:
        return _read_text_manifest(path, options)
    if options.transcribed:
        raise ReadError(path, "expected a table, an ELAN, TextGrid, CHAT, FLEx or subtitle file, or a corpus directory")
    return [Utterance(Recording(path), "", SourceLocation(path))]


def _read_text_manifest(path: Path, options: ReadOptions) -> list[Utterance]:
    text = read_text(path)
    if get_suffix(path) in JSON_SUFFIXES or text.lstrip().startswith("{"):
        records = parse_json_records(path, text)
        if is_lhotse(records):
            return read_lhotse(path, records, options)
        drafts = {record.location for record in records if is_draft_record(record.fields)}
        utterances = read_json_table(path, records, options)
        return [replace(item, is_draft=True) if item.location in drafts else item for item in utterances]
    if is_fleurs(text):
        return read_fleurs(path, text, options)
    utterances = read_delimited_table(path, text, options)
    if path.name == "validated.tsv" and options.split == "train":
        # Common Voice's validated.tsv includes the clips of the development and test splits.
        held_out = {
            utterance.audio: split
            for split in HELD_OUT_SPLITS
            if (split_path := path.with_name(f"{split}.tsv")).is_file()
            for utterance in _read_text_manifest(split_path, options)
        }
        return [replace(utterance, split=held_out.get(utterance.audio, "train")) for utterance in utterances]
    return utterances
