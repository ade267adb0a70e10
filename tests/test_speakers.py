"""Speaker labels. eSpeak NG supplies the voices, and a stub supplies word times, except in the tests of the command."""

import json
from dataclasses import replace
from functools import cache, partial
from itertools import product

import numpy as np
import pytest
import soundfile
from corpus_files import edit_annotations, write_elan_tiers, write_textgrid
from factories import SAMPLE_RATE, synthesize_tones

from newtongue import AudioError, DataError, Model, Segment, Transcript, Word, render
from newtongue.audio import AudioArray, Recording
from newtongue.audio.voice_features import compute_voice_features
from newtongue.data import ReadOptions, read_languages, read_recordings, read_utterances
from newtongue.data.outputs import render_transcripts, save_transcripts
from newtongue.data.synthetic import VOCABULARIES, synthesize_speech
from newtongue.inference.diarization.channels import cluster_channels
from newtongue.inference.diarization.clustering import decode_speakers
from newtongue.inference.diarization.labeling import transcribe_with_speakers
from newtongue.inference.diarization.word_features import read_word_features
from newtongue.text.normalizer import Orthography

VOICES = [("m1", 35), ("f2", 60), ("m3", 65)]
TURN_SECONDS, WORD_SECONDS = 6, 0.5
WORDS_PER_TURN = round(TURN_SECONDS / WORD_SECONDS)
OPTIONS = ReadOptions(empty_segments=True)


@cache
def synthesize_turn(voice_index, turn_index):
    words = np.random.default_rng(turn_index).choice(VOCABULARIES["sw"].split(), 20)
    voice, pitch = VOICES[voice_index]
    return synthesize_speech(" ".join(words), "sw", voice, pitch=pitch)[: TURN_SECONDS * SAMPLE_RATE]


def create_conversation(voices, gains=None):
    """Return a turn for each of `voices`. `gains` has each turn's gain in dB for each channel."""
    turns = [synthesize_turn(voice, index) for index, voice in enumerate(voices)]
    if gains is not None:
        turns = [np.outer(turn, 10 ** (np.array(gain) / 20)) for turn, gain in zip(turns, gains, strict=True)]
    samples = np.concatenate(turns)
    return samples + 1e-4 * np.random.default_rng(0).standard_normal(samples.shape)


def write_conversation(path, voices):
    soundfile.write(path, create_conversation(voices), SAMPLE_RATE)
    return path


def transcribe_stub(sources, on_error):
    """Yield one segment per source, with a word every `WORD_SECONDS` that is named after its start."""
    for source in sources:
        try:
            end = source.start + sum(map(len, source.iter_blocks())) / SAMPLE_RATE
        except AudioError as error:
            on_error(error)
            continue
        starts = np.arange(source.start, end, WORD_SECONDS).tolist()
        words = tuple(Word(f"w{start:g}", start, start + WORD_SECONDS - 0.05, 0.5) for start in starts)
        segment = Segment(words[0].start, words[-1].end, " ".join(word.word for word in words), "x", words)
        yield Transcript.from_segments(str(source), [segment], end, "x")


def label_sources(sources, speakers="auto", on_error=None):
    return list(transcribe_with_speakers(transcribe_stub, sources, on_error, speakers))


