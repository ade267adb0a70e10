"""A language's n-gram model: estimated from its transcripts and other text, with weights tuned on validation data."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from torch import Tensor

from newtongue.backends import map_parallel
from newtongue.data import DataSources, ReadOptions, parse_labeled_sources, read_text
from newtongue.data.manual_text import extract_manual_text
from newtongue.errors import DataError
from newtongue.filesystem import expand_path
from newtongue.inference.beam_search import BEAM_WIDTH, BeamSearchDecoder, prepare_scores
from newtongue.metrics import compute_score
from newtongue.models.config import FusionWeights, LanguageConfig
from newtongue.results import Score
from newtongue.text.arpa import is_arpa, read_arpa
from newtongue.text.interpolation import interpolate_models
from newtongue.text.language_model import LanguageModel, SymbolTable
from newtongue.text.punctuation_training import train_punctuation
from newtongue.text.vocabulary import MIN_CJK_VOCABULARY_SIZE
from newtongue.training.data.dataset import LanguageDataset

logger = logging.getLogger(__name__)

MAX_TEXT_BYTES = 30 * 10**6
MAX_TUNING_FRAMES = 20_000
# Weights are ranked with a narrow beam, for speed.
TUNING_BEAM_WIDTH = 24
# Tuning is a hill climb on a grid of weights and bonuses.
GRID_MOVES, MAX_MOVES = ((1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, -1)), 8
# Minutes of validation audio select weights that are mostly noise, and too low for other voices. So a point must
# save this many character errors per squared step from the initial one.
DISTANCE_PENALTY = 4
# The climb starts from a lower weight if there are few letter n-grams, as from the transcripts of an hour or two, and
# lower still in a CJK script, of which any text is a sparse sample.
SMALL_NGRAM_COUNT, SMALL_WEIGHT_INDEX, CJK_WEIGHT_INDEX = 150_000, -2, -4
WORD_MODEL_WEIGHTS = (0.6, 0.3, 0.0)
# A shorter validation sentence occurs inside any text, so finding it there reveals nothing.
MIN_LEAKED_CHARACTERS, MIN_LEAKED_CHARACTERS_UNSPACED = 20, 8
# An inherited n-gram and that of the kept text are weighted by their sizes, but each gets at least this weight.
MIN_INTERPOLATION_WEIGHT = 0.1

# A text file's name and contents.
type NamedText = tuple[str, str]


def read_language_texts(
    sources: DataSources, languages: Sequence[str], *, tiers: str | Sequence[str] = (), checked: bool = False
) -> dict[str, list[NamedText]]:
    """Return the `--text` files of each of `languages`, without machine drafts unless `checked` is set."""
    paths: dict[str, list[Path]] = {language: [] for language in languages}
    for language, source in parse_labeled_sources(sources):
        if (language := language or (languages[0] if len(languages) == 1 else "")) not in paths:
            raise DataError(f"--text {source}: which of {', '.join(languages)} is this? Write --text LANG={source}")
        if not (path := expand_path(source)).is_file():
            raise DataError(f"{path}: no such file; --text takes plain text or an ARPA file")
        paths[language].append(path)
    options = ReadOptions(tiers=tiers, checked=checked)
    return {language: list(_read_texts(group, options)) for language, group in paths.items()}


def _read_texts(paths: Iterable[Path], options: ReadOptions) -> Iterator[NamedText]:
    """Yield the files, which together may have `MAX_TEXT_BYTES` after decompression."""
    byte_count = 0
    for path in paths:
        text = read_text(path, MAX_TEXT_BYTES)
        if (byte_count := byte_count + len(text.encode())) > MAX_TEXT_BYTES:
            raise DataError(f"--text: more than {MAX_TEXT_BYTES // 10**6} MB for one language; give a part of it")
        yield str(path), extract_manual_text(path, text, options)


@dataclass(frozen=True)
class LanguageModelPair:
    """`held_out` excludes the validation sentences, so that they can tune its weights. `full` is the one stored.

    `fixed_fusion` has the weights that came with an inherited n-gram. They are not tuned again: that n-gram may contain
    the validation sentences, and those few clips stand for much less speech than the weights were tuned on.
    """

    symbols: SymbolTable
    held_out: LanguageModel
    full: LanguageModel
    fixed_fusion: FusionWeights | None = None


def build_language_models(
    dataset: LanguageDataset, config: LanguageConfig, texts: Sequence[NamedText]
) -> LanguageModelPair:
    """Return the n-grams of the transcripts and `texts`, interpolated with the dataset's inherited n-gram, if any."""
    models = _estimate_language_models(dataset, config, texts)
    if not (dataset.inheritance and dataset.inheritance.ngram):
        return models
    inherited = LanguageModel.from_tensors(dataset.inheritance.ngram)
    own_size, inherited_size = (len(model.letters.symbols) for model in (models.full, inherited))
    weight = min(max(own_size / (own_size + inherited_size), MIN_INTERPOLATION_WEIGHT), 1 - MIN_INTERPOLATION_WEIGHT)
    held_out, full = (interpolate_models(inherited, model, weight) for model in (models.held_out, models.full))
    return LanguageModelPair(models.symbols, held_out, full, config.fusion)


