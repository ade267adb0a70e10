"""A clip's identity is its audio: fingerprints, corrections with `--more`, and `evaluate`."""

import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import soxr
from factories import SAMPLE_RATE, generate_noise, synthesize_tones
from training_utils import get_replay_directory, open_model, read_replay_set

from newtongue import DataError, Model
from newtongue.audio import Recording
from newtongue.audio.fingerprint import FingerprintIndex, compute_fingerprint
from newtongue.data import read_utterances
from newtongue.pipelines import more
from newtongue.storage.identity import get_file_id
from newtongue.storage.replay import ClipRecord, ClipSource
from newtongue.text.normalizer import Orthography
from newtongue.training.data.corrections import ClipMerger
from newtongue.training.data.dataset import LanguageDataset
from newtongue.training.data.example import Example

RECORDING = generate_noise(12 * SAMPLE_RATE)


def find_overlaps(stored_waveforms, waveform):
    index = FingerprintIndex([compute_fingerprint([stored]) for stored in stored_waveforms])
    return index.find_overlaps(compute_fingerprint([waveform.astype(np.float32)]))


def convert_to_format_3(model_dir):
    directory = get_replay_directory(model_dir, "one")
    transcripts = [record.text for record in read_replay_set(model_dir, "one").train_records]
    (directory / "text-00000.txt").write_text("\n".join([*transcripts, "eee ddd"]))
    (directory / "archived.jsonl").unlink()
    for path in directory.glob("*.jsonl"):
        rows = map(json.loads, path.read_text().splitlines())
        path.write_text("".join(json.dumps({"path": row["path"], "text": row["text"]}) + "\n" for row in rows))


def train_further(model_dir, table, **options):
    return open_model(model_dir, cer_tolerance=math.inf).add({"one": table}, more=True, steps=1, **options)


def create_example(text, start, end, speaker=""):
    record = ClipRecord(text, speaker, source=ClipSource("talk.wav", "id", start, end))
    return Example(Recording("talk.wav", start, end), tuple(text), "x", speaker=speaker, record=record)


def test_fingerprint_is_independent_of_block_boundaries():
    assert compute_fingerprint(np.array_split(RECORDING, 37)) == compute_fingerprint([RECORDING])


@pytest.mark.parametrize(
    "convert",
    [
        lambda waveform: np.round(waveform * 0.4 * 32767) / 32768,
        lambda waveform: soxr.resample(soxr.resample(waveform, SAMPLE_RATE, 44_100)[4321:], 44_100, SAMPLE_RATE),
    ],
)
def test_fingerprint_survives_conversion_and_a_moved_start(convert):
    clips = np.split(RECORDING, 3)
    (overlap,) = find_overlaps(clips, convert(clips[1]))
    assert overlap.index == 1
    assert overlap.longer_fraction > 0.9


def test_fingerprint_measures_a_partial_overlap():
    (overlap,) = find_overlaps([RECORDING[:64_000]], RECORDING[48_077:80_077])
    assert (overlap.shorter_fraction, overlap.longer_fraction) == pytest.approx((0.5, 0.25), abs=0.03)


@pytest.mark.parametrize(("text", "seed"), [("abc de ab", 1), ("abc de ac", 0)])
def test_another_take_or_one_different_sound_is_other_audio(text, seed):
    assert find_overlaps([synthesize_tones("abc de ab", "abcde")], synthesize_tones(text, "abcde", seed)) == []


@pytest.mark.parametrize("sample_count", [100, 40_000])
def test_clips_padded_to_one_length_have_different_file_ids(tmp_path, sample_count):
    paths = [tmp_path / f"{index}.wav" for index in range(3)]
    for path, seed in zip(paths, (0, 0, 1), strict=True):
        soundfile.write(path, np.pad(generate_noise(sample_count, seed), (1000, 200_000)), SAMPLE_RATE)
    original_id, copy_id, other_id = map(get_file_id, paths)
    assert original_id == copy_id != other_id


def test_silence_and_empty_audio_match_nothing():
    silence = np.zeros(SAMPLE_RATE, np.float32)
    assert find_overlaps([silence, silence[:0]], silence) == find_overlaps([RECORDING], silence[:0]) == []


@pytest.mark.parametrize(
    ("clips", "expected_train", "expected_validation"),
    [
        ([("moved", 0.4, 4.3)], ["moved", "second"], ["held"]),
        ([("left", 0, 2), ("right", 2, 4)], ["left", "right", "second"], ["held"]),
        ([("joined", 0, 8)], ["joined"], ["held"]),
        ([("corrected", 9.8, 14)], ["first", "second"], ["corrected"]),
        ([("first", 10, 14)], ["second"], ["first"]),
        ([("interjection", 1, 2, "B")], ["interjection", "first", "second"], ["held"]),
        ([("interjection", 11, 12, "B")], ["first", "second"], ["held"]),
        ([("renamed", 0, 4, "B")], ["renamed", "second"], ["held"]),
    ],
)
def test_new_intervals_replace_the_stored_ones_that_they_overlap(clips, expected_train, expected_validation):
    train = [create_example("first", 0, 4, "A"), create_example("second", 4, 8, "A")]
    merger = ClipMerger(train, [create_example("held", 10, 14, "A")], [])
    for clip in clips:
        merger.add_example(create_example(*clip))
    merged = merger.finish()
    assert [example.text for example in merged.new_train + merged.stored_train] == expected_train
    assert [example.text for example in merged.validation] == expected_validation


