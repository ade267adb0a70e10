import json
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from factories import SAMPLE_RATE
from training_utils import read_state

from newtongue import Model
from newtongue.data import read_utterances, synthetic

# eSpeak's output depends on what the process has synthesized before, so this runs in a new one.
WRITE_CORPORA = """
import sys
from pathlib import Path
from newtongue.data.synthetic import write_corpus

for label, voices in {"sw": ("m1", "f2"), "es": ("f2", "m1")}.items():
    write_corpus(Path(sys.argv[1], label, "train.tsv"), label, 60, voices[:1])
    write_corpus(Path(sys.argv[1], label, "test.tsv"), label, 10, voices[1:])
"""


@pytest.fixture(scope="module")
def corpora_dir(tmp_path_factory):
    """Each language is trained on one voice, and tested on the other language's training voice."""
    root = tmp_path_factory.mktemp("speech")
    subprocess.run([sys.executable, "-c", WRITE_CORPORA, root], check=True)
    return root


@pytest.fixture(scope="module")
def model(corpora_dir):
    model, options = Model.open(corpora_dir / "model"), {"backbone": "openai/whisper-tiny", "steps": 200, "layer": 3}
    model.add({"sw": corpora_dir / "sw" / "train.tsv"}, **options)
    old_weight_paths = set((corpora_dir / "model" / "weights").iterdir())
    addition = model.add({"es": corpora_dir / "es" / "train.tsv"}, **options)
    assert addition.identified == {"sw": (1, 1), "es": (None, 1)}
    weight_file_names = {f"{name}.safetensors" for name in read_state(model.directory).weights.values()}
    assert weight_file_names > {path.name for path in old_weight_paths}
    return model


def test_identification_depends_on_the_language_and_not_the_speaker(model, corpora_dir):
    """The mean log-odds are 0 for guessing or for always naming one language, and negative for following the speaker.

    A count of correct clips would depend on the few that are close to even odds.
    """
    log_odds = [
        np.log((result.probabilities[label] + 1e-4) / (result.probabilities[other_label] + 1e-4))
        for label, other_label in (("sw", "es"), ("es", "sw"))
        for result in model.identify_all(corpora_dir / label / "test.tsv")
    ]
    assert np.mean(log_odds) > 2


def test_an_unknown_language_gets_a_low_probability(model, corpora_dir):
    texts = ["ich habe heute zwölf frische brötchen gekauft", "the quick brown fox jumps through the thick woods"]
    unknown_waveforms = [
        synthetic.synthesize_speech(text, code, voice)
        for text, code in zip(texts, ("de", "en-us"), strict=True)
        for voice in ("m1", "f2")
    ]
    known_probabilities = [result.probability for result in model.identify_all(corpora_dir / "sw" / "train.tsv")]
    assert (
        np.mean([result.probability for result in model.identify_all(unknown_waveforms)]) < 0.4
        and np.mean(known_probabilities) > 0.9
    )


def test_each_segment_is_identified_separately(model, corpora_dir, run, tmp_path):
    clips = [read_utterances(corpora_dir / label / "train.tsv")[0] for label in ("sw", "es")]
    soundfile.write(
        tmp_path / "both.wav",
        np.concatenate([clips[0].audio.load(), np.zeros(4 * SAMPLE_RATE), clips[1].audio.load()]),
        SAMPLE_RATE,
    )
    record = json.loads(run("transcribe", model.directory, tmp_path / "both.wav", "--format", "jsonl").out)
    assert [(segment["language"], segment["text"]) for segment in record["segments"]] == [
        ("sw", clips[0].text),
        ("es", clips[1].text),
    ]
    assert all(0.5 < segment["probability"] <= 1 for segment in record["segments"])
    assert model.transcribe(tmp_path / "both.wav", "es,sw").text == record["text"]
    assert {
        (segment.language, segment.probability) for segment in model.transcribe(tmp_path / "both.wav", "es").segments
    } == {("es", None)}
    assert record["language"] == model.identify(tmp_path / "both.wav").language
    identified = json.loads(run("identify", model.directory, clips[1].audio.path, "--json").out)
    assert identified["language"] == "es" and identified["probability"] > 0.5


def test_silence_is_undetermined(model):
    result = model.identify(np.zeros(SAMPLE_RATE))
    assert (result.language, result.probability) == ("und", 0)
