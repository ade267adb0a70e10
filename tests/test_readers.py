import gzip
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile
from corpus_files import read_texts, summarize_utterances, write_elan, write_files, write_textgrid
from factories import SAMPLE_RATE, generate_noise

from newtongue import DataError
from newtongue.data import ReadOptions, read_recordings, read_utterances

TRAIN_OPTIONS = ReadOptions(split="train")
INTERVALS = [(1.5, 2.25, 'ɓa "ce"'), (3.0, 4.5, "null"), (61.5, 63.0, "ẹ́ <d> & e")]


def test_table_elan_textgrid_and_subtitles_give_the_same_utterances(tmp_path):
    def format_time(seconds, decimal_separator):
        return f"00:{int(seconds // 60):02}:{seconds % 60:06.3f}".replace(".", decimal_separator)

    table, srt, vtt = "path\tstart\tend\ttext\n", "", "WEBVTT\n\nNOTE hi"
    for index, (start, end, text) in enumerate(INTERVALS):
        table += f"talk.wav\t{start}\t{end}\t{text}\n"
        srt += f"{index}\r\n{format_time(start, ',')} --> {format_time(end, ',')}\r\n<i>{text}</i>\r\n\r\n"
        escaped = text.replace("&", "&amp;").replace("<", "&lt;")
        vtt += f"\n\n{format_time(start, '.')[3:]} --> {format_time(end, '.')} line:0\n<v Ada>{escaped}"
    write_files(tmp_path, {"talk.wav": "", "rows.tsv": table, "talk.ha.srt": srt, "talk.vtt": vtt})
    write_elan(tmp_path / "story.eaf", INTERVALS, {"tx": str, "ft": lambda _: "a translation"}, offset_ms=1200)
    tiers = {"Hausa": INTERVALS, "words": [(1.5, 2, "ɓa")], "Translation": INTERVALS[:1]}
    for name, format in {"talk.TextGrid": "long_textgrid", "talk.short.TextGrid": "short_textgrid"}.items():
        path = write_textgrid(tmp_path / name, tiers, format=format)
        path.write_text(path.read_text(encoding="utf-8").rstrip(), encoding="utf-16", newline="\r\n")
    expected = [("talk.wav", *interval) for interval in INTERVALS]
    for name in ("rows.tsv", "story.eaf", "talk.TextGrid", "talk.short.TextGrid", "talk.ha.srt", "talk.vtt"):
        assert summarize_utterances(read_utterances(tmp_path / name)) == expected, name


def test_ambiguous_tiers_are_listed_in_the_error(tmp_path):
    (tmp_path / "talk.wav").touch()
    path = write_elan(tmp_path / "talk.eaf", INTERVALS, {"Hausa": str, "English": lambda _: "hello there"})
    with pytest.raises(DataError, match=r"(?s)--tier.*Hausa: ɓa.*English: hello there"):
        read_utterances(path)
    assert read_texts(path, tiers="hau*") == [text for _, _, text in INTERVALS]
    with pytest.raises(DataError, match="no tier with segments matches"):
        read_texts(path, tiers=["Yoruba"])
    with pytest.raises(DataError, match="which tier"):
        read_utterances(write_elan(tmp_path / "free.eaf", INTERVALS, {"free translation": str}))


def test_tiers_that_differ_only_in_speaker_are_all_read(tmp_path):
    (tmp_path / "talk.wav").touch()
    path = write_elan(tmp_path / "two.eaf", INTERVALS[:1], {"tx@A": str, "tx@B": str.upper, "ft@A": str})
    assert {utterance.speaker for utterance in read_utterances(path)} == {"A", "B"}


def test_subdivided_annotations_are_joined_in_link_order(tmp_path):
    def format_annotation(tag, annotation_id, text, **references):
        attributes = " ".join(f'{key}="{value}"' for key, value in references.items())
        value = f"<ANNOTATION_VALUE>{text}</ANNOTATION_VALUE>"
        return f'<ANNOTATION><{tag} ANNOTATION_ID="{annotation_id}" {attributes}>{value}</{tag}></ANNOTATION>'

    def format_aligned(annotation_id, text, start, end):
        return format_annotation("ALIGNABLE_ANNOTATION", annotation_id, text, TIME_SLOT_REF1=start, TIME_SLOT_REF2=end)

    tiers = {
        "top": format_aligned("a", "", "t1", "t3"),
        "timed": format_aligned("b", "one", "t1", "t2") + format_aligned("c", "two", "t2", "t3"),
        "linked": format_annotation("REF_ANNOTATION", "e", "two", ANNOTATION_REF="a", PREVIOUS_ANNOTATION="d")
        + format_annotation("REF_ANNOTATION", "d", "one", ANNOTATION_REF="a"),
    }
    slot_values = {"t1": 'TIME_VALUE="0"', "t2": "", "t3": 'TIME_VALUE="900"'}
    slots = "".join(f'<TIME_SLOT TIME_SLOT_ID="{slot_id}" {value}/>' for slot_id, value in slot_values.items())
    body = "".join(f'<TIER TIER_ID="{name}">{annotations}</TIER>' for name, annotations in tiers.items())
    document = f"<ANNOTATION_DOCUMENT><HEADER/><TIME_ORDER>{slots}</TIME_ORDER>{body}</ANNOTATION_DOCUMENT>"
    write_files(tmp_path, {"x.mp4": "", "x.eaf": document})
    for tier in ("timed", "linked"):
        utterances = read_utterances(tmp_path / "x.eaf", ReadOptions(tiers=tier))
        assert summarize_utterances(utterances) == [("x.mp4", 0, 0.9, "one two")]


