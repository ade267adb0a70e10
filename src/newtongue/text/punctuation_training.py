"""Estimation of a `PunctuationModel` from transcripts and other text, as people wrote them."""

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import compress, pairwise
from statistics import fmean, pstdev
from typing import NamedTuple

from newtongue.text.classifier import Classifier, FeatureColumns
from newtongue.text.marks import OPENING_MARKS, is_clause_mark, is_punctuation, is_sentence_mark
from newtongue.text.normalizer import Orthography
from newtongue.text.punctuation import PunctuationModel, SentenceModel, list_gap_features, list_sentence_features
from newtongue.text.units import split_units

# Larger texts are sampled, which bounds the time and the size of the model.
MAX_CHARACTERS = 1_500_000
# A text in which fewer lines have sentence marks, or capitals, has them only by accident.
MIN_MARKED_LINE_FRACTION, MIN_CASED_LINE_FRACTION = 0.1, 0.02
# This many lines that end with a sentence mark are no accident in a text of any length.
MIN_TERMINATED_LINES = 30
# A mark that ends this fraction of the lines is a full stop, whatever its name: keyboards substitute `::` for `።`.
MIN_FINAL_MARK_FRACTION = 0.5
MIN_SENTENCES, MIN_MARK_COUNT = 3, 5
# The classifiers for final marks, and for marks within a sentence, are limited to this many each.
MAX_MARKS = 2
# Spontaneous sentences vary more in length than those of a corpus of prompts.
MIN_LOG_LENGTH_DEVIATION = 0.6
GAP_PENALTY, SENTENCE_PENALTY = 5.0, 0.15


class _Word(NamedTuple):
    """`key` is the word as recognized, and `form` also has its capitals. `suffix` is the punctuation after it."""

    key: str
    form: str
    prefix: str = ""
    suffix: str = ""

    @property
    def is_capitalized(self) -> bool:
        return self.form != self.form.lower()


class _Sentence(NamedTuple):
    """`mark` is `None` if the line ends first, as a heading, a wrapped line or a subtitle cue does."""

    words: list[_Word]
    mark: str | None


def train_punctuation(texts: Sequence[Sequence[str]], orthography: Orthography) -> PunctuationModel | None:
    """Return the conventions that `texts` show, or `None` if they have neither capitals nor sentence marks.

    Each text is a list of lines, and is judged separately, so that an unpunctuated one is no evidence against another.
    """
    texts = [lines for lines in texts if any(is_punctuation(char) or char.isupper() for char in set("".join(lines)))]
    parser, sentences = _LineParser(orthography), list[_Sentence]()
    form_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for raw_lines in _sample_texts(texts):
        lines = list(filter(None, map(parser.parse_line, raw_lines)))
        text_sentences = _split_sentences(lines)
        sentences += text_sentences
        for word in _iter_case_evidence([words for words, _ in text_sentences] or lines):
            form_counts[word.key][word.form] += 1
    # Of equally frequent forms, the one in lower case is chosen.
    forms = {key: max(counts, key=lambda form: (counts[form], form == key)) for key, counts in form_counts.items()}
    forms = {key: form for key, form in forms.items() if form != key}
    model = _train_sentence_model(sentences, orthography.keep_case)
    return PunctuationModel(forms, model, orthography.dotless_i) if forms or model else None


class _LineParser:
    """Splits lines into the words that the recognizer would write. A declared letter is never punctuation."""

    def __init__(self, orthography: Orthography) -> None:
        self._orthography, self._cased_orthography = orthography, replace(orthography, keep_case=True)
        self._parse_token = cache(lambda token: list(self._iter_words(token)))
        self._is_mark = cache(lambda char: is_punctuation(char) and char not in orthography.normalize(f"a{char}"))
        self._is_separator = cache(lambda char: " " in orthography.normalize(f"a{char}a"))

    def parse_line(self, line: str) -> list[_Word]:
        words: list[_Word] = []
        for token in self._orthography.remove_markup(line).split():
            for word in self._parse_token(token):
                if word.key:
                    words.append(word)
                elif words:
                    words[-1] = words[-1]._replace(suffix=words[-1].suffix + word.suffix)
        return words

    def _iter_words(self, token: str) -> Iterator[_Word]:
        """Punctuation that is not attached to a word is the `suffix` of a word with an empty key."""
        for unit in split_units(token):
            # The marks of some scripts have no space after them.
            stops = [index for index, char in enumerate(unit, 1) if self._is_mark(char) and self._is_separator(char)]
            for first, last in pairwise([0, *stops, len(unit)]):
                part = unit[first:last]
                marks = "".join(filter(self._is_mark, part))
                start, stop = len(part) - len(part.lstrip(marks)), len(part.rstrip(marks))
                key, form = (rule.normalize(part) for rule in (self._orthography, self._cased_orthography))
                yield _Word(key, form if len(form) == len(key) else key, part[:start], part[stop:])


def _sample_texts(texts: Sequence[Sequence[str]]) -> Iterator[list[str]]:
    """Yield evenly spaced, distinct lines of each text. They share `MAX_CHARACTERS`, and the shortest stay whole."""
    sized = sorted(((sum(map(len, lines)), index) for index, lines in enumerate(texts)))
    remaining_count, seen = MAX_CHARACTERS, set[str]()
    for rank, (size, index) in enumerate(sized):
        quota = remaining_count // (len(sized) - rank)
        sample = []
        for line in dict.fromkeys(texts[index][:: math.ceil(size / max(quota, 1))]):
            if quota > 0 and line not in seen:
                sample.append(line[:quota])
                quota -= len(line)
        remaining_count -= sum(map(len, sample))
        seen.update(sample)
        yield sample


