"""What a trained language gets besides its weights: a replay set, a language model and a profile."""
