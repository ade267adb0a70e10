"""Text normalization and n-gram language models."""
