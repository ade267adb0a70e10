"""N-grams in the ARPA format, which KenLM and SRILM read and write."""

import io
import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby

from newtongue.errors import DataError
from newtongue.text.language_model import OOV_ID, LanguageModel, SymbolTable, build_lexicon
from newtongue.text.ngram import BOS_ID, EOS_ID, FIRST_TOKEN_ID, Automaton, Symbols, limit_order

logger = logging.getLogger(__name__)

BOUNDARY_TOKENS = {"</s>": EOS_ID, "<s>": BOS_ID}
UNKNOWN_TOKEN, SPACE_TOKEN = "<unk>", "<space>"
LN_10 = math.log(10)
# For a file that has no `<unk>` entry.
DEFAULT_UNKNOWN_LOG10_PROB = -7.0
# ARPA's conventional value for a probability of zero.
MIN_LOG10_PROB = -99
# KenLM's default build rejects a higher order.
MAX_EXPORTED_ORDER = 6
# Only ASCII whitespace separates fields. A token may contain a no-break space or a Unicode line separator.
FIELD_PATTERN = re.compile(r"[^ \t\n]+")


def is_arpa(text: str) -> bool:
    return bool(re.search(r"^\\data\\\s*$", text[:4096], re.MULTILINE))


def format_arpa(model: LanguageModel, symbol_table: SymbolTable) -> dict[str, str]:
    """Return the text of an ARPA file per unit: `letters` and, for a script with spaces, `words`."""

    def format_letter(symbol: int) -> str:
        return SPACE_TOKEN if symbol == symbol_table.space_id else symbol_table.decode([symbol])

    files = {"letters": _format_ngram(limit_order(model.letters, MAX_EXPORTED_ORDER), format_letter)}
    if symbol_table.has_spaces:
        words = model.lexicon.list_sequences()
        files["words"] = _format_ngram(
            limit_order(model.words, MAX_EXPORTED_ORDER),
            lambda symbol: symbol_table.decode(words[symbol - FIRST_TOKEN_ID + 1]),
        )
    return files


def read_arpa(text: str, file_name: str, model: LanguageModel, symbol_table: SymbolTable) -> LanguageModel:
    """Return `model` with its word n-gram replaced or, if the file's tokens are letters, its letter n-gram."""
    ngrams = list(_parse_ngrams(text, file_name))
    tokens = {ngram[0] for ngram, *_ in ngrams if len(ngram) == 1} - {*BOUNDARY_TOKENS, UNKNOWN_TOKEN}
    spellings = {
        token: spelling
        for token in tokens
        if (spelling := (symbol_table.space_id,) if token == SPACE_TOKEN else symbol_table.encode_word(token))
    }
    is_letter_ngram = SPACE_TOKEN in tokens or not symbol_table.has_spaces
    if is_letter_ngram and any(len(spelling) > 1 for spelling in spellings.values()):
        raise DataError(
            f"{file_name}: each token must be one letter if the file has {SPACE_TOKEN} or the script has no spaces"
        )
    if not spellings:
        raise DataError(f"{file_name}: no token can be written with the letters of the transcripts")
    if skipped_count := len(tokens) - len(spellings):
        logger.warning("%s: skipped %d tokens with letters that are not in the transcripts", file_name, skipped_count)
    lexicon, word_ids = build_lexicon(set(spellings.values()))
    token_ids = BOUNDARY_TOKENS | {
        token: spelling[0] if is_letter_ngram else word_ids[spelling] for token, spelling in spellings.items()
    }
    entries: dict[Symbols, tuple[float, float]] = {(): (DEFAULT_UNKNOWN_LOG10_PROB * LN_10, 0.0)}
    for ngram, score, backoff in ngrams:
        key = () if ngram == [UNKNOWN_TOKEN] else tuple(token_ids.get(token, OOV_ID) for token in ngram)
        if not key:
            entries[key] = (score, 0.0)
        elif OOV_ID not in key and key[:-1] in entries:
            # Tokens that differ only in case or punctuation normalize to one key. Keep the most probable.
            entries[key] = max(entries.get(key, (score, backoff)), (score, backoff))
    automaton = Automaton.from_entries(entries)
    return replace(model, letters=automaton) if is_letter_ngram else replace(model, lexicon=lexicon, words=automaton)


def _parse_ngrams(text: str, file_name: str) -> Iterator[tuple[list[str], float, float]]:
    """Yield `(tokens, score, backoff)` per entry, in natural logarithms."""
    order, min_score = 0, MIN_LOG10_PROB * LN_10
    for line_number, line in enumerate(io.StringIO(text, newline=None), 1):
        fields = FIELD_PATTERN.findall(line)
        if fields == ["\\end\\"]:
            return
        if line.startswith("\\") and (header := re.match(r"\\(\d+)-grams:", line)):
            order = int(header[1])
        elif order and fields:
            try:
                score, backoff = (LN_10 * float(field) for field in (fields[0], *(fields[order + 1 :] or ["0"])))
            except ValueError:
                score = backoff = math.nan
            if len(fields) <= order or math.isnan(score + backoff):
                raise DataError(
                    f"{file_name}, line {line_number}: expected a number, {order} tokens and an optional backoff weight"
                )
            yield fields[1 : order + 1], max(score, min_score), max(backoff, min_score)
    raise DataError(f"{file_name}: the ARPA file is truncated: \\end\\ is missing")


def _format_ngram(automaton: Automaton, format_symbol: Callable[[int], str]) -> str:
    sequences = automaton.list_sequences()
    tokens = {symbol: format_symbol(symbol) for symbol in set(automaton.symbols.tolist()) if symbol >= FIRST_TOKEN_ID}
    tokens |= {symbol: token for token, symbol in BOUNDARY_TOKENS.items()}
    # The root is written as the unigram `<unk>`.
    counts = Counter(max(len(sequence), 1) for sequence in sequences)
    lines = ["\\data\\", *(f"ngram {order}={count}" for order, count in counts.items())]
    entries = zip(sequences, (automaton.scores / LN_10).tolist(), (automaton.backoffs / LN_10).tolist(), strict=True)
    for order, group in groupby(entries, lambda entry: max(len(entry[0]), 1)):
        lines += ["", f"\\{order}-grams:"]
        for sequence, score, backoff in group:
            ngram = " ".join(map(tokens.__getitem__, sequence)) or UNKNOWN_TOKEN
            backoff_field = f"\t{backoff:.6f}" if order < len(counts) else ""
            lines.append(f"{MIN_LOG10_PROB if sequence == (BOS_ID,) else score:.6f}\t{ngram}{backoff_field}")
    return "\n".join([*lines, "", "\\end\\", ""])