def list_turn_speakers(samples, speakers="auto", **options):
    """Return the speaker number in the middle of each turn."""
    (transcript,) = label_sources([AudioArray(samples, **options)], speakers)
    numbers = [int(segment.speaker.split()[1]) for segment in transcript.segments for _ in segment.words]
    return numbers[WORDS_PER_TURN // 2 :: WORDS_PER_TURN]


def list_speakers(transcripts):
    return [segment.speaker for transcript in transcripts for segment in transcript.segments]


def save_labeled(source, output_directory, format, speakers=2):
    (path,) = save_transcripts(partial(label_sources, speakers=speakers), [source], OPTIONS, output_directory, format)
    return path


def read_lines(path):
    return [(utterance.audio.start, utterance.speaker, utterance.is_draft) for utterance in read_utterances(path)]


@pytest.mark.parametrize("voices", [[0, 0, 0, 0], [0, 1, 0, 1, 0, 1], [0, 1, 2, 0, 2, 1, 0, 1, 2]])
@pytest.mark.parametrize("is_count_given", [False, True])
def test_voices_are_numbered_by_first_turn(voices, is_count_given):
    speakers = len(set(voices)) if is_count_given else "auto"
    assert list_turn_speakers(create_conversation(voices), speakers) == [voice + 1 for voice in voices]


def test_segments_are_cut_at_changes_of_speaker():
    source = AudioArray(create_conversation([0, 1, 0, 1]))
    (original,), (labeled,) = label_sources([source], None), label_sources([source], 2)
    assert [segment.start for segment in labeled.segments] == pytest.approx([0, 6, 12, 18], abs=WORD_SECONDS)
    assert tuple(word for segment in labeled.segments for word in segment.words) == original.segments[0].words
    assert all(segment.text.split() == [word.word for word in segment.words] for segment in labeled.segments)
    assert replace(labeled, segments=original.segments) == original


def test_cutting_keeps_the_spacing_of_unspaced_scripts():
    def transcribe(sources, _):
        words = tuple(Word("天地"[index % 2], index / 2, index / 2 + 0.45, 0.5) for index in range(24))
        yield Transcript.from_segments("a", [Segment(0, 12, " ".join(["天地天地"] * 6), "x", words)], 12, "x")

    source = AudioArray(create_conversation([0, 0], [(0, -20), (-20, 0)]))
    (transcript,) = transcribe_with_speakers(transcribe, [source], None, 2)
    assert [segment.text for segment in transcript.segments] == ["天地天地 天地天地 天地天地"] * 2


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param((0, -8), (-8, 0), id="strong crosstalk"),
        pytest.param((0, -24), (-12, -12), id="unequal gains"),
        pytest.param((0, -200), (-200, 0), id="no crosstalk"),
        pytest.param((0, -200, -15, -8), (-15, -200, 0, -8), id="unused channel and room microphone"),
    ],
)
@pytest.mark.parametrize("speakers", [2, "auto"])
def test_channels_separate_identical_voices(first, second, speakers):
    samples = create_conversation([0] * 4, [first, second, first, second])
    assert list_turn_speakers(samples, speakers) == [1, 2, 1, 2]


@pytest.mark.parametrize("pan_db", [0, 3, 7])
def test_stereo_recording_is_labeled_by_voice(pan_db):
    voices = [0, 1, 2, 0, 2, 1, 0, 1, 2]
    gains = [(0, -pan_db) if voice else (-pan_db, 0) for voice in voices]
    assert list_turn_speakers(create_conversation(voices, gains)) == [voice + 1 for voice in voices]


@pytest.mark.parametrize(
    ("gains", "channel"),
    [
        pytest.param([(0, -200), (-12, -200)], None, id="one speaker beside an unused channel"),
        pytest.param([(0, -10), (-10, 0)], 1, id="selected channel"),
    ],
)
def test_channels_do_not_decide(gains, channel):
    source = AudioArray(create_conversation([0] * 4, gains * 2), channel=channel)
    (transcript,) = label_sources([source], None)
    assert cluster_channels(read_word_features(source, transcript.segments[0].words)) is None


@pytest.mark.parametrize("shape", [100, SAMPLE_RATE, 5 * SAMPLE_RATE, (5 * SAMPLE_RATE, 2)])
def test_short_or_silent_audio_has_one_speaker(shape, caplog):
    assert list_speakers(label_sources([AudioArray(np.zeros(shape))], 2)) == ["Speaker 1"]
    assert "found only 1 of 2 speakers" in caplog.text