def test_broken_media_link_is_resolved_in_priority_order(tmp_path):
    (tmp_path / "notes").mkdir()
    path = write_elan(tmp_path / "notes" / "story.eaf", INTERVALS, {"tx": str}, media_name="my talk.wav")
    with pytest.raises(DataError, match=r"story\.eaf: its recording my talk\.wav was"):
        read_utterances(path)
    # Each file takes priority over the ones created before.
    for name in ("my talk.wav", "audio/my talk.wav", "notes/story.flac", "notes/my talk.wav", "notes/old/my talk.wav"):
        write_files(tmp_path, {name: ""})
        assert read_utterances(tmp_path / "notes")[0].audio.path.resolve() == tmp_path / name


@pytest.mark.parametrize("name", ["x.eaf", "x.TextGrid", "x.parquet", "x.jsonl.gz"])
def test_truncated_file_error_includes_the_file_name(tmp_path, name):
    write_elan(tmp_path / "x.eaf", INTERVALS, {"tx": str})
    write_textgrid(tmp_path / "x.TextGrid", {"tx": INTERVALS}, format="short_textgrid")
    write_files(tmp_path, {"x.wav": "", "x.jsonl.gz": gzip.compress(b"{}" * 99), "x.parquet": "PAR1" * 20})
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-25])
    with pytest.raises(DataError, match=name):
        read_utterances(tmp_path / name)


def encode_jsonl(record):
    return f"{json.dumps(record)}\n".encode()


def create_corpus_files(layout, split):
    """Return the files of one split of a corpus, with one utterance whose text is the split's name."""
    recording = {"id": split, "sources": [{"type": "file", "channels": [0], "source": f"wav/{split}.wav"}]}
    supervision = {"id": "s", "recording_id": split, "start": 0.25, "duration": 0.5, "channel": 0, "text": split}
    cut = {"id": "c", "start": 0.25, "recording": recording, "supervisions": [supervision], "type": "MonoCut"}
    return {
        "common voice": {
            f"clips/{split}.mp3": "",
            f"{split}.tsv": f"client_id\tpath\tsentence\nc\t{split}.mp3\t{split}\n",
            "invalidated.tsv": "x",
        },
        "kaldi": {
            f"wav/{split}.wav": "",
            f"data/{split}/wav.scp": f"u wav/{split}.wav\n",
            f"data/{split}/text": f"u {split}\n",
        },
        "nemo": {
            f"{split}.wav": "",
            f"{split}_manifest.json": encode_jsonl({"audio_filepath": f"{split}.wav", "duration": 1, "text": split}),
        },
        "lhotse": {
            f"wav/{split}.wav": "",
            f"manifests/x_recordings_{split}.jsonl.gz": gzip.compress(encode_jsonl(recording)),
            f"manifests/x_supervisions_{split}.jsonl.gz": gzip.compress(encode_jsonl(supervision)),
        },
        "cuts": {f"wav/{split}.wav": "", f"cuts_{split}.jsonl": encode_jsonl(cut)},
        "librispeech": {f"{split}-clean/1/2/1-2-0.flac": "", f"{split}-clean/1/2/1-2.trans.txt": f"1-2-0 {split}\n"},
        "fleurs": {f"audio/{split}/7.wav": "", f"{split}.tsv": f"12\t7.wav\t{split}\tx\tx |\t16000\tMALE\n"},
        "hugging face": {f"{split}/a.wav": "", f"{split}/metadata.csv": f"file_name,transcription\na.wav,{split}\n"},
        "sidecars": {f"{split}/a.wav": "", f"{split}/a.txt": split},
    }[layout]


@pytest.mark.parametrize(
    "layout", ["common voice", "kaldi", "nemo", "lhotse", "cuts", "librispeech", "fleurs", "hugging face", "sidecars"]
)
def test_corpus_layout_and_splits_are_detected(tmp_path, layout):
    for split in ("train", "dev", "test"):
        write_files(tmp_path, create_corpus_files(layout, split))
    assert read_texts(tmp_path, split="train") == ["train"]
    assert read_texts(tmp_path, split="test") == ["test"]
    assert sorted(read_texts(tmp_path)) == ["dev", "test", "train"]
    (utterance,) = read_utterances(tmp_path, TRAIN_OPTIONS)
    assert [recording.path for recording in read_recordings(tmp_path, TRAIN_OPTIONS)] == [utterance.audio.path]


