"""Training examples, their splits, sampling and cached features."""
