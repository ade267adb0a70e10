import json
import pickle
import shutil

import numpy as np
import pytest
import soundfile
from factories import SAMPLE_RATE, synthesize_tones

from newtongue import Model, check
from newtongue.data import SourceLocation, checks
from newtongue.data.manifest import ReadError
from newtongue.text.normalizer import Orthography


def test_valid_corpus_has_correct_statistics_and_no_problems(run, tone_corpora):
    table_path = tone_corpora / "one" / "train.tsv"
    report = json.loads(run("check", table_path, "--json").out)
    seconds = sum(soundfile.info(path).duration for path in table_path.parent.glob("train*.wav"))
    text = "".join(line.split("\t")[1] for line in table_path.read_text().splitlines()[1:])
    assert (report["utterances"], report["seconds"], report["problems"]) == (40, round(seconds, 2), [])
    assert report["alphabet"] == {letter: text.count(letter) for letter in "abcde"}


def test_each_problem_has_a_file_and_line(run, tone_corpora, tmp_path):
    directory = shutil.copytree(tone_corpora / "one", tmp_path / "data")
    table_path, waveform = directory / "train.tsv", synthesize_tones("abc de ab", "abcde")
    waveforms = {"silent": np.zeros(SAMPLE_RATE), "clipped": (9 * waveform).clip(-1, 1), "truncated": waveform}
    for seed, name in enumerate(("digit", "look-alike", "rare", "empty", "misfit")):
        waveforms[name] = synthesize_tones("abc de", "abcde", seed)
    for name, samples in waveforms.items():
        soundfile.write(directory / f"{name}.wav", samples, SAMPLE_RATE)
    (directory / "truncated.wav").write_bytes((directory / "truncated.wav").read_bytes()[:20_000])
    (directory / "corrupt.wav").write_text("no")
    rows_by_kind = {
        "silent": "silent.wav\tabc de",
        "clipped": "clipped.wav\tabc de",
        "truncated": "truncated.wav\tabc de",
        "unreadable": "corrupt.wav\tabc de",
        "digit": "digit.wav\tabc 12",
        "look-alike": "look-alike.wav\tabc dе",
        "rare": "rare.wav\tabc dŋ",
        "empty": "empty.wav\t…",
        "misfit": "misfit.wav\t" + "abc de " * 400,
    }
    with table_path.open("a", encoding="utf-8") as file:
        file.write("\n".join([*rows_by_kind.values(), "missing.wav\tab"]))
    problems = check(table_path).problems
    expected = {*zip(rows_by_kind, range(42, 51), strict=True), ("unreadable", 51)}
    assert {(problem.kind, problem.line) for problem in problems} == expected
    assert {problem.file for problem in problems} == {str(table_path)}
    output = " ".join(run("check", table_path).out.split())
    assert "line 47: е (U+0435 CYRILLIC SMALL LETTER IE) looks like the more frequent e" in output


def test_problem_location_is_independent_of_punctuation_in_names(tmp_path):
    directory = tmp_path / "day 1: interviews"
    directory.mkdir()
    (directory / "a.wav").touch()
    table_path, subtitle_path = directory / "data.tsv", directory / "a.srt"
    table_path.write_text("path\ttext\na.wav\tab\nmissing.wav\tab\n")
    subtitle_path.write_text("1\n00:01:01,500 --> 00:01:03,000\nab\n")
    problems = check([table_path, subtitle_path]).problems
    assert [(problem.file, problem.line, problem.origin) for problem in problems] == [
        (str(table_path), 3, f"{table_path}, line 3"),
        (str(table_path), 2, f"{table_path}, line 2"),
        (str(subtitle_path), None, f"{subtitle_path}, cue at 1:01.500"),
    ]


def test_read_error_survives_pickling(tmp_path):
    error = pickle.loads(pickle.dumps(ReadError(SourceLocation(tmp_path, 3, "row"), "invalid")))
    assert str(error) == f"{tmp_path}, row 3: invalid"


def test_large_corpus_is_sampled_unless_thorough(tone_corpora, monkeypatch):
    monkeypatch.setattr(checks, "MAX_DECODED_CLIPS", 10)
    assert check(tone_corpora / "one" / "train.tsv").unheard == 30
    assert check(tone_corpora / "one" / "train.tsv", thorough=True).unheard == 0


def test_model_ranks_swapped_transcripts_first(trained_model_dir, tone_corpora, tmp_path):
    table_path = shutil.copytree(tone_corpora / "one", tmp_path / "data") / "test.tsv"
    rows = [line.split("\t") for line in table_path.read_text().splitlines()]
    rows[2][1], rows[6][1] = rows[6][1], rows[2][1]
    table_path.write_text("\n".join(map("\t".join, rows)))
    suspects = check(table_path, Model.open(trained_model_dir)).suspects
    assert {suspect.origin for suspect in suspects[:2]} == {f"{table_path}, line 3", f"{table_path}, line 7"}


