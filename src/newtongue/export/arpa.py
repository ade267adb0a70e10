"""`newtongue export --format arpa`: the language models, for other decoders."""

from pathlib import Path

from newtongue.errors import ModelError
from newtongue.inference.snapshot import ModelSnapshot
from newtongue.text.arpa import format_arpa


def write_arpa_files(snapshot: ModelSnapshot, directory: Path) -> None:
    """Write `LABEL.UNIT.arpa` for each language, and for each unit that `format_arpa` returns."""
    for label in snapshot.languages:
        if not (language_model := snapshot.get_language_model(label)):
            raise ModelError(f"{label} has no n-gram: it was trained by an earlier release, or private/ is missing")
        for unit, text in format_arpa(language_model, snapshot.create_symbol_table(label)).items():
            (directory / f"{label}.{unit}.arpa").write_text(text, encoding="utf-8")
