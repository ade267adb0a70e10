"""Audio decoding, voice activity detection and augmentation."""

from newtongue.audio.io import SAMPLE_RATE, SUFFIXES, AudioArray, AudioInfo, EmbeddedAudio, Recording, Waveform

__all__ = ["SAMPLE_RATE", "SUFFIXES", "AudioArray", "AudioInfo", "EmbeddedAudio", "Recording", "Waveform"]
