"""`newtongue serve`: an OpenAI-compatible transcription API, and a page for correcting transcripts and training."""
