import json
import math
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from factories import read_model_files

from newtongue import DataError, Model, ModelError
from newtongue.storage import FORMAT_VERSION, HistoryEntry, ModelStore

STORED_MANIFEST = Path(__file__).parent / "stored" / "format-3" / "model.json"


@pytest.fixture
def store(tmp_path):
    """A store with a format 3 manifest and no other files."""
    shutil.copy(STORED_MANIFEST, tmp_path)
    return ModelStore(tmp_path)


def test_adding_a_language_leaves_the_others_unchanged(model_dir, train_model, tone_corpora):
    path = tone_corpora / "one" / "test0.wav"
    before = Model.open(model_dir).transcribe(path)
    model, _ = train_model(model_dir, "two", method="adapter", steps=130)
    second = model.transcribe(path, "two")
    assert second.text != before.text
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda label: model.transcribe(path, label), ["one", "two"] * 6)) == [before, second] * 6
    with pytest.raises(DataError, match="does not know 'four'"):
        model.transcribe(path, "one,four")


def test_replacing_a_language_requires_the_option_and_can_be_undone(model_dir, train_model):
    before = Model.open(model_dir).info()
    with pytest.raises(ModelError, match="--replace"):
        train_model(model_dir, "one")
    model, _ = train_model(model_dir, "one", replace=True, layer=3)
    replaced = model.info()
    assert replaced != before
    model.undo()
    assert model.info() == before
    model.undo()
    assert model.info() == replaced


def test_removed_language_files_are_deleted_at_the_next_commit(model_dir, train_model):
    paths = [
        path for pattern in ("private/samples/*", "private/ngrams/*", "weights/*") for path in model_dir.glob(pattern)
    ]
    (model_dir / "weights" / "notes.txt").write_text("user file")
    model = Model.open(model_dir)
    model.remove("one")
    assert model.languages == []
    assert len(paths) == 4
    assert all(path.exists() for path in paths)
    train_model(model_dir, "two")
    assert not any(path.exists() for path in paths)
    assert (model_dir / "weights" / "notes.txt").exists()
    with pytest.raises(DataError, match="does not know 'one'"):
        model.remove("one")


def test_recordings_and_transcripts_are_only_in_private(model_dir, tone_corpora):
    sentences = [line.split("\t")[1] for line in (tone_corpora / "one" / "train.tsv").read_text().splitlines()[1:]]
    assert os.name == "nt" or (model_dir / "private").stat().st_mode & 0o077 == 0
    shutil.rmtree(model_dir / "private")
    assert {path.suffix for path in model_dir.rglob("*") if path.is_file()} <= {".json", ".safetensors", ""}
    assert not any(sentence in (model_dir / "model.json").read_text() for sentence in sentences)
    assert Model.open(model_dir).transcribe(tone_corpora / "one" / "test0.wav").text


def test_write_lock_excludes_writers_but_not_readers(model_dir):
    with ModelStore(model_dir).lock_for_writing():
        with pytest.raises(ModelError, match="another process"):
            Model.open(model_dir).remove("one")
        assert Model.open(model_dir).languages == ["one"]


def test_failure_before_manifest_rename_keeps_the_previous_model(model_dir, train_model, monkeypatch):
    before, original_replace = Model.open(model_dir).info(), Path.replace

    def fail_on_manifest(path, target):
        if Path(target).name == "model.json":
            raise OSError("the disk is full")
        return original_replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(Path, "replace", fail_on_manifest)
        train_model(model_dir, "two")
    assert Model.open(model_dir).info() == before
    assert train_model(model_dir, "two")[0].languages == ["one", "two"]
    assert len(list((model_dir / "private" / "samples").iterdir())) == 2


@pytest.mark.skipif(os.name == "nt", reason="needs signals")
@pytest.mark.parametrize(("signal_name", "exit_status"), [("SIGKILL", -9), ("SIGINT", 130)])
def test_killed_add_keeps_the_model_and_releases_the_lock(model_dir, tone_corpora, signal_name, exit_status):
    before = read_model_files(model_dir)
    data_argument = f"two={tone_corpora}/two/train.tsv"
    command = [sys.executable, "-m", "newtongue", "add", model_dir, data_argument, "--steps", "5000"]
    # A shell's background jobs ignore SIGINT, and so would their children.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8", preexec_fn=restore_sigint) as process:
        assert any("training on" in line for line in process.stderr)
        process.send_signal(getattr(signal, signal_name))
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == exit_status
    assert read_model_files(model_dir) == before
    Model.open(model_dir).remove("one")


def test_non_empty_directory_without_a_model_is_rejected(train_model, tmp_path):
    (tmp_path / "thesis.txt").touch()
    with pytest.raises(ModelError, match="not a newtongue model"):
        train_model(tmp_path, "one")
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


def test_corrupt_files_and_newer_formats_are_reported(model_dir):
    weights_path = next((model_dir / "weights").iterdir())
    weights_path.write_bytes(weights_path.read_bytes()[:-1])
    with pytest.raises(ModelError, match="missing or damaged"):
        Model.open(model_dir).info()
    for text, message in [(json.dumps({"format": FORMAT_VERSION + 1}), "upgrade"), ("{", "damaged")]:
        (model_dir / "model.json").write_text(text)
        with pytest.raises(ModelError, match=message):
            Model.open(model_dir).info()


def test_manifest_is_migrated_and_then_rewritten_byte_for_byte(store):
    state, manifests = store.read_state(), []
    for _ in range(4):
        store.undo()
        manifests.append((store.directory / "model.json").read_bytes())
    assert store.read_state() == state
    assert manifests[1] == manifests[3]


@pytest.mark.parametrize("value", [math.nan, math.inf, np.float64(0.5)])
def test_non_finite_and_numpy_floats_round_trip(store, value):
    entry = HistoryEntry.create("adapt", [], {}, [("units", "new audio", 100, value)])
    store.commit(replace(store.read_state(), history=(entry,)), {}, {})
    np.testing.assert_equal(store.read_state().history[0].curves, {"new audio": {"units": [[100, value]]}})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"weights"', '"weigths"', "unknown key 'weigths'"),
        ('"own_rows"', '"own_row"', "unknown key 'own_row'"),
        ('"layer": 4', '"layer": "top"', "Expected `int`"),
        ("467198350c904519c836b0aa", "../notes", "invalid file name"),
        ('"states": [', '"states": [{},', "no model state"),
    ],
)
def test_invalid_manifest_is_rejected(store, old, new, message):
    path = store.directory / "model.json"
    path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))
    with pytest.raises(ModelError, match=f"damaged.*{message}"):
        store.read_state()


def test_unreadable_state_is_not_committed(store):
    state = store.read_state()
    with pytest.raises(ModelError, match="backbone"):
        store.commit(replace(state, backbones=(replace(state.latest_backbone, name=None),)), {}, {})
    assert store.read_state() == state
