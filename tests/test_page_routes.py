"""The page's routes, without a browser: imports, edits, downloads and training."""

import io
import shutil
from itertools import pairwise

import numpy as np
import pytest
import soundfile
from corpus_files import write_elan
from factories import SAMPLE_RATE, generate_sentences, join_tones, read_model_files, synthesize_tones
from hypothesis import given
from hypothesis import strategies as st
from server_utils import (
    create_edit,
    download_file,
    import_files,
    read_lines,
    send_edits,
    start_server,
    wait_for_drafts,
    wait_until,
)

from newtongue import Model
from newtongue.audio import Recording
from newtongue.data import read_utterances
from newtongue.data.readers.dispatch import read_annotations
from newtongue.server import drafting, jobs, playback
from newtongue.server.editing import estimate_words
from newtongue.storage import ModelStore
from newtongue.storage.document_schema import Line
from newtongue.transcript import Word

SENTENCES = generate_sentences("abcde", 4, 5)
STORED_KEY = "065a1b2c3d4e5f0a1b2c3d"
# A `sheet.json` in the format of version 0.5.0.
STORED_DOCUMENT = r"""{"name": "talk.wav", "file": "audio.wav", "transcript": {"audio": "talk.wav", "language": "one",
"text": "abc de \u0253a", "segments": [{"start": 0.1, "end": 0.7, "text": "abc de", "language": "one", "words":
[{"word": "abc", "start": 0.1, "end": 0.4, "confidence": 0.9}, {"word": "de", "start": 0.5, "end": 0.7, "confidence":
1.0}], "probability": null}, {"start": 0.9, "end": 1.1, "text": "\u0253a", "language": "one", "words": [{"word":
"\u0253a", "start": 0.9, "end": 1.1, "confidence": 0.4}], "probability": 0.75}], "end": 1.3}, "checked": [0]}"""


@pytest.fixture
def talk_path(tmp_path):
    join_tones(tmp_path / "talk.wav", SENTENCES, "abcde", pause=3)
    return tmp_path / "talk.wav"


@pytest.fixture
def http(long_form_model_dir, tmp_path):
    with start_server(shutil.copytree(long_form_model_dir, tmp_path / "model"), desk=tmp_path / "desk") as client:
        yield client


def test_document_from_version_0_5_opens_and_is_migrated_by_an_edit(model_dir):
    (directory := model_dir / "private" / "desk" / STORED_KEY).mkdir(parents=True)
    (directory / "sheet.json").write_text(STORED_DOCUMENT)
    (directory / "peaks").write_bytes(b"\x00\xff")
    soundfile.write(directory / "audio.wav", synthesize_tones("abc de  ab ", "abcde"), SAMPLE_RATE)
    with start_server(model_dir) as http:
        lines = read_lines(http, STORED_KEY)
        summaries = [(line["start"], line["end"], line["text"], line["checked"]) for line in lines]
        assert summaries == [(0, 0.8, "abc de", True), (0.8, 1.3, "ɓa", False)]
        assert http.get(f"/api/recordings/{STORED_KEY}/peaks").content == b"\x00\xff"
        send_edits(http, STORED_KEY, create_edit(lines[1], speaker="Ana"))
        assert read_lines(http, STORED_KEY)[0] == lines[0]
        assert not (directory / "sheet.json").exists()


@given(st.lists(st.sampled_from(["a", "bb", "ccc", "new", "other"]), max_size=12))
def test_estimated_words_are_ordered_and_have_positive_duration(texts):
    known = Word("a", 1.0, 1.2, 0.3), Word("bb", 1.2, 1.6, 0.4), Word("ccc", 1.6, 2.0, 0.5)
    words = estimate_words(Line(start=1, end=2, text=" ".join(texts), words=known))
    assert [word.word for word in words] == texts
    assert all(1 <= word.start < word.end <= 2 for word in words)
    assert all(left.end <= right.start for left, right in pairwise(words))


def test_drafting_in_windows_resumes_after_a_restart(long_form_model_dir, talk_path, tmp_path, monkeypatch):
    model_dir = shutil.copytree(long_form_model_dir, tmp_path / "model")
    monkeypatch.setattr(drafting, "FIRST_WINDOW_SECONDS", 4)
    monkeypatch.setattr(drafting, "WINDOW_SECONDS", 6)
    segment_window = drafting.Drafter._segment_window
    with monkeypatch.context() as patch:
        patch.setattr(
            drafting.Drafter,
            "_segment_window",
            lambda self, key, document: document.segmented_until == 0 and segment_window(self, key, document),
        )
        with start_server(model_dir) as http:
            key = http.put("/api/uploads/takes/0000abcd?name=talk.wav", content=talk_path.read_bytes()).json()["key"]
            wait_until(lambda: read_lines(http, key))
            assert len(read_lines(http, key)) == 1
    with start_server(model_dir) as http:
        wait_for_drafts(http)
        spans = join_tones(talk_path, SENTENCES, "abcde", pause=3)
        for line, (start, end) in zip(read_lines(http, key), spans, strict=True):
            assert line["start"] < (start + end) / 2 < line["end"]
        assert (
            http.put("/api/uploads/takes/0000abcd?name=talk.wav", content=talk_path.read_bytes()).json()["key"] == key
        )


