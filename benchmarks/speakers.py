"""Speaker labels on conversations that are spliced from the clips of TABLE, with turns of 2 to 15 s."""

import argparse
import time
from collections import Counter, defaultdict
from itertools import permutations

import numpy as np
from harness import format_percent, print_header, print_row

from newtongue import Model
from newtongue.audio import SAMPLE_RATE, AudioArray
from newtongue.data import read_utterances
from newtongue.inference.diarization.labeling import transcribe_with_speakers

TURN_SECONDS, GAP_SECONDS = (2, 15), (0, 0.4)
CROSSTALK_DB, MAX_GAIN_DB, MAX_PAN_DB = -12, 4, 4
NOISE_SNR_DB = 15


def splice_conversation(recordings_by_speaker, speaker_count, turn_count, rng):
    """Return the waveform, and the speaker index of each sample. A turn is a clip, cut short at a random length."""
    names = rng.choice(sorted(recordings_by_speaker), speaker_count, replace=False)
    pools = [[clips[index] for index in rng.permutation(len(clips))] for clips in map(recordings_by_speaker.get, names)]
    turns, speakers = [], []
    while len(turns) < turn_count:
        others = [index for index in range(speaker_count) if [index] != speakers[-1:]] or [0]
        speaker = len(turns) if len(turns) < speaker_count else int(rng.choice(others))
        waveform = pools[speaker].pop().load()[: int(rng.uniform(*TURN_SECONDS) * SAMPLE_RATE)]
        if len(waveform) >= TURN_SECONDS[0] * SAMPLE_RATE:
            # Equal levels remove one cue that a real conversation would not have.
            turns.append(np.pad(0.05 * waveform / waveform.std(), (0, int(rng.uniform(*GAP_SECONDS) * SAMPLE_RATE))))
            speakers.append(speaker)
    return np.concatenate(turns), np.repeat(speakers, [len(turn) for turn in turns])


def simulate_recordings(waveform, speakers, rng):
    """Return the conversation as each kind of recording, by name."""
    speaker_count = speakers.max() + 1
    microphone_count = max(2, speaker_count)
    noise = np.convolve(rng.standard_normal(len(waveform)), 0.7 ** np.arange(12), "same")
    microphone_gains = CROSSTALK_DB * (1 - np.eye(speaker_count, microphone_count))
    microphone_gains += rng.uniform(-MAX_GAIN_DB, MAX_GAIN_DB, microphone_count)
    stereo_gains = np.outer(np.linspace(-MAX_PAN_DB, MAX_PAN_DB, speaker_count), [0.5, -0.5])
    return {
        "mono": waveform,
        f"mono, noise at {NOISE_SNR_DB} dB SNR": waveform + noise * 0.05 / noise.std() * 10 ** (-NOISE_SNR_DB / 20),
        "stereo, one room": waveform[:, None] * (10 ** (stereo_gains / 20))[speakers],
        "a microphone each": waveform[:, None] * (10 ** (microphone_gains / 20))[speakers],
    }


def label_transcript(transcript, samples, speakers):
    """Return `transcript` with speakers. The words are recognized once, from the mono recording."""
    return next(transcribe_with_speakers(lambda *_: [transcript], [AudioArray(samples)], None, speakers))


def count_correct_words(transcript, speakers):
    """Return the number of words with the right speaker, under the best one-to-one mapping of labels to speakers."""
    pairs = Counter(
        (segment.speaker, speakers[int((word.start + word.end) / 2 * SAMPLE_RATE)])
        for segment in transcript.segments
        for word in segment.words
    )
    speaker_count = int(speakers.max()) + 1
    labels = [*{label for label, _ in pairs}, *[None] * speaker_count]
    mappings = permutations(labels, speaker_count)
    return max(sum(pairs[label, speaker] for speaker, label in enumerate(mapping)) for mapping in mappings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("table")
    parser.add_argument("--speakers", type=int, nargs="+", default=[1, 2, 3, 4])
    parser.add_argument("--conversations", type=int, default=7, help="for each speaker count")
    parser.add_argument("--turns", type=int, default=14)
    arguments = parser.parse_args()
    model, rng = Model.open(arguments.model), np.random.default_rng(0)
    groups = defaultdict(list)
    for utterance in read_utterances(arguments.table):
        groups[utterance.speaker].append(utterance.audio)
    groups = {name: recordings for name, recordings in groups.items() if len(recordings) >= arguments.turns}
    model.transcribe(next(iter(groups.values()))[0])

    rows, cpu_seconds, audio_seconds = defaultdict(list), Counter(), 0
    for speaker_count in np.repeat(arguments.speakers, arguments.conversations).tolist():
        waveform, speakers = splice_conversation(groups, speaker_count, arguments.turns, rng)
        start_time = time.process_time()
        transcript = model.transcribe(waveform)
        cpu_seconds["transcription"] += time.process_time() - start_time
        audio_seconds += transcript.end
        word_count = sum(len(segment.words) for segment in transcript.segments)
        for kind, samples in simulate_recordings(waveform, speakers, rng).items():
            start_time = time.process_time()
            estimated = label_transcript(transcript, samples, "auto")
            cpu_seconds[kind] += time.process_time() - start_time
            given = label_transcript(transcript, samples, speaker_count)
            is_count_correct = len({segment.speaker for segment in estimated.segments}) == speaker_count
            correct_counts = (count_correct_words(result, speakers) for result in (given, estimated))
            rows[kind, speaker_count].append((word_count, *correct_counts, is_count_correct))

    print_header("recording", "speakers", "words", "right, N given", "right, auto", "worst, auto", "auto finds N")
    for (kind, speaker_count), results in sorted(rows.items()):
        word_count, given_count, estimated_count, found_count = np.sum(results, 0).tolist()
        rates = given_count / word_count, estimated_count / word_count, min(row[2] / row[0] for row in results)
        print_row(kind, speaker_count, word_count, *map(format_percent, rates), f"{found_count} of {len(results)}")
    print_header("step", "CPU seconds per hour", "% of transcription")
    for step, seconds in cpu_seconds.items():
        print_row(
            step, round(3600 * seconds / audio_seconds, 1), format_percent(seconds / cpu_seconds["transcription"])
        )


if __name__ == "__main__":
    main()
