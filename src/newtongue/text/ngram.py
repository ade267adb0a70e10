"""Backoff n-grams as flat arrays, estimated with interpolated modified Kneser-Ney (Chen and Goodman 1998)."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

EOS_ID, BOS_ID = 0, 1
# The lowest symbol of a letter or a word.
FIRST_TOKEN_ID = 2
# For counts of 1, 2, and 3 or more, when there is too little text to estimate discounts.
FALLBACK_DISCOUNTS = (0.5, 1.0, 1.5)

IntArray = NDArray[np.int32]
FloatArray = NDArray[np.float32]
Symbols = tuple[int, ...]


class Automaton(NamedTuple):
    """A trie of symbol sequences with backoff links. The field names are part of the stored tensor names.

    Nodes are sorted by length, then lexicographically, so node 0 is the empty sequence. The children of node `n` are
    `range(children[n], children[n + 1])`, and a transition adds the child's score. If no child has the symbol,
    `backoffs[n]` is added and the lookup continues at `suffixes[n]`. `scores[0]` is the score of an unseen symbol.
    Scores are natural logarithms.
    """

    children: IntArray
    symbols: IntArray
    scores: FloatArray
    backoffs: FloatArray
    suffixes: IntArray

    @classmethod
    def from_parents(cls, parents: Any, symbols: Any, scores: Any, backoffs: Any, suffixes: Any) -> Automaton:
        """Build from array-likes with one element per node, in node order."""
        children = 1 + np.searchsorted(np.asarray(parents[1:]), np.arange(len(parents) + 1))
        return cls(
            children.astype(np.int32),
            np.asarray(symbols, np.int32),
            np.asarray(scores, np.float32),
            np.asarray(backoffs, np.float32),
            np.asarray(suffixes, np.int32),
        )

    @classmethod
    def from_entries(cls, entries: Mapping[Symbols, tuple[float, float]]) -> Automaton:
        """Build from each sequence's `(score, backoff)`. Every non-empty prefix of a key must be a key too."""
        ngrams = sorted({(), *entries}, key=lambda ngram: (len(ngram), ngram))
        nodes = {ngram: node for node, ngram in enumerate(ngrams)}
        suffixes = [
            next((nodes[ngram[start:]] for start in range(1, len(ngram)) if ngram[start:] in nodes), 0)
            for ngram in ngrams
        ]
        scores, backoffs = zip(*(entries.get(ngram, (0.0, 0.0)) for ngram in ngrams), strict=True)
        symbols = [ngram[-1] if ngram else 0 for ngram in ngrams]
        return cls.from_parents([nodes[ngram[:-1]] for ngram in ngrams], symbols, scores, backoffs, suffixes)

    def list_sequences(self) -> list[Symbols]:
        """Return each node's symbol sequence."""
        sequences: list[Symbols] = [()]
        parents = np.repeat(np.arange(len(self.symbols)), np.diff(self.children))
        for parent, symbol in zip(parents.tolist(), self.symbols[1:].tolist(), strict=True):
            sequences.append((*sequences[parent], symbol))
        return sequences


def iter_prefixes(sequences: Iterable[Symbols]) -> Iterator[Symbols]:
    return (sequence[:length] for sequence in sequences for length in range(1, len(sequence) + 1))


def limit_order(automaton: Automaton, order: int) -> Automaton:
    """Return the n-gram without its sequences longer than `order`.

    Each order of an interpolated n-gram is a normalized distribution of its own, so no score changes.
    """
    first_leaf, node_count = 0, 1
    for _ in range(order):
        first_leaf, node_count = node_count, int(automaton.children[node_count])
    children = np.minimum(automaton.children[: node_count + 1], node_count).astype(np.int32)
    backoffs = automaton.backoffs[:node_count].copy()
    backoffs[first_leaf:] = 0
    kept = slice(node_count)
    return Automaton(children, automaton.symbols[kept], automaton.scores[kept], backoffs, automaton.suffixes[kept])


def estimate_ngram(sentences: Sequence[Sequence[int]], order: int, vocabulary_size: int) -> Automaton:
    """Return the smoothed n-gram. `vocabulary_size` counts all predictable symbols, seen or not, and `EOS_ID`."""
    tokens = np.fromiter(chain.from_iterable((BOS_ID, *sentence, EOS_ID) for sentence in sentences), np.int64)
    levels = list(_count_ngrams(tokens, order))
    parents, symbols, suffixes, scores, backoffs = [[0]], [[0]], [[0]], [], []
    lower_order_probs, offset = np.array([1 / vocabulary_size]), 0
    for length, (parent, symbol, suffix, count) in enumerate(levels, 1):
        if length < len(levels):
            # Lower orders count distinct left contexts. N-grams that start with `BOS_ID` have none and keep raw counts.
            continuation_count = np.bincount(levels[length][2], minlength=len(count))
            count = np.where(continuation_count > 0, continuation_count, count)
        count = np.where(symbol == BOS_ID, 0, count)
        discount = _estimate_discounts(count)[np.minimum(count, 3)]
        context_count = np.bincount(parent, count, len(lower_order_probs))
        discounted_mass = np.bincount(parent, discount, len(lower_order_probs))
        backoff_weight = np.where(context_count > 0, discounted_mass / np.maximum(context_count, 1), 1)
        probs = (count - discount) / context_count[parent] + backoff_weight[parent] * lower_order_probs[suffix]
        parents.append(parent + offset)
        symbols.append(symbol)
        suffixes.append(suffix + offset)
        scores.append(np.log(probs))
        backoffs.append(np.log(backoff_weight))
        lower_order_probs, offset = probs, offset + len(lower_order_probs)
    unseen_score, backoffs[0] = backoffs[0] - np.log(vocabulary_size), np.zeros(1)
    columns = (parents, symbols, [unseen_score, *scores], [*backoffs, np.zeros(len(lower_order_probs))], suffixes)
    return Automaton.from_parents(*map(np.concatenate, columns))


def _count_ngrams(tokens: NDArray[np.int64], order: int) -> Iterator[tuple[Any, Any, Any, Any]]:
    """Yield `(parents, last_symbols, suffixes, counts)` per length. Parents and suffixes index the previous length."""
    radix = int(tokens.max()) + 1
    positions = np.arange(len(tokens))
    # The index of the n-gram of the previous length that ends at each position.
    ngram_ids = np.zeros(len(tokens), np.int64)
    for _ in range(order):
        if not len(positions):
            return
        keys, inverse, counts = np.unique(
            ngram_ids[positions - 1] * radix + tokens[positions], return_inverse=True, return_counts=True
        )
        suffixes = np.zeros(len(keys), np.int64)
        suffixes[inverse] = ngram_ids[positions]
        yield keys // radix, keys % radix, suffixes, counts
        ngram_ids[positions] = inverse
        positions = positions[tokens[positions] != EOS_ID] + 1


def _estimate_discounts(counts: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return the discounts for counts of 0, 1, 2, and 3 or more."""
    count_of_counts = np.bincount(np.minimum(counts, 5), minlength=6)[1:5]
    if count_of_counts.all():
        k = np.arange(1, 4)
        singletons, doubletons = count_of_counts[:2]
        discounts = (
            k - (k + 1) * singletons / (singletons + 2 * doubletons) * count_of_counts[1:] / count_of_counts[:-1]
        )
        if ((discounts > 0) & (discounts < k)).all():
            return np.array([0, *discounts])
    return np.array([0, *FALLBACK_DISCOUNTS])
