"""Machine drafts are left out until a person changes or checks them. A stub stands in for the model."""

import os
import re
import shutil
from itertools import pairwise
from unicodedata import normalize
from xml.etree import ElementTree

import pympi
import pytest
from corpus_files import edit_annotations, write_audio, write_elan_tiers, write_files, write_textgrid
from hypothesis import given, settings
from hypothesis import strategies as st

from newtongue import DataError, Segment, Transcript, Word, render
from newtongue.data import ReadOptions, read_languages, read_utterances
from newtongue.data.outputs import save_transcript, save_transcripts
from newtongue.data.writers import FORMATS, render_copy
from newtongue.training.postprocess.language_model import read_language_texts
from newtongue.transcript import AlignedWord

ANNOTATION_FORMATS = ["eaf", "textgrid"]
DRAFTS = ["ba di", "ko mu", "se ta"]
SEGMENTS = [(0, 1, "manual"), (3, 4, ""), (6, 7, ""), (8, 9, "")]


def create_segment(start, end, text):
    step = (end - start) / len(parts := text.split())
    words = (Word(part, start + index * step, start + (index + 1) * step, 0.5) for index, part in enumerate(parts))
    return Segment(start, end, text, "x", tuple(words))


def create_transcript(audio_path, texts=DRAFTS):
    segments = [create_segment(3 * index, 3 * index + 1, text) for index, text in enumerate(texts)]
    return Transcript.from_segments(str(audio_path), segments, 9, "x")


def transcribe_to(output_directory, source, format, prefix="draft", **options):
    """Run `transcribe --output`. An interval's text is `prefix` and its start; one after 9 s cannot be decoded."""

    def transcribe(recordings):
        for recording in recordings:
            if recording.end is None:
                yield create_transcript(recording)
            elif recording.start < 9:
                segment = create_segment(recording.start, recording.end, f"{prefix} {recording.start:g}")
                yield Transcript.from_segments(str(recording), [segment], recording.end, "x")

    return save_transcripts(transcribe, [source], ReadOptions(empty_segments=True, **options), output_directory, format)


def read_training_texts(*sources, **options):
    corpus = read_languages({"x": sources}, ReadOptions(split="train", **options))["x"]
    return [utterance.text.strip() for utterance in sorted(corpus, key=lambda utterance: utterance.audio.start)]


def assert_only_drafts(source):
    with pytest.raises(DataError, match=r"unchanged machine drafts; .* --checked"):
        read_training_texts(source)


def write_segments(directory, format, intervals=SEGMENTS):
    if format == "eaf":
        return write_elan_tiers(directory / "talk.eaf", {"tx": intervals})
    labeled = [(start, end, text or "sounding") for start, end, text in intervals]
    pauses = [(first[1], second[0], "silent") for first, second in pairwise(intervals)]
    return write_textgrid(directory / "talk.TextGrid", {"tx": sorted(labeled + pauses)}, intervals[-1][1])


@pytest.fixture
def audio_path(tmp_path):
    return write_audio(tmp_path / "field" / "talk.wav", 9)


@pytest.mark.parametrize("format", FORMATS)
def test_draft_is_recognized_after_a_move_or_a_copy(audio_path, tmp_path, format):
    (path,) = transcribe_to(audio_path.parent, audio_path, format)
    copy_directory = shutil.copytree(path.parent, tmp_path / "copy", copy_function=shutil.copyfile)
    write_audio(tmp_path / "moved" / "story.wav", 9)
    moved_path = path.rename(tmp_path / "moved" / f"story{path.suffix}")
    for source in (copy_directory / path.name, moved_path):
        source = source if format == "jsonl" else source.parent
        assert_only_drafts(source)
        assert " ".join(read_training_texts(source, checked=True)) == " ".join(DRAFTS)
    assert read_language_texts(moved_path, ["x"]) == {"x": [(str(moved_path), "")]}
    assert read_language_texts(moved_path, ["x"], checked=True)["x"][0][1].split() == " ".join(DRAFTS).split()


@pytest.mark.parametrize("format", ["txt", "jsonl", "srt", "vtt"])
def test_edited_line_of_a_text_format_is_used(audio_path, format):
    (path,) = transcribe_to(audio_path.parent, audio_path, format)
    path.write_text(path.read_text().replace("ko mu", "ko mo", 1), encoding="utf-16", newline="\r\n")
    path = path.rename(path.with_stem("talk.ha")) if format == "srt" else path
    expected = "ko mo" if format in ("srt", "vtt") else "ba di ko mo se ta"
    assert read_training_texts(path if format == "jsonl" else path.parent) == [expected]


