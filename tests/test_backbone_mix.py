"""One model directory with languages on different backbones."""

import json
import shutil

import pytest
import torch
import transformers
from factories import WAV2VEC2
from training_utils import compute_test_cer, read_state

from newtongue import Model
from newtongue.errors import DataError, ModelError
from newtongue.inference import snapshot
from newtongue.models.config import LanguageConfig, PumaConfig
from newtongue.modules.config import ExpertConfig, HeadConfig, UlpConfig
from newtongue.storage import BackboneState, ModelState
from newtongue.storage.schema import decode_manifest, encode_manifest


@pytest.fixture(scope="module")
def wide_backbone(tmp_path_factory):
    """A checkpoint of another family than `backbone`, and wider."""
    checkpoint_dir = tmp_path_factory.mktemp("wide")
    torch.manual_seed(0)
    config = transformers.Wav2Vec2BertConfig(**WAV2VEC2 | {"hidden_size": 48, "num_hidden_layers": 2})
    transformers.Wav2Vec2BertModel(config).save_pretrained(checkpoint_dir)
    return str(checkpoint_dir)


@pytest.fixture(scope="module")
def mixed_model_dir(tmp_path_factory, trained_model_dir, train_model, wide_backbone):
    """The language `one` on `backbone`, and then `two` on `wide_backbone`."""
    model_dir = shutil.copytree(trained_model_dir, tmp_path_factory.mktemp("mixed") / "model")
    train_model(model_dir, "two", backbone=wide_backbone, method="head", layer=1)
    return model_dir


@pytest.fixture
def mixed_dir(mixed_model_dir, tmp_path):
    return shutil.copytree(mixed_model_dir, tmp_path / "mixed")


@pytest.fixture
def loaded_names(monkeypatch):
    """The names of the backbones that the test loads."""
    names, load_backbone = [], snapshot.load_backbone

    def load_and_record(checkpoint, backend):
        names.append(checkpoint.name)
        return load_backbone(checkpoint, backend)

    monkeypatch.setattr(snapshot, "load_backbone", load_and_record)
    return names


def test_transcribing_one_language_loads_only_its_backbone(
    mixed_model_dir, tone_corpora, backbone, wide_backbone, loaded_names
):
    model = Model.open(mixed_model_dir)
    assert compute_test_cer(model, tone_corpora, "one") < 0.2
    assert loaded_names == [backbone]
    assert compute_test_cer(model, tone_corpora, "two") < 0.2
    assert loaded_names == [backbone, wide_backbone]


@pytest.mark.parametrize("labels", ["one,two", "two,one"])
def test_each_segment_is_decoded_on_the_backbone_of_its_language(mixed_model_dir, tone_corpora, labels):
    model, table = Model.open(mixed_model_dir), tone_corpora / "two" / "test.tsv"
    for transcript, result in zip(model.transcribe_all(table, labels), model.identify_all(table), strict=True):
        assert transcript.language == result.language
        assert 0 < sum(result.probabilities.values()) <= 1
        assert transcript.text == model.transcribe(transcript.audio, result.language).text


def test_training_on_the_narrow_backbone_never_loads_the_wide_one(mixed_dir, train_model, backbone, loaded_names):
    wide_weights = read_state(mixed_dir).select_backbone(read_state(mixed_dir).backbone_names["two"]).weights
    _, addition = train_model(mixed_dir, "one", backbone=None, more=True, steps=5)
    state = read_state(mixed_dir)
    assert loaded_names == [backbone]
    assert list(addition.identified) == ["one", "two"]
    assert state.select_backbone(state.backbone_names["two"]).weights == wide_weights


def test_more_rejects_another_backbone(mixed_dir, train_model, wide_backbone):
    with pytest.raises(ModelError, match="use --replace to move it"):
        train_model(mixed_dir, "one", backbone=wide_backbone, more=True)


def test_replace_moves_a_language_and_undo_restores_it(mixed_dir, train_model, tone_corpora, backbone):
    initial_state = read_state(mixed_dir)
    model, _ = train_model(mixed_dir, "two", replace=True, method="head", layer=1)
    assert [(entry.name, entry.labels) for entry in read_state(mixed_dir).backbones] == [(backbone, ("one", "two"))]
    assert not any("backbone" in key for key in read_state(mixed_dir).weights)
    model.undo()
    assert read_state(mixed_dir) == initial_state


def test_removing_a_backbones_last_language_removes_the_backbone(mixed_dir, tone_corpora, wide_backbone):
    model = Model.open(mixed_dir)
    model.remove("one")
    assert set(read_state(mixed_dir).weights) == {"two (backbone 2)", "(two profile) (backbone 2)"}
    assert model.info().backbone == wide_backbone
    assert compute_test_cer(model, tone_corpora, "two") < 0.2


def test_adapt_asks_which_backbone(mixed_dir, adapt_model):
    with pytest.raises(DataError, match=r"\(one\) and .* \(two\); choose one to adapt with --backbone"):
        adapt_model(mixed_dir, backbone=None)


def test_info_and_report_cover_every_backbone(mixed_model_dir, trained_model_dir):
    model = Model.open(mixed_model_dir)
    parameters = model.info().parameters
    assert list(parameters.per_language) == ["one", "two"]
    assert parameters.frozen > Model.open(trained_model_dir).info().parameters.frozen
    assert "(<bdi>one</bdi>) and wide" in model.report()


def test_languages_without_a_common_profile_are_still_identified(mixed_dir, tone_corpora):
    document = json.loads((mixed_dir / "model.json").read_text(encoding="utf-8"))
    del document["states"][0]["weights"]["(two profile)"]
    (mixed_dir / "model.json").write_text(json.dumps(document))
    for result in Model.open(mixed_dir).identify_all(tone_corpora / "one" / "test.tsv"):
        assert list(result.probabilities) == ["one", "two"]
        assert 0 < sum(result.probabilities.values()) <= 1


def test_shared_parts_of_two_backbones_do_not_collide(tmp_path):
    state, puma_config = ModelState(), PumaConfig(1, UlpConfig(4, 1, 2, 4), HeadConfig(), ("", "a"))
    part_names = ("(shared)", "(experts 1)")
    for label, name in {"a": "x/first", "b": "x/second"}.items():
        number = state.get_backbone(name).number
        entry = BackboneState(name, "r", number, shared=puma_config, experts={"(experts 1)": ExpertConfig((1,), 1, 1)})
        state = state.merge_backbone(entry, {label: LanguageConfig("puma", 1, ("", "a"), experts="(experts 1)")})
        state.weights.update({entry.get_weights_key(part_name): label * 24 for part_name in part_names})
    assert decode_manifest(encode_manifest([state], tmp_path), tmp_path) == [state]
    assert state.select_backbone("x/first").weights == dict.fromkeys(part_names, "a" * 24)
    assert state.drop_languages(["a"]).select_backbone("x/second").weights == dict.fromkeys(part_names, "b" * 24)
    assert state.drop_languages(["a"]).file_names == {"b" * 24}
