"""The layout and timing of subtitle cues, and their round trip through the reader."""

from dataclasses import replace
from itertools import pairwise

import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from newtongue import DataError, Segment, Transcript, Word, render
from newtongue.data import read_utterances
from newtongue.data.outputs import save_transcript
from newtongue.data.readers.dispatch import read_annotations
from newtongue.data.writers.cue_options import CueOptions
from newtongue.data.writers.cues import create_cues
from newtongue.data.writers.lines import create_lines
from newtongue.text.normalizer import join_words
from newtongue.text.width import count_columns

VOCABULARY = ["ba", "kitoro", "e\u0323\u0301ko\u0300", "山", "川。", "「水", "ta.", "x" * 50, "แม่", "?", "<i>", "&"]


def create_segment(words, start=0.0, word_seconds=0.4, pauses=None, **fields):
    """`pauses` maps the index of a word to the pause before it."""
    timed = []
    for index, word in enumerate(words.split() if isinstance(words, str) else words):
        start += (pauses or {}).get(index, 0)
        timed.append(Word(word, start, start := start + word_seconds, 0.5))
    return Segment(timed[0].start, start, join_words(word.word for word in timed), "x", tuple(timed), **fields)


def create_transcript(*segments, end=1000.0):
    return Transcript.from_segments("talk.wav", segments, end, "x")


def list_cues(*segments, end=1000.0, **limits):
    return create_cues(create_lines(segments), end, CueOptions(**limits))


def list_texts(*segments, **limits):
    return [cue.text for cue in list_cues(*segments, **limits)]


@pytest.mark.parametrize(
    ("text", "expected"), [("abc", 3), ("e\u0323\u0301", 1), ("山。", 4), ("\u1112\u1161\u11ab", 2)]
)
def test_width_is_in_display_columns(text, expected):
    assert count_columns(text) == expected


@settings(max_examples=30)
@given(
    st.lists(
        st.builds(
            create_segment,
            st.lists(st.sampled_from(VOCABULARY), min_size=1, max_size=30),
            st.floats(0, 20),
            st.sampled_from([0, 0.05, 0.4, 9]),
            speaker=st.sampled_from([None, "A", "B"]),
        ),
        max_size=4,
    ),
    st.sampled_from([2, 9, 42]),
    st.integers(1, 3),
)
def test_any_segments_give_disjoint_cues_within_the_hard_limits(segments, line_width, max_lines):
    cues = list_cues(*segments, line_width=line_width, max_lines=max_lines)
    assert all(count_columns(line) <= line_width for cue in cues for line in cue.lines)
    assert all(1 <= len(cue.lines) <= max_lines for cue in cues)
    assert all(0 < round(cue.end - cue.start, 3) <= 7 for cue in cues)
    assert all(left.end <= right.start for left, right in pairwise(cues))
    for speaker in ("", "A", "B"):
        written = "".join(cue.text for cue in cues if cue.speaker == speaker)
        expected = "".join(segment.text for segment in segments if (segment.speaker or "") == speaker)
        assert sorted(written.replace(" ", "")) == sorted(expected.replace(" ", ""))


def test_lines_are_balanced():
    assert list_cues(create_segment("abcd " * 10))[0].lines == ["abcd abcd abcd abcd abcd"] * 2


def test_han_line_holds_21_characters_and_never_starts_with_a_mark():
    (cue,) = list_cues(create_segment([*"山" * 20, "川、", *"水" * 19], word_seconds=0.15))
    assert cue.lines == ["山" * 20, "川、" + "水" * 19]


def test_cue_breaks_at_a_pause():
    assert list_texts(create_segment("abcd " * 20, pauses={7: 0.45})) == [" ".join(["abcd"] * n) for n in (7, 13)]


def test_cue_breaks_at_a_sentence_end():
    assert list_texts(create_segment("ba di ko mu። se ta ni ro።")) == ["ba di ko mu።", "se ta ni ro።"]


def test_sentence_too_short_for_a_cue_shares_one():
    assert list_texts(create_segment("Ba. Di ko mu se.")) == ["Ba. Di ko mu se."]


def test_segments_share_a_cue_only_to_reach_the_minimum_duration():
    segments = [create_segment("ba"), create_segment("di ko mu", 0.5), create_segment("se ta ni", 1.8)]
    assert list_texts(*segments) == ["ba di ko mu", "se ta ni"]


