"""Linear interpolation of two backoff n-grams into one, which needs the text of neither.

The result has the union of their n-grams, each with its interpolated probability. Its backoff weights renormalize
each context, so the probabilities of all other n-grams are approximate.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from newtongue.text.language_model import LanguageModel, build_lexicon
from newtongue.text.ngram import FIRST_TOKEN_ID, Automaton, Symbols
from newtongue.text.punctuation import merge_punctuation

# A key is `parent * KEY_RADIX + symbol`, so keys ascend in node order.
KEY_RADIX = 2**31
# Scores are float32, so the mass that a context leaves for backoff cannot be resolved below this.
MIN_BACKOFF_MASS = 1e-6

type Indices = NDArray[np.int64]


def interpolate_models(base: LanguageModel, other: LanguageModel, weight: float) -> LanguageModel:
    """Return `base` with n-grams in which `other` has `weight`. A letter must have the same symbol in both."""
    vocabularies = [_list_words(model) for model in (base, other)]
    lexicon, word_ids = build_lexicon({word for words in vocabularies for word in words.values()})
    word_ngrams = []
    for model, words in zip((base, other), vocabularies, strict=True):
        # Both lexicons sort words in one order, so the nodes stay sorted.
        new_symbols = np.arange(model.words.symbols.max() + 1, dtype=np.int32)
        new_symbols[list(words)] = [word_ids[word] for word in words.values()]
        word_ngrams.append(model.words._replace(symbols=new_symbols[model.words.symbols]))
    weights = (1 - weight, weight)
    letters = interpolate_ngrams((base.letters, other.letters), weights)
    return replace(
        base,
        letters=letters,
        lexicon=lexicon,
        words=interpolate_ngrams(word_ngrams, weights),
        punctuation=merge_punctuation(base.punctuation, other.punctuation),
    )


def interpolate_ngrams(ngrams: Sequence[Automaton], weights: Sequence[float]) -> Automaton:
    """Return the mixture of `ngrams`. Each gives zero probability to a symbol that only the others have."""
    tables = [_TransitionTable(_compute_keys(ngram), ngram.scores, ngram.backoffs, ngram.suffixes) for ngram in ngrams]
    # For each component: the mixture's index of each node, and its state after each node of the mixture's last level.
    new_indices = [np.zeros(len(ngram.symbols), np.int64) for ngram in ngrams]
    states = [np.zeros(1, np.int64) for _ in ngrams]
    levels = [slice(0, 1) for _ in ngrams]
    unseen_probability = sum(weight * np.exp(ngram.scores[:1]) for ngram, weight in zip(ngrams, weights, strict=True))
    keys, scores, starts = [np.array([-1])], [np.log(unseen_probability)], [0, 1]
    while True:
        levels = [
            slice(level.stop, int(ngram.children[level.stop])) for ngram, level in zip(ngrams, levels, strict=True)
        ]
        component_keys = [
            indices[table.keys[level] // KEY_RADIX] * KEY_RADIX + table.keys[level] % KEY_RADIX
            for table, indices, level in zip(tables, new_indices, levels, strict=True)
        ]
        if not len(level_keys := np.unique(np.concatenate(component_keys), sorted=True)):
            break
        parents, symbols = np.divmod(level_keys, KEY_RADIX)
        probabilities = np.zeros(len(level_keys))
        for index, (table, weight) in enumerate(zip(tables, weights, strict=True)):
            new_indices[index][levels[index]] = starts[-1] + np.searchsorted(level_keys, component_keys[index])
            component_probabilities, states[index] = table.advance_states(states[index][parents - starts[-2]], symbols)
            probabilities += weight * component_probabilities
        keys.append(level_keys)
        scores.append(np.log(probabilities))
        starts.append(starts[-1] + len(level_keys))
    return _link_nodes(np.concatenate(keys), np.concatenate(scores), starts)


class _TransitionTable:
    """The transitions of an `Automaton`, for many states at once."""

    def __init__(self, keys: Indices, scores: NDArray[Any], backoffs: NDArray[Any], suffixes: NDArray[Any]) -> None:
        self.keys, self.scores, self.backoffs, self.suffixes = keys, scores, backoffs, suffixes

    def advance_states(self, states: Indices, symbols: Indices) -> tuple[NDArray[np.float64], Indices]:
        """Return each symbol's probability after its state, and the next state. Both are 0 for an unseen symbol."""
        probabilities, next_states = np.zeros(len(states)), np.zeros(len(states), np.int64)
        pending, backoff_scores = np.arange(len(states)), np.zeros(len(states))
        while len(pending):
            queries = states * KEY_RADIX + symbols[pending]
            nodes = np.searchsorted(self.keys, queries).clip(max=len(self.keys) - 1)
            is_found = self.keys[nodes] == queries
            probabilities[pending[is_found]] = np.exp(backoff_scores + self.scores[nodes])[is_found]
            next_states[pending[is_found]] = nodes[is_found]
            backs_off = ~is_found & (states != 0)
            pending, backoff_scores = pending[backs_off], (backoff_scores + self.backoffs[states])[backs_off]
            states = self.suffixes[states[backs_off]].astype(np.int64)
        return probabilities, next_states


def _link_nodes(keys: Indices, scores: NDArray[Any], starts: Sequence[int]) -> Automaton:
    """Add suffix links, and the backoff weights that normalize each context. Level `n` begins at `starts[n]`."""
    parents, symbols = np.divmod(keys.clip(min=0), KEY_RADIX)
    table = _TransitionTable(keys, scores, np.zeros(len(keys)), np.zeros(len(keys), np.int64))
    for parent_start, start, stop in zip(starts[1:], starts[2:], starts[3:], strict=False):
        level = slice(start, stop)
        lower_probabilities, table.suffixes[level] = table.advance_states(
            table.suffixes[parents[level]], symbols[level]
        )
        remaining_mass, lower_remaining_mass = (
            (1 - np.bincount(parents[level] - parent_start, values, start - parent_start)).clip(min=MIN_BACKOFF_MASS)
            for values in (np.exp(scores[level]), lower_probabilities)
        )
        table.backoffs[parent_start:start] = np.log(remaining_mass / lower_remaining_mass)
    return Automaton.from_parents(parents, symbols, scores, table.backoffs, table.suffixes)


def _compute_keys(ngram: Automaton) -> Indices:
    parents = np.repeat(np.arange(len(ngram.symbols), dtype=np.int64), np.diff(ngram.children))
    return np.concatenate([[-1], parents * KEY_RADIX + ngram.symbols[1:]])


def _list_words(model: LanguageModel) -> dict[int, Symbols]:
    """Return the spelling of each symbol of the word n-gram."""
    spellings, symbols = model.lexicon.list_sequences(), np.unique(model.words.symbols).tolist()
    return {symbol: spellings[symbol - FIRST_TOKEN_ID + 1] for symbol in symbols if symbol >= FIRST_TOKEN_ID}
