"""Parity between CUDA and the CPU. The other test files also run on a GPU if there is one."""

import pytest
import torch
from factories import FLOAT32, generate_noise, load_backbone, save_backbone

from newtongue import Model
from newtongue.backends import select_backend
from newtongue.data import read_utterances
from newtongue.modules.packing import PackedBatch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")


@pytest.mark.parametrize("kind", ["base", "xls-r", "whisper"])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 0.005), ("auto", 0.08)])
def test_features_and_gradients_match_the_cpu(tmp_path, kind, precision, tolerance):
    save_backbone(kind, tmp_path)
    waveforms = [generate_noise(sample_count, seed=sample_count) for sample_count in (900, 16_000, 41_111)]

    def compute_features_and_gradients(backend):
        encoder = load_backbone(tmp_path, backend)
        inputs = [frames.requires_grad_() for frames in encoder.extract_features(waveforms)]
        features = encoder(PackedBatch.from_sequences(inputs), 2)
        gradients = torch.autograd.grad(torch.cat(list(features))[:, ::3].float().sum(), inputs)
        return [tensor.float().cpu() for tensor in (*features, *gradients)]

    cuda_tensors, cpu_tensors = map(compute_features_and_gradients, (select_backend("cuda", precision), FLOAT32))
    for actual, expected in zip(cuda_tensors, cpu_tensors, strict=True):
        assert (actual - expected).norm() < tolerance * expected.norm()


def test_gpu_trained_model_gives_the_same_transcripts_on_the_cpu_and_in_batches(tmp_path, train_model, tone_corpora):
    gpu_model, _ = train_model(tmp_path / "model", "one", method="lora", steps=400)
    cpu_model = Model.open(tmp_path / "model", device="cpu")
    utterances = read_utterances(tone_corpora / "one" / "test.tsv")
    waveforms = [utterance.audio.load() for utterance in utterances]
    expected = [transcript.text for transcript in cpu_model.transcribe_all(waveforms)]
    assert sum(hypothesis == utterance.text for hypothesis, utterance in zip(expected, utterances, strict=True)) >= 6
    assert [transcript.text for transcript in gpu_model.transcribe_all(waveforms * 60)] == expected * 60
