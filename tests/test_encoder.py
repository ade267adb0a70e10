import json
import os
from pathlib import Path

import pytest
import torch
import transformers
from factories import KINDS, generate_noise, load_backbone, save_backbone

from newtongue import ModelError
from newtongue.backbones import Checkpoint, EncoderAdapters
from newtongue.backends import select_backend
from newtongue.modules.config import ExpertConfig
from newtongue.modules.lora import MoeLora, compute_balance_loss
from newtongue.modules.packing import FRAME_MULTIPLE, PackedBatch, map_groups


def compute_reference_layers(model, waveform):
    """Return each layer's output in `transformers`. The last includes any final normalization."""
    if model.config.model_type == "whisper":
        encoder, extractor = model.get_encoder(), transformers.WhisperFeatureExtractor()
    elif model.config.model_type == "omniasr_ctc":
        encoder, extractor = model.model.audio_tower, transformers.OmniASRFeatureExtractor()
    elif model.config.model_type == "wav2vec2-bert":
        encoder, extractor = model.base_model, transformers.SeamlessM4TFeatureExtractor()
    else:
        encoder, extractor = model.base_model, transformers.Wav2Vec2FeatureExtractor()
    inputs = extractor(waveform, sampling_rate=16000, return_tensors="pt")[extractor.model_input_names[0]]
    with torch.no_grad():
        output = encoder(inputs, output_hidden_states=True)
    return [layer[0] for layer in (*output.hidden_states[1:-1], output.last_hidden_state)]


def assert_layers_match(backbone, model, tolerance=2e-4):
    waveform = generate_noise(480_000 if model.config.model_type == "whisper" else 41_234)
    outputs = backbone.iter_layers(backbone.extract_features([waveform]), backbone.num_layers)
    for (actual,), expected in zip(outputs, compute_reference_layers(model, waveform), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max())


@pytest.mark.parametrize("kind", KINDS)
def test_each_layer_matches_transformers(kind, tmp_path):
    model = save_backbone(kind, tmp_path)
    assert_layers_match(load_backbone(tmp_path), model)


@pytest.mark.parametrize("name", ["openai/whisper-tiny", "facebook/wav2vec2-base-960h"])
def test_real_weights_match_transformers(name):
    assert_layers_match(load_backbone(name), transformers.AutoModel.from_pretrained(name).eval(), tolerance=2e-3)


@pytest.mark.parametrize("kind", ["base", "xls-r", "whisper", "w2v-bert"])
def test_batched_output_equals_unbatched_output(kind, tmp_path):
    save_backbone(kind, tmp_path)
    backbone = load_backbone(tmp_path)
    waveforms = [generate_noise(size, seed) * (seed + 1) for seed, size in enumerate([560, 30_000, 4_321, 20_480])]
    for waveform, batched in zip(waveforms, backbone(backbone.extract_features(waveforms), 2), strict=True):
        assert len(batched) == backbone.count_frames(len(waveform))
        torch.testing.assert_close(batched, backbone(backbone.extract_features([waveform]), 2)[0], atol=1e-4, rtol=0)
    assert len(backbone.layers) == 2, "the unused third layer must not be loaded"


@pytest.mark.parametrize("kind", ["base", "whisper", "w2v-bert"])
def test_gradients_pass_through_frozen_layers_in_bf16_and_float32(kind, tmp_path):
    save_backbone(kind, tmp_path)

    def compute_loss(backbone, features):
        return (backbone(PackedBatch.from_sequences([features]), 3)[0].double() * torch.linspace(-1, 1, 32)).sum()

    gradients = []
    for precision in ("bf16", "float32"):
        backbone = load_backbone(tmp_path, select_backend("cpu", precision))
        features = backbone.extract_features([generate_noise(8000)])[0].clone().requires_grad_()
        gradients.append(torch.autograd.grad(compute_loss(backbone, features), features)[0].float())
    assert torch.cosine_similarity(*(gradient.flatten() for gradient in gradients), dim=0) > 0.99
    delta = 0.01 * gradients[1] / gradients[1].norm()
    with torch.no_grad():
        finite_difference = (compute_loss(backbone, features + delta) - compute_loss(backbone, features - delta)) / 0.02
    assert finite_difference.item() == pytest.approx(gradients[1].norm().item(), rel=0.02)


