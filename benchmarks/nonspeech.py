"""Words over music, noise and clicks, the speech that their removal costs, and the marking of unknown languages.

Each task compares the default with a baseline that keeps all words and does not overlap chunks, on the same logits.
MODEL is a model directory with one language, or a checkpoint. TABLE is DATA in that language.
"""

import argparse
import random
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from harness import format_percent, print_header, print_row
from sounds import GENERATORS, set_level, synthesize_sounds

from newtongue import Model
from newtongue.audio import SAMPLE_RATE, SUFFIXES, AudioArray, Recording
from newtongue.audio.vad import detect_speech
from newtongue.data import read_utterances
from newtongue.inference.batching import AudioChunk, iter_chunks
from newtongue.inference.decoded_chunk import iter_segments
from newtongue.inference.nonspeech import MIN_NONSPEECH_SECONDS, extend_speech
from newtongue.metrics import compute_score, count_edits
from newtongue.text.normalizer import join_words
from newtongue.transcript import UNDETERMINED

# Thresholds were tuned with seed 1.
SEED = 2
SOUND_SECONDS, SPEECH_LEVEL_DB = 8, -26


class Comparison:
    def __init__(self, model_name):
        model = Model.open(model_name)
        self.recognizer = model._get_recognizer((model.languages or [UNDETERMINED])[0], False, ())
        self.normalize = self.recognizer.orthography.normalize
        self._compute_logits = cache(self._encode)

    def list_chunks(self, waveform, overlap):
        items = iter_chunks(AudioArray(waveform), self.recognizer.chunk_seconds, overlap=overlap)
        return [item for item in items if isinstance(item, AudioChunk)]

    def transcribe(self, waveform, is_baseline=False):
        recognizer = replace(self.recognizer, keep_nonspeech=is_baseline)
        chunks = self.list_chunks(waveform, overlap=not is_baseline)
        decoded = (recognizer.decode_path(chunk, self._compute_logits(chunk.waveform.tobytes())) for chunk in chunks)
        return list(iter_segments(decoded))

    def get_text(self, segments):
        return self.normalize(join_words(segment.text for segment in segments))

    @torch.no_grad()
    def _encode(self, sample_bytes):
        model = self.recognizer.model
        return model.compute_logits(model.backbone.extract_features([np.frombuffer(sample_bytes, np.float32).copy()]))[
            0
        ]


def list_words(segments):
    return [word for segment in segments for word in segment.words]


def sample_items(items, count):
    return random.Random(SEED).sample(items, min(count, len(items)))


def load_sounds(directory, count):
    """Return `SOUND_SECONDS` from the middle of each of `count` files."""
    waveforms = []
    for path in sample_items(sorted(path for path in directory.rglob("*") if path.suffix in SUFFIXES), count):
        start = (Recording(path).read_info().seconds - SOUND_SECONDS) / 2
        waveforms.append((Recording(path, start, start + SOUND_SECONDS) if start > 0 else Recording(path)).load())
    return waveforms


