"""Transcription, language identification and forced alignment for audio of any length."""
