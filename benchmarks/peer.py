"""The `transformers` baselines, each of which runs in a separate process.

python benchmarks/peer.py finetune TRAIN TEST SECONDS [RATE [HEAD]]    train, then print the score on TEST
python benchmarks/peer.py lora TRAIN TEST SECONDS LANGUAGE [RATE]      the same, with Whisper's code for a language
python benchmarks/peer.py w2v-bert TRAIN TEST SECONDS [RATE [HEAD [LAYERS [TRAINED]]]]
python benchmarks/peer.py transcribe TABLE [bf16]                      print a line of text for each row

RATE and HEAD are learning rates. w2v-BERT is cut to LAYERS layers, of which the top TRAINED train.
SECONDS counts only training steps, and not loading or audio decoding.
"""

import csv
import dataclasses
import json
import random
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import soundfile
import torch
import transformers
from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor, WhisperForConditionalGeneration, WhisperProcessor

from newtongue.metrics import compute_score
from newtongue.text.normalizer import Orthography

CHECKPOINT, WHISPER_CHECKPOINT = "facebook/wav2vec2-base-960h", "openai/whisper-small"
W2V_BERT_CHECKPOINT = "facebook/w2v-bert-2.0"
SAMPLE_RATE = 16_000
AUTOCAST = torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu.get_capabilities().get("avx512_bf16", False))


def read_clips(table):
    """Return `(waveform, normalized_text)` for each row."""
    with Path(table).open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    return [
        (soundfile.read(Path(table).parent / row["path"], dtype="float32")[0], Orthography().normalize(row["text"]))
        for row in rows
    ]


def pad_waveforms(processor, waveforms):
    return processor(waveforms, sampling_rate=SAMPLE_RATE, padding=True, return_tensors="pt").input_values


def pad_labels(sequences):
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sequences)), batch_first=True, padding_value=-100)


def create_batches(clips, batch_size):
    """Return `[waveforms, texts]` for each batch of clips, sorted by length."""
    clips = sorted(clips, key=lambda clip: len(clip[0]))
    starts = range(0, len(clips), batch_size)
    return [[*map(list, zip(*clips[start : start + batch_size], strict=True))] for start in starts]


def train_model(model, compute_loss, clips, batch_size, seconds, learning_rates):
    """Train with AdamW, a warmup and a final decay. `learning_rates` maps modules to their peak learning rates."""
    batches, parameters = create_batches(clips, batch_size), list(model.train().parameters())
    groups = [{"params": module.parameters(), "peak_lr": float(rate)} for module, rate in learning_rates.items()]
    optimizer = torch.optim.AdamW(groups, fused=True)
    start_time, pending_batches, losses = time.monotonic(), list[list](), []
    while (progress := (time.monotonic() - start_time) / float(seconds)) < 1:
        pending_batches = pending_batches or random.sample(batches, len(batches))
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * min(progress / 0.05, 1, (1 - progress) / 0.3)
        with AUTOCAST:
            loss = compute_loss(*pending_batches.pop())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if len(losses) % 50 == 0:
            print(f"step {len(losses)}: loss {statistics.fmean(losses[-50:]):.2f}", file=sys.stderr)
    model.eval()


