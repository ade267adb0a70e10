"""The tier, recording and channel that the readers choose, and the markup that belongs to a format."""

import logging
import unicodedata

import pytest
from corpus_files import read_texts, summarize_utterances, write_audio, write_elan_tiers, write_files, write_textgrid

from newtongue import DataError
from newtongue.data import ReadOptions, read_languages, read_utterances

DIALOGUE = {"tx@A": [(0, 2, "mina toka")], "tx@B": [(1, 3, "sulu wanu")]}
TRAIN_OPTIONS = ReadOptions(split="train")


def read_sources(path, **options):
    utterances = read_utterances(path, ReadOptions(**options))
    return [(utterance.audio.path.name, utterance.audio.channel) for utterance in utterances]


@pytest.fixture
def directory(tmp_path):
    """A directory with talk.wav, which lasts 3 s."""
    return write_audio(tmp_path / "talk.wav", 3).parent


def test_flex_title_is_not_the_transcript(directory, caplog):
    tiers = {
        "interlinear-text-title-en": [(0, 3, "A story")],
        "A_phrase-gls-en": [(0, 2, "I went")],
        "A_word-txt-id": [(0, 1, "mina"), (1, 2, "toka")],
    }
    path = write_elan_tiers(directory / "talk.eaf", tiers)
    with caplog.at_level(logging.INFO, "newtongue"):
        assert [utterance.text for utterance in read_languages({"x": path})["x"]] == ["mina", "toka"]
    assert f"using tier 'A_word-txt-id' with {directory / 'talk.wav'} (2 lines)" in caplog.text


def test_tier_that_contradicts_the_word_tier_needs_confirmation(directory):
    tiers = {"English": [(0, 3, "A story")], "words": [(0, 1, "mina"), (1, 2, "toka")]}
    with pytest.raises(DataError, match="which tier"):
        read_utterances(write_elan_tiers(directory / "talk.eaf", tiers))


def test_speakers_are_paired_with_recordings_by_name(tmp_path):
    names = [write_audio(tmp_path / f"talk_{speaker}.wav", 3).name for speaker in "BA"]
    path = write_elan_tiers(tmp_path / "talk.eaf", DIALOGUE, names)
    assert read_sources(path) == [("talk_A.wav", None), ("talk_B.wav", None)]
    assert not any(utterance.overlap_seconds for utterance in read_utterances(path))
    (tmp_path / "talk_B.wav").unlink()
    assert read_sources(path, tiers="tx@A") == [("talk_A.wav", None)]
    with pytest.raises(DataError, match=r"talk_B\.wav was not found"):
        read_utterances(path)


def test_speakers_are_paired_with_recordings_by_level(tmp_path):
    write_audio(tmp_path / "tr1.wav", 3, [(0, 1, 0.02), (1, 3, 0.4)])
    write_audio(tmp_path / "tr2.wav", 3, [(0, 2, 0.2), (2, 3, 0.01)])
    path = write_elan_tiers(tmp_path / "talk.eaf", DIALOGUE, ["tr1.wav", "tr2.wav"])
    assert read_sources(path) == [("tr2.wav", None), ("tr1.wav", None)]


def test_unclear_pairing_is_resolved_by_the_tier_option(tmp_path):
    names = [write_audio(tmp_path / name, 3).name for name in ("tr1.wav", "tr2.wav")]
    path = write_elan_tiers(tmp_path / "talk.eaf", DIALOGUE, names)
    with pytest.raises(DataError, match=r"which of tr1\.wav, tr2\.wav .* --tier 'tx@A=tr1\.wav'"):
        read_utterances(path)
    assert read_sources(path, tiers=["tx@A=*2.wav", "tx@B=tr1.wav"]) == [("tr2.wav", None), ("tr1.wav", None)]


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ([(1, 3, 0.3)], [(0, 2, 0.3)], [2, 1]),
        # Crosstalk, and a right channel with a fifth of the gain.
        ([(0, 2, 0.5), (2, 3, 0.12)], [(0, 1, 0.025), (1, 3, 0.1)], [1, 2]),
        # A stereo pair, and a channel with no microphone.
        ([(0, 2, 0.3), (2, 3, 0.25)], [(0, 2, 0.25), (2, 3, 0.3)], [None, None]),
        ([(0, 2, 0.5), (2, 3, 0.05)], [(0, 3, 0.001)], [None, None]),
    ],
)
def test_each_speaker_is_read_from_the_active_channel(tmp_path, left, right, expected):
    write_audio(tmp_path / "talk.wav", 3, left, right)
    path = write_textgrid(tmp_path / "talk.TextGrid", DIALOGUE, 3)
    assert [channel for _, channel in read_sources(path)] == expected
    assert [channel for _, channel in read_sources(path, tiers="tx@B")] == expected[1:]
    assert [channel for _, channel in read_sources(path, channel=2)] == [2, 2]


def test_overlapped_lines_are_measured_and_left_out_of_training(tmp_path, caplog):
    write_audio(tmp_path / "talk.wav", 9)
    tiers = {"tx@A": [(0.2, 2.8, "a"), (3, 6.1, "c")], "tx@B": [(0.4, 2.6, "b"), (6, 9, "d")]}
    path = write_elan_tiers(tmp_path / "talk.eaf", tiers)
    rows = "".join(f"talk.wav,{start},{end},{text},{name}\n" for name in tiers for start, end, text in tiers[name])
    table = write_files(tmp_path, {"rows.csv": f"path,start,end,text,speaker\n{rows}"}) / "rows.csv"
    assert [utterance.overlap_seconds for utterance in read_utterances(path)] == [2.2, 2.2, 0.1, 0.1]
    assert read_utterances(path, ReadOptions(tiers="tx@A"))[0].is_overlapped
    for source in (path, table):
        assert [utterance.text for utterance in read_languages({"x": source}, TRAIN_OPTIONS)["x"]] == ["c", "d"]
    assert "left out 2 lines that another speaker overlaps for 4.4 s" in caplog.text