def test_recomputing_activations_changes_neither_gradients_nor_routings(tmp_path, monkeypatch):
    save_backbone("w2v-bert", tmp_path)
    backbone, experts = load_backbone(tmp_path), MoeLora(32, 48, ExpertConfig((3, 3, 3), rank=2, top=2))
    features = backbone.extract_features([generate_noise(8000), generate_noise(3000)])
    gradients = []
    for recomputes_activations in (True, False):
        monkeypatch.setattr(type(backbone), "recomputes_activations", recomputes_activations)
        routings = []
        output = backbone(features, 3, EncoderAdapters(experts=experts, routings=routings))
        loss = output[0][:, 0].sum() + compute_balance_loss(routings, 3)
        gradients.append(torch.autograd.grad(loss, list(experts.parameters())))
        assert [routing.layer_index for routing in routings] == [0, 1, 2]
    torch.testing.assert_close(*gradients)


def test_bin_checkpoints_with_legacy_tensor_names_load(tmp_path):
    model = save_backbone("base", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    legacy_names = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}
    state = model.state_dict()
    for new_name, old_name in legacy_names.items():
        state = {name.replace(new_name, old_name): tensor for name, tensor in state.items()}
    torch.save(state, tmp_path / "pytorch_model.bin")
    assert_layers_match(load_backbone(tmp_path), model)


def test_sharded_checkpoints_load(tmp_path):
    model = save_backbone("xls-r", tmp_path, max_shard_size="100KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert_layers_match(load_backbone(tmp_path), model)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of memory maps")
def test_a_loaded_checkpoint_is_not_left_mapped(tmp_path):
    save_backbone("w2v-bert", tmp_path)
    backbone = load_backbone(tmp_path)
    backbone.load_layers(backbone.num_layers)
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_a_bin_checkpoint_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save_backbone("base", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save({"weight": Payload()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="more than weights"):
        load_backbone(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_changed_backbone_is_rejected(tmp_path):
    save_backbone("base", tmp_path)
    revision = Checkpoint(str(tmp_path)).revision
    save_backbone("hubert", tmp_path)
    with pytest.raises(ModelError, match="has changed"):
        Checkpoint(str(tmp_path), revision)


def test_an_unsupported_model_type_is_named_in_the_error(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "wavlm"}))
    with pytest.raises(ModelError, match="'wavlm' models are not supported"):
        Checkpoint(str(tmp_path))


@pytest.mark.parametrize("setting", [{"hidden_act": "relu"}, {"add_adapter": True}])
def test_an_unsupported_setting_is_named_in_the_error(setting, tmp_path):
    save_backbone("base", tmp_path)
    config_path = tmp_path / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | setting))
    with pytest.raises(ModelError, match=f"{next(iter(setting))}=.* not supported"):
        load_backbone(tmp_path)


@pytest.mark.parametrize("gap", [0, 2])
def test_a_packed_batch_returns_its_sequences_and_pads_with_zeros(gap):
    sequences = [torch.randn(length, 3) for length in (5, 1, 70)]
    batch = PackedBatch.from_sequences(sequences, ["a", "b", "a"], gap)
    torch.testing.assert_close(list(batch), sequences, atol=0, rtol=0)
    assert batch.cu_seqlens == [0, 5, 6, 76]
    assert len(batch.data) == 2 * FRAME_MULTIPLE
    assert torch.equal(batch.create_mask().bool(), batch.data.any(1, keepdim=True))


def test_select_keeps_languages_and_copies_only_for_a_subset():
    batch = PackedBatch.from_sequences([torch.randn(length, 3) for length in (5, 1, 70)], ["a", "b", "c"])
    selected = batch.select([2, 0])
    assert selected.languages == ("c", "a")
    torch.testing.assert_close(list(selected), [batch[2], batch[0]], atol=0, rtol=0)
    assert batch.select([0, 1, 2]) is batch


def test_map_groups_restores_the_input_order():
    results = map_groups("abab", lambda key, indices: [f"{key}{index}/{len(indices)}" for index in indices])
    assert results == ["a0/2", "b1/2", "a2/2", "b3/2"]
