"""Text for the n-gram, without machine drafts."""

import logging
from pathlib import Path

from newtongue.data.manifest import ReadError
from newtongue.data.output_index import is_draft_file
from newtongue.data.readers.dispatch import ANNOTATION_SUFFIXES, JSON_SUFFIXES, get_suffix, read_annotations
from newtongue.data.readers.json_drafts import is_draft_record
from newtongue.data.readers.options import ReadOptions
from newtongue.data.readers.textfile import parse_json_records
from newtongue.data.readers.tier_selection import list_lines, select_transcript_tiers
from newtongue.data.sources import DRAFT_REMEDY

logger = logging.getLogger(__name__)


def extract_manual_text(path: Path, text: str, options: ReadOptions) -> str:
    """Return what a person wrote or checked in `text`, the contents of `path`.

    An annotation file gives the lines of its transcript tiers, and JSON Lines give their `text` fields.
    """
    if get_suffix(path) in ANNOTATION_SUFFIXES:
        tiers = select_transcript_tiers(read_annotations(path), options.tier_patterns)
        lines = [(span.text, span.is_draft) for _, span in list_lines(tiers)]
    elif get_suffix(path) in JSON_SUFFIXES:
        records = [record.fields for record in parse_json_records(path, text)]
        if not all(isinstance(fields.get("text"), str) for fields in records):
            raise ReadError(path, 'every record needs a "text" string; or save the sentences as plain text')
        lines = [(fields["text"], is_draft_record(fields)) for fields in records]
    elif is_draft_file(path, text):
        lines = [(line, True) for line in text.splitlines()]
    else:
        return text
    kept = [line for line, is_draft in lines if options.checked or not is_draft]
    if len(kept) < len(lines):
        message = "%s: left out %d of %d lines, which are unchanged machine drafts; %s"
        logger.warning(message, path, len(lines) - len(kept), len(lines), DRAFT_REMEDY)
    return "\n".join(kept)
