"""Score the capitals, punctuation and cues of subtitles, on the clips of TABLE spliced into one recording.

The clips keep their own leading and trailing silence or, with --trim, are cut to their speech and joined with pauses of
0.1 to 0.5 s. A recognized word takes the case and the mark of the reference word that it is aligned with, so a
misspelled word can still be right. The cues are measured on the rendered SRT text.
"""

import argparse
import time
from bisect import bisect_right
from collections import Counter
from itertools import pairwise
from statistics import median

import numpy as np
from harness import format_percent, print_header, print_row
from rapidfuzz.distance import Levenshtein

from newtongue import Model, render
from newtongue.audio import SAMPLE_RATE
from newtongue.data import read_utterances
from newtongue.data.writers.cue_options import DEFAULT_CUE_OPTIONS
from newtongue.text.marks import get_trailing_punctuation, is_sentence_mark
from newtongue.text.width import count_columns

FRAME_SAMPLES = SAMPLE_RATE // 10
# A frame is speech if its power is within 20 dB of the clip's loudest frame.
MIN_SPEECH_POWER_RATIO = 0.01
MIN_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.1, 0.5
EVENTS = ("sentence ends", "capitals", "capitals within a sentence", "question marks", "commas")


def trim_silence(waveform, generator):
    """Return the speech of a clip, followed by a pause that repeats its quietest frame."""
    frames = waveform[: len(waveform) // FRAME_SAMPLES * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)
    power = frames.var(1)
    first, last = np.flatnonzero(power > MIN_SPEECH_POWER_RATIO * power.max())[[0, -1]]
    pause_samples = round(generator.uniform(MIN_PAUSE_SECONDS, MAX_PAUSE_SECONDS) * SAMPLE_RATE)
    return np.concatenate([frames[first : last + 1].ravel(), np.resize(frames[power.argmin()], pause_samples)])


def list_events(words):
    """Return the set of `EVENTS` at each written word."""
    events, is_initial = [], True
    for word in words:
        marks, has_capital = get_trailing_punctuation(word), word != word.lower()
        is_final = any(map(is_sentence_mark, marks))
        flags = is_final, has_capital, has_capital and not is_initial, "?" in marks, "," in marks
        events.append({event for event, flag in zip(EVENTS, flags, strict=True) if flag})
        is_initial = is_final
    return events


def count_events(transcript, clip_ends, references):
    """Return the counts of each event: `(event, "correct")`, `(event, "written")` and `(event, "expected")`."""
    words = [word for segment in transcript.segments for word in segment.words]
    forms = [form for each in transcript.segments for form in each.display_words or (word.word for word in each.words)]
    clips = [[] for _ in references]
    for word, events in zip(words, list_events(forms), strict=True):
        clips[bisect_right(clip_ends[:-1], (word.start + word.end) / 2)].append((word.word, events))
    counts = Counter()
    for clip, reference in zip(clips, references, strict=True):
        expected = list_events(reference.split())
        keys = [word.lower().removesuffix(get_trailing_punctuation(word)) for word in reference.split()]
        blocks = Levenshtein.opcodes([word for word, _ in clip], keys)
        pairs = {
            index: other
            for block in blocks
            for index, other in zip(
                range(block.src_start, block.src_end), range(block.dest_start, block.dest_end), strict=False
            )
            if 0 < other < len(keys) - 1
        }
        pairs |= {0: 0, len(clip) - 1: len(keys) - 1}
        counts.update((event, "expected") for events in expected for event in events)
        for index, (_, events) in enumerate(clip):
            counts.update((event, "written") for event in events)
            counts.update((event, "correct") for event in events if index in pairs and event in expected[pairs[index]])
    return counts


def parse_cues(text):
    """Yield `(start_ms, end_ms, lines)` for each cue of SRT `text`."""
    for block in text.strip().split("\n\n"):
        _, timing, *lines = block.split("\n")
        clocks = (stamp.replace(",", "").split(":") for stamp in timing.split(" --> "))
        yield *(3_600_000 * int(hours) + 60_000 * int(minutes) + int(rest) for hours, minutes, rest in clocks), lines


def print_cue_table(text):
    cues, options = list(parse_cues(text)), DEFAULT_CUE_OPTIONS
    checks = {
        "line width": [max(map(count_columns, lines)) <= options.line_width for *_, lines in cues],
        "line count": [len(lines) <= options.max_lines for *_, lines in cues],
        "min duration": [end - start >= 1000 * options.min_duration for start, end, _ in cues],
        "max duration": [end - start <= 1000 * options.max_duration for start, end, _ in cues],
        "reading rate": [
            1000 * count_columns(" ".join(lines)) <= options.reading_rate * (end - start) for start, end, lines in cues
        ],
        "no overlap": [left[1] <= right[0] for left, right in pairwise(cues)],
    }
    print_header("cues", *(f"{name} (%)" for name in checks))
    print_row(len(cues), *(format_percent(np.mean(results)) for results in checks.values()))


def print_event_table(counts):
    print_header("event", "expected", "written", "precision (%)", "recall (%)")
    for event in EVENTS:
        totals = counts[event, "written"], counts[event, "expected"]
        rates = (format_percent(counts[event, "correct"] / total) if total else "-" for total in totals)
        print_row(event, *reversed(totals), *rates)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("table", metavar="TABLE")
    parser.add_argument("--trim", action="store_true", help="replace the silence between clips with short pauses")
    parser.add_argument("--clips", type=int, help="use only this many clips")
    arguments = parser.parse_args()
    utterances, generator = read_utterances(arguments.table)[: arguments.clips], np.random.default_rng(0)
    waveforms = [utterance.audio.load() for utterance in utterances]
    if arguments.trim:
        waveforms = [trim_silence(waveform, generator) for waveform in waveforms]
    clip_ends = (np.cumsum(list(map(len, waveforms))) / SAMPLE_RATE).tolist()
    model = Model.open(arguments.model)
    transcript = model.transcribe(np.concatenate(waveforms))
    start_time = time.process_time()
    text = render(model.punctuate(transcript), "srt")
    cpu_seconds = time.process_time() - start_time

    words = [word for segment in transcript.segments for word in segment.words]
    clip_indices = [bisect_right(clip_ends, (word.start + word.end) / 2) for word in words]
    pauses = [words[index + 1].start - words[index].end for index in np.flatnonzero(np.diff(clip_indices))]
    print(f"{clip_ends[-1] / 60:.1f} minutes; median pause between clips {median(pauses):.2f} s")
    print(f"punctuation and cues took {cpu_seconds:.2f} CPU seconds")
    print_event_table(count_events(transcript, clip_ends, [utterance.text for utterance in utterances]))
    print_cue_table(text)


if __name__ == "__main__":
    main()
