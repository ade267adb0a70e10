"""The page's document store."""

import numpy as np
import pytest
import soundfile

from newtongue.storage.document_schema import Document, Line
from newtongue.storage.documents import DocumentErasure, DocumentStore, erase_documents
from newtongue.storage.scratch import ScratchDirectory


@pytest.fixture
def store(tmp_path):
    """A store with `both.wav`, in which A and B speak for a second each, and `alone.wav`, in which A does."""
    store = DocumentStore(tmp_path / "desk")
    soundfile.write(audio_path := tmp_path / "audio.wav", np.full(32_000, 0.5), 16_000)
    (annotation_path := tmp_path / "both.eaf").write_text("secret")
    lines = (
        Line(id="a", start=0, end=1, text="secret", speaker="A"),
        Line(id="b", start=1, end=2, text="b", speaker="B"),
    )
    common = {"audio_filename": "audio.wav", "duration": 2}
    store.add_document(
        Document(name="both.wav", lines=lines, annotation_name="both.eaf", **common), audio_path, annotation_path
    )
    store.add_document(Document(name="alone.wav", lines=lines[:1], **common), audio_path)
    return store


def test_erasing_a_speaker_removes_their_text_and_voice_only(store):
    assert erase_documents(store.directory, matches_speaker="A".__eq__) == DocumentErasure(1, 2)
    ((key, document),) = store.iter_documents()
    assert [line.speaker for line in document.lines] == ["B"]
    assert soundfile.read(store.get_audio_path(key))[0].reshape(2, -1).mean(1).tolist() == [0, 0.5]
    assert not [path for path in store.directory.rglob("*") if path.is_file() and b"secret" in path.read_bytes()]


def test_erasing_a_recording_reaches_linked_stores(store, tmp_path):
    DocumentStore(tmp_path / "private").link_directory(store.directory)
    for dry_run, expected_count in ((True, 2), (False, 1)):
        erasure = erase_documents(tmp_path / "private", lambda _, name: name == "both.wav", dry_run=dry_run)
        assert erasure == DocumentErasure(1, 2)
        assert len(store.list_keys()) == expected_count


def test_leftovers_are_cleared_and_live_uploads_are_kept(store):
    live, killed = ScratchDirectory(store.directory), ScratchDirectory(store.directory)
    directories = [live.path, killed.path, store.directory / "tmpab_12345", store.directory / ".abc.partial"]
    for directory in directories:
        directory.mkdir(exist_ok=True)
        (directory / "audio.wav").write_bytes(b"voice")
    killed._lock.release()
    store.clear_leftovers()
    assert [directory.exists() for directory in directories] == [True, False, False, False]
    assert len(store.list_keys()) == 2
