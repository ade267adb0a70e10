"""To run these tests, set NEWTONGUE_CORPORA to a directory with the layout in docs/benchmarks.md."""

import os
from pathlib import Path

import pytest

from newtongue import Model

CORPORA_DIR = Path(os.environ.get("NEWTONGUE_CORPORA", ""))
pytestmark = pytest.mark.skipif("NEWTONGUE_CORPORA" not in os.environ, reason="NEWTONGUE_CORPORA is not set")


def test_pretrained_checkpoint_transcribes_english():
    evaluation = Model.open("facebook/wav2vec2-base-960h").evaluate({"eng": CORPORA_DIR / "eng" / "test.tsv"})
    assert evaluation.languages["eng"].wer < 0.06


@pytest.mark.parametrize(("language", "max_cer"), [("hau", 0.3), ("amh", 0.6), ("cmn", 0.75)])
def test_language_is_learned_from_ten_minutes(language, max_cer, tmp_path):
    addition = Model.open(tmp_path / "model").add({language: CORPORA_DIR / language / "train-10min.tsv"}, steps=600)
    assert addition.languages[language].cer < max_cer
