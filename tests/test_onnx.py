import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import soundfile
import torch
from factories import SAMPLE_RATE, generate_noise, generate_sentences, join_tones, load_backbone, save_backbone

from newtongue import Model
from newtongue.audio.vad import split_at_pauses
from newtongue.backends import PORTABLE_BACKEND
from newtongue.export import onnx_graph
from newtongue.models.config import LanguageConfig, PumaConfig
from newtongue.models.multilingual import MultilingualCtcModel
from newtongue.modules.config import ExpertConfig, HeadConfig, UlpConfig

EXPERTS = {"(experts 1)": ExpertConfig((1, 4, 6), rank=3, top=2), "(lora LoRA)": ExpertConfig((1,), rank=2, top=1)}
HEAD = HeadConfig(16, 1)
LANGUAGES = {
    "head": LanguageConfig("head", 1, ("", " ", "a"), window_seconds=8, head=HEAD),
    "head2": LanguageConfig("head", 1, ("", "x", "y", "z"), head=HEAD),
    "lora": LanguageConfig("lora", 1, ("", "q"), head=HEAD, experts="(lora LoRA)"),
    "adapter": LanguageConfig("adapter", 1, ("", "b"), head=HEAD),
    "puma": LanguageConfig("puma+lamer", 2, ("", "a", " ", "c", "d"), own_rows=True, experts="(experts 1)"),
}


@pytest.mark.parametrize(
    ("kind", "labels"), [("whisper", list(LANGUAGES)), ("base", ["head"]), ("mms", ["head"]), ("w2v-bert", ["lora"])]
)
def test_the_graph_matches_the_pytorch_logits_for_each_method_and_any_length(kind, labels, tmp_path, monkeypatch):
    save_backbone(kind, tmp_path)
    configs = (
        PumaConfig(2, UlpConfig(16, 1, 2, 16), HEAD, ("",)),
        EXPERTS,
        {label: LANGUAGES[label] for label in labels},
    )
    model = MultilingualCtcModel.from_weights(load_backbone(tmp_path), *configs, {})
    torch.manual_seed(0)
    for part in model.parts.values():
        for weight in part.parameters():
            weight.data += 0.2 * torch.randn_like(weight)
    monkeypatch.setattr(onnx_graph, "MAX_INLINE_BYTES", 0 if kind == "mms" else 1e9)
    portable = MultilingualCtcModel.from_weights(
        load_backbone(tmp_path, PORTABLE_BACKEND), *configs, model.get_weights()
    )
    onnx_graph.export_graph(dict.fromkeys(labels, portable), tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx")
    assert b".py" not in (tmp_path / "m.onnx").read_bytes() and (tmp_path / "m.onnx.data").exists() == (kind == "mms")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    for language_index, label in enumerate(labels):
        language = LANGUAGES[label]
        for num_samples in (0, 2240, 12_345, 33 * SAMPLE_RATE + 7):
            waveform = generate_noise(num_samples, language_index)
            logits, times = session.run(None, {"audio": waveform, "language": np.array(language_index)})
            assert language.letters[logits[0].argmax()] == " " * (" " in language.letters)
            offset = 1
            for start, chunk in split_at_pauses([waveform], language.window_seconds):
                with torch.no_grad():
                    (expected,) = model.bind_language(label).compute_logits(model.backbone.extract_features([chunk]))
                actual = logits[offset : offset + len(expected)]
                assert np.median(abs(actual[:, : expected.shape[1]] - expected.numpy())) < 1e-4
                assert (actual.argmax(1) == expected.argmax(1).numpy()).mean() > 0.995
                assert times[offset] == pytest.approx(start / SAMPLE_RATE)
                offset += len(expected) + 1
            assert offset == len(logits) == len(times)
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, {"audio": waveform, "language": np.array(len(labels))})


def test_the_example_needs_only_the_runtime_and_writes_the_greedy_text(long_form_model_dir, run, tmp_path):
    assert (
        "no n-gram" in run("export", long_form_model_dir, tmp_path / "out", "--format", "onnx", "--ngram", status=2).err
    )
    run("export", long_form_model_dir, tmp_path / "out", "--format", "onnx")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"README.md", "model.onnx", "transcribe.py"}
    join_tones(tmp_path / "long.wav", generate_sentences("abcde", 25, "long"), "abcde")
    assert soundfile.info(tmp_path / "long.wav").duration > 30
    runner_script = "import runpy, sys; sys.modules.update(torch=None, newtongue=None); runpy.run_path(sys.argv.pop(1))"
    command = [sys.executable, "-c", runner_script, tmp_path / "out" / "transcribe.py", tmp_path / "long.wav"]
    expected = Model.open(long_form_model_dir, precision="float32").transcribe(tmp_path / "long.wav", greedy=True).text
    assert len(expected) > 150 and subprocess.check_output(command, encoding="utf-8") == expected + "\n"
    letters = onnx.load(tmp_path / "out" / "model.onnx").metadata_props[0].value
    assert json.loads(letters) == {"one": ["", " ", *"abcde"]}
