"""Lhotse manifests: cuts, or supervisions with a matching recordings manifest."""

from pathlib import Path
from typing import Any

from newtongue.audio import Recording
from newtongue.data.manifest import ReadError, SourceLocation, Utterance
from newtongue.data.readers.kaldi import resolve_audio_source
from newtongue.data.readers.options import ReadOptions
from newtongue.data.readers.paths import AudioPathResolver
from newtongue.data.readers.textfile import JsonRecord, parse_json_records, read_text


def is_lhotse(records: list[JsonRecord]) -> bool:
    """Return whether the first record is a Lhotse cut, supervision or recording."""
    fields = records[0].fields if records else {}
    return "id" in fields and not {"supervisions", "recording_id", "sources"}.isdisjoint(fields)


def read_lhotse(path: Path, records: list[JsonRecord], options: ReadOptions) -> list[Utterance]:
    """Return one utterance per supervision. `records` is the parsed contents of `path`."""
    resolver, first_fields = AudioPathResolver.for_recipe(path), records[0].fields
    if "sources" in first_fields:
        return read_lhotse(*_read_companion_manifest(path, "recordings", "supervisions"), options)
    recordings = {}
    if "supervisions" not in first_fields:
        _, recording_records = _read_companion_manifest(path, "supervisions", "recordings")
        recordings = {record.fields.get("id"): record.fields for record in recording_records}

    def parse_record(record: JsonRecord) -> list[Utterance]:
        location, fields = record
        try:
            if "recording_id" in fields:
                return [_parse_supervision(fields, recordings[fields["recording_id"]], 0, location, resolver)]
            return [
                _parse_supervision(supervision, fields["recording"], fields["start"], location, resolver)
                for supervision in fields["supervisions"]
            ]
        except (KeyError, TypeError, ValueError, StopIteration) as error:
            raise ReadError(location, f"not a plain cut or supervision of one recording ({error!r})") from error

    return options.collect_utterances(records, parse_record)


def _read_companion_manifest(path: Path, kind: str, companion_kind: str) -> tuple[Path, list[JsonRecord]]:
    """Return the path and records of the file whose name has `companion_kind` instead of `kind`."""
    companion_path = path.with_name(path.name.replace(kind, companion_kind, 1))
    if companion_path == path or not companion_path.is_file():
        raise ReadError(path, f"Lhotse {kind} require a {companion_kind} file with a matching name and directory")
    return companion_path, parse_json_records(companion_path, read_text(companion_path))


def _parse_supervision(
    supervision: dict[str, Any],
    recording: dict[str, Any],
    offset: float,
    location: SourceLocation,
    resolver: AudioPathResolver,
) -> Utterance:
    """Return the utterance of a supervision whose start is relative to `offset` seconds into `recording`."""
    channel_field = supervision.get("channel", 0)
    channels = channel_field if isinstance(channel_field, list) else [channel_field]
    source = next(source for source in recording["sources"] if channels[0] in source["channels"])
    transforms = {transform["name"] for transform in recording.get("transforms") or ()} - {"Resample", "Volume"}
    if source["type"] not in ("file", "command") or transforms:
        raise ReadError(location, f"the audio is not a plain file ({', '.join(transforms) or source['type']})")
    scp_value = source["source"] + ("|" if source["type"] == "command" else "")
    path, channel = resolve_audio_source(scp_value, location, resolver)
    if len(source["channels"]) > len(channels) == 1:
        channel = source["channels"].index(channels[0]) + 1
    start = offset + supervision["start"]
    audio = Recording(path, max(0, start), start + supervision["duration"], channel)
    text, speaker, language = (str(supervision.get(key) or "") for key in ("text", "speaker", "language"))
    return Utterance(audio, text, location, speaker, language)
