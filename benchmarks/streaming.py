"""Streamed against whole-file CER, and each word's delay, on clips spliced into one recording.

The clock is simulated: a block arrives when it has been spoken, and computation takes its CPU time. Run it with
OMP_NUM_THREADS=1, so that CPU time is the time on one core.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from harness import print_header, print_row
from rapidfuzz.distance import Levenshtein

from newtongue import Model
from newtongue.audio import SAMPLE_RATE
from newtongue.data import read_utterances
from newtongue.inference.streaming import StreamDecoder, transcribe_blocks
from newtongue.text.normalizer import join_words

BLOCK_SAMPLES = SAMPLE_RATE // 10
TARGET_DELAY_SECONDS = 3


class SimulatedSource:
    """Yields the blocks of `waveform`, and advances its clock instead of waiting for them."""

    def __init__(self, waveform):
        self.waveform, self.audio_seconds, self.clock_offset = waveform, 0.0, -time.process_time()

    def get_time(self):
        return time.process_time() + self.clock_offset

    def __iter__(self):
        for start in range(0, len(self.waveform), BLOCK_SAMPLES):
            block = self.waveform[start : start + BLOCK_SAMPLES]
            self.audio_seconds = (start + len(block)) / SAMPLE_RATE
            self.clock_offset += max(0.0, self.audio_seconds - self.get_time())
            yield block


def splice_clips(table, seconds):
    """Return the first clips of `table` as one waveform of at least `seconds`, and their transcripts."""
    waveforms, texts = [], []
    for utterance in read_utterances(table):
        if sum(map(len, waveforms)) >= seconds * SAMPLE_RATE:
            break
        waveforms.append(utterance.audio.load())
        texts.append(utterance.text)
    return np.concatenate(waveforms), texts


def count_clip_edits(references, hypothesis):
    """Align `hypothesis` with the joined `references`, and return the number of edits within each."""
    ends = np.cumsum([len(reference) + 1 for reference in references])
    positions = [edit.src_pos for edit in Levenshtein.editops(" ".join(references), hypothesis)]
    return np.bincount(np.searchsorted(ends, positions, "right"), minlength=len(references))


def format_delays(delays):
    return ", ".join(f"{delay:.1f}" for delay in np.percentile(delays, [50, 95, 100]))


def measure_model(model_directory, table, seconds):
    model = Model.open(model_directory)
    orthography = model.get_orthography(model.languages[0])
    waveform, texts = splice_clips(table, seconds)
    references, duration = list(map(orthography.normalize, texts)), len(waveform) / SAMPLE_RATE
    # Load the weights and the beam search.
    model.transcribe(waveform[: 3 * SAMPLE_RATE])
    start_time = time.process_time()
    whole_text = model.transcribe(waveform).text
    whole_seconds = time.process_time() - start_time

    decoder = StreamDecoder(model._select_recognizer(None, False, ()))
    source, parts, audio_delays, delays = SimulatedSource(waveform), [], [], []
    start_time = time.process_time()
    for segment in transcribe_blocks(decoder, source, source.get_time):
        parts.append(segment.text)
        audio_delays += [source.audio_seconds - word.end for word in segment.words]
        delays += [source.get_time() - word.end for word in segment.words]
    stream_seconds = time.process_time() - start_time

    lengths = np.array([len(reference) + 1 for reference in references])
    whole_edits, stream_edits = (
        count_clip_edits(references, orthography.normalize(text)) for text in (whole_text, join_words(parts))
    )
    samples = np.random.default_rng(0).integers(len(lengths), size=(2000, len(lengths)))
    differences = 100 * (stream_edits - whole_edits)[samples].sum(1) / lengths[samples].sum(1)
    print_row(
        Path(model_directory).name,
        f"{duration:.0f}",
        *(f"{100 * edits.sum() / lengths.sum():.2f}" for edits in (whole_edits, stream_edits)),
        " to ".join(f"{bound:+.1f}" for bound in np.percentile(differences, [2.5, 97.5])),
        f"{whole_seconds / duration:.2f}, {stream_seconds / duration:.2f}",
        format_delays(audio_delays),
        format_delays(delays),
        f"{np.sum(np.array(delays) <= TARGET_DELAY_SECONDS)} of {len(delays)}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", metavar="MODEL=TABLE", nargs="+", help="a model with one language, and its clips")
    parser.add_argument("--seconds", type=float, default=240, help="default: %(default)s")
    arguments = parser.parse_args()
    print_header(
        *("model", "audio (s)", "CER, whole", "CER, streamed", "difference, 95% interval"),
        "CPU s per audio s: whole, streamed",
        *("delay in audio time: median, 95%, maximum", "delay with computation", "words within 3 s"),
    )
    for pair in arguments.pairs:
        measure_model(*pair.split("=", 1), arguments.seconds)


if __name__ == "__main__":
    main()
