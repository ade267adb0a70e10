import av
import numpy as np
import pytest
import soundfile

from newtongue import AudioError
from newtongue.audio import SAMPLE_RATE, AudioArray, Recording


def generate_beep(sample_rate, onset_seconds=12.0, total_seconds=14):
    """Return silence with a 0.5 s tone at `onset_seconds`."""
    waveform = np.zeros(sample_rate * total_seconds, np.float32)
    start, length = int(onset_seconds * sample_rate), sample_rate // 2
    waveform[start : start + length] = 0.5 * np.sin(2 * np.pi * 440 * np.arange(length) / sample_rate)
    return waveform


def find_onset_seconds(waveform):
    return np.argmax(np.abs(waveform) > 0.2) / SAMPLE_RATE


def encode_audio(path, waveform, sample_rate, codec, delay_seconds=0):
    """Encode with PyAV. With `delay_seconds`, add a video stream that starts that long before the audio."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, sample_rate, layout="mono")
        if delay_seconds:
            video = container.add_stream("mpeg4", 5, width=16, height=16)
            container.mux([*video.encode(av.VideoFrame(16, 16, "yuv420p")), *video.encode()])
        frame = av.AudioFrame.from_ndarray(waveform[None], format="fltp", layout="mono")
        frame.rate, frame.pts = sample_rate, delay_seconds * sample_rate
        container.mux([*stream.encode(frame), *stream.encode()])


@pytest.mark.parametrize(
    ("name", "sample_rate", "codec"),
    [
        ("a.wav", 8000, None),
        ("a.flac", 44_100, None),
        ("ẹ.ogg", 22_050, None),
        ("a.mp3", 44_100, "libmp3lame"),
        ("a.m4a", 44_100, "aac"),
        ("a.webm", 48_000, "libopus"),
    ],
)
def test_decoding_preserves_timing_for_each_format_and_sample_rate(tmp_path, name, sample_rate, codec):
    path = tmp_path / name
    if codec:
        encode_audio(path, generate_beep(sample_rate), sample_rate, codec)
    else:
        soundfile.write(path, generate_beep(sample_rate), sample_rate)
    waveform, interval = Recording(path).load(), Recording(path, 11.5, 13.0).load()
    assert len(waveform) / SAMPLE_RATE == pytest.approx(14, abs=0.05)
    assert find_onset_seconds(waveform) == pytest.approx(12, abs=0.01)
    assert len(interval) == pytest.approx(1.5 * SAMPLE_RATE, abs=2)
    assert find_onset_seconds(interval) == pytest.approx(0.5, abs=0.01)
    with pytest.raises(AudioError, match="ends before the start time"):
        Recording(path, 11_500, 13_000).load()


def test_video_times_are_relative_to_the_first_video_frame(tmp_path):
    encode_audio(tmp_path / "a.mkv", generate_beep(48_000), 48_000, "aac", delay_seconds=2)
    assert find_onset_seconds(Recording(tmp_path / "a.mkv").load()) == pytest.approx(14, abs=0.03)


def test_antiphase_channels_do_not_cancel(tmp_path):
    waveform = generate_beep(SAMPLE_RATE)
    soundfile.write(tmp_path / "a.wav", np.stack([waveform, -waveform], 1), SAMPLE_RATE, "FLOAT")
    np.testing.assert_allclose(Recording(tmp_path / "a.wav").load(), waveform, atol=1e-6)


def test_channel_selects_one_channel(tmp_path):
    stereo = np.stack([generate_beep(SAMPLE_RATE, 1), generate_beep(SAMPLE_RATE, 5)], 1)
    soundfile.write(tmp_path / "a.wav", stereo, SAMPLE_RATE)
    assert find_onset_seconds(Recording(tmp_path / "a.wav", channel=2).load()) == pytest.approx(5, abs=0.01)
    with pytest.raises(AudioError, match="no channel 3"):
        Recording(tmp_path / "a.wav", channel=3).load()


def test_array_decoding_is_independent_of_dtype_and_channel_axis():
    waveform = generate_beep(SAMPLE_RATE)
    stereo = np.stack([waveform, waveform])
    for array in (stereo, stereo.T, (waveform * 2**15).astype(np.int16), waveform.astype(np.float64)):
        np.testing.assert_allclose(np.concatenate(list(AudioArray(array).iter_blocks())), waveform, atol=1e-4)


def test_zero_byte_file_is_an_empty_recording(tmp_path):
    (tmp_path / "a.wav").touch()
    assert len(Recording(tmp_path / "a.wav").load()) == 0


def test_audio_errors_include_the_file_name(tmp_path):
    (tmp_path / "text.wav").write_text("not audio")
    soundfile.write(tmp_path / "nan.wav", np.full(100, np.nan), SAMPLE_RATE, "FLOAT")
    for name in ("text.wav", "nan.wav", "missing.wav"):
        with pytest.raises(AudioError, match=name):
            Recording(tmp_path / name).load()


def encode_noisy_beep(path, codec):
    """Encode a beep over noise, which keeps the bit rate even, and return the file's bytes."""
    waveform = generate_beep(48_000) + 0.01 * np.random.default_rng(0).standard_normal(14 * 48_000, np.float32)
    if codec:
        encode_audio(path, waveform, 48_000, codec)
    else:
        soundfile.write(path, waveform, 48_000)
    return path.read_bytes()


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp3", "libmp3lame"), ("a.m4a", "aac"), ("a.opus", "libopus"), ("a.flac", None)],
)
def test_damaged_packets_are_counted_and_later_times_hold(tmp_path, caplog, name, codec):
    data = encode_noisy_beep(path := tmp_path / name, codec)
    expected_onset, middle, size = find_onset_seconds(Recording(path).load()), len(data) // 2, len(data) // 25
    path.write_bytes(data[:middle] + bytes(size) + data[middle + size :])
    assert find_onset_seconds(Recording(path).load()) == pytest.approx(expected_onset, abs=0.03)
    assert 11 + find_onset_seconds(Recording(path, 11, 13).load()) == pytest.approx(expected_onset, abs=0.03)
    assert caplog.text.count("replaced with silence") == 1


