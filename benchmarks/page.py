"""Time the page on a long recording: the first lines, reopening, and keystrokes. Requires Playwright and Chromium.

The recording is the clips of CORPUS/train.tsv, repeated. The first lines and the first keystrokes are timed while
MODEL drafts the rest. Its lines are then repeated to the end of the recording, so that reopening and keystrokes can
be timed on a full document without waiting for the model.
"""

import argparse
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace as replace_fields
from pathlib import Path
from statistics import median

import numpy as np
import soundfile
from harness import print_header, print_row
from msgspec.structs import replace
from playwright.sync_api import sync_playwright

from newtongue.audio import SAMPLE_RATE
from newtongue.data import read_utterances
from newtongue.storage.documents import DocumentStore

DISTINCT_CLIP_COUNT = 60
TYPED_TEXT = " these words are typed at the end of a line"
# Records the time from each key event's creation to the end of the next frame's rendering.
LATENCY_SCRIPT = """window.latencies = [];
addEventListener("keydown", ({ timeStamp }) =>
  requestAnimationFrame(() => setTimeout(() => latencies.push(performance.now() - timeStamp))), true);"""


def write_recording(path, corpus, hours):
    clips = [utterance.audio.load() for utterance in read_utterances(corpus / "train.tsv")[:DISTINCT_CLIP_COUNT]]
    with soundfile.SoundFile(path, "w", SAMPLE_RATE, 1) as file:
        for clip in itertools.cycle(clips):
            if file.frames >= hours * 3600 * SAMPLE_RATE:
                return
            file.write(clip.clip(-1, 1))


@contextmanager
def run_server(model_directory):
    """Yield the URL that `serve` prints."""
    command = [sys.executable, "-m", "newtongue", "serve", str(model_directory), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(match[0] for line in process.stderr if (match := re.search(r"http://\S+", line)))
        finally:
            process.send_signal(signal.SIGINT)


def repeat_lines(document):
    period = document.segmented_until or document.duration

    def shift_times(item, offset, replace_item):
        return replace_item(item, start=item.start + offset, end=item.end + offset)

    lines = [
        replace(
            shift_times(line, index * period, replace),
            id=f"{line.id}-{index}",
            words=tuple(shift_times(word, index * period, replace_fields) for word in line.words),
        )
        for index in range(int(document.duration / period))
        for line in document.lines
    ]
    return replace(document, lines=tuple(lines), segmented_until=None)


def time_until_lines(page, action):
    start_time = time.monotonic()
    action()
    page.wait_for_function("() => document.querySelector('#lines textarea')?.value", polling=20)
    return time.monotonic() - start_time


def measure_keystrokes(page):
    page.locator(".selected textarea").press("End")
    page.evaluate("latencies.length = 0")
    page.keyboard.type(TYPED_TEXT, delay=120)
    page.wait_for_timeout(500)
    latencies = page.evaluate("latencies")
    return f"median {median(latencies):.0f} ms, 95th percentile {np.percentile(latencies, 95):.0f} ms"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model directory with one language; a copy is served")
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--hours", type=float, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        ignored = shutil.ignore_patterns("samples", "desk")
        model_directory = shutil.copytree(arguments.model, Path(directory, "model"), ignore=ignored)
        write_recording(path := Path(directory, "long.wav"), arguments.corpus, arguments.hours)
        browser = playwright.chromium.launch(
            executable_path=os.getenv("NEWTONGUE_CHROMIUM") or shutil.which("chromium")
        )
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        page.set_default_timeout(300_000)
        page.add_init_script(LATENCY_SCRIPT)
        print_header(f"{arguments.hours:g} hours, {path.stat().st_size / 10**6:.0f} MB", "measured")
        with run_server(model_directory) as url:
            page.goto(url)
            page.wait_for_selector("#welcome")
            seconds = time_until_lines(page, lambda: page.set_input_files("#files", path))
            print_row("first lines, from choosing the file", f"{seconds:.1f} s")
            print_row("keystroke, while the rest is drafted", measure_keystrokes(page))

            documents = DocumentStore(model_directory / "private" / "desk")
            document = documents.update_document(documents.list_keys()[0], repeat_lines)
            page.wait_for_function(f"() => document.querySelector('#lines li').ariaSetSize == {len(document.lines)}")
            page.fill("#time", str(round(document.duration / 2)))
            page.press("#time", "Enter")
            seconds = median(time_until_lines(page, page.reload) for _ in range(5))
            print_row(f"reopening {len(document.lines):,} lines, median of 5", f"{seconds:.2f} s")
            print_row(f"keystroke, among {len(document.lines):,} lines", measure_keystrokes(page))


if __name__ == "__main__":
    main()
