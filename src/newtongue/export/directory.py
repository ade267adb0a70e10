"""`newtongue export`: the output directory, in each of `EXPORT_FORMATS`."""

import logging
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from newtongue.backbones.hub import HUB_NAME_PATTERN
from newtongue.backends import PORTABLE_BACKEND
from newtongue.errors import DataError, ModelError, create_missing_extra_error
from newtongue.export.arpa import write_arpa_files
from newtongue.export.backbones import copy_backbone
from newtongue.export.model_card import render_model_card
from newtongue.inference.snapshot import ModelSnapshot
from newtongue.storage import HistoryEntry, ModelStore

logger = logging.getLogger(__name__)


def export_model(snapshot: ModelSnapshot, output_directory: Path, format: str, include_ngrams: bool) -> None:
    """Create `output_directory`, which must be new or empty. A failure leaves no partial output."""
    if not snapshot.languages and format != "folder":
        raise ModelError(f"the model knows no language, and --format {format} needs one; run `newtongue add` first")
    if include_ngrams and format == "onnx":
        raise DataError("an ONNX graph has no n-gram; omit --ngram, and also export with --format arpa")
    with _create_directory_atomically(output_directory) as directory:
        if format == "arpa":
            write_arpa_files(snapshot, directory)
            return
        if format == "onnx":
            _write_onnx_files(snapshot, directory)
        else:
            _write_model_files(snapshot, ModelStore(directory), include_ngrams)
        model_card = render_model_card(snapshot.state, include_ngrams, is_onnx=format == "onnx")
        (directory / "README.md").write_text(model_card, encoding="utf-8")


def _write_model_files(snapshot: ModelSnapshot, target: ModelStore, include_ngrams: bool) -> None:
    state, backbones = snapshot.state, []
    for backbone in state.backbones:
        if HUB_NAME_PATTERN.fullmatch(backbone.name):
            backbones.append(backbone)
        else:
            logger.info("the backbone %s is a local directory, so the export includes a copy", backbone.name)
            copy_backbone(backbone, directory := target.get_backbone_directory(backbone.number))
            backbones.append(replace(backbone, name=str(directory)))
    state = replace(state, backbones=tuple(backbones), history=_filter_history(state.history, state.languages))
    snapshot.store.publish(state, target, include_ngrams)


def _filter_history(history: Sequence[HistoryEntry], labels: Collection[str]) -> tuple[HistoryEntry, ...]:
    """Return `history` without any trace of a language that is not in `labels`."""
    removed = {label for entry in history for label in (*entry.labels, *entry.scores)} - set(labels)
    return tuple(
        replace(
            entry,
            labels=[label for label in entry.labels if label not in removed],
            scores={label: cer for label, cer in entry.scores.items() if label not in removed},
            curves={label: curves for label, curves in entry.curves.items() if label not in removed},
        )
        for entry in history
        if not entry.labels or not removed.issuperset(entry.labels)
    )


def _write_onnx_files(snapshot: ModelSnapshot, directory: Path) -> None:
    try:
        from newtongue.export.onnx_graph import export_graph
    except ModuleNotFoundError as error:
        raise create_missing_extra_error("--format onnx", error, "onnx") from error
    portable = ModelSnapshot(snapshot.store, PORTABLE_BACKEND)
    export_graph({label: portable.get_ctc_model(label) for label in portable.languages}, directory / "model.onnx")
    shutil.copyfile(Path(__file__).with_name("onnx_example.py"), directory / "transcribe.py")


@contextmanager
def _create_directory_atomically(target: Path) -> Iterator[Path]:
    """Yield a staging directory, which is renamed to `target` if the block succeeds."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise DataError(f"{target}: exists already; choose a new or empty directory")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as temporary_directory:
        # A subdirectory, because the temporary directory has mode 0700.
        staging_directory = Path(temporary_directory, "export")
        staging_directory.mkdir()
        yield staging_directory
        if target.exists():
            target.rmdir()
        shutil.move(staging_directory, target)
