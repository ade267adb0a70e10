"""`add --more` with only text, and on a model that does not keep the recordings it was trained on."""

import json
import math

import pytest
import torch
from factories import read_model_files
from training_utils import (
    assert_identical,
    create_fixed_plan,
    load_ctc_model,
    open_model,
    read_state,
)

from newtongue import DataError, Model, ModelError, TrainingError
from newtongue.modules.packing import PackedBatch
from newtongue.pipelines import identification
from newtongue.pipelines.more import LEARNING_RATE_SCALE
from newtongue.results import Score
from newtongue.storage import ModelStore
from newtongue.text.language_model import LanguageModel, SymbolTable
from newtongue.training.postprocess.language_model import FusionScorer
from newtongue.training.postprocess.profiles import merge_acoustic_profiles
from newtongue.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("tiny_ulp")

UNCHECKED = {"cer_tolerance": math.inf, "max_cer": math.inf}


@pytest.fixture
def text_path(tmp_path):
    (path := tmp_path / "stories.txt").write_text("aaaa bbbb\n")
    return path


@pytest.fixture
def new_data(tone_corpora):
    return {"one": tone_corpora / "one" / "test.tsv"}


@pytest.fixture
def learning_rates(monkeypatch):
    """A list that receives the learning rate scale of each stage."""
    train, rates = Trainer.train, []

    def record_and_train(trainer):
        rates.append(trainer.stage.get_parameter_groups()[0].learning_rate_scale)
        return train(trainer)

    monkeypatch.setattr(Trainer, "train", record_and_train)
    return rates


def export_model(model_dir, output_dir, **options):
    Model.open(model_dir).export(output_dir, **options)
    return open_model(output_dir, **UNCHECKED)


def read_lexicon(model_dir):
    state = read_state(model_dir)
    config, model = state.languages["one"], LanguageModel.from_tensors(ModelStore(model_dir).load_ngram(state, "one"))
    return set(map(SymbolTable(config.letters, config.orthography).decode, model.lexicon.list_sequences()))


def compute_logits(model_dir, language):
    model = load_ctc_model(model_dir)
    features = torch.randn(20, model.backbone.hidden_size, generator=torch.Generator().manual_seed(0))
    return model.compute_logits(PackedBatch.from_sequences([features], [language]))[0].detach()


def test_short_run_lowers_its_learning_rate(model_dir, new_data, learning_rates):
    model = open_model(model_dir, **UNCHECKED)
    for max_frames in (300, None):
        model.add(new_data, more=True, plan=create_fixed_plan(1, max_frames=max_frames, copy_count=0))
    assert learning_rates[0] < LEARNING_RATE_SCALE / 3
    assert learning_rates[1] == LEARNING_RATE_SCALE


def test_text_extends_the_ngram_keeps_the_weights_and_can_be_undone(run, model_dir, text_path):
    before, lexicon = read_state(model_dir), read_lexicon(model_dir)
    result = json.loads(run("add", model_dir, "one", "--more", "--text", text_path, "--json").out)["languages"]["one"]
    assert (result["utterances"], result["validation_utterances"]) == (0, 7)
    assert read_state(model_dir).weights == before.weights
    assert read_lexicon(model_dir) >= lexicon | {"aaaa", "bbbb"}
    text_path.write_text("cccc dddd\n")
    model = Model.open(model_dir)
    model.add("one", more=True, text=text_path)
    assert read_lexicon(model_dir) >= {"aaaa", "cccc"}
    model.undo()
    assert read_lexicon(model_dir) & {"aaaa", "cccc"} == {"aaaa"}


def test_text_that_raises_the_cer_is_not_saved(model_dir, text_path, monkeypatch):
    def score_search(scorer, *_):
        """The n-gram beats greedy decoding, by less if it has the new text."""
        lexicon = map(scorer._models.symbols.decode, scorer._models.held_out.lexicon.list_sequences())
        return Score(0.2 if "bbbb" in lexicon else 0.1, 0, 7)

    monkeypatch.setattr(FusionScorer, "score_search", score_search)
    monkeypatch.setattr(FusionScorer, "score_greedy", lambda _: Score(0.3, 0, 7))
    (harmless_path := text_path.with_name("harmless.txt")).write_text("cccc\n")
    model = Model.open(model_dir)
    model.add("one", more=True, text=harmless_path)
    files = read_model_files(model_dir)
    with pytest.raises(TrainingError, match=r"would rise from 10\.0% to 20\.0%"):
        model.add("one", more=True, text=text_path)
    assert read_model_files(model_dir) == files


