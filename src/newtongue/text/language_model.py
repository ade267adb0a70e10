"""A language's letter and word n-grams, and the automaton that boosts hotwords (`--favour`)."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby

import msgspec
import torch
from torch import Tensor

from newtongue.errors import DataError
from newtongue.text.ngram import FIRST_TOKEN_ID, Automaton, Symbols, estimate_ngram, iter_prefixes
from newtongue.text.normalizer import Orthography
from newtongue.text.punctuation import PunctuationModel

LETTER_ORDER = 8
# In a script with hundreds of characters, each carries as much information as several letters.
LARGE_ALPHABET_SIZE, LARGE_ALPHABET_ORDER = 100, 6
WORD_ORDER = 3
# Added to the log-probability for each letter of a hotword.
HOTWORD_BONUS = 1.5
# Building a phrase's states takes time and memory that grow faster than its length.
MAX_HOTWORD_LENGTH = 200
LIST_SEPARATORS = "\t\n,;，、；،"
OOV_ID = -1
AUTOMATON_NAMES = ("letters", "lexicon", "words")
# The name of the tensor that holds a `PunctuationModel`, as the bytes of its JSON.
PUNCTUATION_KEY = "punctuation"


class SymbolTable:
    """Converts between text and n-gram symbols. CTC label `n` is symbol `n + 1`; the blank has no symbol.

    `space_id` is `OOV_ID` for a script without spaces. `oov_count` counts the words in which `encode_line` has found
    a letter that is not in `letters`.
    """

    def __init__(self, letters: Sequence[str], orthography: Orthography) -> None:
        self.letters = letters
        symbols = {letter: label + FIRST_TOKEN_ID - 1 for label, letter in enumerate(letters) if letter}
        self.space_id = symbols.get(" ", OOV_ID)
        self.oov_count = 0
        separators = "".join(sign for sign in LIST_SEPARATORS if sign not in "".join(letters))
        self._list_separator = re.compile(f"[{separators}]")
        self._remove_markup = orthography.remove_markup
        self._encode = cache(lambda word: tuple(symbols.get(letter, OOV_ID) for letter in orthography.tokenize(word)))

    @property
    def has_spaces(self) -> bool:
        return self.space_id != OOV_ID

    def encode_word(self, word: str) -> Symbols:
        """Return the symbols of `word`, or `()` if any of its letters is out of vocabulary."""
        symbols = self._encode(word)
        return () if OOV_ID in symbols else symbols

    def encode_line(self, line: str) -> Iterator[Symbols]:
        """Yield the segments of `line` between OOV words or, in a script without spaces, between OOV letters."""
        symbols: list[int] = []
        for word in filter(None, map(self._encode, self._remove_markup(line).split())):
            if OOV_ID in word:
                self.oov_count += 1
            symbols += [self.space_id, *([OOV_ID] if self.has_spaces and OOV_ID in word else word)]
        for is_oov, group in groupby(symbols, lambda symbol: symbol == OOV_ID):
            segment = tuple(group)
            start = 1 if segment[0] == self.space_id else 0
            end = -1 if segment[-1] == self.space_id else None
            if not is_oov and segment[start:end]:
                yield segment[start:end]

    def encode_phrases(self, line: str) -> Iterator[Symbols]:
        """Yield the phrases of a `--favour` line. A list on one line is split at commas, semicolons and tabs."""
        return (phrase for item in self._list_separator.split(line) for phrase in self.encode_line(item))

    def decode(self, symbols: Iterable[int]) -> str:
        return "".join(self.letters[symbol - FIRST_TOKEN_ID + 1] for symbol in symbols)

    def split_words(self, sentence: Symbols) -> list[Symbols]:
        """Return the words of `sentence`, or `[]` for a script without spaces."""
        if not self.has_spaces:
            return []
        return [tuple(group) for is_space, group in groupby(sentence, self.space_id.__eq__) if not is_space]


@dataclass(frozen=True)
class LanguageModel:
    """`lexicon` is a trie of the known words. The word that ends at its node `n` is symbol `n + 1` of `words`.

    `punctuation` is for subtitles. Like the n-grams it holds words of the text, so it is stored in the same file.
    """

    letters: Automaton
    lexicon: Automaton
    words: Automaton
    punctuation: PunctuationModel | None = None

    @classmethod
    def train(cls, sentences: Sequence[Symbols], symbol_table: SymbolTable) -> LanguageModel:
        alphabet_size = len(symbol_table.letters)
        order = LARGE_ALPHABET_ORDER if alphabet_size > LARGE_ALPHABET_SIZE else LETTER_ORDER
        letters = estimate_ngram(sentences, order, alphabet_size)
        word_lists = [symbol_table.split_words(sentence) for sentence in sentences]
        lexicon, word_ids = build_lexicon({word for words in word_lists for word in words})
        word_sentences = [[word_ids[word] for word in words] for words in word_lists]
        return cls(letters, lexicon, estimate_ngram(word_sentences, WORD_ORDER, len(word_ids) + 2))

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> LanguageModel:
        def load_automaton(name: str) -> Automaton:
            return Automaton(*(tensors[f"{name}.{field}"].numpy() for field in Automaton._fields))

        punctuation = None
        if PUNCTUATION_KEY in tensors:
            punctuation = msgspec.json.decode(tensors[PUNCTUATION_KEY].numpy().tobytes(), type=PunctuationModel)
        letters, lexicon, words = map(load_automaton, AUTOMATON_NAMES)
        return cls(letters, lexicon, words, punctuation)

    def to_tensors(self) -> dict[str, Tensor]:
        tensors = {
            f"{name}.{field}": torch.from_numpy(array)
            for name in AUTOMATON_NAMES
            for field, array in getattr(self, name)._asdict().items()
        }
        if self.punctuation:
            data = bytearray(msgspec.json.encode(self.punctuation))
            tensors[PUNCTUATION_KEY] = torch.frombuffer(data, dtype=torch.uint8)
        return tensors


def build_lexicon(words: set[Symbols]) -> tuple[Automaton, dict[Symbols, int]]:
    """Return the trie of `words`, and each word's symbol in the word n-gram."""
    lexicon = Automaton.from_entries(dict.fromkeys(iter_prefixes(words), (0.0, 0.0)))
    sequences = lexicon.list_sequences()
    return lexicon, {word: node + FIRST_TOKEN_ID - 1 for node, word in enumerate(sequences) if word in words}