@pytest.fixture
def write_table(tmp_path):
    """A function that writes a table with a clip for each `text` or `text<tab>speaker`, and returns its path."""

    def write_table(*rows):
        for index in range(len(rows)):
            soundfile.write(tmp_path / f"{index}.wav", synthesize_tones("abc de ab", "abcde", index), SAMPLE_RATE)
        lines = (f"{index}.wav\t{row}{'' if '\t' in row else '\t'}\n" for index, row in enumerate(rows))
        (tmp_path / "data.tsv").write_text("path\ttext\tspeaker\n" + "".join(lines), encoding="utf-8")
        return tmp_path / "data.tsv"

    return write_table


def test_markup_is_counted_and_unintelligible_clips_are_reported(run, write_table):
    table_path = write_table("se [laughs] la", "EVA: se [laughs]", "vo xxx", "[noise]")
    report = check(table_path)
    assert report.markup == {"[laughs]": 2, "EVA:": 1, "xxx": 1, "[noise]": 1}
    assert set(report.alphabet) == set("sela")
    assert list(report.speakers) == ["EVA"]
    assert [(problem.kind, problem.line) for problem in report.problems] == [("unintelligible", 4), ("empty", 5)]
    assert "[laughs] ×2" in run("check", table_path).out
    assert json.loads(run("check", table_path, "--keep-markup", "--json").out)["alphabet"]["x"] == 3


@pytest.mark.parametrize(
    ("rows", "kind", "letter"),
    [
        (("se?la vo", "se vo?"), "sign", "?"),
        (("!sela vo", "se vo"), "sign", "!"),
        (("se:la vo:", "se vo"), "sign", ":"),
        (("sela: vo:", "se vo"), "sign", ":"),
        (("se,la vo", "se vo"), "sign", ","),
        (("sela=vo", "se vo"), "morpheme", "="),
        (("se~sela", "se vo"), "morpheme", "~"),
        (("sela-Ø vo", "se vo"), "morpheme", "ø"),
    ],
)
def test_sign_used_as_a_letter_is_reported_with_a_remedy_that_works(run, write_table, rows, kind, letter):
    table_path = write_table(*rows)
    (problem,) = check(table_path).problems
    assert (problem.kind, problem.line) == (kind, 2)
    assert f"--letters '{letter}'" in problem.message
    report = json.loads(run("check", table_path, "--letters", letter, "--json").out)
    assert report["problems"] == []
    assert letter in report["alphabet"]


def test_ordinary_punctuation_is_not_a_problem(write_table):
    assert check(write_table("Se, vo!", "¿Sela vo?", "“Se” - vo.", "se ce: vo")).problems == ()


def test_possible_notes_that_are_trained_on_are_reported(write_table):
    table_path = write_table("se (vo) la", *["Eva: sela"] * 3, *["sela vo"] * 4)
    assert [problem.kind for problem in check(table_path).problems] == ["parentheses", "speaker-label"]


def test_declared_digit_is_not_a_problem(write_table):
    assert check(write_table("se7la vo7", "7ela vo"), orthography=Orthography(("7",))).problems == ()


def test_ascii_substitutes_for_click_letters_are_look_alikes(write_table):
    table_path = write_table("!a ||e |o", "ǃa ǁe ǀo")
    problems = check(table_path, orthography=Orthography(("!", "||"))).problems
    assert {(problem.kind, problem.message.split()[0]) for problem in problems} == {
        ("look-alike", token) for token in ("!", "||", "|")
    }


def test_speaker_names_that_differ_in_form_width_or_case_are_one_speaker(write_table):
    names = ("Zoé", "Zoé", "Zoe\u0301", "ZOÉ", "Ｚｏé", "Zoe")
    assert list(check(write_table(*(f"sela vo\t{name}" for name in names))).speakers) == ["Zoé", "Zoe"]


def test_misfit_message_compares_two_rates(tmp_path):
    soundfile.write(tmp_path / "a.wav", synthesize_tones("abc de ab", "abcde"), SAMPLE_RATE)
    (tmp_path / "a.srt").write_text("1\n00:00:00,100 --> 00:00:00,300\nsela vonu kito vonu\n")
    (problem,) = check(tmp_path / "a.srt").problems
    assert "19 letters in 0.2 s is 95.0 per second, but speech has at most 50" in problem.message


def test_model_goes_on_past_an_undecodable_clip(trained_model_dir, write_table, tmp_path, monkeypatch):
    """The clip's header is valid, and it would be outside the sample that is decoded without a model."""
    table_path = write_table("ab", "de", "ab xxx")
    soundfile.write(tmp_path / "1.wav", np.full(SAMPLE_RATE, np.nan), SAMPLE_RATE, subtype="FLOAT")
    monkeypatch.setattr(checks, "MAX_DECODED_CLIPS", 0)
    report = check(table_path, Model.open(trained_model_dir))
    assert ("unreadable", 3) in [(problem.kind, problem.line) for problem in report.problems]
    assert [suspect.origin for suspect in report.suspects] == [f"{table_path}, line 2"]