@pytest.mark.parametrize("format", ANNOTATION_FORMATS)
def test_changed_and_marked_lines_are_used_and_the_rest_counted(audio_path, format, caplog):
    (path,) = transcribe_to(audio_path.parent, audio_path, format)
    # The first line is corrected to the draft of the second, whose words alone are edited.
    edit_annotations(path, "utterance", {0: "ko mu", 1: " ko  mu "})
    edit_annotations(path, "word", {2: "ka"})
    edit_annotations(path, "checked", {2: "x"})
    assert read_training_texts(path) == ["ko mu", "se ta"]
    assert "left out 1 of 3 lines" in caplog.text


def test_shifted_merged_and_renamed_drafts_are_still_drafts(audio_path):
    (path,) = transcribe_to(audio_path.parent, audio_path, "eaf")
    text = path.read_text()
    path.write_text(re.sub(r'TIME_VALUE="(\d+)"', lambda match: f'TIME_VALUE="{int(match[1]) + 1500}"', text))
    assert_only_drafts(path)
    path.write_text(text.replace('"utterance"', '"Hausa"'))
    assert_only_drafts(path)
    eaf = pympi.Eaf(str(path), suppress_version_warning=True)
    eaf.remove_tiers(["Hausa", "word", "confidence", "checked"])
    eaf.add_tier("tx", "newtongue utterance")
    eaf.add_annotation("tx", 0, 4000, "ba di ko mu")
    eaf.to_file(str(path))
    assert_only_drafts(path)


@pytest.mark.parametrize("format", ANNOTATION_FORMATS)
def test_draft_without_a_record_is_recognized_by_its_words(audio_path, format):
    tiers = {
        "utterance": [(0, 1, "ba di"), (3, 4, "corrected")],
        "word": [(0, 0.5, "ba"), (0.5, 1, "di"), (3, 4, "ko")],
        "confidence": [(0, 0.5, "0.50"), (0.5, 1, "0.25"), (3, 4, "1.00")],
    }
    write = write_elan_tiers if format == "eaf" else write_textgrid
    path = write(audio_path.with_suffix(f".{format}"), tiers)
    assert read_training_texts(path) == read_training_texts(path, tiers="*") == ["corrected"]
    (copy_path,) = transcribe_to(audio_path.parent, path, format)
    assert [utterance.text for utterance in read_utterances(copy_path)] == ["draft 0", "corrected"]
    assert read_training_texts(audio_path.parent) == ["corrected"]
    # Without our confidence tier, the same names are a person's.
    del tiers["confidence"]
    assert read_training_texts(write(path, tiers)) == ["ba di", "corrected"]


@pytest.mark.parametrize("format", FORMATS)
def test_aligned_transcript_is_not_a_draft(audio_path, format):
    segment = Segment(0, 1, "ba", "x", (AlignedWord("ba", 0, 1, 0.5, ()),))
    (path,) = save_transcript(Transcript.from_segments(str(audio_path), [segment], 9, "x"), audio_path.parent, format)
    assert read_training_texts(path if format == "jsonl" else path.parent) == ["ba"]


@pytest.mark.parametrize("is_recorded", [True, False])
def test_text_file_does_not_take_precedence_over_an_elan_file(audio_path, is_recorded):
    directory = write_segments(audio_path.parent, "eaf").parent
    if is_recorded:
        transcribe_to(directory, audio_path, "txt")
    else:
        write_files(directory, {"talk.txt": "ba di"})
    write_audio(directory / "word.wav", 1).with_suffix(".txt").write_text("sidecar")
    assert sorted(read_training_texts(directory, checked=True)) == ["manual", "sidecar"]


@pytest.mark.parametrize("format", ANNOTATION_FORMATS)
def test_filled_copy_adds_only_its_corrections(audio_path, format):
    path = write_segments(audio_path.parent, format)
    (copy_path,) = transcribe_to(path.parent, path, format)
    edit_annotations(copy_path, "newtongue", {1: "corrected"})
    for sources in ([path.parent], [copy_path], [path, copy_path]):
        assert read_training_texts(*sources) == read_training_texts(*sources, tiers="tx") == ["manual", "corrected"]
    assert read_training_texts(path.parent, checked=True) == ["manual", "draft 3", "corrected", "draft 8"]
    with pytest.raises(DataError, match=r"matches x.*\n  tx: manual\n  newtongue: draft 3$"):
        read_training_texts(copy_path, tiers="x")


def test_later_edit_of_the_original_supersedes_its_filled_copy(audio_path, caplog):
    path = write_segments(audio_path.parent, "eaf")
    (copy_path,) = transcribe_to(path.parent, path, "eaf")
    os.utime(copy_path, (0, 0))
    edit_annotations(path, "tx", {0: "revised", 1: "typed"})
    assert read_training_texts(path.parent) == ["revised", "typed"]
    assert "1 lines differ between annotation files" in caplog.text