def test_padding_after_the_last_mp3_frame_adds_no_time(tmp_path):
    data = encode_noisy_beep(path := tmp_path / "a.mp3", "libmp3lame")
    path.write_bytes(data + bytes(4096))
    assert Recording(path).read_info().seconds == pytest.approx(14, abs=0.05)
    assert len(Recording(path).load()) / SAMPLE_RATE == pytest.approx(14, abs=0.05)


@pytest.mark.parametrize(("name", "codec"), [("a.mp3", "libmp3lame"), ("a.opus", "libopus"), ("a.ogg", None)])
def test_concatenated_files_are_read_to_the_end(tmp_path, name, codec):
    data = encode_noisy_beep(path := tmp_path / name, codec)
    path.write_bytes(2 * data)
    assert Recording(path).read_info().seconds == pytest.approx(28, abs=0.15)
    assert len(Recording(path).load()) / SAMPLE_RATE == pytest.approx(28, abs=0.15)
    assert find_onset_seconds(Recording(path, 25, 27).load()) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("declared_bytes", [0, 32_000])
def test_wav_is_read_beyond_a_stale_data_size(tmp_path, declared_bytes):
    soundfile.write(path := tmp_path / "a.wav", generate_beep(SAMPLE_RATE), SAMPLE_RATE)
    data = path.read_bytes()
    path.write_bytes(data[:40] + declared_bytes.to_bytes(4, "little") + data[44:])
    assert Recording(path).read_info().seconds == pytest.approx(14)
    assert find_onset_seconds(Recording(path, 11, 13).load()) == pytest.approx(1, abs=0.001)


def test_metadata_after_the_wav_samples_is_not_audio(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", np.zeros(SAMPLE_RATE), SAMPLE_RATE)
    path.write_bytes(path.read_bytes() + b"iXML" + (8000).to_bytes(4, "little") + b"x" * 8000)
    assert len(Recording(path).load()) == SAMPLE_RATE


@pytest.mark.parametrize(("name", "codec"), [("a.mp3", "libmp3lame"), ("a.flac", None)])
def test_truncated_file_has_the_duration_of_its_contents(tmp_path, name, codec):
    data = encode_noisy_beep(path := tmp_path / name, codec)
    path.write_bytes(data[: len(data) // 2])
    info = Recording(path).read_info()
    assert info.truncated
    assert info.seconds == pytest.approx(7, abs=0.3)


def test_any_interval_of_an_mpeg_program_stream_is_read(tmp_path, caplog):
    encode_noisy_beep(path := tmp_path / "a.mpg", "mp2")
    expected_onset = find_onset_seconds(Recording(path).load())
    for start in np.arange(8.1, 12, 0.4).tolist():
        assert start + find_onset_seconds(Recording(path, start).load()) == pytest.approx(expected_onset, abs=0.03)
    assert not caplog.text


def test_default_track_is_decoded(tmp_path):
    with av.open(path := tmp_path / "a.mkv", "w") as container:
        streams = [container.add_stream("flac", SAMPLE_RATE, layout="mono") for _ in range(2)]
        streams[1].disposition = av.stream.Disposition.default
        for onset_seconds, stream in enumerate(streams, 1):
            frame = av.AudioFrame.from_ndarray(generate_beep(SAMPLE_RATE, onset_seconds, 3)[None], "fltp", "mono")
            frame.rate, frame.pts = SAMPLE_RATE, 0
            container.mux([*stream.encode(frame), *stream.encode()])
    assert find_onset_seconds(Recording(path).load()) == pytest.approx(2, abs=0.01)