@pytest.mark.parametrize(
    ("text", "end", "limits", "expected"),
    [
        ("ba", 100, {}, (5, 6)),
        ("ba", 100, {"min_duration": 2.5}, (5, 7.5)),
        ("x" * 34, 100, {}, (5, 7)),
        ("x" * 34, 100, {"reading_rate": 10}, (5, 8.4)),
        ("ba", 5.4, {}, (4.4, 5.4)),
        ("x" * 34, 5.8, {}, (4.5, 5.8)),
    ],
)
def test_cue_extends_into_pauses_within_the_recording(text, end, limits, expected):
    assert [cue[:2] for cue in list_cues(create_segment(text, 5), end=end, **limits)] == [expected]


def test_overlapping_speakers_are_shown_in_turn():
    cues = list_cues(create_segment("ba di ko mu", speaker="A"), create_segment("se", 0.1, speaker="B"))
    assert [(cue.start, cue.end, cue.speaker) for cue in cues] == [(0, 1, "A"), (1, 2, "B")]


@pytest.mark.parametrize("name", ["Ana Bo", "<b>&amp;", "x --> y", "{\\an8}--"])
def test_voice_tag_is_escaped_and_read_back(tmp_path, name):
    transcript = create_transcript(create_segment("ba", speaker=name), create_segment("di", 0.4, speaker="B\n\nC"))
    (path := tmp_path / "talk.vtt").write_text(text := render(transcript, "vtt"), encoding="utf-8")
    assert text.count("-->") == 2
    assert [(span.speaker, span.text) for span in read_annotations(path).tiers[0].spans] == [
        (name, "ba"),
        ("B C", "di"),
    ]


def test_speakers_argument_overrides_the_segments():
    assert "<v Ana>ba\n" in render(create_transcript(create_segment("ba", speaker="A")), "vtt", speakers=["Ana"])


@pytest.mark.parametrize("format", ["srt", "vtt"])
@pytest.mark.parametrize("words", [["baba"] * 48, ["山"] * 48], ids=["spaced", "unspaced"])
def test_wrapped_and_punctuated_draft_is_read_back_as_a_draft(tmp_path, format, words):
    segment = create_segment(words, display_words=(words[0].title(), *words[1:-1], f"{words[-1]}."))
    options = CueOptions(line_width=20)
    (path,) = save_transcript(create_transcript(segment), tmp_path, format, cue_options=options)
    # Without the checksum in the modification time, only the record of each cue remains.
    path.write_text(path.read_text(encoding="utf-8") + "\n", encoding="utf-8")
    path.touch()
    spans = read_annotations(path).tiers[0].spans
    assert all(span.is_draft for span in spans)
    assert join_words(span.text for span in spans) == join_words(segment.display_words)


def test_display_words_are_used_only_in_subtitles():
    plain = create_transcript(segment := create_segment("ba di"))
    transcript = create_transcript(replace(segment, display_words=("Ba", "di.")))
    assert "\nBa di.\n" in render(transcript, "srt")
    assert [render(transcript, format) for format in ("txt", "jsonl", "textgrid")] == [
        render(plain, format) for format in ("txt", "jsonl", "textgrid")
    ]


@pytest.mark.parametrize("text", ["ba Di!", "ba ko", "ba di\u0300"])
@pytest.mark.parametrize("has_new_words", [False, True])
def test_edited_text_overrides_display_words(text, has_new_words):
    segment = create_segment("ba di", display_words=("Ba", "di."))
    segment = replace(segment, text=text, words=create_segment(text).words if has_new_words else segment.words)
    assert list_texts(segment) == [text]


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"line_width": 0}, "--line-width must be from 2"),
        ({"reading_rate": float("nan")}, "--reading-rate"),
        ({"min_duration": 8}, "exceeds --max-duration"),
        ({"max_lines": "2"}, "must be an integer"),
        ({"width": 30}, "line_width"),
    ],
)
def test_invalid_limit_is_refused(limits, message):
    with pytest.raises(DataError, match=message):
        render(create_transcript(), "srt", **limits)


@pytest.mark.parametrize(("old", "new"), [("\n", "\r"), ("\n", "\r\n"), ("<v ", "<v\u00a0")])
def test_resaved_vtt_keeps_its_speaker_and_is_still_a_draft(tmp_path, old, new):
    segment = Segment(0.0, 1.0, "ab", "x", (Word("ab", 0.0, 1.0, 0.5),), speaker="A")
    text = render(Transcript("talk.wav", "x", "ab", (segment,), 2.0), "vtt")
    (tmp_path / "talk.vtt").write_text(text.replace(old, new), encoding="utf-8", newline="")
    soundfile.write(tmp_path / "talk.wav", [0.0] * 32_000, 16_000)
    (utterance,) = read_utterances(tmp_path / "talk.vtt")
    assert (utterance.text, utterance.speaker, utterance.is_draft) == ("ab", "A", True)