def test_stale_edits_conflict_as_a_group_and_repeated_ones_do_not(http, talk_path):
    (key,) = import_files(http, talk_path)["keys"]
    first, second, *_ = read_lines(http, key)
    edit = create_edit(first, text="ab")
    assert [send_edits(http, key, edit).json()["conflicts"] for _ in range(2)] == [{}, {}]
    response = send_edits(http, key, create_edit(second) | {"line": None}, create_edit(first, text="cd")).json()
    assert response["conflicts"][first["id"]]["text"] == "ab"
    assert second["id"] in response["line_ids"]
    for fields in ({"start": 5, "end": 4}, {"start": 900, "end": 901}, {"text": "a" * 5001}, {"language": "a b"}):
        assert send_edits(http, key, create_edit(second, **fields)).status_code == 400


def test_corrected_line_is_realigned(http, tmp_path):
    join_tones(path := tmp_path / "talk.wav", ["abc de bad"], "abcde", pause=1)
    (key,) = import_files(http, path)["keys"]
    for text in ("de", "abc de bad"):
        send_edits(http, key, create_edit(read_lines(http, key)[0], text=text))
        wait_for_drafts(http)
    # Each character lasts 0.1 s, after 0.1 s of silence.
    times = [(word["start"], word["end"]) for word in read_lines(http, key)[0]["words"]]
    assert np.array(times) == pytest.approx(np.array([(0.1, 0.4), (0.5, 0.7), (0.8, 1.1)]), abs=0.11)
    tiers = {tier.name: tier for tier in read_annotations(download_file(http, key, "eaf", tmp_path)).tiers}
    assert [span.text for span in tiers["word"].spans] == ["abc", "de", "bad"]


@pytest.mark.parametrize("format", ["eaf", "textgrid", "vtt", "srt", "txt"])
def test_download_records_which_lines_are_drafts(http, talk_path, tmp_path, format):
    (key,) = import_files(http, talk_path)["keys"]
    lines = read_lines(http, key)
    send_edits(http, key, create_edit(lines[0], checked=True), create_edit(lines[1], text="ab cd"))
    path = download_file(http, key, format, tmp_path)
    if format == "txt":
        assert path.name == "talk.draft.txt"
        assert path.read_text().splitlines() == [lines[0]["text"], "ab cd", lines[2]["text"], lines[3]["text"]]
    else:
        expected = [format == "srt"] * 2 + [True] * 2
        assert [utterance.is_draft for utterance in read_utterances(path)] == expected


def test_only_changed_or_checked_lines_are_trained_on_and_only_the_others_are_drafted_again(http, talk_path):
    (key,) = import_files(http, talk_path)["keys"]
    lines = read_lines(http, key)
    edits = {"text": "e", "draft": "e", "checked": True}, {"text": "ab 7"}, {"text": "e", "draft": "e"}
    send_edits(http, key, *(create_edit(line, **fields) for line, fields in zip(lines, edits, strict=False)))
    report = http.get("/api/languages/one/check").json()
    assert (report["line_count"], report["draft_count"]) == (2, 2)
    assert [problem["id"] for problem in report["problems"] if problem["kind"] == "digit"] == [lines[1]["id"]]
    http.post("/api/languages/one/drafts")
    wait_for_drafts(http)
    texts = [line["text"] for line in read_lines(http, key)]
    assert texts[:2] == ["e", "ab 7"]
    assert len(texts[2]) > 3


def test_imported_elan_file_keeps_its_tiers_and_its_empty_segments_are_drafted(http, talk_path, tmp_path):
    spans = join_tones(talk_path, SENTENCES, "abcde", pause=3)
    intervals = [(*span, text) for span, text in zip(spans[1:], ["ab", "cd", ""], strict=True)]
    write_elan(path := tmp_path / "talk.eaf", intervals, {"tx": str, "ft": lambda _: "a translation"}, offset_ms=500)
    assert import_files(http, path)["problems"][0]["is_pending"]
    (key,) = import_files(http, talk_path)["keys"]
    lines = read_lines(http, key)
    assert [(line["checked"], bool(line["text"])) for line in lines] == [(True, True), (True, True), (False, True)]
    assert lines[0]["start"] == pytest.approx(spans[1][0])
    send_edits(http, key, create_edit(lines[1], text="cde"))
    original_tiers = read_annotations(path).tiers
    assert download_file(http, key, "eaf", tmp_path) == path
    assert read_annotations(path).tiers[: len(original_tiers)] == original_tiers
    assert "desk" not in path.read_text()
    assert [(item.text, item.is_draft) for item in read_utterances(path)] == [
        ("ab", False),
        ("cde", False),
        (lines[2]["text"], True),
    ]


