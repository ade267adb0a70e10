"""Speaker diarization of finished transcripts. It uses word times and audio, and so works with any model."""
