"""Character and word error rates."""

from collections.abc import Iterable

from rapidfuzz.distance import Levenshtein

from newtongue.results import Score


def count_edits(reference: str, hypothesis: str) -> tuple[int, int, int, int]:
    """Return `(character_edits, character_count, word_edits, word_count)`. The counts are those of `reference`."""
    words = reference.split()
    character_edits = Levenshtein.distance(reference, hypothesis)
    return character_edits, len(reference), Levenshtein.distance(words, hypothesis.split()), len(words)


def compute_score(pairs: Iterable[tuple[str, str]]) -> Score:
    """Return the corpus-level error rates of normalized `(reference, hypothesis)` pairs."""
    counts = [count_edits(*pair) for pair in pairs]
    character_edits, character_count, word_edits, word_count = map(sum, zip((0, 0, 0, 0), *counts, strict=True))
    return Score(character_edits / max(character_count, 1), word_edits / max(word_count, 1), len(counts))
