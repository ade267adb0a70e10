"""Model directories in each released format. The fixtures are never regenerated: later code must open them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from factories import FLOAT32, generate_noise

from newtongue import Model
from newtongue.inference.snapshot import ModelSnapshot
from newtongue.storage import ModelStore
from newtongue.storage.inheritance import read_inheritance
from newtongue.storage.replay import read_replay_set
from newtongue.text.language_model import LanguageModel

FIXTURES_DIR = Path(__file__).with_name("stored")
STORED_VERSIONS = sorted(int(path.stem.removeprefix("format-")) for path in FIXTURES_DIR.glob("format-*.json"))


@pytest.mark.parametrize("version", STORED_VERSIONS)
def test_a_stored_model_loads_completely(version, tmp_path):
    """The weights are random, on whisper-tiny: a head, adapters, and two PUMA languages, one with a private output.

    From format 2 there are also experts, n-grams, profiles and a history. From format 3 the head has a LoRA.
    From format 4 a fifth language is on wav2vec2-base-960h. From format 5 the head has a punctuation model, raw
    transcripts and an inherited n-gram.
    """
    model_dir = shutil.copytree(FIXTURES_DIR / f"format-{version}", tmp_path / "model")
    expected = json.loads((FIXTURES_DIR / f"format-{version}.json").read_text(encoding="utf-8"))
    model, store = Model.open(model_dir, device="cpu", precision="float32"), ModelStore(model_dir)
    assert model.languages == list(expected)
    snapshot = ModelSnapshot(store, FLOAT32)
    for label, fixture in expected.items():
        recognizer = snapshot.get_recognizer(label, greedy=True)
        with torch.no_grad():
            (logits,) = recognizer.model.compute_logits(
                recognizer.model.backbone.extract_features([generate_noise(16_000)])
            )
        torch.testing.assert_close(logits[::10], torch.tensor(fixture["logits"]), atol=5e-3, rtol=0)
        assert list(recognizer.model.vocabulary.tokens) == fixture["letters"]
        assert recognizer.orthography.tokenize("Kʰa!") == fixture["spelling"]
        assert recognizer.orthography.version == (1 if version < 4 else 2)
        replay_set = read_replay_set(store.get_replay_directory(snapshot.state, label))
        assert [(clip.text, len(clip.audio.load())) for clip in replay_set.train + replay_set.validation] == [
            ("a", 1600)
        ] * 2
    # The key map must write the stored tensor names, as well as read them.
    for label, backbone_name in snapshot.state.backbone_names.items():
        stored_weights = store.load_weights(snapshot.state.select_backbone(backbone_name))
        for name, weights in snapshot.get_ctc_model(label).get_weights().items():
            torch.testing.assert_close(weights, dict(stored_weights[name]), atol=0, rtol=0)
    assert list(model.identify(generate_noise(16_000)).probabilities) == list(expected)
    if version > 1:
        assert model.identify(generate_noise(16_000)).probabilities == pytest.approx(
            {label: fixture["probability"] for label, fixture in expected.items()}, abs=0.01
        )
        for label, fixture in expected.items():
            assert model.transcribe(generate_noise(16_000), label, keep_nonspeech=True).text == fixture["text"]
        assert "1. adapt" in model.report()
    if version > 4:
        directory = store.get_replay_directory(snapshot.state, "head")
        assert {record.raw_text for record in read_replay_set(directory).records} == {"A."}
        inheritance = read_inheritance(directory)
        assert inheritance.seconds == 60
        assert len(LanguageModel.from_tensors(inheritance.ngram).letters.symbols) > 1
        transcript = model.transcribe(generate_noise(16_000), "head", keep_nonspeech=True)
        assert list(transcript.segments[0].display_words) == expected["head"]["display_words"]
    model.undo()
    assert list(model.info().languages) == list(expected)[:-1]
