import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from factories import FLOAT32, generate_noise, save_backbone
from safetensors.torch import save_file

from newtongue import DataError, Model, ModelError
from newtongue.data.synthetic import synthesize_speech
from newtongue.metrics import compute_score
from newtongue.models.pretrained_ctc import PretrainedCtcModel


def create_token_ids(letters):
    return {token: index for index, token in enumerate(["<pad>", "<unk>", "|", *letters])}


def transcribe_with_reference(model, waveform, tokens, extractor=transformers.Wav2Vec2FeatureExtractor):
    inputs = extractor()(waveform, sampling_rate=16000, return_tensors="pt").input_values
    path = model(inputs).logits[0].argmax(-1).unique_consecutive()
    return " ".join("".join(tokens[index] for index in path).split())


def test_a_hub_checkpoint_transcribes_english(tone_corpora):
    model = Model.open("facebook/wav2vec2-base-960h")
    reference = "THE CHILDREN WENT TO THE RIVER IN THE MORNING"
    assert (
        compute_score(
            [(reference, model.transcribe(synthesize_speech(reference.lower(), "en-us", words_per_minute=140)).text)]
        ).cer
        < 0.25
    )
    with pytest.raises(ModelError, match="is a hub checkpoint"):
        model.add({"one": tone_corpora / "one" / "train.tsv"})
    assert 94e6 < model.info().parameters.frozen < 95e6


def test_mms_uses_the_adapter_of_the_requested_language(tmp_path):
    reference = save_backbone("mms", tmp_path)
    alphabets = {"hau": "abcɓɗ", "yor": "ẹọṣwxyz"}
    (tmp_path / "vocab.json").write_text(
        json.dumps({label: create_token_ids(letters) for label, letters in alphabets.items()})
    )
    waveform, expected = generate_noise(24_000), {}
    for label, letters in alphabets.items():
        reference.lm_head = torch.nn.Linear(32, len(letters) + 3)
        tensors = {name: torch.randn_like(weight) for name, weight in reference._get_adapters().items()}
        save_file(tensors, tmp_path / f"adapter.{label}.safetensors")
        reference.load_state_dict(tensors, strict=False)
        expected[label] = transcribe_with_reference(reference, waveform, ["", "", " ", *letters])
    assert all(expected.values())

    model = Model.open(tmp_path, precision="float32")
    labels = ["hau", "yor"] * 6
    with ThreadPoolExecutor(4) as pool:
        hypotheses = list(pool.map(lambda label: model.transcribe(waveform, label, keep_nonspeech=True).text, labels))
    assert hypotheses == [expected[label] for label in labels]
    with pytest.raises(DataError, match="--language"):
        model.transcribe(waveform)
    with pytest.raises(DataError, match="does not know 'lug'"):
        model.transcribe(waveform, "lug")


def test_the_omnilingual_vocabulary_is_read_from_tokenizer_json(tmp_path):
    reference = save_backbone("omnilingual", tmp_path)
    tokens = ["<s>", "<pad>", "▁", "a", "|", "ɓ", "c", "d"]
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [[token, 0] for token in tokens]}}))
    waveform = generate_noise(24_000) * 10
    expected = transcribe_with_reference(
        reference, waveform, ["", "", " ", *tokens[3:]], transformers.OmniASRFeatureExtractor
    )
    assert expected
    assert Model.open(tmp_path, precision="float32").transcribe(waveform, keep_nonspeech=True).text == expected


@pytest.mark.parametrize(
    ("settings", "stride"),
    [
        ({}, 1),
        ({"add_adapter": True}, 2),
        ({"add_adapter": True, "num_adapter_layers": 2, "output_hidden_size": 16}, 4),
        ({"add_adapter": True, "use_intermediate_ffn_before_adapter": True}, 2),
    ],
)
def test_w2v_bert_ctc_logits_match_transformers_at_the_backbone_frame_rate(settings, stride, tmp_path):
    reference = save_backbone("w2v-bert", tmp_path, settings)
    (tmp_path / "vocab.json").write_text(json.dumps(create_token_ids("abcde")))
    model = PretrainedCtcModel(str(tmp_path), FLOAT32).bind_language("und")
    waveforms = [generate_noise(size) for size in (24_240, 1_520, 9_520)]
    extractor = transformers.SeamlessM4TFeatureExtractor()
    with torch.no_grad():
        all_logits = model.compute_logits(model.backbone.extract_features(waveforms))
        for waveform, logits in zip(waveforms, all_logits, strict=True):
            expected = reference(extractor(waveform, sampling_rate=16000, return_tensors="pt").input_features).logits
            assert len(logits) == model.backbone.count_frames(len(waveform))
            torch.testing.assert_close(logits[::stride], expected[0], atol=2e-3, rtol=0)


def test_a_checkpoint_with_no_ctc_output_suggests_training(backbone):
    with pytest.raises(ModelError, match="--backbone"):
        Model.open(backbone).transcribe(generate_noise(16_000))


def test_the_blank_id_is_read_from_the_config_or_the_language_vocabulary(tmp_path):
    save_backbone("base", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"pad_token_id": 7}))
    (tmp_path / "vocab.json").write_text(json.dumps({"a": 0, "|": 1, "[PAD]": 7}))
    assert PretrainedCtcModel(str(tmp_path), FLOAT32).bind_language("und").vocabulary.blank_id == 7
    (tmp_path / "vocab.json").write_text(json.dumps({"hau": {"a": 0, "|": 1, "[PAD]": 2}}))
    assert PretrainedCtcModel(str(tmp_path), FLOAT32).bind_language("hau").vocabulary.blank_id == 2
