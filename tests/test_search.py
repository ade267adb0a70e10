"""Search on planted posteriors, and with the model of tones."""

import json
import os
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import soundfile
from factories import generate_noise, join_tones

from newtongue import AudioError, DataError, Model
from newtongue.inference import snapshot
from newtongue.inference.keyword_encoder import KeywordEncoder
from newtongue.inference.keyword_frames import Alphabet
from newtongue.inference.keyword_query import parse_query
from newtongue.inference.keyword_search import FrameBatch
from newtongue.storage import ModelStore
from newtongue.storage.search_index import Block
from newtongue.text.normalizer import Orthography

TOKENS = ("", " ", *"abcdeklmnoé北京大学")
SENTENCES = ["abc de", "bad ce", "de cab", "bad ea"]


def plant_block(text, runner_ups=None, tokens=TOKENS):
    """Give each character two frames and a blank frame. `runner_ups` maps an index to a nearly as probable letter."""
    path = np.array([(tokens.index(character),) * 2 + (0,) for character in text]).ravel()
    log_probs = np.full((len(path), len(tokens)), -12, np.float32)
    log_probs[np.arange(len(path)), path] = 0
    for index, letter in (runner_ups or {}).items():
        log_probs[3 * index : 3 * index + 2, tokens.index(letter)] = -0.5
    ngram_costs = np.float32(2) * (np.arange(len(path)) % 3 == 0)
    rows = Alphabet(tokens).compress_frames(log_probs, path, ngram_costs, 0.02 * np.arange(len(path)))
    return Block("one", rows.times.tobytes(), rows.frames.tobytes())


def find_matches(query, *blocks, tokens=TOKENS):
    alphabet = Alphabet(tokens)
    batch = FrameBatch([[block] for block in blocks], alphabet)
    return list(batch.find_matches(parse_query(query, "one", Orthography(), alphabet), 0.5))


@pytest.mark.parametrize(
    ("query", "text", "expected_count"),
    [
        ("balloon", "a balloon ok", 1),
        ("balloon", "balloon balloon", 2),
        ("baloon", "a balloon ok", 0),
        ("  BALLOON, ok! ", "a balloon ok", 1),
        (unicodedata.normalize("NFD", "mélon"), "mélon", 1),
        ("ball", "a balloon ok", 0),
        ("ball*", "a balloon ball", 2),
        ("*loon", "a balloon ok", 1),
        ("*llo*", "a balloon ok", 1),
        ("a", "a balloon a", 2),
        ("ɓàlloon", "a balloon ok", 1),
        ("bzlloon", "a balloon ok", 1),
        ("北京大学", "大北京 大学大", 1),
        ("京", "北京京大", 2),
    ],
)
def test_query_matches_planted_text(query, text, expected_count):
    assert len(find_matches(query, plant_block(text))) == expected_count


def test_match_has_planted_times_and_context():
    (match,) = find_matches("balloon", plant_block("ok"), plant_block("a balloon ok"))
    assert (match.recording, match.start, match.end, match.context) == (1, 0.12, 0.52, "a balloon ok")


def test_misspelled_word_is_found_only_with_acoustic_support():
    matches = find_matches("balloon", plant_block("a malloon"), plant_block("a malloon", {2: "b"}))
    assert [match.recording for match in matches] == [1]


def test_phrase_does_not_span_recordings():
    assert not find_matches("balloon melon", plant_block("balloon"), plant_block("melon"))


def test_vocabulary_may_exceed_one_byte():
    tokens = ("", *map(chr, range(0x4E00, 0x4F90)))
    block = plant_block("".join(tokens[-4:]), tokens=tokens)
    assert len(find_matches("".join(tokens[-3:-1]), block, tokens=tokens)) == 1


@pytest.mark.parametrize(
    ("query", "message"),
    [("?!", "no letters"), ("*", "no letters"), ("слово", "has no с"), ("a" * 201, "limit is 200")],
)
def test_unsearchable_query_is_refused(query, message):
    with pytest.raises(DataError, match=message):
        parse_query(query, "one", Orthography(), Alphabet(TOKENS))


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def model(long_form_model_dir, tmp_path):
    return Model.open(shutil.copytree(long_form_model_dir, tmp_path / "model"))


@pytest.fixture
def audio_path(tmp_path):
    join_tones(tmp_path / "talk.wav", SENTENCES, "abcde", pause=2)
    return tmp_path / "talk.wav"


def list_indexes(directory):
    return list(directory.rglob("*.sqlite"))


def forbid_backbone(monkeypatch):
    monkeypatch.setattr(snapshot, "load_backbone", lambda *_: pytest.fail("the backbone was loaded"))


def test_command_prints_a_line_per_hit_at_the_spoken_time(model, tmp_path, run):
    spans = join_tones(path := tmp_path / "talk.wav", SENTENCES, "abcde", pause=2)
    output = run("search", model.name, path, "--query", "Bad", "--query", "de cab", "--json").out
    hits = list(map(json.loads, output.splitlines()))
    assert list(hits[0]) == ["query", "audio", "start", "end", "score", "context"]
    sentence_indices = [[start - 0.1 < hit["start"] < end for start, end in spans].index(True) for hit in hits]
    assert list(zip([hit["query"] for hit in hits], sentence_indices, strict=True)) == [
        ("Bad", 1),
        ("Bad", 3),
        ("de cab", 2),
    ]


def test_indexed_query_does_not_import_torch(model, audio_path):
    hits = model.search(audio_path, "bad")
    script = "import sys; from newtongue.cli.main import main; main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    command = [sys.executable, "-c", script, "search", model.name, audio_path, "--query", "bad"]
    assert len(subprocess.check_output(command).splitlines()) == len(hits) == 2