def test_text_needs_a_known_language_its_letters_and_validation_clips(model_dir, text_path, tmp_path):
    model = Model.open(model_dir)
    with pytest.raises(DataError, match="or new text as --text"):
        model.add("one", more=True)
    with pytest.raises(ModelError, match="does not have two"):
        model.add("two", more=True, text=text_path)
    with pytest.raises(ModelError, match="together with a few minutes of recordings"):
        export_model(model_dir, tmp_path / "export").add("one", more=True, text=text_path)
    text_path.write_text("ሰላም\n", encoding="utf-8")
    with pytest.raises(DataError, match="no word of this file"):
        model.add("one", more=True, text=text_path)


def test_export_keeps_its_ngram_and_profile_through_later_changes(
    trained_model_dir, new_data, text_path, tone_corpora, tmp_path, learning_rates, monkeypatch
):
    model = export_model(trained_model_dir, directory := tmp_path / "export", ngram=True)
    lexicon, fractions = read_lexicon(directory), []

    def record_and_merge(stored, sampled, fraction):
        fractions.append(fraction)
        return merge_acoustic_profiles(stored, sampled, fraction)

    monkeypatch.setattr(identification, "merge_acoustic_profiles", record_and_merge)
    new_lexicon = {word for line in new_data["one"].read_text().splitlines()[1:] for word in line.split()[1:]}
    model.add(new_data, more=True, steps=3)
    assert model.evaluate(new_data, include_trained=True).languages["one"].cer < 0.1
    assert read_lexicon(directory) >= lexicon | new_lexicon
    assert fractions == [pytest.approx(7 / (33 + 7), abs=0.05)]
    model.add(new_data, more=True, steps=1)
    assert learning_rates[1] == learning_rates[0] < LEARNING_RATE_SCALE / 3
    model.add("one", more=True, text=text_path)
    model.erase(tone_corpora / "one" / "test0.wav")
    assert read_lexicon(directory) >= lexicon | {"aaaa"}
    model.export(tmp_path / "second")
    assert not read_state(tmp_path / "second").ngrams
    assert not (tmp_path / "second" / "private").exists()


def test_export_without_ngram_gets_one_of_only_the_new_transcripts(trained_model_dir, new_data, tmp_path):
    model = export_model(trained_model_dir, directory := tmp_path / "export")
    files = read_model_files(directory)
    model.add(new_data, more=True, steps=1)
    text = new_data["one"].read_text()
    assert all(prefix in text for prefix in read_lexicon(directory))
    model.undo()
    assert set(read_state(directory).weights.values()) == {name[:24] for name in files} - {"model.json"}


def test_languages_of_an_exported_puma_model_do_not_change_each_other(backbone, tone_corpora, new_data, tmp_path):
    plan = create_fixed_plan(4, backbone_steps=[1], copy_count=0, max_frames=600, finalization_scale=0.05)
    data = {language: tone_corpora / language / "test.tsv" for language in ("one", "two")}
    open_model(tmp_path / "model", **UNCHECKED).add(data, backbone=backbone, method="puma", plan=plan, layer=2)
    model = export_model(tmp_path / "model", directory := tmp_path / "export")
    initial_logits = {language: compute_logits(directory, language) for language in ("one", "two")}
    assert model.add(new_data, more=True, steps=2).frozen
    assert not compute_logits(directory, "one").equal(initial_logits["one"])
    expected = {"one": compute_logits(directory, "one"), "two": initial_logits["two"]}
    assert model.add({"three": tone_corpora / "three" / "test.tsv"}, method="puma", plan=plan).frozen
    assert_identical({language: compute_logits(directory, language) for language in expected}, expected)


def test_adapted_export_is_not_refitted_on_the_few_clips_that_it_keeps(
    trained_model_dir, adapt_model, new_data, tone_corpora, tmp_path
):
    export_model(trained_model_dir, directory := tmp_path / "export").add(new_data, more=True, steps=1)
    expected = compute_logits(directory, "one")
    audio = tone_corpora / "two" / "test.tsv"
    _, adaptation = adapt_model(directory, audio, backbone=None, steps=2, hyperparameters=UNCHECKED)
    assert adaptation.stayed == ("one",)
    model = export_model(directory, tmp_path / "second")
    model.add({"three": tone_corpora / "three" / "test.tsv"}, steps=2, layer=2)
    assert read_state(tmp_path / "second").languages["three"].experts
    assert_identical(compute_logits(tmp_path / "second", "one"), expected)
