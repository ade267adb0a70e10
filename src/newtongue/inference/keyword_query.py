"""Conversion of a query's text to a pattern over a language's labels."""

import math
import unicodedata
from collections import Counter
from dataclasses import dataclass

import numpy as np
from anyascii import anyascii

from newtongue.errors import DataError
from newtongue.inference.keyword_frames import BLANK_LABEL, COST_UNITS_PER_NAT, SPACE_LABEL, Alphabet
from newtongue.inference.keyword_kernels import ANY_LETTER, BLANK_OR_SPACE, Pattern
from newtongue.text.normalizer import Orthography, format_letter
from newtongue.text.scripts import is_unspaced

MAX_QUERY_LENGTH = 200
# At either end of a query, it stands for the rest of a word.
WILDCARD = "*"
# A token of a larger alphabet carries more information, so it counts as more than one letter.
REFERENCE_ALPHABET_SIZE = 40
# In nats. A match with a higher acoustic cost is not scored.
MAX_COST_BASE, MAX_COST_PER_LETTER = 8.0, 1.5


@dataclass(frozen=True)
class Query:
    """`length` is in letters of an alphabet of `REFERENCE_ALPHABET_SIZE`. `notes` describes each changed letter."""

    pattern: Pattern
    length: float
    notes: tuple[str, ...]


def parse_query(text: str, language: str, orthography: Orthography, alphabet: Alphabet) -> Query:
    """Normalize `text` as the transcripts of `language` are. Raise `DataError` if too little of it can be searched."""
    if len(text) > MAX_QUERY_LENGTH:
        raise DataError(f"--query has {len(text)} characters, and the limit is {MAX_QUERY_LENGTH}; shorten it")
    stripped, removed = text.strip(), Counter[str]()
    word_part = stripped if WILDCARD in alphabet.labels else stripped.strip(WILDCARD)
    tokens = orthography.tokenize(word_part, removed)
    if not (letters := [token for token in tokens if token != " "]):
        raise DataError(f"--query {text!r} has no letters of {language}; write a word as it is spoken")
    substitutes = {letter: _find_substitute(letter, alphabet) for letter in letters}
    unknown = [letter for letter in letters if substitutes[letter] == [ANY_LETTER]]
    if 2 * len(unknown) > len(letters) or not any(substitutes.values()):
        listing = " ".join(map(format_letter, dict.fromkeys(unknown or letters)))
        raise DataError(f"--query {text!r}: {language} has no {listing}; write it as that language's transcripts would")
    notes = [f"{sign} is ignored; write numbers as words" for sign in removed if sign.isnumeric()]
    notes += (
        f"{language} has no {format_letter(letter)}, so {_describe_substitute(labels, alphabet)}"
        for letter, labels in substitutes.items()
        if letter.upper() not in alphabet.labels and letter not in alphabet.labels
    )

    def has_boundary(letter: str, is_open: bool) -> bool:
        return alphabet.has_spaces and not is_open and not is_unspaced(letter[0])

    states = [SPACE_LABEL] if has_boundary(letters[0], not stripped.startswith(word_part)) else []
    previous, follows_space = "", False
    for token in tokens:
        if token == " ":
            follows_space = True
            continue
        # Where a script has no spaces between words, transcripts put them anywhere.
        is_optional = not alphabet.has_spaces or is_unspaced(token[0]) or is_unspaced(previous[:1] or " ")
        if follows_space and states and not is_optional:
            states += [BLANK_LABEL, SPACE_LABEL]
        for label in substitutes[token]:
            states += [BLANK_OR_SPACE if is_optional else BLANK_LABEL, label] if states else [label]
        previous, follows_space = token, False
    if has_boundary(letters[-1], not stripped.endswith(word_part)):
        states += [BLANK_LABEL, SPACE_LABEL]
    length = len(letters) * max(1.0, math.log(len(alphabet.tokens), REFERENCE_ALPHABET_SIZE))
    max_cost = round(COST_UNITS_PER_NAT * (MAX_COST_BASE + MAX_COST_PER_LETTER * length))
    return Query(Pattern(np.array(states, np.int32), max_cost), length, tuple(notes))


def _find_substitute(letter: str, alphabet: Alphabet) -> list[int]:
    """Return the labels of `letter`, else of the letter without its marks, else `[ANY_LETTER]`."""
    base = "".join(part for part in unicodedata.normalize("NFD", letter) if not unicodedata.combining(part))
    # Romanization maps `ɗ` to `d`, but would let a word in another script pass for one in this language.
    is_latin = unicodedata.name(letter[0], "").startswith("LATIN")
    for spelling in ([letter], base, anyascii(letter) if is_latin else base):
        # A pretrained checkpoint's letters may be capitals.
        for variant in (spelling, [part.upper() for part in spelling]):
            if all(part in alphabet.labels for part in variant):
                return [alphabet.labels[part] for part in variant]
    return [ANY_LETTER]


def _describe_substitute(labels: list[int], alphabet: Alphabet) -> str:
    if labels == [ANY_LETTER]:
        return "any letter matches it"
    return f"it is searched as {''.join(alphabet.tokens[label] for label in labels)}" if labels else "it is ignored"