def test_invalid_files_are_named_and_do_not_affect_the_others(http, talk_path, tmp_path):
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), SAMPLE_RATE)
    contents = {
        "notes.pdf": b"%PDF",
        "zero.wav": b"",
        "text.mp3": b"no audio",
        "cut.wav": talk_path.read_bytes()[:50_000],
    }
    contents["outside.tsv"] = f"path\ttext\n{shutil.copy(talk_path, tmp_path / 'private.wav')}\tab\n".encode()
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    result = import_files(http, *(tmp_path / name for name in (*contents, "empty.wav")), talk_path)
    assert {problem["file"] for problem in result["problems"]} == {*contents, "empty.wav"}
    assert not [problem for problem in result["problems"] if "desk" in problem["message"]]
    assert [http.documents.read_document(key).name for key in result["keys"]] == ["cut.wav", "talk.wav"]


def test_dropped_corpus_contributes_only_its_training_split(http, tone_corpora):
    result = import_files(http, *(tone_corpora / "one").iterdir())
    assert [problem["file"] for problem in result["problems"]] == ["test.tsv"]
    assert [document.collection for _, document in http.documents.iter_documents()] == ["train.tsv"] * 40


def test_ranges_of_compressed_audio_join_to_the_decoded_recording(http, tmp_path, monkeypatch):
    monkeypatch.setattr(playback, "MAX_RANGE_BYTES", 9999)
    soundfile.write(path := tmp_path / "talk.aiff", synthesize_tones("abc de", "abcde"), SAMPLE_RATE)
    (key,) = import_files(http, path)["keys"]
    content, total_bytes = b"", 1
    while len(content) < total_bytes:
        response = http.get(f"/api/recordings/{key}/audio", headers={"range": f"bytes={len(content)}-"})
        content, total_bytes = content + response.content, int(response.headers["content-range"].partition("/")[2])
    assert soundfile.read(io.BytesIO(content))[0] == pytest.approx(Recording(path).load(), abs=1e-4)
    assert http.get(f"/api/recordings/{key}/audio", headers={"range": f"bytes={total_bytes}-"}).status_code == 416


def test_job_spares_an_interrupted_run_and_ends_with_its_server(model_dir, tone_corpora):
    table_path, original_files = tone_corpora / "one" / "test.tsv", read_model_files(model_dir)
    (ModelStore(model_dir).create_workspace("interrupted") / "state.safetensors").touch()
    with start_server(Model.open(model_dir, precision="float32")) as http:
        import_files(http, table_path, *table_path.parent.glob("test*.wav"))
        http.post("/api/training", json={"language": "one", "minutes": 10})
        assert http.jobs.status.state == "blocked"
        http.post("/api/training", json={"language": "one", "minutes": 10, "restart": True})
        wait_until(lambda: "step" in http.jobs.status.message or http.jobs.status.state != "running")
        assert 0 < http.jobs.status.fraction < 1, http.jobs.status.message
        # This is all that the worker sees when the server is killed.
        http.jobs._process.stdin.close()
        wait_until(lambda: http.jobs.status.state != "running")
        assert http.jobs.status.message == "training was canceled"
    assert read_model_files(model_dir) == original_files
    assert not (model_dir / "private" / "work").exists()


def test_job_receives_the_precision_and_fails_if_its_process_dies(model_dir, tone_corpora, tmp_path, monkeypatch):
    script = "import pickle, sys; sys.exit({'float32': 32}.get(pickle.load(sys.stdin.buffer).precision))"
    monkeypatch.setattr(jobs, "WORKER_COMMAND", (*jobs.WORKER_COMMAND[:2], "-c", script))
    for module in ("newtongue", "pickle"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    with start_server(Model.open(model_dir, precision="float32")) as http:
        audio = (tone_corpora / "one" / "test0.wav").read_bytes()
        http.put("/api/uploads/takes/0000abcd?name=a.wav&language=one&sentence=ab", content=audio)
        http.post("/api/training", json={"language": "one", "minutes": 10})
        wait_until(lambda: http.jobs.status.state == "failed")
        assert "exited unexpectedly with status 32" in http.jobs.status.message
        assert not list(http.documents.directory.rglob("*.jsonl"))
