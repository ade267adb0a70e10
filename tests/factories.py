"""Tiny random checkpoints saved by `transformers`, and synthetic tone corpora that train in seconds."""

import random
from contextlib import contextmanager

import numpy as np
import pytest
import soundfile
import torch
import transformers

from newtongue import backbones
from newtongue.backends import select_backend

SAMPLE_RATE = 16_000
FLOAT32 = select_backend("cpu", "float32")
WAV2VEC2 = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "conv_dim": (16,) * 7,
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
}
LARGE = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
WHISPER = {"d_model": 32, "encoder_layers": 3, "encoder_attention_heads": 2, "encoder_ffn_dim": 48}
DECODER = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
W2V_BERT = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 48}
KINDS = ("base", "xls-r", "mms", "omnilingual", "hubert", "hubert-large", "whisper", "w2v-bert")


def create_reference_model(kind, **settings):
    match kind:
        case "w2v-bert":
            return transformers.Wav2Vec2BertForCTC(
                transformers.Wav2Vec2BertConfig(**W2V_BERT, vocab_size=8, **settings)
            )
        case "base":
            return transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**WAV2VEC2, vocab_size=8))
        case "xls-r":
            return transformers.Wav2Vec2ForPreTraining(transformers.Wav2Vec2Config(**WAV2VEC2, **LARGE))
        case "mms":
            return transformers.Wav2Vec2ForCTC(
                transformers.Wav2Vec2Config(**WAV2VEC2, **LARGE, adapter_attn_dim=4, vocab_size=8)
            )
        case "omnilingual":
            return transformers.OmniASRForCTC(
                transformers.OmniASRCTCConfig(audio_config=transformers.OmniASRAudioConfig(**WAV2VEC2), vocab_size=8)
            )
        case "hubert":
            return transformers.HubertModel(transformers.HubertConfig(**WAV2VEC2, feat_proj_layer_norm=False))
        case "hubert-large":
            return transformers.HubertForCTC(transformers.HubertConfig(**WAV2VEC2, **LARGE, vocab_size=8))
    return transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**WHISPER, **DECODER))


def save_backbone(kind, checkpoint_dir, settings=(), **options):
    torch.manual_seed(0)
    model = create_reference_model(kind, **dict(settings)).eval()
    with torch.no_grad():
        # Norm weights and biases are initialized to ones and zeros, which would hide swapped tensors.
        for weight in model.parameters():
            weight.add_(0.08 * torch.randn_like(weight))
    model.save_pretrained(checkpoint_dir, **options)
    return model


def load_backbone(checkpoint_dir, backend=FLOAT32):
    return backbones.load_backbone(backbones.Checkpoint(str(checkpoint_dir)), backend)


def generate_noise(num_samples, seed=0):
    """Return amplitude-modulated noise, which the voice activity detector accepts as speech."""
    envelope = 1.1 + np.sin(np.arange(num_samples) / 700)
    return (0.1 * envelope * np.random.default_rng(seed).standard_normal(num_samples) + 0.01).astype(np.float32)


def synthesize_tones(text, letters, seed=0):
    """Return 0.1 s of one tone per character. The frequency depends on the index in `letters`; a space is 150 Hz."""
    time = np.arange(SAMPLE_RATE // 10) / SAMPLE_RATE
    frequencies = {letter: 400 * 1.7**index for index, letter in enumerate(letters)} | {" ": 150}
    tones = [0.3 * np.sin(2 * np.pi * frequencies[letter] * time) * np.hanning(len(time)) for letter in text]
    waveform = np.pad(np.concatenate(tones), SAMPLE_RATE // 10)
    return (waveform + 0.002 * np.random.default_rng(seed).standard_normal(len(waveform))).astype(np.float32)


def write_tones(table, letters, num_clips):
    table.parent.mkdir(parents=True, exist_ok=True)
    rows = ["path\ttext"]
    for index, text in enumerate(generate_sentences(letters, num_clips, letters + table.stem)):
        soundfile.write(table.parent / f"{table.stem}{index}.wav", synthesize_tones(text, letters, index), SAMPLE_RATE)
        rows.append(f"{table.stem}{index}.wav\t{text}")
    table.write_text("\n".join(rows) + "\n", encoding="utf-8")


def join_tones(path, texts, letters, pause=0.5):
    """Write `texts` as one recording with `pause` seconds between them, and return each `(start, end)` in seconds."""
    waveforms = [synthesize_tones(text, letters, seed) for seed, text in enumerate(texts)]
    gap = 0.002 * np.random.default_rng(0).standard_normal(int(pause * SAMPLE_RATE))
    soundfile.write(path, np.concatenate([part for waveform in waveforms for part in (waveform, gap)]), SAMPLE_RATE)
    ends = np.cumsum([len(waveform) + len(gap) for waveform in waveforms]) - len(gap)
    return [
        (float(end - len(waveform)) / SAMPLE_RATE, float(end) / SAMPLE_RATE)
        for waveform, end in zip(waveforms, ends, strict=True)
    ]


def generate_sentences(letters, count, seed):
    generator = random.Random(seed)
    words = (
        ("".join(generator.sample(letters, generator.randint(2, 4))) for _ in range(generator.randint(2, 3)))
        for _ in range(count)
    )
    return [" ".join(sentence) for sentence in words]


def read_model_files(model_dir):
    """Return the bytes of the weight files and the manifest, by file name."""
    return {path.name: path.read_bytes() for path in [*model_dir.glob("weights/*"), *model_dir.glob("model.json")]}


@contextmanager
def limit_file_size(byte_count):
    """Make a write beyond `byte_count` bytes of any file fail, like one to a full disk."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
