"""Synthetic speech from eSpeak NG, for the demo and the tests."""

import ctypes
import functools
import io
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import espeakng_loader
import numpy as np
import soundfile
import soxr

from newtongue.audio import SAMPLE_RATE, Waveform

VOICES = ("m1", "m2", "m3", "m4", "f1", "f2", "f3", "f4")
VOCABULARIES = {
    "sw": "mama baba mtoto maji chakula nyumba shule kitabu mwalimu rafiki soko samaki ndizi asubuhi usiku leo "
    "kesho jana anapika anasoma tunaenda wanacheza ninapenda kubwa ndogo nzuri safi sana hapa pale moja mbili "
    "tatu nne tano barabara mlima mvua jua hadithi",
    "es": "madre padre niño agua comida casa escuela libro maestra amigo mercado pescado plátano mañana noche hoy "
    "ayer cocina lee vamos juegan quiero grande pequeño bueno limpio muy aquí allí uno dos tres cuatro cinco "
    "camino montaña lluvia sol historia río",
}
# Enum values from eSpeak NG's speak_lib.h.
_AUDIO_OUTPUT_SYNCHRONOUS, _POS_CHARACTER, _CHARS_UTF8, _RATE_PARAMETER, _PITCH_PARAMETER = 2, 1, 1, 1, 3
_SynthCallback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_short), ctypes.c_int, ctypes.c_void_p)


def synthesize_speech(
    text: str, language: str, voice: str = VOICES[0], words_per_minute: int = 160, pitch: int = 50
) -> Waveform:
    """Return `text` as mono 16 kHz speech, padded with 0.125 s of silence at each end. `pitch` is 0 to 100."""
    library, sample_rate = _load_espeak()
    chunks = []

    def collect_samples(samples: Any, sample_count: int, _events: int) -> int:
        chunks.append(ctypes.string_at(samples, 2 * sample_count) if samples else b"")
        return 0

    callback = _SynthCallback(collect_samples)
    library.espeak_SetSynthCallback(callback)
    library.espeak_SetVoiceByName(f"{language}+{voice}".encode())
    library.espeak_SetParameter(_RATE_PARAMETER, words_per_minute, 0)
    library.espeak_SetParameter(_PITCH_PARAMETER, pitch, 0)
    # Breathy voices add noise, which eSpeak would otherwise seed from the clock.
    library.espeak_ng_SetRandSeed(ctypes.c_long(1))
    encoded = text.encode()
    library.espeak_Synth(encoded, ctypes.c_size_t(len(encoded) + 1), 0, _POS_CHARACTER, 0, _CHARS_UTF8, None, None)
    waveform = np.frombuffer(b"".join(chunks), np.int16).astype(np.float32) / 2**15
    return np.pad(soxr.resample(0.7 * waveform, sample_rate, SAMPLE_RATE), SAMPLE_RATE // 8)


def write_corpus(table_path: Path, language: str, clip_count: int, voices: Sequence[str] = VOICES) -> Path:
    """Write clips of random words and a TSV manifest, and return `table_path`. The path's stem seeds the text."""
    rng = random.Random(f"{language} {table_path.stem}")
    (table_path.parent / "clips").mkdir(parents=True, exist_ok=True)
    lines = ["path\ttext\tspeaker\n"]
    for index in range(clip_count):
        text = " ".join(rng.sample(VOCABULARIES[language].split(), rng.randint(3, 6)))
        voice, clip_path = voices[index % len(voices)], f"clips/{table_path.stem}-{index:03}.wav"
        waveform = synthesize_speech(text, language, voice, rng.randint(140, 180), rng.randint(35, 65))
        # libsndfile would report a full disk only as "System error".
        soundfile.write(buffer := io.BytesIO(), waveform, SAMPLE_RATE, format="WAV")
        (table_path.parent / clip_path).write_bytes(buffer.getvalue())
        lines.append(f"{clip_path}\t{text}\t{voice}\n")
    table_path.write_text("".join(lines), encoding="utf-8")
    return table_path


@functools.cache
def _load_espeak() -> tuple[ctypes.CDLL, int]:
    """Return the initialized library and its output sample rate."""
    library = ctypes.CDLL(espeakng_loader.get_library_path())
    return library, library.espeak_Initialize(_AUDIO_OUTPUT_SYNCHRONOUS, 0, espeakng_loader.get_data_path().encode(), 0)
