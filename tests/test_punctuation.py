"""Learning capitals and punctuation, storing them with the n-gram, and using them from each interface."""

import json
import shutil
from dataclasses import replace

import pytest
from factories import generate_sentences, join_tones
from server_utils import create_edit, download_file, import_files, read_lines, send_edits, start_server

from newtongue import Model, Segment, Transcript, Word, render
from newtongue.inference.punctuation import punctuate_transcript
from newtongue.text import punctuation_training
from newtongue.text.normalizer import Orthography
from newtongue.text.punctuation import merge_punctuation
from newtongue.text.punctuation_training import train_punctuation

SUBJECTS = ["mi", "ti", "su", "lo", "ke", "nu"]
LINES = [f"{subject.title()} {predicate}." for subject in SUBJECTS for predicate in ("vanu Tomba", "kiro sela")]
SENTENCES = ["abc de", "ba ced", "dab ec"]


def restore_text(texts, spoken, orthography=None, gap_seconds=0.05):
    """A `|` in `spoken` is a pause of 1 s."""
    model = train_punctuation(texts, orthography or Orthography())
    phrases = [phrase.split() for phrase in spoken.split("|")]
    pauses = [pause for phrase in phrases for pause in (*[gap_seconds] * (len(phrase) - 1), 1.0)]
    return " ".join(model.restore_words([word for phrase in phrases for word in phrase], pauses[:-1]))


def test_names_and_sentence_ends_are_restored():
    assert restore_text([LINES], "su kiro tomba | 'ela vanu sela") == "Su kiro Tomba. 'Ela vanu sela."


def test_words_decide_among_equal_pauses():
    lines = [f"Mi {first} {second} sela." for first in SUBJECTS[1:] for second in ("vanu", "kiro", "para", "dobe")] * 2
    lines += [line.replace("Mi ", f"Mi {word} ") for line in lines for word in ("a", "e", "o", "u")]
    assert (
        restore_text([lines], "mi ti vanu sela mi su kiro sela", gap_seconds=0.2) == "Mi ti vanu sela. Mi su kiro sela."
    )


def test_question_mark_and_its_opening_mark_are_learned():
    questions = [f"¿Ana {subject} kiro?" for subject in SUBJECTS]
    assert restore_text([LINES + questions], "ana lo kiro | mi kiro sela") == "¿Ana lo kiro? Mi kiro sela."


@pytest.mark.parametrize(
    ("template", "spoken", "expected"),
    [
        ("{} ለመ ረሰ።", "ቀበ ለመ | ለመ ረሰ", "ቀበ ለመ። ለመ ረሰ።"),
        ("{}፡ለመ፡ረሰ ፡፡", "ቀበ ለመ | ለመ ረሰ", "ቀበ ለመ፡፡ ለመ ረሰ፡፡"),
        ("{} ለመ ረሰ::", "ቀበ ለመ | ለመ ረሰ", "ቀበ ለመ:: ለመ ረሰ::"),
        ("山{}川。水木火。", "山 川 木 | 水 木 火", "山 川 木。 水 木 火。"),
        ("{} कम नर ।", "कम नर", "कम नर।"),
    ],
)
def test_marks_are_those_of_the_script(template, spoken, expected):
    lines = [template.format(letter) for letter in "ሀሐሠሸተ"]
    assert restore_text([lines], spoken) == expected


@pytest.mark.parametrize(
    "lines",
    [[], [line.lower()[:-1] for line in LINES] + ["mi no. 5"], [line.upper()[:-1] for line in LINES]],
    ids=["empty", "stray mark", "upper case"],
)
def test_nothing_is_invented_for_texts_without_conventions(lines):
    assert train_punctuation([lines], Orthography()) is None


def test_capitals_without_marks_give_no_marks():
    assert restore_text([[line[:-1] for line in LINES]], "su kiro tomba | mi vanu sela") == "Su kiro Tomba Mi vanu sela"


def test_marks_without_capitals_give_no_capitals():
    assert restore_text([[line.lower() for line in LINES]], "su kiro tomba") == "su kiro tomba."


def test_unpunctuated_transcripts_do_not_outvote_a_punctuated_text():
    transcripts = [f"'mi tomba {index}" for index in range(500)]
    assert restore_text([transcripts, LINES], "su kiro tomba") == "Su kiro Tomba."


def test_punctuated_minority_of_many_transcripts_is_learned():
    transcripts = [f"mi tomba {index}" for index in range(500)] + [f"Mi kiro {index}." for index in range(30)]
    assert restore_text([transcripts], "su kiro sela") == "Su kiro sela."


def test_declared_letter_is_not_a_mark():
    assert train_punctuation([[f"{subject} ka?" for subject in SUBJECTS]], Orthography(letters=("?",))) is None


def test_case_is_unchanged_where_capitals_are_letters():
    assert restore_text([LINES], "su kiro tomba", Orthography(keep_case=True)) == "su kiro tomba."


def test_dotted_capital_follows_the_orthography():
    assert restore_text([LINES], "iki kiro sela", Orthography(dotless_i=True)) == "İki kiro sela."


def test_speaker_labels_and_notes_are_not_learned():
    model = train_punctuation([[f"ANA: {line} [Laughs]" for line in LINES]], Orthography())
    assert model.capitalized_forms == {"tomba": "Tomba"}


def test_large_text_is_sampled_and_a_short_one_stays_whole(monkeypatch):
    monkeypatch.setattr(punctuation_training, "MAX_CHARACTERS", 2000)
    model = train_punctuation([[f"Mi kiro {index}." for index in range(5000)], LINES], Orthography())
    assert model.sentences.sentence_count < 200
    assert "tomba" in model.capitalized_forms


