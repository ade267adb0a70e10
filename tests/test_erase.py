"""`erase`, retraining on the kept clips, and what exports and interrupted runs leave behind."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import soundfile
from factories import generate_sentences, join_tones
from training_utils import compute_test_cer, open_model, read_state

from newtongue import DataError, Model, ModelError
from newtongue.audio import Recording
from newtongue.storage import UNTRANSCRIBED_KEY, HistoryEntry, ModelStore
from newtongue.storage.document_schema import Document, Line
from newtongue.storage.documents import DocumentStore
from newtongue.storage.identity import PieceResolver, read_fingerprint
from newtongue.storage.replay import TRAIN_MANIFEST, ClipRecord, ReplayClip, read_replay_set, write_replay_clips

# Only Zoë says this word, which `generate_sentences` cannot produce.
SECRET = "ababa"
SECRET_COUNT = 6


@pytest.fixture(scope="module")
def original_dir(tmp_path_factory, backbone):
    """A model with an undo state, and with room for the audio of only some clips. Zoë speaks in `interview.wav`."""
    root, rows = tmp_path_factory.mktemp("erase"), ["path\tstart\tend\ttext\tspeaker"]
    sentences = generate_sentences("abcde", 40, "erase")
    secrets = [f"{sentence} {SECRET}" for sentence in sentences[:SECRET_COUNT]]
    for name, speaker, texts in (("interview", "Zoë", secrets), ("story", "Ali", sentences[SECRET_COUNT:])):
        spans = join_tones(root / f"{name}.wav", texts, "abcde")
        rows += (
            f"{name}.wav\t{start}\t{end}\t{text}\t{speaker}" for (start, end), text in zip(spans, texts, strict=True)
        )
    (root / "all.tsv").write_text("\n".join(rows), encoding="utf-8")
    (root / "text.txt").write_text(f"{secrets[0].upper()}!\neded\n")
    model = open_model(root / "model", replay_seconds=30)
    model.add({"one": root / "all.tsv"}, backbone=backbone, steps=90, text=root / "text.txt")
    store = ModelStore(root / "model")
    store.commit(store.read_state(), {}, {})
    return root


@pytest.fixture
def store(original_dir, tmp_path):
    """A copy of that model, with `interview.wav` also on the page and among `adapt`'s clips."""
    store = ModelStore(shutil.copytree(original_dir / "model", tmp_path / "model"))
    piece = Recording(original_dir / "interview.wav", 1, 4)
    record = ClipRecord(source=PieceResolver().get_source(piece), fingerprint=read_fingerprint(piece))
    write_replay_clips(tmp_path / "pieces", TRAIN_MANIFEST, [ReplayClip(record, piece.load())])
    store.commit(store.read_state(), {}, {UNTRANSCRIBED_KEY: tmp_path / "pieces"})
    lines = (Line(id="a", start=0, end=1, text=SECRET),)
    document = Document(name="interview.wav", audio_filename="audio.wav", duration=9, lines=lines)
    DocumentStore(store.get_documents_directory()).add_document(document, piece.path)
    (store.create_workspace("killed") / "text.txt").write_text(SECRET)
    store.register_cache_directory(tmp_path)
    (tmp_path / f"{'0' * 24}.frames").touch()
    return store


def find_files(directory, text):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return [path for path in paths if text.lower().encode() in path.read_bytes().lower()]


def read_clips(store, key="one"):
    return read_replay_set(store.get_replay_directory(store.read_state(), key))


def assert_erased(store, tmp_path):
    assert find_files(store.directory, SECRET) == find_files(store.directory, "interview") == []
    assert [record.speaker for record in read_clips(store).records] == ["Ali"] * 34
    kept_paths = {Path(record.path) for record in read_clips(store).records if record.path}
    assert {path for path in store.directory.rglob("*") if path.suffix in (".flac", ".wav")} == kept_paths
    assert len(list(store.directory.glob("private/ngrams/*"))) == len(store.read_states()) == 1
    assert list(tmp_path.glob("*.frames")) == []
    Model.open(store.directory).export(tmp_path / "arpa", "arpa")
    words = set((tmp_path / "arpa" / "one.words.arpa").read_text().split())
    assert SECRET not in words
    assert {"eded", *(word for record in read_clips(store).records for word in record.text.split())} <= words


@pytest.mark.parametrize("match", ["speaker", "converted copy", "name"])
def test_erase_reaches_every_store(store, original_dir, tmp_path, run, match):
    soundfile.write(tmp_path / "copy.flac", *soundfile.read(original_dir / "interview.wav"))
    arguments = {
        "speaker": ("--speaker", "ZOE\u0308"),
        "converted copy": ("--recording", tmp_path / "copy.flac"),
        "name": ("--recording", "Interview.WAV"),
    }[match]
    assert read_clips(store).archived_records
    paths = set(tmp_path.rglob("*.*"))
    expected = json.loads(run("erase", store.directory, *arguments, "--dry-run", "--json").out)
    assert paths <= set(tmp_path.rglob("*.*"))
    assert (expected["clips"], expected["untranscribed_clips"], expected["page_recordings"]) == ({"one": 6}, 1, 1)
    assert "newtongue add MODEL one --replace" in run("erase", store.directory, *arguments).out
    assert_erased(store, tmp_path)