def test_moved_recording_is_not_encoded_again(model, audio_path, monkeypatch):
    expected = [hit.start for hit in model.search(audio_path, "bad")]
    forbid_backbone(monkeypatch)
    moved_path = audio_path.rename(audio_path.with_name("moved.wav"))
    assert [hit.start for hit in Model.open(model.name).search(moved_path, "bad")] == expected


def test_changed_recording_is_indexed_again(model, audio_path):
    original, status = model.search(audio_path, "abc"), audio_path.stat()
    join_tones(audio_path, SENTENCES[::-1], "abcde", pause=2)
    os.utime(audio_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert model.search(audio_path, "abc")[0].start > original[0].start + 5


def test_interrupted_indexing_resumes_within_a_recording(model, audio_path, monkeypatch):
    encode_sources, starts = KeywordEncoder.encode_sources, []

    def interrupt_first_call(self, sources):
        (source,) = sources
        starts.append(source.start)
        for count, item in enumerate(encode_sources(self, [source])):
            if count == 3 and len(starts) == 1:
                raise KeyboardInterrupt
            yield item

    monkeypatch.setattr(KeywordEncoder, "encode_sources", interrupt_first_call)
    with pytest.raises(KeyboardInterrupt):
        model.search(audio_path, "bad")
    resumed = model.search(audio_path, ["abc", "bad"])
    uninterrupted = model.search(soundfile.read(audio_path)[0], ["abc", "bad"])
    assert starts[1] > 0
    assert [hit.start for hit in resumed] == pytest.approx([hit.start for hit in uninterrupted], abs=0.05)


def test_array_is_not_stored(model, audio_path):
    assert len(model.search(soundfile.read(audio_path)[0], "bad")) == 2
    assert model.erase(dry_run=True).indexed_recordings == 0


def test_undecodable_file_is_reported_without_the_backbone(model, audio_path, monkeypatch):
    model.search(audio_path, "bad")
    forbid_backbone(monkeypatch)
    (damaged_path := audio_path.with_name("damaged.wav")).write_text("not audio")
    with pytest.raises(AudioError):
        Model.open(model.name).search([damaged_path, audio_path], "bad")
    errors = []
    hits = Model.open(model.name).search([damaged_path, audio_path], "bad", on_error=errors.append)
    assert (len(hits), len(errors)) == (2, 1)


def test_damaged_index_is_rebuilt(model, audio_path):
    expected = model.search(audio_path, "bad")
    list_indexes(model.directory)[0].write_bytes(b"damaged" * 1000)
    assert model.search(audio_path, "bad") == expected


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX modes")
def test_index_is_private_and_not_exported(model, audio_path, tmp_path):
    model.search(audio_path, "bad")
    model.export(tmp_path / "export", ngram=True)
    (index_path,) = list_indexes(tmp_path)
    assert index_path.is_relative_to(model.directory / "private")
    assert index_path.stat().st_mode & 0o077 == 0


def test_erase_finds_a_recording_that_is_only_in_the_index(model, audio_path, tmp_path):
    model.search(audio_path, "bad")
    audio_path.unlink()
    result = model.erase("talk.wav")
    assert (result.indexed_recordings, result.not_found, list_indexes(tmp_path)) == (1, (), [])


def test_read_only_model_is_indexed_in_the_cache(model, audio_path, cache_directory, monkeypatch):
    def refuse_write(_):
        raise PermissionError

    monkeypatch.setattr(ModelStore, "get_search_directory", refuse_write)
    assert len(model.search(audio_path, "bad")) == 2
    assert list_indexes(cache_directory)
    model.remove("one")
    assert not list_indexes(cache_directory)


def test_search_needs_no_writable_directory(model, audio_path, cache_directory):
    for path in (cache_directory, model.directory / "private" / "search"):
        path.write_text("a file where the directory would be")
    assert len(model.search(audio_path, "bad")) == 2


def test_index_is_deleted_only_if_its_languages_change(tmp_path):
    model_dir = shutil.copytree(Path(__file__).with_name("stored") / "format-3", tmp_path / "model")
    model, store, path = Model.open(model_dir), ModelStore(model_dir), tmp_path / "noise.wav"
    soundfile.write(path, generate_noise(16_000), 16_000)
    model.search(path, "a", "adapter")
    adapter_paths = list_indexes(model_dir)
    assert model.search(path, model.transcribe(path).text.split()[0])
    assert len(list_indexes(model_dir)) == 2
    model.remove("head")
    assert list_indexes(model_dir) == adapter_paths
    weights = store.load_weights(state := store.read_state())["adapter"]
    store.commit(state, {"adapter": {name: tensor + 1 for name, tensor in weights.items()}}, {})
    assert not list_indexes(model_dir)


def test_posteriors_decode_to_the_greedy_transcript(model, tmp_path):
    join_tones(path := tmp_path / "clip.wav", ["abc de"], "abcde")
    posteriors, transcript = model.compute_posteriors(path), model.transcribe(path, greedy=True)
    labels = posteriors.log_probs.argmax(1)
    onsets = np.flatnonzero((np.diff(labels, prepend=-1) != 0) & (labels != posteriors.blank_id))
    assert "".join(posteriors.tokens[label] for label in labels[onsets]).strip() == transcript.text
    assert posteriors.times[onsets[0]] == pytest.approx(transcript.segments[0].start)
    assert np.exp(posteriors.log_probs).sum(1) == pytest.approx(1, abs=1e-4)


def test_posteriors_of_silence_have_no_frames(model):
    posteriors = model.compute_posteriors(np.zeros(16000))
    assert posteriors.log_probs.shape == (0, len(posteriors.tokens))
