"""The HTML report, on a copy of a stored model with experts and a history."""

import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
import soundfile
from factories import generate_noise

from newtongue import Model

STORED_MODEL_DIR = Path(__file__).with_name("stored") / "format-3"
# No label that `add` accepts looks like this, but a model directory may come from anywhere.
MARKUP = '"><b>'


class ParsedReport(HTMLParser):
    """A model's report as its `tags`, its non-blank `texts` and its `attribute_values`."""

    def __init__(self, model_dir):
        super().__init__()
        self.tags, self.texts, self.attribute_values = [], [], []
        self.feed(Model.open(model_dir, device="cpu", precision="float32").report())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attribute_values += [value for _, value in attributes]

    def handle_data(self, data):
        if data.strip():
            self.texts.append(data.strip())


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """The report with `MARKUP` as a label, a stage and a token, in a directory whose name needs escaping too."""
    model_dir = shutil.copytree(STORED_MODEL_DIR, tmp_path_factory.mktemp("report") / "a&lt;b")
    manifest_path = model_dir / "model.json"
    manifest = json.loads(manifest_path.read_text(encoding="utf-8").replace('"first"', json.dumps(MARKUP)))
    state = manifest["states"][0]
    curves = {MARKUP: {MARKUP: [[10, 0.8], [20, 0.4]], "ULP": [[5, 0.2]]}}
    state["history"].append({"command": "add", "labels": [MARKUP], "scores": {MARKUP: 0.2}, "curves": curves})
    state["languages"][MARKUP]["orthography"]["letters"] = [MARKUP]
    utterance = {"path": "validation-0.flac", "text": MARKUP}
    (model_dir / "private" / "samples" / state["samples"][MARKUP] / "validation.jsonl").write_text(
        json.dumps(utterance)
    )
    manifest_path.write_text(json.dumps(manifest))
    # The stored clips are silent, so no frame would reach the experts.
    for path in model_dir.glob("private/samples/*/validation-0.flac"):
        soundfile.write(path, generate_noise(16_000), 16_000)
    return ParsedReport(model_dir)


def test_markup_creates_no_element(report):
    assert "b" not in report.tags


def test_a_label_stays_text(report):
    assert f"2. add {MARKUP}" in report.texts


def test_a_label_stays_inside_its_attribute(report):
    assert f"2. add: {MARKUP}" in report.attribute_values


def test_the_characters_of_a_token_stay_text(report):
    assert set(MARKUP) <= set(report.texts)


def test_the_directory_name_stays_text(report):
    assert report.texts[0] == "a&lt;b"


def test_each_language_has_a_confusion_table(report):
    assert report.texts.count("reference") == report.texts.count("hypothesis") == 4


def test_only_languages_with_shared_experts_have_a_heat_map(report):
    assert report.attribute_values.count("heat") == 3


def test_a_heat_map_lists_the_top_layer_first(report):
    assert [text for text in report.texts if text.startswith("layer ")] == ["layer 2", "layer 1"] * 3


def test_a_curve_spans_all_of_its_stages(report):
    assert "25 steps" in report.texts


def test_languages_without_recordings_are_listed(tmp_path):
    model_dir = shutil.copytree(STORED_MODEL_DIR, tmp_path / "model", ignore=shutil.ignore_patterns("private"))
    notice = "Not shown for head, adapter, first, later: the recordings are missing from private/."
    assert notice in ParsedReport(model_dir).texts