def trim_silence(waveform):
    frames = np.flatnonzero(detect_speech(waveform)) * SAMPLE_RATE // 50
    return set_level(waveform[max(0, frames[0] - SAMPLE_RATE // 10) : frames[-1]], SPEECH_LEVEL_DB)


def measure_sounds(comparison, arguments):
    groups = {
        f"synthetic {kind}": synthesize_sounds(
            kind, arguments.count // (1 if kind == "music" else 2), SOUND_SECONDS, SEED
        )
        for kind in GENERATORS
    }
    groups |= {directory.name: load_sounds(directory, arguments.count) for directory in arguments.paths}
    print_header("sounds", "minutes", "words per minute, baseline", "default")
    for name, waveforms in groups.items():
        minutes = sum(map(len, waveforms)) / SAMPLE_RATE / 60
        counts = (
            sum(len(list_words(comparison.transcribe(waveform, is_baseline))) for waveform in waveforms)
            for is_baseline in (True, False)
        )
        print_row(name, f"{minutes:.1f}", *(f"{count / minutes:.1f}" for count in counts))


def measure_corpus(comparison, arguments):
    """Decode only the clips whose text can differ: those with an overlap, or with frames that the detector rejects."""
    utterances, affected = read_utterances(arguments.paths[0]), []
    for utterance in utterances:
        chunks = comparison.list_chunks(waveform := utterance.audio.load(), overlap=True)
        masks = (extend_speech(detect_speech(chunk.waveform), 0.02, MIN_NONSPEECH_SECONDS) for chunk in chunks)
        if any(chunk.overlap_seconds for chunk in chunks) or not all(mask.all() for mask in masks):
            affected.append((comparison.normalize(utterance.text), waveform))
    differences = []
    for reference, waveform in (decoded := sample_items(affected, arguments.count)):
        texts = (comparison.get_text(comparison.transcribe(waveform, is_baseline)) for is_baseline in (True, False))
        differences.append(np.diff([count_edits(reference, text)[0] for text in texts]).item())
    character_count = sum(len(comparison.normalize(utterance.text)) for utterance in utterances)
    change = 100 * sum(differences) * len(affected) / max(len(decoded), 1) / character_count
    print_header("clips", "affected", "decoded", "with more edits", "with fewer", "change of CER in points")
    counts = (sum(difference > 0 for difference in differences), sum(difference < 0 for difference in differences))
    print_row(len(utterances), len(affected), len(decoded), *counts, f"{change:+.3f}")


def measure_conditions(comparison, arguments):
    """Degrade clips of the model's language, and join them into longer recordings."""
    utterances = sample_items(read_utterances(arguments.paths[0]), arguments.count)
    references = [comparison.normalize(utterance.text) for utterance in utterances]
    clips = [trim_silence(utterance.audio.load()) for utterance in utterances]
    music, noise = (
        load_sounds(arguments.paths[1], len(clips)),
        synthesize_sounds("noise", len(clips), SOUND_SECONDS, SEED),
    )

    def mix(sounds, snr_db):
        pairs = zip(clips, sounds, strict=True)
        return [clip + set_level(np.resize(sound, len(clip)), SPEECH_LEVEL_DB - snr_db) for clip, sound in pairs]

    def join(waveforms):
        return [(" ".join(references), np.concatenate(waveforms))]

    jingles = [set_level(sound[: 3 * SAMPLE_RATE], SPEECH_LEVEL_DB) for sound in music]
    conditions = {
        "over music, 0 dB": list(zip(references, mix(music, 0), strict=True)),
        "in synthetic noise, 5 dB": list(zip(references, mix(noise, 5), strict=True)),
        "joined without pauses": join(clips),
        "joined by 3 s jingles, speech 20 dB quieter": join(
            [part for clip, jingle in zip(clips, jingles, strict=True) for part in (clip / 10, jingle)]
        ),
    }
    print_header("speech", "CER, baseline", "default", "segments marked")
    for name, pairs in conditions.items():
        results = [[comparison.transcribe(waveform, flag) for _, waveform in pairs] for flag in (True, False)]
        texts = ([comparison.get_text(segments) for segments in result] for result in results)
        rates = (compute_score(zip((pair[0] for pair in pairs), each, strict=True)).cer for each in texts)
        is_marked = [segment.language == UNDETERMINED for segments in results[1] for segment in segments]
        print_row(name, *map(format_percent, rates), f"{sum(is_marked)} of {len(is_marked)}")

    excerpts = [
        clip[max(0, int((word.start - 0.06) * SAMPLE_RATE)) : int((word.end + 0.06) * SAMPLE_RATE)]
        for clip in clips[: len(clips) // 2]
        for word in list_words(comparison.transcribe(clip))
        if len(word.word) > 1
    ]
    counts = (sum(bool(comparison.transcribe(excerpt, flag)) for excerpt in excerpts) for flag in (True, False))
    print_header("one-word clips", "with text, baseline", "default")
    print_row(len(excerpts), *counts)


def measure_languages(comparison, arguments):
    print_header("speech", "segments", "marked", "words", "with confidence over 0.8", "the same without a profile")
    for path in arguments.paths:
        waveforms = [utterance.audio.load() for utterance in sample_items(read_utterances(path), arguments.count)]
        segments = [segment for waveform in waveforms for segment in comparison.transcribe(waveform)]
        recognizer, comparison.recognizer = comparison.recognizer, replace(comparison.recognizer, profile=None)
        unscaled = [segment for waveform in waveforms for segment in comparison.transcribe(waveform)]
        comparison.recognizer = recognizer
        marked_count = sum(segment.language == UNDETERMINED for segment in segments)
        counts = (sum(word.confidence > 0.8 for word in list_words(each)) for each in (segments, unscaled))
        print_row(path.parent.name, len(segments), marked_count, len(list_words(segments)), *counts)


TASKS = {
    "sounds": (measure_sounds, "directories of recordings without speech"),
    "corpus": (measure_corpus, "TABLE"),
    "conditions": (measure_conditions, "TABLE, and a directory of music"),
    "languages": (measure_languages, "tables in any languages"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("model")
    parser.add_argument(
        "paths", type=Path, nargs="*", help="; ".join(f"{name}: {task[1]}" for name, task in TASKS.items())
    )
    parser.add_argument("--count", type=int, default=20, help="the maximum number of clips to decode per row")
    arguments = parser.parse_args()
    TASKS[arguments.task][0](Comparison(arguments.model), arguments)
    print(f"\n{time.process_time():.0f} s of CPU time")


if __name__ == "__main__":
    main()
