"""Training throughput with gradients through the encoder: newtongue against `transformers` with PEFT.

Both use bf16, the same backbone truncated at the same layer, the same clips, and batches of about 20 s.
Each is timed on its second epoch, with the audio already decoded.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from harness import print_header, print_row

from newtongue import Model
from newtongue.audio import SAMPLE_RATE, Waveform
from newtongue.backbones import Checkpoint, load_backbone
from newtongue.backends import Backend, select_backend
from newtongue.config import AddOptions
from newtongue.data import read_utterances
from newtongue.models.multilingual import MultilingualCtcModel
from newtongue.modules.config import HeadConfig
from newtongue.modules.packing import batch_by_size
from newtongue.text.normalizer import Orthography
from newtongue.training.data.dataset import LanguageDataset
from newtongue.training.data.example import Example
from newtongue.training.data.feature_cache import FeatureCache
from newtongue.training.data.loader import FeatureLoader
from newtongue.training.methods import METHOD_CLASSES
from newtongue.training.optim import Optimizer
from newtongue.training.tasks.losses import compute_ctc_loss

LAYERS_BY_BACKBONE = {"facebook/wav2vec2-base-960h": 6, "openai/whisper-small": 8}
LANGUAGE = "x"
CLIP_COUNT = 24


class Batch(NamedTuple):
    examples: list[Example]
    waveforms: list[Waveform]
    targets: list[torch.Tensor]


def create_batches(dataset: LanguageDataset, loader: FeatureLoader) -> list[Batch]:
    vocabulary = dataset.vocabulary
    # Sorted by length, to minimize the peer's padding.
    all_examples = sorted(dataset.split.train[:CLIP_COUNT], key=loader.count_frames)
    return [
        Batch(
            examples,
            [loader.load_waveform(example) for example in examples],
            [torch.tensor([*map(vocabulary.index, example.tokens)]) for example in examples],
        )
        for examples in batch_by_size(all_examples, loader.count_frames, Model.hyperparameters.backbone_batch_frames)
    ]


def create_newtongue_step(loader: FeatureLoader, layer, vocabulary, method_name, caches_front_end=True):
    """Return a function that runs one step of the method's last stage, which trains through the backbone."""
    backbone, model = loader.backbone, MultilingualCtcModel(loader.backbone)
    method = METHOD_CLASSES[method_name](model, [LANGUAGE], AddOptions(method=method_name), HeadConfig())
    method.add_modules({LANGUAGE: vocabulary}, {LANGUAGE: Orthography()}, layer)
    optimizer = Optimizer(model.parts.values(), method.create_stages()[-1].get_parameter_groups(), backbone.backend)
    for part in model.parts.values():
        part.train()

    def run_step(batch: Batch):
        if caches_front_end:
            features = loader.load_front_end(batch.examples)
        else:
            features = backbone.extract_features(batch.waveforms).with_languages([LANGUAGE] * len(batch.waveforms))
        loss = compute_ctc_loss(model.compute_logits(features), batch.targets)
        loss.backward()
        optimizer.step(loss, 0.1)

    return run_step


def create_peft_step(name, layer, vocabulary, device):
    """Return a step function for a linear head and rank-16 LoRA on queries and values, the cheapest usual setup."""
    import peft

    is_whisper = "whisper" in name
    overrides = {"encoder_layers": layer} if is_whisper else {"num_hidden_layers": layer, "mask_time_prob": 0.0}
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.bfloat16, **overrides).to(device)
    if is_whisper:
        model = model.get_encoder()
    else:
        model.freeze_feature_encoder()
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    # Evaluation mode disables dropout, which costs time, and LayerDrop, which skips layers.
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"])).eval()
    head = torch.nn.Linear(model.config.hidden_size, len(vocabulary), device=device)
    parameters = [parameter for parameter in (*model.parameters(), *head.parameters()) if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 1e-4)
    padding = "max_length" if is_whisper else True

    def run_step(batch: Batch):
        inputs = extractor(batch.waveforms, sampling_rate=SAMPLE_RATE, padding=padding, return_tensors="pt")
        with torch.autocast(device.type, torch.bfloat16):
            outputs = head(model(inputs[extractor.model_input_names[0]].to(device, torch.bfloat16)).last_hidden_state)
        logits = [padded[: len(waveform) // 320] for padded, waveform in zip(outputs, batch.waveforms, strict=True)]
        compute_ctc_loss(logits, batch.targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def measure_throughput(run_step, batches: list[Batch], backend: Backend):
    """Return the seconds of audio per second, in the second epoch."""
    for _ in range(2):
        start_time = time.monotonic()
        for batch in batches:
            run_step(batch)
        if not backend.is_cpu:
            torch.accelerator.synchronize()
    seconds = time.monotonic() - start_time
    return sum(len(waveform) for batch in batches for waveform in batch.waveforms) / SAMPLE_RATE / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a directory with train.tsv")
    utterances = read_utterances(parser.parse_args().corpus / "train.tsv")
    dataset, backend = LanguageDataset.from_utterances(LANGUAGE, utterances, Orthography()), select_backend()
    transformers.logging.set_verbosity_error()
    print_header("backbone", "layers", "PEFT", "puma", "adapter", "puma, front end not cached")
    for name, layer in LAYERS_BY_BACKBONE.items():
        with tempfile.TemporaryDirectory() as cache_dir:
            cache = FeatureCache(Path(cache_dir), Model.hyperparameters.max_cache_bytes)
            loader = FeatureLoader(cache, load_backbone(Checkpoint(name), backend))
            batches = create_batches(dataset, loader)
            # The peer pads Whisper's input to 30 s, which makes a full epoch slow.
            peer_batches = batches[2:3] if "whisper" in name else batches
            run_step = create_peft_step(name, layer, dataset.vocabulary, backend.device)
            speeds = [measure_throughput(run_step, peer_batches, backend)]
            for method_name, caches_front_end in (("puma", True), ("adapter", True), ("puma", False)):
                run_step = create_newtongue_step(loader, layer, dataset.vocabulary, method_name, caches_front_end)
                speeds.append(measure_throughput(run_step, batches, backend))
            print_row(name, layer, *(f"{speed:.1f}×" for speed in speeds))


if __name__ == "__main__":
    main()