@pytest.mark.parametrize("format", ANNOTATION_FORMATS)
def test_manual_line_that_the_model_agrees_with_is_not_a_draft(audio_path, format):
    path = write_segments(audio_path.parent, format, [(0, 1, "draft 0"), (3, 4, "manual")])
    (copy_path,) = transcribe_to(path.parent, path, format)
    utterances = read_languages({"x": copy_path})["x"]
    assert [(utterance.location.tier, utterance.text) for utterance in utterances] == [
        ("tx", "draft 0"),
        ("tx", "manual"),
    ]


@pytest.mark.parametrize("format", ANNOTATION_FORMATS)
def test_refilling_replaces_only_unchanged_drafts(audio_path, format):
    segments = [(start, start + 0.5, "") for start in range(5)]
    (path,) = transcribe_to(audio_path.parent, write_segments(audio_path.parent, format, segments), format)
    edit_annotations(path, "newtongue checked", {1: "x"})
    edit_annotations(path, "newtongue word", {6: "edited"})
    edit_annotations(path, "newtongue", {0: "corrected", 4: ""})
    assert transcribe_to(path.parent, path, format, "second") == [path]
    size = len(path.read_text().splitlines())
    assert transcribe_to(path.parent, path, format, "third") == [path]
    assert len(path.read_text().splitlines()) == size
    assert read_training_texts(path, checked=True) == ["corrected", "draft 1", "third 2", "draft 3"]
    assert read_training_texts(path) == ["corrected", "draft 1"]
    assert "edited" in path.read_text()


def test_draft_deleted_from_a_copy_is_not_read_from_its_original(audio_path):
    (path,) = transcribe_to(audio_path.parent, audio_path, "eaf")
    (copy_path,) = transcribe_to(path.parent, path, "eaf")
    edit_annotations(copy_path, "utterance", {1: ""})
    assert read_training_texts(path.parent, checked=True) == ["draft 0", "draft 6"]


def test_each_speaker_is_filled_from_their_own_recording(tmp_path):
    names = [write_audio(tmp_path / f"talk_{speaker}.wav", 9).name for speaker in "AB"]
    path = write_elan_tiers(tmp_path / "talk.eaf", {"tx@A": [(0, 2, "")], "tx@B": [(1, 3, "")]}, names)
    (copy_path,) = transcribe_to(tmp_path / "out", path, "eaf", tiers="tx@A")
    (copy_path,) = transcribe_to(tmp_path / "out", copy_path, "eaf", tiers="tx@B")
    assert [(item.speaker, item.audio.path.name, item.text) for item in read_utterances(copy_path)] == [
        ("A", "talk_A.wav", "draft 0"),
        ("B", "talk_B.wav", "draft 1"),
    ]


@pytest.mark.parametrize("format", ANNOTATION_FORMATS)
def test_checked_lines_of_a_rendered_copy_supersede_the_original_lines(audio_path, format):
    path = write_segments(audio_path.parent, format)
    for texts in (["first", "second", "third"], DRAFTS[:2]):
        path.write_text(render_copy(path, create_transcript(audio_path, texts), checked=[0]))
    assert read_training_texts(path) == ["ba di"]
    assert read_training_texts(path, checked=True) == DRAFTS[:2]


@pytest.mark.parametrize("format", ANNOTATION_FORMATS)
def test_new_file_has_tiers_for_each_speaker(audio_path, format):
    transcript = Transcript.from_segments(str(audio_path), [create_segment(0, 2, text) for text in DRAFTS], 9, "x")
    path = audio_path.with_suffix(f".{format}")
    path.write_text(render(transcript, format, None, checked=[1], speakers=["", "A", "B"]))
    assert [(item.speaker, item.is_draft) for item in read_utterances(path)] == [("", True), ("A", False), ("B", True)]


def test_second_channel_gets_its_own_output_file(audio_path):
    paths = [transcribe_to(audio_path.parent, audio_path, "eaf", channel=channel) for channel in (1, 2, 1, 2)]
    assert [[path.name for path in group] for group in paths] == [["talk.eaf"], ["talk.channel2.eaf"], [], []]
    assert [item.audio.channel for item in read_utterances(audio_path.parent)] == [2, 2, 2, 1, 1, 1]


def test_transcript_with_an_unreadable_interval_is_not_saved(audio_path, caplog):
    directory = write_files(audio_path.parent, {"rows.csv": "path,start,end\ntalk.wav,0,1\ntalk.wav,400,404\n"})
    assert transcribe_to(directory, directory / "rows.csv", "txt") == []
    assert "1 of its 2 intervals cannot be read" in caplog.text