def test_test_clips_do_not_leak_into_training_through_another_manifest(tmp_path):
    write_files(tmp_path, create_corpus_files("common voice", "test"))
    with pytest.raises(DataError, match="has no train split"):
        read_utterances(tmp_path, TRAIN_OPTIONS)
    files = {
        "validated.tsv": "path\tsentence\ntest.mp3\ttest\ngood.mp3\tgood\n",
        "clips/good.mp3": "",
        "x.csv": "path,text,split\ntest.mp3,test,Test\ngood.mp3,good,train",
    }
    write_files(tmp_path, files)
    for name in ("", "validated.tsv", "x.csv"):
        assert read_texts(tmp_path / name, split="train") == ["good"], name


def test_parquet_audio_is_read_from_embedded_bytes(tmp_path, run, trained_model_dir):
    soundfile.write(tmp_path / "a.wav", generate_noise(SAMPLE_RATE), SAMPLE_RATE)
    audio, dataset = {"bytes": (tmp_path / "a.wav").read_bytes(), "path": "a.wav"}, tmp_path / "dataset"
    dataset.mkdir()
    for split in ("train", "test"):
        rows = [{"path": "/missing.wav", "audio": audio, "sentence": f"{split} {number}"} for number in (1, 2)]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), dataset / f"{split}-00000-of-00001.parquet")
    first, second = read_utterances(dataset, TRAIN_OPTIONS)
    assert (first.text, second.text) == ("train 1", "train 2")
    # Stored replay clips are named after a hash of the embedded name.
    assert (first.audio.embedded.name, second.audio.embedded.name) == ("1-a.wav", "2-a.wav")
    assert first.audio != second.audio
    assert np.array_equal(second.audio.load(), soundfile.read(tmp_path / "a.wav", dtype="float32")[0])
    run("transcribe", trained_model_dir, dataset, "--output", tmp_path / "out")
    assert len(list((tmp_path / "out").rglob("*.txt"))) == 4


def test_lhotse_supervision_times_are_relative_to_the_cut(tmp_path):
    write_files(tmp_path, create_corpus_files("cuts", "x"))
    assert summarize_utterances(read_utterances(tmp_path / "cuts_x.jsonl")) == [("x.wav", 0.5, 1.0, "x")]


def test_kaldi_times_channel_and_speaker_are_read(tmp_path):
    files = {
        "wav/x.wav": "",
        "data/wav.scp": "r sph2pipe -f wav -p -c 2 wav/x.wav |",
        "data/segments": "u r 1.5 -1",
        "data/text": "u a b",
        "data/utt2spk": "u s",
    }
    (utterance,) = read_utterances(write_files(tmp_path, files) / "data")
    assert (utterance.audio.start, utterance.audio.end, utterance.audio.channel) == (1.5, None, 2)
    assert utterance.speaker == "s"


@pytest.mark.parametrize(
    ("command", "expected_error"),
    [
        ("flac -c -d -s 'a b.flac' |", None),
        ('/usr/bin/ffmpeg -i "a b.flac" -ar 16000 -f wav - | sox -t wav - -r 8000 -t wav -|', None),
        ("sox 'a b.flac' -t wav - speed 0.9 |", "sox speed"),
        ("sox -n -t wav - synth 3 sine 300 |", "sox synth"),
        ("touch ran.wav |", "not a plain call"),
        ("cat 'a b.flac'; touch ran.wav |", "not a plain call"),
        ("feats.ark:17", "Kaldi archive"),
    ],
)
def test_wav_scp_commands_are_parsed_and_never_executed(tmp_path, monkeypatch, command, expected_error):
    monkeypatch.chdir(write_files(tmp_path, {"a b.flac": "", "wav.scp": f"u {command}\n", "text": "u hello\n"}))
    if expected_error:
        with pytest.raises(DataError, match=rf"wav\.scp, line 1: .*{expected_error}"):
            read_utterances(tmp_path)
    else:
        assert summarize_utterances(read_utterances(tmp_path)) == [("a b.flac", 0, None, "hello")]
    assert not (tmp_path / "ran.wav").exists()


def test_only_table_of_a_directory_is_read(tmp_path):
    write_files(tmp_path, {"a.wav": "", "rows.tsv": "path\ttext\na.wav\tba\n"})
    assert read_texts(tmp_path) == ["ba"]
    with pytest.raises(DataError, match=r"pass its path: .*other\.csv"):
        read_texts(write_files(tmp_path, {"other.csv": ""}))