def test_recording_must_be_long_enough_for_its_annotations(tmp_path):
    path = write_elan_tiers(tmp_path / "day2" / "story.eaf", {"tx": [(0, 2, "a"), (4, 5, "b")]}, ["ZOOM0001.WAV"])
    write_audio(tmp_path / "ZOOM0001.WAV", 3)
    with pytest.raises(DataError, match=r"end at 5\.0 s, but .*ZOOM0001\.WAV lasts 3\.0 s"):
        read_utterances(path)
    write_audio(tmp_path / "day2" / "ZOOM0001.WAV", 3)
    write_audio(tmp_path / "day2" / "story.wav", 5)
    assert read_sources(path)[0] == ("story.wav", None)


@pytest.mark.parametrize(("link_form", "file_form"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_link_is_found_in_another_unicode_form_and_case(tmp_path, link_form, file_form):
    audio_path = write_audio(tmp_path / unicodedata.normalize(file_form, "été/récit.WAV"), 3)
    path = write_elan_tiers(tmp_path / "x.eaf", DIALOGUE, [unicodedata.normalize(link_form, "été/récit.wav")])
    assert read_utterances(path)[0].audio.path.samefile(audio_path)


def write_short_textgrid(directory, body):
    header = 'File type = "ooTextFile"\nObject class = "TextGrid"\n\n'
    return write_files(directory, {"talk.TextGrid": header + body}) / "talk.TextGrid"


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [("6.25e-02", "3", (0.0625, 1)), ("-0.5", "3", (0, 1)), ("-1", "2", (0, 2))],
    ids=["exponent", "negative", "preserved times"],
)
def test_textgrid_numbers_are_read_as_praat_reads_them(directory, start, end, expected):
    tier = f'"IntervalTier" "tx" {start} {end} 2 ! 7 "comment"\n{start} 1 "say\n""ka""" 1 {end} ""'
    path = write_short_textgrid(directory, f"{start} {end} <exists> 1 {tier}")
    assert summarize_utterances(read_utterances(path)) == [("talk.wav", *expected, 'say "ka"')]


def test_praat_labels_and_trigraphs_are_not_letters(directory):
    intervals = [(0, 1, "silent"), (1, 2, r"\nga\ef t\cta\:f e\'^ \bs \zz"), (2, 3, "sounding")]
    path = write_textgrid(directory / "talk.TextGrid", {"silences": intervals}, 3)
    assert read_texts(path) == ["ŋaɛ tɔaː é \\ \\zz"]
    segments = read_utterances(path, ReadOptions(transcribed=False, empty_segments=True))
    assert summarize_utterances(segments) == [("talk.wav", 2, 3, "")]


@pytest.mark.parametrize(
    ("cues", "expected"),
    [
        (
            [(0, 0.99, " \na<00:00:00.500><c> b</c>"), (0.99, 1, "a b\n "), (1, 2, "a b\nc"), (2, 3, "c\nc")],
            ["a b", "c", "c"],
        ),
        ([(0, 1, "no"), (1, 2, "no"), (2, 3, "a\nb")], ["no", "no", "a b"]),
        ([(0, 1, r"{\an8}{y:i}a\Nb<br/><span class=x>c</span> <ruby>d<rt>e</rt></ruby>")], ["a b c d"]),
    ],
    ids=["rolling", "spoken twice", "tags"],
)
def test_subtitles_give_each_spoken_line_once(directory, cues, expected):
    blocks = "".join(f"00:{start:06.3f} --> 00:{end:06.3f}\n{text}\n\n" for start, end, text in cues)
    assert read_texts(write_files(directory, {"talk.vtt": f"WEBVTT\n\n{blocks}"})) == expected


def test_chat_gives_the_audible_words_of_timed_utterances(directory, caplog):
    lines = [
        "@UTF8\n@Begin\n@Participants:\tANA Adult, BEN Adult\n@Media:\ttalk, audio",
        "*ANA:\tmi(na) [/] mina &=laughs \x150_500\x15\n\tto+ka@s (.) ↑lo [: lomi] +... \x15500_1000\x15\n%com:\tnote",
        "*BEN:\t0 [=! nods] . \x151000_1500\x15\n*BEN:\tsulu www \x152000_3000\x15\n*ANA:\tuntimed .\n@End\n",
    ]
    utterances = read_utterances(write_files(directory, {"session.cha": "\n".join(lines)}))
    assert summarize_utterances(utterances) == [("talk.wav", 0, 1, "mi mina to ka lo"), ("talk.wav", 2, 3, "sulu xxx")]
    assert [utterance.speaker for utterance in utterances] == ["ANA", "BEN"]
    assert "left out 1 utterances with no time bullet" in caplog.text


def test_flextext_is_read_if_it_has_times(directory):
    def write_flextext(attributes):
        words = "".join(f'<word><item type="txt" lang="qaa">{word}</item></word>' for word in ("mina", "toka"))
        phrase = f'<phrase {attributes}><words>{words}</words><item type="gls" lang="en">I went</item></phrase>'
        text = f"<interlinear-text><paragraphs><paragraph><phrases>{phrase}</phrases></paragraph></paragraphs>"
        return write_files(directory, {"talk.flextext": f"<document>{text}</interlinear-text></document>"})

    utterances = read_utterances(write_flextext('begin-time-offset="500" end-time-offset="2000"'))
    assert summarize_utterances(utterances) == [("talk.wav", 0.5, 2, "mina toka")]
    with pytest.raises(DataError, match="no phrase has times; in ELAN"):
        read_utterances(write_flextext(""))
