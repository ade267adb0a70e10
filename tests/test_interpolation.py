"""Interpolation of n-grams without their text."""

import math

import pytest
from factories import generate_sentences

from newtongue.inference.search_kernels import advance_state
from newtongue.text.interpolation import interpolate_models
from newtongue.text.language_model import LanguageModel, SymbolTable
from newtongue.text.ngram import BOS_ID, FIRST_TOKEN_ID
from newtongue.text.normalizer import Orthography

SYMBOL_TABLE = SymbolTable(("", " ", *"abcdex"), Orthography())
WEIGHT = 0.3


def train_model(letters, count):
    lines = generate_sentences(letters, count, letters)
    return LanguageModel.train([part for line in lines for part in SYMBOL_TABLE.encode_line(line)], SYMBOL_TABLE)


def compute_probability(ngram, sequence):
    """Return the probability of the last symbol after the others, which is 0 for an unseen symbol."""
    node = 0
    for symbol in sequence:
        score, node = advance_state(ngram, node, symbol)
    return math.exp(score) if node else 0


def get_word_probabilities(model):
    spellings = model.lexicon.list_sequences()
    unigrams = [sequence for sequence in model.words.list_sequences() if len(sequence) == 1]
    return {
        spellings[symbol - FIRST_TOKEN_ID + 1]: compute_probability(model.words, [symbol])
        for (symbol,) in unigrams
        if symbol >= FIRST_TOKEN_ID
    }


@pytest.fixture(scope="module")
def models():
    base, other = train_model("abcde", 40), train_model("abcx", 10)
    return base, other, interpolate_models(base, other, WEIGHT)


def test_every_letter_ngram_has_its_interpolated_probability(models):
    base, other, mixture = (model.letters for model in models)
    sequences = {*base.list_sequences(), *other.list_sequences()} - {()}
    assert set(mixture.list_sequences()) - {()} == sequences
    for sequence in sequences:
        expected = (1 - WEIGHT) * compute_probability(base, sequence) + WEIGHT * compute_probability(other, sequence)
        assert compute_probability(mixture, sequence) == pytest.approx(expected, rel=1e-4)


def test_words_of_both_lexicons_keep_their_spellings(models):
    base, other, mixture = map(get_word_probabilities, models)
    expected = {word: (1 - WEIGHT) * base.get(word, 0) + WEIGHT * other.get(word, 0) for word in base | other}
    assert mixture == pytest.approx(expected, rel=1e-4)


def test_contexts_are_normalized():
    ngram = interpolate_models(train_model("abcdex", 40), train_model("xedcba", 10), WEIGHT).letters
    symbols = set(ngram.symbols.tolist()) - {BOS_ID}
    for context in ngram.list_sequences()[1::9]:
        assert sum(compute_probability(ngram, (*context, symbol)) for symbol in symbols) == pytest.approx(1, abs=0.02)


def test_interpolating_a_model_with_itself_changes_no_probability(models):
    base = models[0]
    mixture = interpolate_models(base, base, WEIGHT)
    for sentence in (next(SYMBOL_TABLE.encode_line(line)) for line in generate_sentences("abcde", 30, "unseen")):
        sequence = (BOS_ID, *sentence)
        expected = compute_probability(base.letters, sequence)
        assert compute_probability(mixture.letters, sequence) == pytest.approx(expected, rel=0.02)
