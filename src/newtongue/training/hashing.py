"""Stable digests for cache keys, seeds and checkpoint fingerprints."""

import hashlib


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def hash_values(*values: object) -> str:
    """Hash the `repr` of `values`. A digest that is stored, or that seeds training, may use only built-in types."""
    return hash_text(repr(values))


def derive_seed(*values: object) -> int:
    return int(hash_values(*values)[:15], 16)