def test_merged_model_has_all_names_and_the_larger_sentence_model():
    base, other = (train_punctuation([lines], Orthography()) for lines in (LINES, ["Mi Rua!", "Ti Rua!", "Su Rua!"]))
    assert merge_punctuation(base, other).restore_words(["tomba", "kiro", "rua"], [0, 0]) == ["Tomba", "kiro", "Rua."]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [({}, ["Mi kiro", "sela."]), ({"speaker": "B"}, ["Mi kiro.", "Sela."]), ({"language": "y"}, ["Mi kiro.", ""])],
)
def test_sentence_continues_in_the_next_segment_of_the_same_speaker_and_language(fields, expected):
    words = [Word(word, index, index + 0.95, 1) for index, word in enumerate(["mi", "kiro", "sela"])]
    segments = Segment(0, 2, "mi kiro", "x", tuple(words[:2])), Segment(2, 3, "sela", "x", (words[2],))
    transcript = Transcript.from_segments("a", [segments[0], replace(segments[1], **fields)], 3, "x")
    punctuated = punctuate_transcript(transcript, {"x": train_punctuation([LINES], Orthography())}.get)
    assert [" ".join(segment.display_words) for segment in punctuated.segments] == expected


@pytest.fixture(scope="module")
def punctuated_model_dir(long_form_model_dir, tmp_path_factory):
    """A model that `--more` has given the only punctuated transcripts, all of one speaker, with the name `Ced`."""
    root = tmp_path_factory.mktemp("punctuated")
    sentences = [f"{text} ced" for text in generate_sentences("abcde", 8, "punctuated")]
    spans = join_tones(root / "more.wav", sentences, "abcde")
    rows = (
        f"more.wav\t{start}\t{end}\tA\t{text.capitalize().replace(' ced', ' Ced')}.\n"
        for (start, end), text in zip(spans, sentences, strict=True)
    )
    (root / "more.tsv").write_text("path\tstart\tend\tspeaker\ttext\n" + "".join(rows))
    Model.open(shutil.copytree(long_form_model_dir, root / "model")).add({"one": root / "more.tsv"}, more=True, steps=1)
    return root / "model"


@pytest.fixture
def talk_path(tmp_path):
    join_tones(tmp_path / "talk.wav", SENTENCES, "abcde", pause=3)
    return tmp_path / "talk.wav"


def list_cue_texts(srt):
    return [block.split("\n", 2)[2] for block in srt.strip().split("\n\n")]


def is_punctuated(model_dir, talk_path):
    texts = list_cue_texts(render(Model.open(model_dir).transcribe(talk_path), "srt"))
    assert texts in (SENTENCES, ["Abc de.", "Ba Ced.", "Dab ec."])
    return texts != SENTENCES


def test_command_punctuates_subtitles_only_and_applies_the_limits(run, punctuated_model_dir, talk_path):
    command = "transcribe", punctuated_model_dir, talk_path, "--format"
    assert list_cue_texts(run(*command, "srt", "--line-width", 5).out) == ["Abc\nde.", "Ba\nCed.", "Dab\nec."]
    record = json.loads(run(*command, "jsonl").out)
    assert [segment["text"] for segment in record["segments"]] == SENTENCES
    assert "display_words" not in record["segments"][0]


def test_aligned_text_keeps_its_own_capitals_and_marks(run, punctuated_model_dir, talk_path):
    options = "--format", "srt", "--line-width", 5
    output = run("align", punctuated_model_dir, talk_path, "abc De!\nba ced\ndab, ec", *options).out
    assert list_cue_texts(output) == ["abc\nDe!", "ba\nced", "dab,\nec"]


def test_server_punctuates_responses_and_downloads_except_corrected_lines(punctuated_model_dir, talk_path, tmp_path):
    with start_server(shutil.copytree(punctuated_model_dir, tmp_path / "model")) as http:
        files = {"file": ("talk.wav", talk_path.read_bytes())}
        response = http.post("/v1/audio/transcriptions", files=files, data={"response_format": "srt"})
        assert list_cue_texts(response.text) == ["Abc de.", "Ba Ced.", "Dab ec."]
        (key,) = import_files(http, talk_path)["keys"]
        send_edits(http, key, create_edit(read_lines(http, key)[1], text="BA ced"))
        assert list_cue_texts(download_file(http, key, "srt", tmp_path).read_text()) == ["Abc de.", "BA ced", "Dab ec."]


@pytest.mark.parametrize("ngram", [False, True])
def test_export_has_punctuation_only_with_the_ngram(punctuated_model_dir, talk_path, tmp_path, ngram):
    Model.open(punctuated_model_dir).export(tmp_path / "export", ngram=ngram)
    assert is_punctuated(tmp_path / "export", talk_path) == ngram


def test_undo_and_erase_remove_what_was_learned(punctuated_model_dir, talk_path, tmp_path):
    model = Model.open(model_dir := shutil.copytree(punctuated_model_dir, tmp_path / "model"))
    model.undo()
    assert not is_punctuated(model_dir, talk_path)
    model.undo()
    assert is_punctuated(model_dir, talk_path)
    model.erase(speakers="A")
    assert not is_punctuated(model_dir, talk_path)
    paths = [*model_dir.glob("private/ngrams/*"), *model_dir.glob("private/samples/*/*.jsonl")]
    assert not any(b'"Ced"' in path.read_bytes() or b" Ced." in path.read_bytes() for path in paths)


def test_rebuilt_ngram_learns_from_the_stored_transcripts(punctuated_model_dir, talk_path, tmp_path):
    model = Model.open(shutil.copytree(punctuated_model_dir, tmp_path / "model"))
    assert model.erase(recordings="all.wav").ngrams == ("one",)
    assert "Ba Ced." in render(model.transcribe(talk_path, greedy=True), "srt")
