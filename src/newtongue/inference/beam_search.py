"""CTC beam search with shallow fusion of a language's n-grams, and with hotwords."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from newtongue.inference.search_kernels import build_ctc_states, find_oov_frames, find_viterbi_path, run_beam_search
from newtongue.models.config import FusionWeights
from newtongue.text.language_model import LanguageModel, SymbolTable, build_hotword_automaton
from newtongue.text.ngram import Automaton, FloatArray, IntArray, Symbols

BEAM_WIDTH = 80
MAX_LABELS_PER_FRAME = 24
# The pruning threshold grows with the language model's weight. A more confident network is tuned to a higher weight,
# with which a hypothesis can recover from a larger acoustic deficit.
MIN_BEAM_THRESHOLD, BEAM_THRESHOLD_PER_LM_WEIGHT = 15.0, 10.0
# The n-gram is usually right when it overrides the acoustic model, and an out-of-vocabulary word is usually wrong.
CONFIDENCE_EXPONENT, OOV_CONFIDENCE_FACTOR = 0.25, 0.3

FrameScores = tuple[FloatArray, NDArray[np.int64]]


@dataclass(frozen=True)
class BeamSearchDecoder:
    language_model: LanguageModel
    fusion: FusionWeights
    space_id: int
    hotwords: Automaton

    @classmethod
    def create(
        cls,
        language_model: LanguageModel | None,
        fusion: FusionWeights | None,
        symbol_table: SymbolTable,
        hotwords: Sequence[Symbols] = (),
    ) -> BeamSearchDecoder:
        """Without `language_model` or `fusion`, the decoder uses only the acoustic scores and `hotwords`."""
        if language_model is None or fusion is None:
            empty = Automaton.from_entries({})
            language_model, fusion = LanguageModel(empty, empty, empty), FusionWeights(0, 0, 0)
        space_id = symbol_table.space_id
        return cls(language_model, fusion, space_id, build_hotword_automaton(hotwords, space_id))

    def search(self, frame_scores: FrameScores, width: int = BEAM_WIDTH) -> IntArray:
        """Return the labels of the best hypothesis, without blanks, for the output of `prepare_scores`."""
        model = self.language_model
        automata = (model.letters, model.lexicon, model.words, self.hotwords)
        lm_weight, length_bonus, word_weight = map(float, astuple(self.fusion))
        threshold = max(MIN_BEAM_THRESHOLD, BEAM_THRESHOLD_PER_LM_WEIGHT * lm_weight)
        fusion = (lm_weight, length_bonus, word_weight)
        return run_beam_search(*frame_scores, automata, fusion, self.space_id, width, threshold)

    def decode(self, logits: Tensor) -> tuple[NDArray[Any], FloatArray]:
        """Return each frame's label in the Viterbi alignment of the best hypothesis, and each frame's confidence."""
        log_probs, top_labels = prepare_scores(logits)
        state_labels, can_skip = build_ctc_states(self.search((log_probs, top_labels)))
        path = state_labels[find_viterbi_path(log_probs, state_labels, can_skip, must_finish=True)]
        confidences = np.exp(CONFIDENCE_EXPONENT * log_probs[np.arange(len(path)), path])
        lexicon, words = self.language_model.lexicon, self.language_model.words
        if len(lexicon.symbols) > 1:
            confidences[find_oov_frames(path, lexicon, words, self.space_id)] *= OOV_CONFIDENCE_FACTOR
        return path, confidences


def prepare_scores(logits: Tensor) -> FrameScores:
    """Return the log-probabilities, `(frames, labels)`, and each frame's most probable labels, best first."""
    log_probs = logits.float().log_softmax(1)
    top_labels = log_probs.topk(min(MAX_LABELS_PER_FRAME, log_probs.shape[1])).indices
    return log_probs.cpu().numpy(), top_labels.cpu().numpy()