def _estimate_language_models(
    dataset: LanguageDataset, config: LanguageConfig, texts: Sequence[NamedText]
) -> LanguageModelPair:
    """Estimate n-grams from all transcripts and the plain `texts`. An ARPA file among `texts` replaces an n-gram."""
    symbols = SymbolTable(config.letters, config.orthography)
    arpa_texts = {name: text for name, text in texts if is_arpa(text)}
    lines = [example.text for example in (*dataset.split.train, *dataset.held_out)]
    lines += [line for name, text in texts if name not in arpa_texts for line in text.splitlines()]
    # A sentence is no more likely because many speakers read it.
    sentences = list(dict.fromkeys(part for line in dict.fromkeys(lines) for part in symbols.encode_line(line)))
    if symbols.oov_count:
        logger.info("%s: skipped %d words of --text that have other letters", dataset.language, symbols.oov_count)

    references = {example.text for example in dataset.held_out}
    min_length = MIN_LEAKED_CHARACTERS if symbols.space_id > 0 else MIN_LEAKED_CHARACTERS_UNSPACED
    long_references = [text for text in references if len(text) >= min_length]
    unseen_sentences = [
        sentence
        for sentence in sentences
        if (text := symbols.decode(sentence)) not in references and not any(map(text.__contains__, long_references))
    ]
    models = [LanguageModel.train(corpus or [()], symbols) for corpus in (unseen_sentences, sentences)]
    for name, text in arpa_texts.items():
        models = [read_arpa(text, name, model, symbols) for model in models]
    raw_texts = [text.splitlines() for name, text in texts if name not in arpa_texts]
    punctuation = train_punctuation([dataset.raw_transcripts, *raw_texts], config.orthography)
    return LanguageModelPair(symbols, models[0], replace(models[1], punctuation=punctuation))


def tune_fusion(
    models: LanguageModelPair,
    config: LanguageConfig,
    logits: Sequence[Tensor],
    references: Sequence[str],
    has_time: Callable[[], bool],
) -> tuple[FusionWeights, Score] | None:
    """Return the best weights and their score, or `None` if greedy decoding does as well.

    Once `has_time` returns `False`, no further weights are tried and the score is that of the narrow beam.
    """
    scorer = FusionScorer(models, config, logits, references)
    best = scorer.find_weights(has_time)
    score = scorer.score_search(best, BEAM_WIDTH if has_time() else TUNING_BEAM_WIDTH)
    return (best, score) if scorer.is_useful(score) else None


class FusionScorer:
    """Scores decoding of the `logits` of validation clips with `models.held_out`."""

    def __init__(
        self, models: LanguageModelPair, config: LanguageConfig, logits: Sequence[Tensor], references: Sequence[str]
    ) -> None:
        self._models, self._config, self._logits, self._references = models, config, logits, references
        self._frame_scores = list(map(prepare_scores, logits))
        self._scores: dict[tuple[FusionWeights, int], Score] = {}

    def score_greedy(self) -> Score:
        return self._score_paths(logits.argmax(1).unique_consecutive().tolist() for logits in self._logits)

    def score_search(self, weights: FusionWeights, beam_width: int = BEAM_WIDTH) -> Score:
        if (weights, beam_width) not in self._scores:
            decoder = BeamSearchDecoder.create(self._models.held_out, weights, self._models.symbols)
            paths = map_parallel(lambda scores: decoder.search(scores, beam_width).tolist(), self._frame_scores)
            self._scores[weights, beam_width] = self._score_paths(paths)
        return self._scores[weights, beam_width]

    def is_useful(self, score: Score) -> bool:
        """Return whether to use the n-gram, given the `score` of its best weights."""
        return self._models.fixed_fusion is not None or score.cer < self.score_greedy().cer

    def find_weights(self, has_time: Callable[[], bool]) -> FusionWeights:
        """Return the best weights that a hill climb finds while `has_time` returns `True`."""
        if self._models.fixed_fusion:
            return self._models.fixed_fusion
        point = initial_point = (self._get_initial_weight_index(), 0)
        character_count = sum(map(len, self._references))

        @cache
        def compute_cost(candidate: tuple[int, int], word_index: int) -> float:
            squared_distance = math.dist(candidate, initial_point) ** 2 + word_index
            if squared_distance and not has_time():
                return math.inf
            score = self.score_search(get_grid_weights(*candidate, word_index), TUNING_BEAM_WIDTH)
            return score.cer * character_count + DISTANCE_PENALTY * squared_distance

        for _ in range(MAX_MOVES):
            neighbors = [(point[0] + weight_move, point[1] + bonus_move) for weight_move, bonus_move in GRID_MOVES]
            point = min([point, *neighbors], key=lambda candidate: compute_cost(candidate, 0))
        return get_grid_weights(*point, min(range(len(WORD_MODEL_WEIGHTS)), key=partial(compute_cost, point)))

    def _get_initial_weight_index(self) -> int:
        if len(self._config.letters) >= MIN_CJK_VOCABULARY_SIZE:
            return CJK_WEIGHT_INDEX
        return SMALL_WEIGHT_INDEX if len(self._models.held_out.letters.symbols) < SMALL_NGRAM_COUNT else 0

    def _score_paths(self, paths: Iterable[Sequence[int]]) -> Score:
        config = self._config
        hypotheses = (config.orthography.normalize("".join(config.letters[index] for index in path)) for path in paths)
        return compute_score(zip(self._references, hypotheses, strict=True))


def get_grid_weights(weight_index: int, bonus_index: int, word_index: int = 0) -> FusionWeights:
    """The bonus offsets the n-gram's cost per token, so it grows with the weight."""
    weight = 1.25 ** (1 + weight_index)
    bonus = weight * (1.75 + 0.35 * bonus_index)
    return FusionWeights(round(weight, 2), round(bonus, 2), WORD_MODEL_WEIGHTS[word_index])