def print_score(transcribe_batch, table, batch_size):
    pairs: list[tuple[str, str]] = []
    with torch.no_grad(), AUTOCAST:
        for waveforms, references in create_batches(read_clips(table), batch_size):
            pairs += zip(references, map(Orthography().normalize, transcribe_batch(waveforms)), strict=True)
    print(*pairs[:: len(pairs) // 5 + 1], sep="\n", file=sys.stderr)
    print(json.dumps(dataclasses.asdict(compute_score(pairs))))


def train_whisper_lora(train_table, test_table, seconds, language, learning_rate=3e-4):
    """Train all of whisper-small, with LoRA of rank 32 on every linear layer.

    The encoder's input is padded by one to two seconds. Padding to Whisper's usual 30 s would take most of the time.
    """
    import peft

    processor = WhisperProcessor.from_pretrained(WHISPER_CHECKPOINT, language=language, task="transcribe")
    model = WhisperForConditionalGeneration.from_pretrained(WHISPER_CHECKPOINT, dtype=torch.bfloat16)
    encoder, positions = model.model.encoder, model.model.encoder.embed_positions.weight
    model = peft.get_peft_model(model, peft.LoraConfig(r=32, lora_alpha=64, target_modules="all-linear"))

    @torch.autocast("cpu", enabled=False)
    def extract_features(waveforms):
        padded_seconds = min(max(map(len, waveforms)) // SAMPLE_RATE + 2, 30)
        encoder.config.max_source_positions = 50 * padded_seconds
        encoder.embed_positions = torch.nn.Embedding.from_pretrained(positions[: 50 * padded_seconds])
        inputs = processor.feature_extractor(
            waveforms, sampling_rate=SAMPLE_RATE, max_length=SAMPLE_RATE * padded_seconds, return_tensors="pt"
        )
        return inputs.input_features.bfloat16()

    def compute_loss(waveforms, texts):
        # The model prepends the start token itself.
        labels = [ids[1 : model.config.max_target_positions] for ids in processor.tokenizer(texts).input_ids]
        return model(input_features=extract_features(waveforms), labels=pad_labels(labels)).loss

    def transcribe_batch(waveforms):
        # The limit bounds the insertion errors of a repetition loop.
        max_tokens = min(int(max_token_rate * len(waveforms[-1])), 440)
        encoded = encoder(extract_features(waveforms))
        ids = model.generate(encoder_outputs=encoded, language=language, max_new_tokens=max_tokens, suppress_tokens=[])
        return processor.batch_decode(ids, skip_special_tokens=True)

    clips = read_clips(train_table)
    token_rates = sorted(len(processor.tokenizer(text).input_ids) / len(waveform) for waveform, text in clips)
    max_token_rate = token_rates[len(token_rates) * 99 // 100]
    train_model(model, compute_loss, clips, 4, seconds, {model: learning_rate})
    model = model.merge_and_unload()
    print_score(transcribe_batch, test_table, 16)


def finetune_wav2vec2(train_table, test_table, seconds, learning_rate=1e-4, head_learning_rate=3e-3):
    """Train with the best recipe that we found: a head initialized from the English letters, bf16 and batches of 4.

    The time allows about one epoch, in which dropout would only slow convergence.
    """
    clips = read_clips(train_table)
    processor = Wav2Vec2Processor.from_pretrained(CHECKPOINT)
    dropout_names = ("activation", "attention", "feat_proj", "final", "hidden")
    no_dropout: dict[str, Any] = {f"{name}_dropout": 0.0 for name in dropout_names}
    model = Wav2Vec2ForCTC.from_pretrained(
        CHECKPOINT, **no_dropout, layerdrop=0.0, mask_time_prob=0.0, ctc_loss_reduction="mean", ctc_zero_infinity=True
    )
    tokens = ["", *sorted({character for _, text in clips for character in text})]
    english_ids = processor.tokenizer.get_vocab()
    head = torch.nn.Linear(model.config.hidden_size, len(tokens))
    with torch.no_grad():
        for index, token in enumerate(tokens):
            if (english_id := english_ids.get({"": "<pad>", " ": "|"}.get(token, token.upper()))) is not None:
                head.weight[index], head.bias[index] = model.lm_head.weight[english_id], model.lm_head.bias[english_id]
    model.lm_head, model.config.vocab_size = head, len(tokens)
    model.freeze_feature_encoder()

    def compute_loss(waveforms, texts):
        labels = pad_labels([*map(tokens.index, text)] for text in texts)
        return model(pad_waveforms(processor, waveforms), labels=labels).loss

    def transcribe_batch(waveforms):
        return decode_greedy(model(pad_waveforms(processor, waveforms)).logits, tokens)

    train_model(model, compute_loss, clips, 4, seconds, {model.wav2vec2: learning_rate, head: head_learning_rate})
    print_score(transcribe_batch, test_table, 1)


def finetune_w2v_bert(
    train_table, test_table, seconds, learning_rate=2e-4, head_learning_rate=3e-3, layer_count=14, trained_count=1
):
    """Train `Wav2Vec2BertForCTC`. `24 24` gives the usual full fine-tune, for which a CPU has too few steps."""
    clips = read_clips(train_table)
    tokens = ["", *sorted({character for _, text in clips for character in text})]
    extractor = transformers.AutoFeatureExtractor.from_pretrained(W2V_BERT_CHECKPOINT)
    model = transformers.Wav2Vec2BertForCTC.from_pretrained(
        W2V_BERT_CHECKPOINT,
        num_hidden_layers=int(layer_count),
        vocab_size=len(tokens),
        conformer_conv_dropout=0.0,
        final_dropout=0.0,
        layerdrop=0.0,
        mask_time_prob=0.0,
        ctc_loss_reduction="mean",
        ctc_zero_infinity=True,
    )
    model.wav2vec2_bert.requires_grad_(False)
    trained_layers = model.wav2vec2_bert.encoder.layers[-int(trained_count) :].requires_grad_()

    def extract_features(waveforms):
        return extractor(waveforms, sampling_rate=SAMPLE_RATE, return_tensors="pt")

    def compute_loss(waveforms, texts):
        labels = pad_labels([*map(tokens.index, text)] for text in texts)
        return model(**extract_features(waveforms), labels=labels).loss

    def transcribe_batch(waveforms):
        return decode_greedy(model(**extract_features(waveforms)).logits, tokens)

    learning_rates = {trained_layers: learning_rate, model.lm_head: head_learning_rate}
    train_model(model, compute_loss, clips, 1, seconds, learning_rates)
    print_score(transcribe_batch, test_table, 1)


def decode_greedy(logits, tokens):
    return ["".join(tokens[index] for index in path.unique_consecutive()) for path in logits.argmax(-1)]


def transcribe_table(table, precision="float32"):
    processor = Wav2Vec2Processor.from_pretrained(CHECKPOINT)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    model = Wav2Vec2ForCTC.from_pretrained(CHECKPOINT, dtype=dtype).eval()
    for waveform, _ in read_clips(table):
        with torch.inference_mode():
            print(processor.decode(model(pad_waveforms(processor, waveform).to(dtype)).logits[0].argmax(-1)))


def main():
    torch.manual_seed(0)
    random.seed(0)
    transformers.logging.set_verbosity_error()
    match sys.argv[1:]:
        case ["finetune", *arguments]:
            finetune_wav2vec2(*arguments)
        case ["w2v-bert", *arguments]:
            finetune_w2v_bert(*arguments)
        case ["lora", *arguments]:
            train_whisper_lora(*arguments)
        case ["transcribe", *arguments]:
            transcribe_table(*arguments)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
