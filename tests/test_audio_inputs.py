"""Audio as bytes, file objects and standard input."""

import io
import json
import os
import sys
import tempfile

import numpy as np
import pytest
import soundfile
from test_audio import encode_audio, generate_beep

from newtongue import AudioError, Model
from newtongue.audio import SAMPLE_RATE, Recording, file_objects


class UnseekableFile(io.BytesIO):
    def seekable(self):
        return False

    def seek(self, *_):
        raise io.UnsupportedOperation("seek")


@pytest.fixture(scope="module")
def model(trained_model_dir):
    return Model.open(trained_model_dir)


@pytest.fixture
def clip_path(tone_corpora):
    return tone_corpora / "one" / "test0.wav"


@pytest.mark.parametrize("file_class", [io.BytesIO, UnseekableFile])
@pytest.mark.parametrize(
    ("name", "codec"), [("a.flac", "flac"), ("a.opus", "libopus"), ("a.mp3", "libmp3lame"), ("a.m4a", "aac")]
)
def test_file_object_decodes_like_the_path(tmp_path, file_class, name, codec):
    encode_audio(path := tmp_path / name, generate_beep(SAMPLE_RATE, 0.5, 2), SAMPLE_RATE, codec)
    recording = Recording.from_file(file_class(path.read_bytes()), "<file>")
    assert recording.read_info() == Recording(path).read_info()
    np.testing.assert_array_equal(recording.load(), Recording(path).load())


def test_bytes_and_file_objects_transcribe_like_the_path(model, clip_path):
    data, expected = clip_path.read_bytes(), model.transcribe(clip_path).segments
    with clip_path.open("rb") as file, tempfile.NamedTemporaryFile() as written_file:
        written_file.write(data)
        inputs = [data, bytearray(data), memoryview(data), file, written_file]
        assert expected
        assert [model.transcribe(audio).segments for audio in inputs] == [expected] * 5
        assert [transcript.segments for transcript in model.transcribe_all(inputs)] == [expected] * 5
        assert [transcript.audio for transcript in model.transcribe_all(file)] == [str(clip_path)]
        assert (file.tell(), written_file.tell()) == (0, len(data))


def test_long_unseekable_file_has_no_named_copy(clip_path, tmp_path, monkeypatch):
    monkeypatch.setattr(file_objects, "MAX_MEMORY_BYTES", 100)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    recording = Recording.from_file(UnseekableFile(clip_path.read_bytes()), "<file>")
    np.testing.assert_array_equal(recording.load(), Recording(clip_path).load())
    assert os.name == "nt" or not list(tmp_path.iterdir())


def test_read_error_is_raised_instead_of_truncating_the_audio():
    class FailingFile(io.BytesIO):
        def read(self, size=-1):
            if size and self.tell() > 200_000:
                raise ConnectionResetError("connection reset")
            return super().read(size)

    soundfile.write(buffer := io.BytesIO(), generate_beep(SAMPLE_RATE), SAMPLE_RATE, format="WAV")
    with pytest.raises(AudioError, match=r"remote.wav: cannot be read \(connection reset\)"):
        Recording.from_file(FailingFile(buffer.getvalue()), "remote.wav").load()


def test_invalid_inputs_name_the_cause(model):
    (closed_file := io.BytesIO(b"RIFF")).close()
    for audio, message in [(b"RIFF", "<bytes>: cannot be decoded"), (io.StringIO(), "'rb'"), (closed_file, "closed")]:
        with pytest.raises(AudioError, match=message):
            model.transcribe(audio)


def test_commands_read_standard_input(run, trained_model_dir, clip_path, tmp_path, monkeypatch):
    def run_with_input(command, *arguments, **options):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(UnseekableFile(clip_path.read_bytes())))
        return run(command, trained_model_dir, "-", *arguments, **options)

    text = run("transcribe", trained_model_dir, clip_path).out
    for command, *arguments in [("transcribe", "--format=jsonl"), ("identify", "--json"), ("align", text.strip())]:
        expected = json.loads(run(command, trained_model_dir, clip_path, *arguments).out)
        assert json.loads(run_with_input(command, *arguments).out) == expected | {"audio": "stdin"}
    run_with_input("transcribe", "--output", tmp_path)
    assert (tmp_path / "stdin.txt").read_text() == text
    assert "no channel 2" in run_with_input("align", text.strip(), "--channel=2", status=2).err
    assert "only once" in run_with_input("transcribe", "-", status=2).err