def test_intervals_of_a_file_share_labels_despite_other_sources(tmp_path):
    path, errors = write_conversation(tmp_path / "talk.wav", [0, 1, 0, 1]), []
    sources = [Recording(path, start, start + TURN_SECONDS) for start in (6, 0, 18, 12)]
    sources[2:2] = [Recording(tmp_path / "missing.wav"), AudioArray(create_conversation([1]))]
    transcripts = label_sources([*sources, Recording(path, 99, 100)], on_error=errors.append)
    assert list_speakers(transcripts) == [f"Speaker {number}" for number in (2, 1, 1, 2, 1)]
    assert len(errors) == 2


def test_names_of_a_table_are_kept_and_extend_to_unnamed_rows(tmp_path):
    write_conversation(tmp_path / "talk.wav", [0, 1, 0, 1])
    rows = [f"talk.wav\t{6 * index}\t{6 * index + 6}\t{name}\tx" for index, name in enumerate(["Ana", "", "", ""])]
    (table := tmp_path / "talk.tsv").write_text("\n".join(["path\tstart\tend\tspeaker\ttext", *rows]))
    assert list_speakers(label_sources(read_recordings(table), 2)) == ["Ana", "Speaker 1", "Ana", "Speaker 1"]
    assert list_speakers(label_sources(read_recordings(table), None)) == [None] * 4


@pytest.mark.parametrize("prefix", ["tx@", ""])
def test_names_of_tiers_are_kept(tmp_path, prefix):
    write_conversation(tmp_path / "talk.wav", [0, 0])
    path = write_elan_tiers(tmp_path / "talk.eaf", {f"{prefix}Ana": [(0, 6, "")], f"{prefix}Bo": [(6, 12, "")]})
    recordings = read_recordings(path, replace(OPTIONS, tiers=["*"]))
    assert list_speakers(label_sources(recordings)) == ["Ana", "Bo"]


def test_filling_keeps_the_speakers_of_tiers(tmp_path):
    write_conversation(tmp_path / "talk.wav", [0, 1, 0])
    path = write_elan_tiers(tmp_path / "talk.eaf", {"tx@Ana": [(0, 6, ""), (6, 12, "")], "tx@Bo": [(12, 18, "")]})
    assert read_lines(save_labeled(path, tmp_path, "eaf")) == [(0, "Ana", True), (6, "Ana", True), (12, "Bo", True)]


@pytest.mark.parametrize("format", ["eaf", "textgrid"])
def test_filling_divides_an_unnamed_tier_and_refilling_keeps_corrections(tmp_path, format):
    write_conversation(tmp_path / "talk.wav", [0, 1, 0, 1])
    segments = [(start, start + 6, "sounding") for start in (0, 6, 12, 18)]
    if format == "eaf":
        path = write_elan_tiers(tmp_path / "talk.eaf", {"tx": segments})
    else:
        path = write_textgrid(tmp_path / "talk.TextGrid", {"tx": segments}, end=24)
    copy_path = save_labeled(path, tmp_path, format)
    expected = [(0, "Speaker 1", True), (6, "Speaker 2", True), (12, "Speaker 1", True), (18, "Speaker 2", True)]
    assert read_lines(copy_path) == expected

    edit_annotations(copy_path, "newtongue@Speaker 2", {0: "corrected"})
    expected[1] = (6, "Speaker 2", False)
    for speakers in (2, None):
        assert read_lines(save_labeled(copy_path, tmp_path, format, speakers)) == expected


def test_filling_a_file_without_segments_adds_a_tier_for_each_speaker(tmp_path):
    write_conversation(tmp_path / "talk.wav", [0, 1, 0, 1])
    copy_path = save_labeled(write_elan_tiers(tmp_path / "talk.eaf", {"tx": []}), tmp_path, "eaf")
    lines = read_lines(copy_path)
    assert [line[1:] for line in lines] == [("Speaker 1", True), ("Speaker 2", True)] * 2
    assert read_lines(save_labeled(copy_path, tmp_path, "eaf")) == lines


