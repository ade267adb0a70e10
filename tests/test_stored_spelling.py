"""The spelling rule in `add`, `add --more` and `evaluate`."""

import json
import shutil

import pytest
from training_utils import open_model, read_replay_set, read_state

from newtongue import check
from newtongue.config import AddOptions
from newtongue.text.language_model import SymbolTable
from newtongue.text.normalizer import Orthography


def copy_table(table_path, output_directory, templates):
    """Copy a corpus, with its first transcripts formatted by `templates`. Return the path of the new table."""
    output_path = shutil.copytree(table_path.parent, output_directory) / table_path.name
    header, *rows = (line.split("\t") for line in table_path.read_text(encoding="utf-8").splitlines())
    for row, template in zip(rows, templates, strict=False):
        row[1] = template.format(row[1])
    output_path.write_text("\n".join(map("\t".join, [header, *rows])), encoding="utf-8")
    return output_path


def test_add_counts_markup_and_stores_the_fitted_rule(backbone, tone_corpora, tmp_path, caplog):
    templates = ["{} xxx", "[coughs]", *["Eva: {} [door slams]"] * 30]
    table_path = copy_table(tone_corpora / "one" / "train.tsv", tmp_path / "data", templates)
    with caplog.at_level("INFO", "newtongue"):
        addition = open_model(tmp_path / "model").add({"one": table_path}, backbone=backbone, steps=90)
    result, config = addition.languages["one"], read_state(tmp_path / "model").languages["one"]
    assert result.markup == {"Eva:": 30, "[door slams]": 30, "xxx": 1, "[coughs]": 1}
    assert "'[door slams]' ×30" in caplog.text
    assert [skipped.origin for skipped in result.skipped] == [f"{table_path}, line 2", f"{table_path}, line 3"]
    assert "".join(config.letters) == " abcde"
    assert config.orthography == Orthography(speaker_labels="names")
    assert {clip.speaker for clip in read_replay_set(tmp_path / "model", "one").train} == {"Eva", ""}


def test_evaluate_ignores_markup_and_leaves_out_unintelligible_clips(trained_model_dir, tone_corpora, tmp_path):
    model, table_path = open_model(trained_model_dir), tone_corpora / "one" / "test.tsv"
    marked_path = copy_table(table_path, tmp_path / "marked", ["{} (unclear)", "EVA: {} [laughs]"])
    plain_path = copy_table(table_path, tmp_path / "plain", [""])
    marked, plain = (model.evaluate(path).languages["one"] for path in (marked_path, plain_path))
    assert (marked.utterances, marked.cer) == (7, plain.cer)


def test_language_without_a_version_keeps_the_first_rule(model_dir, tone_corpora, tmp_path):
    manifest = json.loads((model_dir / "model.json").read_text(encoding="utf-8"))
    manifest["states"][0]["languages"]["one"]["orthography"] = {"letters": [], "keep_case": False}
    (model_dir / "model.json").write_text(json.dumps(manifest), encoding="utf-8")
    table_path = copy_table(tone_corpora / "one" / "test.tsv", tmp_path / "data", ["{} xxx"])
    model = open_model(model_dir)
    assert model.evaluate(table_path).languages["one"].utterances == 8
    assert "markup" in [problem.kind for problem in check(table_path, model).problems]
    model.add({"one": table_path}, more=True, steps=2)
    config = read_state(model_dir).languages["one"]
    assert config.orthography.version == 1
    assert "x" in config.letters


def test_markup_that_spans_words_does_not_enter_the_ngram():
    symbols = SymbolTable(("", " ", "a", "b"), Orthography())
    assert list(map(symbols.decode, symbols.encode_line("AB: ab [ba ba] a"))) == ["ab a"]


@pytest.mark.parametrize(
    ("letters", "expected"), [(",", (",",)), ("ts , !", ("ts", ",", "!")), ("ts, !,a", ("ts", "!", "a"))]
)
def test_comma_by_itself_is_a_declared_letter(letters, expected):
    assert AddOptions(letters=letters).declared_letters == expected
