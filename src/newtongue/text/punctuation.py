"""Restoration of capitals and punctuation in recognized words, from the words and the pauses between them.

Sentence boundaries are the Viterbi path of a semi-Markov model. A path's score sums each sentence's log-probability
of length and, at each boundary, the log-likelihood ratios of the adjacent words and of the pause.
"""

from collections.abc import Sequence
from itertools import pairwise

import msgspec
import numpy as np
from numpy.typing import NDArray

from newtongue.text.classifier import Classifier, FeatureColumns
from newtongue.text.marks import get_trailing_punctuation

# The log-likelihood ratio of a sentence boundary, interpolated from the duration of the pause.
PAUSE_SECONDS, PAUSE_LOG_RATIOS = (0.1, 0.2, 0.4, 0.8, 1.5, 3.0), (-5.0, -1.0, 2.5, 5.0, 7.0, 9.0)
# The same for a clause mark, within a sentence.
CLAUSE_PAUSE_LOG_RATIOS = (-1.0, 0.0, 1.0, 2.0, 2.0, 2.0)
# Pauses are scaled to the speaker, so that a typical pause between sentences is at most `REFERENCE_PAUSE_SECONDS`.
REFERENCE_PAUSE_SECONDS, MAX_PAUSE_SCALE, MIN_SCALED_SENTENCES = 0.45, 2.0, 3
MAX_SENTENCE_WORDS = 120
# The score of a boundary after a word that already has a sentence mark. It exceeds any sum of other scores.
FORCED_BOUNDARY_SCORE = 1000.0


class SentenceModel(msgspec.Struct, frozen=True):
    """Where sentences end, and with which marks. The field names are stored.

    Attributes:
        boundary: Whether a sentence ends after a word, from `list_gap_features`.
        log_length_mean: With `log_length_deviation`, the log-normal distribution of the words per sentence.
        default_mark: The most frequent final mark. It is empty if the texts show sentences only by capitals.
        other_marks: Whether a sentence ends with each other mark, from `list_sentence_features`.
        opening_marks: The mark that starts a sentence, such as `¿`, by the mark that ends it.
        clause_marks: Whether each mark, such as a comma, follows a word within a sentence, from `list_gap_features`.
        capitalizes: Whether a sentence starts with a capital.
        sentence_count: The number of sentences that the model was estimated from.
    """

    boundary: Classifier
    log_length_mean: float
    log_length_deviation: float
    default_mark: str
    other_marks: dict[str, Classifier]
    opening_marks: dict[str, str]
    clause_marks: dict[str, Classifier]
    capitalizes: bool
    sentence_count: int


class PunctuationModel(msgspec.Struct, frozen=True):
    """`capitalized_forms` has the words that are written with capitals anywhere in a sentence, such as names."""

    capitalized_forms: dict[str, str]
    sentences: SentenceModel | None
    dotless_i: bool

    def restore_words(self, words: Sequence[str], pause_seconds: Sequence[float]) -> list[str]:
        """Return the written form of each normalized word. `pause_seconds` has the pause after each but the last."""
        forms = [self.capitalized_forms.get(word, word) for word in words]
        if not (model := self.sentences) or not words:
            return forms
        features, pauses = list_gap_features(words), _scale_pauses(model, np.array([*pause_seconds, 0.0]))
        stops = _find_sentence_stops(model, _score_boundaries(model, words, features, pauses))
        spans = list(pairwise([0, *stops]))
        marks = _select_marks(
            model.clause_marks, features, "", np.interp(pauses, PAUSE_SECONDS, CLAUSE_PAUSE_LOG_RATIOS)
        )
        sentence_features = list_sentence_features([words[start:stop] for start, stop in spans])
        final_marks = _select_marks(model.other_marks, sentence_features, model.default_mark, np.zeros(len(spans)))
        for (start, stop), mark in zip(spans, final_marks, strict=True):
            first = _capitalize_word(forms[start], self.dotless_i) if model.capitalizes else forms[start]
            forms[start], marks[stop - 1] = model.opening_marks.get(mark, "") + first, mark
        return [form + mark for form, mark in zip(forms, marks, strict=True)]