@pytest.mark.parametrize("format", ["txt", "jsonl", "srt", "vtt", "eaf", "textgrid"])
def test_labeled_output_is_read_as_a_draft(tmp_path, format):
    path = save_labeled(write_conversation(tmp_path / "talk.wav", [0, 1]), tmp_path, format)
    with pytest.raises(DataError, match="unchanged machine drafts"):
        read_languages({"x": tmp_path if format == "txt" else path})


def test_text_has_a_line_per_turn_whose_label_is_not_trained_on():
    turns = [("ba", "Speaker 1"), ("di", "Speaker 1"), ("ko", "Speaker 2")]
    segments = [Segment(index, index + 1, text, "x", (), speaker=name) for index, (text, name) in enumerate(turns)]
    text = render(Transcript.from_segments("a", segments, 3, "x"))
    assert text == "Speaker 1: ba di\nSpeaker 2: ko\n"
    assert Orthography().normalize(text) == "ba di ko"


def test_each_turn_on_standard_output_names_its_recording(tmp_path):
    paths = [write_conversation(tmp_path / name, [0, 1]) for name in ("a.wav", "b.wav")]
    lines = "".join(render_transcripts(partial(label_sources, speakers=2), paths, OPTIONS, "txt")).splitlines()
    expected = [f"{path}\tSpeaker {number}" for path, number in product(paths, (1, 2))]
    assert [line.partition(": ")[0] for line in lines] == expected


def test_command_labels_segments_only_with_the_option(run, trained_model_dir, tmp_path):
    turns = [np.outer(synthesize_tones("abc de", "abcde"), gains) for gains in ((1, 0.2), (0.2, 1))]
    soundfile.write(path := tmp_path / "talk.wav", np.concatenate(turns), SAMPLE_RATE)
    command = "transcribe", trained_model_dir, path, "--format", "jsonl", "--greedy"
    labeled, plain = (json.loads(run(*command, *options).out) for options in (["--speakers", "2"], []))
    assert [segment["speaker"] for segment in labeled["segments"]] == ["Speaker 1", "Speaker 2"]
    assert labeled["text"] == plain["text"]
    assert all("speaker" not in segment for segment in plain["segments"])


@pytest.mark.parametrize("speakers", [0, 65, "two"])
def test_invalid_speaker_count_is_refused(trained_model_dir, speakers):
    with pytest.raises(DataError, match="--speakers must be auto or a number from 1 to 64"):
        Model.open(trained_model_dir).transcribe(np.zeros(SAMPLE_RATE), speakers=speakers, greedy=True)


def test_features_do_not_depend_on_block_sizes():
    waveform = synthesize_turn(0, 0)[:SAMPLE_RATE]
    whole, streamed = (compute_voice_features(blocks) for blocks in ([waveform], np.split(waveform, [7, 500, 9001])))
    np.testing.assert_allclose(streamed.cepstra, whole.cepstra, atol=1e-2)


@pytest.mark.parametrize("frequency", [80, 150, 300])
def test_pitch_of_a_sawtooth(frequency):
    waveform = (np.arange(SAMPLE_RATE) * frequency / SAMPLE_RATE % 1).astype(np.float32)
    assert np.median(compute_voice_features([waveform]).pitches[2:]) == pytest.approx(12 * np.log2(frequency), abs=0.5)


@pytest.mark.parametrize("seed", range(5))
def test_viterbi_equals_brute_force(seed):
    scores = np.random.default_rng(seed).standard_normal((6, 3))
    expected = max(
        product(range(3), repeat=6), key=lambda path: scores[range(6), path].sum() - np.count_nonzero(np.diff(path))
    )
    assert tuple(decode_speakers(scores, np.zeros(6), 1.0)) == expected