def build_hotword_automaton(phrases: Iterable[Symbols], space_id: int) -> Automaton:
    """Return an automaton that adds `HOTWORD_BONUS` per letter of a phrase, and subtracts it if the match fails."""
    boundary = () if space_id == OOV_ID else (space_id,)
    patterns = {(*boundary, *phrase, *boundary) for phrase in phrases}
    if (length := max(map(len, patterns), default=0) - 2 * len(boundary)) > MAX_HOTWORD_LENGTH:
        raise DataError(
            f"--favour: a phrase has {length} letters, and the limit is {MAX_HOTWORD_LENGTH}; "
            "write one word or phrase per line"
        )
    entries = {prefix: (0.0 if prefix[-1] == space_id else HOTWORD_BONUS, 0.0) for prefix in iter_prefixes(patterns)}
    automaton = Automaton.from_entries(entries)
    # The bonus accumulated along each sequence, and the part of it that comes from a complete match.
    total_bonus: dict[Symbols, float] = {(): 0.0}
    matched_bonus = dict(total_bonus)
    sequences = automaton.list_sequences()
    for node, sequence in enumerate(sequences[1:], 1):
        total_bonus[sequence] = total_bonus[sequence[:-1]] + entries[sequence][0]
        matched_bonus[sequence] = total_bonus[sequence] if sequence in patterns else matched_bonus[sequence[:-1]]
        suffix = sequences[automaton.suffixes[node]]
        automaton.backoffs[node] = matched_bonus[sequence] - total_bonus[sequence] + total_bonus[suffix]
    return automaton