def _split_sentences(lines: Sequence[list[_Word]]) -> list[_Sentence]:
    """Return the sentences of one text, or `[]` if it shows them neither by marks nor by capitals."""
    endings = Counter(line[-1].suffix for line in lines if _may_be_full_stop(line[-1].suffix))
    substitutes = [mark for mark, count in endings.items() if count >= MIN_FINAL_MARK_FRACTION * len(lines)]

    @cache
    def find_mark(suffix: str) -> str | None:
        return suffix if suffix in substitutes else next(filter(is_sentence_mark, suffix), None)

    marked_count = sum(any(find_mark(word.suffix) for word in line) for line in lines)
    terminated_count = sum(bool(find_mark(line[-1].suffix)) for line in lines)
    if marked_count < MIN_MARKED_LINE_FRACTION * len(lines) and terminated_count < MIN_TERMINATED_LINES:
        capitalized = [line for line in lines if len(line) > 1 and line[0].is_capitalized and not _is_upper_case(line)]
        return [_Sentence(line, "") for line in capitalized] if 2 * len(capitalized) > len(lines) else []
    is_cased, sentences = _has_capitals(lines), list[_Sentence]()
    for line in lines:
        start = 0
        for stop, word in enumerate(line, 1):
            # A mark before a word in lower case belongs to an abbreviation or a quotation.
            is_inner = stop < len(line) and is_cased and line[stop].form.islower()
            if (mark := find_mark(word.suffix)) and not is_inner:
                sentences.append(_Sentence(line[start:stop], mark))
                start = stop
        # A line with no capital and no mark may be from a transcriber who uses none.
        if start < len(line) and any(word.suffix or word.is_capitalized for word in line):
            sentences.append(_Sentence(line[start:], None))
    return sentences


def _may_be_full_stop(suffix: str) -> bool:
    """Return whether `suffix` has marks, and none is a bracket, a dash or a quotation mark."""
    return bool(suffix) and all(unicodedata.category(char) == "Po" and char not in "\"'" for char in suffix)


def _iter_case_evidence(sentences: Sequence[list[_Word]]) -> Iterator[_Word]:
    """Yield the words whose case does not follow from their position or from a style of all capitals."""
    if _has_capitals(sentences):
        for words in sentences:
            if not _is_upper_case(words):
                yield from words[words[0].is_capitalized :]


def _has_capitals(lines: Sequence[list[_Word]]) -> bool:
    return sum(any(word.is_capitalized for word in line) for line in lines) > MIN_CASED_LINE_FRACTION * len(lines)


def _is_upper_case(words: Iterable[_Word]) -> bool:
    return all(word.form.isupper() for word in words)


def _train_sentence_model(sentences: Sequence[_Sentence], keep_case: bool) -> SentenceModel | None:
    complete = [(words, mark) for words, mark in sentences if mark is not None]
    if len(complete) < MIN_SENTENCES:
        return None
    words = [word for sentence in sentences for word in sentence.words]
    # Whether a sentence ends after each word, or `None` if that is unknown.
    is_final = [
        label for words, mark in sentences for label in (*[False] * (len(words) - 1), None if mark is None else True)
    ]
    features = list_gap_features([word.key for word in words])
    is_known, is_inner = [label is not None for label in is_final], [label is False for label in is_final]
    boundary = Classifier.train(
        _select_rows(features, is_known), list(map(bool, compress(is_final, is_known))), GAP_PENALTY
    )
    clause_marks = [next(filter(is_clause_mark, word.suffix), "") for word in compress(words, is_inner)]

    final_marks = [mark for _, mark in complete]
    mark_counts = Counter(final_marks)
    default_mark = max(mark_counts, key=lambda mark: (bool(mark), mark_counts[mark]))
    sentence_features = list_sentence_features([[word.key for word in words] for words, _ in complete])
    pair_counts = Counter(
        (mark, char) for words, mark in complete for char in OPENING_MARKS if any(char in word.prefix for word in words)
    )
    log_lengths = [math.log(len(words)) for words, _ in complete]
    capitalized_count = sum(words[0].is_capitalized for words, _ in complete)
    return SentenceModel(
        boundary=boundary,
        log_length_mean=round(fmean(log_lengths), 3),
        log_length_deviation=round(max(pstdev(log_lengths), MIN_LOG_LENGTH_DEVIATION), 3),
        default_mark=default_mark,
        other_marks=_train_mark_classifiers(sentence_features, final_marks, default_mark, SENTENCE_PENALTY),
        opening_marks={mark: char for (mark, char), count in pair_counts.items() if 2 * count > mark_counts[mark]},
        clause_marks=_train_mark_classifiers(_select_rows(features, is_inner), clause_marks, "", GAP_PENALTY),
        # With `keep_case`, a capital may be a different letter.
        capitalizes=not keep_case and 2 * capitalized_count > len(complete),
        sentence_count=len(complete),
    )


def _train_mark_classifiers(
    features: FeatureColumns, marks: Sequence[str], default_mark: str, penalty: float
) -> dict[str, Classifier]:
    """Return a one-versus-rest classifier for each of the most frequent `marks`, other than `default_mark`."""
    counts = Counter(mark for mark in marks if mark not in ("", default_mark))
    return {
        mark: Classifier.train(features, [other == mark for other in marks], penalty)
        for mark, count in counts.most_common(MAX_MARKS)
        if count >= MIN_MARK_COUNT
    }


def _select_rows(features: FeatureColumns, mask: Sequence[bool]) -> FeatureColumns:
    return [list(compress(column, mask)) for column in features]