def test_media_link_has_no_percent_escapes(tmp_path):
    audio_path = write_audio(tmp_path / "récit 1%20.wav", 9)
    (path,) = transcribe_to(tmp_path / "out", audio_path, "eaf")
    descriptor = ElementTree.parse(path).find("HEADER/MEDIA_DESCRIPTOR")
    assert descriptor.get("MEDIA_URL") == f"file:///{audio_path.as_posix().lstrip('/')}"
    assert descriptor.get("RELATIVE_MEDIA_URL") == "../récit 1%20.wav"


def test_time_order_stays_sorted_around_untimed_slots(audio_path):
    path = write_elan_tiers(
        audio_path.with_suffix(".eaf"), {"tx": [(1, 3, ""), (4, 5, "")], "words": [(1, 2, "a"), (2, 3, "b")]}
    )
    root = ElementTree.parse(path).getroot()
    first, second = root.findall("TIER[@TIER_ID='words']/*/*")
    second.set("TIME_SLOT_REF1", untimed_id := first.get("TIME_SLOT_REF2"))
    del root.find(f"*/TIME_SLOT[@TIME_SLOT_ID='{untimed_id}']").attrib["TIME_VALUE"]
    ElementTree.ElementTree(root).write(path)
    for _ in range(2):
        (path,) = transcribe_to(path.parent, path, "eaf")
        slots = ElementTree.parse(path).findall("*/TIME_SLOT")
        values = [int(slot.get("TIME_VALUE")) for slot in slots if slot.get("TIME_VALUE")]
        assert values == sorted(values)
        slot_ids = [slot.get("TIME_SLOT_ID") for slot in slots]
        assert slot_ids[slot_ids.index(untimed_id) - 1] == first.get("TIME_SLOT_REF1")


def test_filled_textgrid_keeps_quotes_trigraphs_and_negative_times(audio_path):
    tiers = r'"IntervalTier" "tx" -0.5 9 2 -0.5 1 "\ng" 1 9 "" "TextTier" "p" -0.5 9 1 1 "say ""ka"""'
    path = audio_path.with_suffix(".TextGrid")
    path.write_text(f'"ooTextFile" "TextGrid" -0.5 9 <exists> 2 {tiers}')
    text = transcribe_to(path.parent, path, "textgrid")[0].read_text()
    for expected in ('mark = "say ""ka""" \n', r'text = "\ng"', "xmin = -0.5"):
        assert expected in text


@pytest.mark.parametrize("text", ["วันนี้แม่ไปตลาด" * 20, "ba " * 99 + "di"], ids=["unspaced", "spaced"])
def test_cues_of_one_long_unit_stay_within_the_limits(audio_path, text):
    segment = Segment(0, 40, text, "x", (Word(text, 0, 40, 1),))
    path = write_audio(audio_path, 40).with_suffix(".srt")
    path.write_text(render(Transcript.from_segments("talk.wav", [segment], 40, "x"), "srt"))
    cues = read_utterances(path)
    assert "".join(cue.text for cue in cues).replace(" ", "") == text.replace(" ", "")
    assert max(len(cue.text) for cue in cues) <= 84
    assert max(cue.audio.end - cue.audio.start for cue in cues) <= 7.001


def test_characters_that_xml_forbids_are_removed(audio_path):
    path = audio_path.with_suffix(".eaf")
    path.write_text(render(create_transcript(audio_path, ["a\uffff\x00\ud800b"]), "eaf", None))
    assert [(utterance.text, utterance.is_draft) for utterance in read_utterances(path)] == [("ab", True)]


MARKUP = [r"{\an8}", r"\N", r"\ng", "<i>", "</b>", "&amp;", "-->", '"', '""', "!", "NOTE", "7", "]]>", "e\u0301", "\\"]
WORDS = st.lists(
    st.sampled_from(MARKUP) | st.text(st.characters(categories=["L", "M", "N", "P", "S"]), min_size=1, max_size=3),
    min_size=1,
    max_size=3,
).map("".join)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_reads_back_as_written(audio_path, format):
    @settings(max_examples=40, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.lists(WORDS, min_size=1, max_size=3).map(" ".join), min_size=1, max_size=3))
    def check_round_trip(texts):
        transcript = create_transcript(audio_path, texts)
        (written_path,) = save_transcript(transcript, audio_path.parent, format)
        utterances = read_utterances(written_path if format == "jsonl" else audio_path.parent)
        written_path.unlink()
        is_timed = format not in ("txt", "jsonl")
        expected = texts if is_timed else [transcript.text]
        assert [normalize("NFC", utterance.text.strip()) for utterance in utterances] == [
            normalize("NFC", text) for text in expected
        ]
        assert [utterance.audio.start for utterance in utterances] == [0, 3, 6][: len(expected)]
        assert all(utterance.is_draft for utterance in utterances)

    check_round_trip()