def merge_punctuation(base: PunctuationModel | None, other: PunctuationModel | None) -> PunctuationModel | None:
    """Combine models whose texts are not available: all capitalized forms, and the sentence model with more data."""
    if not base or not other:
        return base or other
    candidates = [model.sentences for model in (base, other) if model.sentences]
    sentences = max(candidates, key=lambda model: model.sentence_count, default=None)
    return PunctuationModel(base.capitalized_forms | other.capitalized_forms, sentences, base.dotless_i)


def list_gap_features(words: Sequence[str]) -> FeatureColumns:
    """Return the features of the gap after each of `words`. Affixes generalize to unseen and misspelled words."""
    padded = ["", *words, "", ""]
    before_left, left, right, after_right = (padded[offset : offset + len(words)] for offset in range(4))
    return [
        *([word[-length:] for word in left] for length in (2, 3)),
        *([word[:length] for word in side] for side in (left, right) for length in (2, 4)),
        left,
        right,
        before_left,
        after_right,
        *(list(map(" ".join, zip(*pair, strict=True))) for pair in pairwise((before_left, left, right, after_right))),
    ]


def list_sentence_features(sentences: Sequence[Sequence[str]]) -> FeatureColumns:
    """Return the features of each sentence: its edges, where question words and particles are."""
    return [
        *(["".join(words[index:][:1]) for words in sentences] for index in (0, 1, -2, -1)),
        [words[0][:3] for words in sentences],
        [words[-1][-3:] for words in sentences],
    ]


def _scale_pauses(model: SentenceModel, pauses: NDArray[np.float64]) -> NDArray[np.float64]:
    """Shorten the pauses of a speaker who pauses more often than sentences end."""
    sentence_words = np.exp(model.log_length_mean)
    if len(pauses) < MIN_SCALED_SENTENCES * sentence_words:
        return pauses
    return pauses / np.clip(np.quantile(pauses, 1 - 1 / sentence_words) / REFERENCE_PAUSE_SECONDS, 1, MAX_PAUSE_SCALE)


def _score_boundaries(
    model: SentenceModel, words: Sequence[str], features: FeatureColumns, pauses: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return the log-likelihood ratio of a sentence boundary after each word."""
    scores = np.array(model.boundary.compute_logits(features)) - model.boundary.prior
    scores += np.interp(pauses, PAUSE_SECONDS, PAUSE_LOG_RATIOS)
    # The context of a draft may be a line that a person wrote.
    marks = [mark for mark in (model.default_mark, *model.other_marks) if mark]
    is_marked = [any(mark in get_trailing_punctuation(word) for mark in marks) for word in words]
    return np.where(is_marked, FORCED_BOUNDARY_SCORE, scores)


def _find_sentence_stops(model: SentenceModel, boundary_scores: NDArray[np.float64]) -> list[int]:
    """Return the index after the last word of each sentence. The last sentence ends with the last word."""
    log_lengths = np.log(np.arange(1, MAX_SENTENCE_WORDS + 1))
    length_scores = -0.5 * ((log_lengths - model.log_length_mean) / model.log_length_deviation) ** 2 - log_lengths
    length_scores -= np.logaddexp.reduce(length_scores)
    totals, lengths = np.zeros(len(boundary_scores) + 1), [0]
    for stop, score in enumerate(boundary_scores, 1):
        candidates = totals[stop - 1 :: -1][:MAX_SENTENCE_WORDS] + length_scores[:stop]
        lengths.append(int(candidates.argmax()) + 1)
        totals[stop] = candidates[lengths[stop] - 1] + score
    stops = [len(boundary_scores)]
    while start := stops[-1] - lengths[stops[-1]]:
        stops.append(start)
    return stops[::-1]


def _select_marks(
    classifiers: dict[str, Classifier], features: FeatureColumns, default: str, offsets: NDArray[np.float64]
) -> list[str]:
    """Return each example's most probable mark, or `default` if none has positive log-odds after adding `offsets`."""
    logits = [np.zeros(len(offsets)), *(offsets + each.compute_logits(features) for each in classifiers.values())]
    marks = [default, *classifiers]
    return [marks[index] for index in np.argmax(logits, 0)]


def _capitalize_word(word: str, dotless_i: bool) -> str:
    """Capitalize the first cased letter, which may follow an apostrophe or a click letter, but not a digit."""
    for index, character in enumerate(word):
        if character.islower():
            capital = "İ" if dotless_i and character == "i" else character.title()
            return word[:index] + capital + word[index + 1 :]
        if character.isupper() or character.isdigit():
            break
    return word