@pytest.mark.parametrize("is_format_3", [False, True])
def test_corrections_of_converted_copies_replace_the_stored_transcripts(model_dir, tmp_path, is_format_3):
    before = read_replay_set(model_dir, "one")
    wrong = [before.train_records[0], before.validation_records[0]]
    for name, record, text in zip("tv", wrong, ("aa bb", "cc dd"), strict=True):
        waveform = soundfile.read(record.source.path)[0]
        soundfile.write(tmp_path / f"{name}.flac", 0.5 * soxr.resample(waveform, SAMPLE_RATE, 48_000), 48_000)
        (tmp_path / f"{name}.tsv").write_text(f"path\ttext\n{name}.flac\t{text}\n")
    if is_format_3:
        convert_to_format_3(model_dir)
    train_further(model_dir, [tmp_path / "t.tsv", tmp_path / "v.tsv"])
    after = read_replay_set(model_dir, "one")
    assert sorted(clip.text for clip in after.train) == sorted(["aa bb", *(clip.text for clip in before.train[1:])])
    assert [clip.text for clip in after.validation] == ["cc dd", *(clip.text for clip in before.validation[1:])]
    assert [record.text for record in after.archived_records] == ["eee ddd"] * is_format_3
    assert after.read_texts() == []
    Model.open(model_dir).export(tmp_path / "arpa", "arpa")
    words = {word for record in after.records for word in record.text.split()}
    arpa_words = set((tmp_path / "arpa" / "one.words.arpa").read_text().split())
    assert words <= arpa_words
    assert arpa_words.isdisjoint({word for record in wrong for word in record.text.split()} - words)


def test_a_copy_of_a_validation_clip_is_left_out_of_training(tone_corpora, tmp_path):
    copy_dir = shutil.copytree(tone_corpora / "one", tmp_path / "copy")
    originals, copies = (read_utterances(directory / "train.tsv") for directory in (tone_corpora / "one", copy_dir))
    utterances = originals + [replace(copy, text=f"{copy.text} a") for copy in copies]
    split = LanguageDataset.from_utterances("one", utterances, Orthography()).split
    assert {clip.audio.path.name for clip in split.train}.isdisjoint(clip.audio.path.name for clip in split.validation)
    assert len(split.train) >= 80 - 2 * len(split.validation)


def test_correction_that_format_3_stored_as_training_data_moves_to_validation():
    fingerprint = compute_fingerprint([RECORDING])
    wrong, corrected = (
        Example(Recording("none"), tuple(text), "x", record=ClipRecord(text, fingerprint=fingerprint))
        for text in ("wrong", "corrected")
    )
    merged = ClipMerger([corrected], [wrong], []).finish()
    assert (merged.stored_train, merged.validation) == ([], [corrected])


def test_clips_beyond_the_reading_time_are_recorded_without_decoding(model_dir, tone_corpora, monkeypatch):
    monkeypatch.setattr(more, "READING_FRACTION", -1)
    monkeypatch.setattr(more, "READING_GROUP_SIZE", 3)
    train_further(model_dir, table := tone_corpora / "one" / "test.tsv")
    assert sum(not record.fingerprint for record in read_replay_set(model_dir, "one").archived_records) >= 5
    with pytest.raises(DataError, match="all 8 clips"):
        Model.open(model_dir).evaluate(table)


def test_evaluate_leaves_out_and_counts_trained_clips(trained_model_dir, tone_corpora, tmp_path, run):
    data_dir = shutil.copytree(tone_corpora / "one", tmp_path / "moved")
    soundfile.write(data_dir / "train0.wav", *soundfile.read(data_dir / "train0.wav"), subtype="FLOAT")
    tables = data_dir / "train.tsv", data_dir / "test.tsv"
    score = json.loads(run("evaluate", trained_model_dir, *tables, "--greedy", "--json").out)["languages"]["one"]
    assert (score["utterances"], score["excluded"]) == (8, 40)
    assert "--include-trained" in run("evaluate", trained_model_dir, tables[0], status=2).err
    Model.open(trained_model_dir).export(tmp_path / "export")
    score = Model.open(tmp_path / "export").evaluate(tables[0], greedy=True).languages["one"]
    assert (score.utterances, score.excluded) == (40, None)