@pytest.mark.parametrize("failing_method", ["commit", "delete_unused_files"])
@pytest.mark.parametrize("arguments", [{"speakers": "Zoë"}, {"recordings": "interview.wav"}])
def test_repeating_a_killed_erase_completes_it(store, tmp_path, monkeypatch, failing_method, arguments):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ModelStore, failing_method, interrupt)
        Model.open(store.directory).erase(**arguments)
    Model.open(store.directory).erase(**arguments)
    assert_erased(store, tmp_path)


def test_unknown_name_is_an_error_and_keeps_the_undo_state(store, run):
    assert "matches: Zoey" in run("erase", store.directory, "--speaker", "Zoey", status=2).out
    assert len(store.read_states()) == 2
    run("erase", store.directory)
    assert len(store.read_states()) == 1


def test_erase_reaches_a_removed_language(store):
    model = Model.open(store.directory)
    model.remove("one")
    assert model.erase(speakers="Zoë").not_found == ()
    assert find_files(store.directory, SECRET) == []
    with pytest.raises(ModelError, match="no change to undo"):
        model.undo()


def test_ambiguous_name_erases_nothing(store, original_dir):
    manifest = store.get_replay_directory(store.read_state(), "one") / TRAIN_MANIFEST
    manifest.write_bytes(manifest.read_bytes().replace(b"story.wav", b"other/interview.wav"))
    with pytest.raises(DataError, match="2 different recordings"):
        Model.open(store.directory).erase("interview.wav")
    assert len(read_clips(store).records) == 40


def test_piece_of_a_stored_clip_keeps_its_source(store):
    (stored,) = read_clips(store, UNTRANSCRIBED_KEY).records
    source = PieceResolver().create_record(Recording(Path(stored.path), 0.5, 2)).source
    assert (source.path, source.start, source.end) == (stored.source.path, 1.5, 3)


def test_retraining_without_data_keeps_the_split_and_the_texts(store, position_free_backbone, tone_corpora, run):
    run("erase", store.directory, "--speaker", "Zoë")
    before = read_clips(store)
    expected = sorted(record.text for record in before.records), before.read_texts()[0][1]
    assert "--replace" in run("add", store.directory, "one", status=2).err
    run("add", store.directory, "one", "--replace", "--steps", 90, "--backbone", position_free_backbone)
    after = read_clips(store)
    assert read_state(store.directory).backbone_names == {"one": position_free_backbone}
    assert [clip.text for clip in after.validation] == [clip.text for clip in before.validation]
    assert (sorted(record.text for record in after.records), after.read_texts()[0][1]) == expected
    assert compute_test_cer(Model.open(store.directory), tone_corpora) < 0.2


def test_remove_and_another_run_clear_interrupted_runs(store):
    workspace = store.create_workspace("other")
    assert store.list_workspaces() == [workspace]
    with pytest.raises(DataError):
        Model.open(store.directory).remove("unknown")
    (workspace / "state.safetensors").touch()
    assert list(store.create_workspace("other").iterdir()) == [workspace / "state.safetensors"]
    Model.open(store.directory).remove("one")
    assert store.list_workspaces() == []


def test_export_has_no_local_path_and_no_removed_language(store, backbone, tone_corpora, tmp_path):
    state, local_backbone = store.read_state(), shutil.copytree(backbone, tmp_path / "private-backbone")
    config = json.loads((local_backbone / "config.json").read_text()) | {"_name_or_path": str(local_backbone)}
    (local_backbone / "config.json").write_text(json.dumps(config))
    scores = {"one": 0.1, "withdrawn": 0.2}
    history = (
        HistoryEntry.create("add", ["withdrawn"], scores, [("head", "withdrawn", 1, 0.2)]),
        HistoryEntry.create("adapt", [], scores, [("refit", "withdrawn", 1, 0.2)]),
    )
    backbones = (replace(state.latest_backbone, name=str(local_backbone)),)
    store.commit(replace(state, backbones=backbones, history=state.history + history), {}, {})
    audio_path, model = tone_corpora / "one" / "test0.wav", Model.open(store.directory)
    expected = model.transcribe(audio_path, greedy=True)
    model.export(tmp_path / "export", ngram=True)
    for text in (tmp_path.name, "private-backbone", "withdrawn", "interview", "Zoë"):
        assert find_files(tmp_path / "export", text) == []
    shutil.rmtree(local_backbone)
    moved = Model.open((tmp_path / "export").rename(tmp_path / "moved"))
    assert moved.transcribe(audio_path, greedy=True) == expected
    moved.remove("one")
    assert find_files(tmp_path / "moved", tmp_path.name) == []
