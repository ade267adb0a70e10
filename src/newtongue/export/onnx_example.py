"""Transcribe a 16-bit WAV file at 16 kHz, using only `pip install onnxruntime`.

python transcribe.py recording.wav [LANGUAGE]
"""

import json
import sys
import unicodedata
import wave
from pathlib import Path

import numpy as np
import onnxruntime

onnxruntime.disable_telemetry_events()
session = onnxruntime.InferenceSession(Path(__file__).with_name("model.onnx"))
alphabets = json.loads(session.get_modelmeta().custom_metadata_map["letters"])
# LANGUAGE is optional if the model has only one.
language = "".join(sys.argv[2:3] or alphabets)
if len(sys.argv) < 2 or language not in alphabets:
    sys.exit(f"usage: python transcribe.py recording.wav {'|'.join(alphabets)}")

with wave.open(sys.argv[1]) as file:
    if (file.getframerate(), file.getsampwidth()) != (16_000, 2):
        sys.exit("the WAV file must have 16-bit samples at 16 kHz")
    samples = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, file.getnchannels())

inputs = {"audio": samples.mean(1, np.float32) / 32768, "language": np.array(list(alphabets).index(language), np.int64)}
path = session.run(["logits"], inputs)[0].argmax(1)
# Greedy CTC decoding: collapse repeated labels. The blank, label 0, maps to the empty string.
text = "".join(alphabets[language][label] for label in path[np.diff(path, prepend=0) != 0])
sys.stdout.buffer.write(unicodedata.normalize("NFC", " ".join(text.split()) + "\n").encode())
