import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pympi
import pytest
from corpus_files import edit_annotations, read_texts, summarize_utterances, write_elan, write_files, write_textgrid
from factories import join_tones
from praatio import textgrid

from newtongue.data import ReadOptions, read_utterances
from newtongue.pipelines import more

SENTENCES = ["abc de", "ba ced", "dab ec"]


@pytest.fixture
def spans(tmp_path):
    """Write `SENTENCES` to talk.wav, and return the `(start, end)` of each."""
    return join_tones(tmp_path / "talk.wav", SENTENCES, "abcde", pause=3)


def test_rendering_subtitles_imports_neither_numpy_nor_torch():
    code = (
        "import sys, newtongue; newtongue.render(newtongue.Transcript('a', 'und', '', ()), 'srt'); "
        "print({'numpy', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_written_annotations_round_trip_through_pympi_and_praatio(spans, run, long_form_model_dir, tmp_path):
    output_directory = tmp_path / "out"
    command = ("transcribe", long_form_model_dir, tmp_path / "talk.wav", "--output", output_directory)
    for format in ("eaf", "textgrid"):
        run(*command, "--format", format)
    eaf_path = output_directory / "talk.eaf"
    eaf = pympi.Eaf(str(eaf_path), suppress_version_warning=True)
    grid = textgrid.openTextgrid(str(output_directory / "talk.TextGrid"), includeEmptyIntervals=False)
    assert list(eaf.get_tier_names()) == ["utterance", "word", "confidence", "checked"]
    assert list(grid.tierNames) == ["utterance", "word", "confidence", "checked", "draft"]
    for tier in grid.tiers[:3]:
        expected = [(round(1000 * start), round(1000 * end), text) for start, end, text in tier.entries]
        assert [annotation[:3] for annotation in eaf.get_annotation_data_for_tier(tier.name)] == expected
    assert eaf.media_descriptors[0]["RELATIVE_MEDIA_URL"] == "../talk.wav"
    assert grid.maxTimestamp == pytest.approx(spans[-1][1] + 3)
    assert read_texts(eaf_path) == SENTENCES


def test_overwrite_never_replaces_an_annotation_file(spans, run, long_form_model_dir, tmp_path):
    (tmp_path / "talk.eaf").write_text("manual")
    options = ("--format", "eaf", "--output", tmp_path, "--overwrite")
    assert "never replaced" in run("transcribe", long_form_model_dir, tmp_path / "talk.wav", *options).err
    assert (tmp_path / "talk.eaf").read_text() == "manual"


def test_empty_segments_are_transcribed_on_new_tiers_of_a_copy(spans, run, long_form_model_dir, tmp_path):
    eaf_intervals = [(0.5, spans[0][1], "manual"), *((*span, "") for span in spans[1:])]
    eaf_path = write_elan(tmp_path / "talk.eaf", eaf_intervals, {"tx": str}, offset_ms=400)
    grid_intervals = [(0, spans[0][1], "manual"), *((*span, "sounding") for span in spans[1:])]
    grid_path = write_textgrid(tmp_path / "talk.TextGrid", {"tx": grid_intervals}, spans[-1][1])
    expected = [("talk.wav", *map(pytest.approx, span), text) for span, text in zip(spans, SENTENCES, strict=True)][1:]
    for path in (eaf_path, grid_path):
        original_bytes = path.read_bytes()
        run("transcribe", long_form_model_dir, path, "--output", tmp_path, "--overwrite")
        copy_path = path.with_stem("talk.newtongue")
        assert summarize_utterances(read_utterances(copy_path, ReadOptions(tiers="newtongue"))) == expected
        words = read_utterances(copy_path, ReadOptions(tiers="newtongue word"))
        assert spans[1][0] <= words[0].audio.start < words[1].audio.end <= spans[1][1]
        assert path.read_bytes() == original_bytes
        assert read_texts(copy_path, split="train", tiers="tx")[0] == "manual"
    eaf_copy_path = tmp_path / "talk.newtongue.eaf"
    assert "newtongue confidence" in pympi.Eaf(str(eaf_copy_path)).get_tier_names()


def test_undecodable_files_do_not_stop_transcription(spans, run, long_form_model_dir, tmp_path):
    write_files(tmp_path, {"corrupt.wav": "no", "playlist.wav": "ffconcat version 1.0\nfile talk.wav\n"})
    result = run("transcribe", long_form_model_dir, tmp_path, status=2)
    assert result.out == f"{tmp_path}/talk.wav\t{' '.join(SENTENCES)}\n"
    assert "corrupt.wav" in result.err
    assert "playlist.wav" in result.err


def test_documented_workflow_trains_only_on_corrected_and_checked_lines(
    run, long_form_model_dir, tmp_path, monkeypatch
):
    document = (Path(__file__).parents[1] / "docs" / "correcting.md").read_text(encoding="utf-8")
    commands = re.findall(r"^newtongue (.*)", document.replace("hau=", "one="), re.MULTILINE)
    draft, check, train, redraft = map(str.split, commands)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(long_form_model_dir, "model")
    Path("sessions").mkdir()
    join_tones(Path("sessions/story.wav"), [*SENTENCES, "ed cab", "ce bad"], "abcde", pause=3)
    run(*draft)
    assert "unchanged machine drafts" in run(*train, status=2).err
    drafts = read_texts("sessions/story.eaf")
    edit_annotations(Path("sessions/story.eaf"), "utterance", {0: "abc dee", 1: "ba cedd"})
    edit_annotations(Path("sessions/story.eaf"), "checked", {2: "x"})
    assert "2 lines are unchanged machine drafts" in run(*check).out

    monkeypatch.setattr(more, "train_further", train_further := Mock(wraps=more.train_further))
    assert "left out 2 of 5 lines" in run(*train, "--steps", 1).err
    assert [utterance.text for utterance in train_further.call_args.args[1]["one"]] == ["abc dee", "ba cedd", drafts[2]]
    run(*redraft)
    assert read_texts("sessions/story.newtongue.eaf")[:3] == ["abc dee", "ba cedd", drafts[2]]
    assert json.loads(run(*check, "--json").out)["utterances"] == 3
    assert json.loads(run(*check, "--json", "--checked").out)["utterances"] == 5
