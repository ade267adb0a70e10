"""CTC prefix beam search and Viterbi alignment, compiled by numba on first use and then cached on disk.

Compilation counts against the time limit of a user's first training run. The kernels therefore work on arrays that
their Python wrappers allocate, and avoid slices, `min` and `max`, for each of which numba compiles another function.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from newtongue.jit import compile_cached
from newtongue.text.ngram import BOS_ID, EOS_ID, FIRST_TOKEN_ID, Automaton, FloatArray, IntArray

# Finite, so that the difference of two such scores is not NaN.
LOG_ZERO = -1e30
# Lower bound on the end-of-sentence score, because an audio chunk may end mid-sentence.
MIN_EOS_LOG_PROB = math.log(0.02)
HASH_MULTIPLIER = 1_000_003

HYPOTHESIS_DTYPE = np.dtype(
    [
        # The label prefix: its hash, its node in the backpointer tree and its last label.
        ("prefix_hash", np.int64),
        ("prefix_node", np.int64),
        ("last_label", np.int64),
        # The state in each automaton. `lexicon_node` is -1 inside an out-of-vocabulary word.
        ("letter_node", np.int64),
        ("lexicon_node", np.int64),
        ("word_node", np.int64),
        ("hotword_node", np.int64),
        # Acoustic log-probabilities of the alignments that end in a blank, in `last_label`, and in either.
        ("blank_score", np.float64),
        ("nonblank_score", np.float64),
        ("acoustic_score", np.float64),
        # The weighted language model score with all bonuses, and the letter n-gram's score of the unfinished word.
        ("text_score", np.float64),
        ("partial_word_score", np.float64),
    ],
    align=True,
)
RANKING_DTYPE = np.dtype([("score", np.float64), ("candidate_index", np.int64)], align=True)

# No kernel allocates, so reference counting (`_nrt`) would only slow compilation and the inner loops.
COMPILE_OPTIONS: dict[str, Any] = {"no_cfunc_wrapper": True, "_nrt": False}


def compile_kernel[F: Callable[..., Any]](function: F) -> F:
    return compile_cached(function, nogil=True, **COMPILE_OPTIONS)


def compile_subroutine[F: Callable[..., Any]](function: F) -> F:
    """Make `function` callable from kernels, without `njit`'s Python wrapper and specialization on constants."""
    return register_jitable(**COMPILE_OPTIONS)(function)


@compile_subroutine
def advance_state(automaton: Automaton, node: int, symbol: int) -> tuple[float, int]:
    """Return the score of `symbol` after `node`, and the next node, which is the root for an unseen symbol."""
    score = 0.0
    while True:
        low, high = automaton.children[node], automaton.children[node + 1]
        while low < high:
            middle = (low + high) >> 1
            middle_symbol = automaton.symbols[middle]
            if middle_symbol == symbol:
                return score + automaton.scores[middle], middle
            if middle_symbol < symbol:
                low = middle + 1
            else:
                high = middle
        if node == 0:
            return score + automaton.scores[0], 0
        score += automaton.backoffs[node]
        node = automaton.suffixes[node]


@compile_subroutine
def _add_log_probs(first: float, second: float) -> float:
    larger, gap = (second, second - first) if second > first else (first, first - second)
    return larger if gap > 20 else larger + math.log1p(math.exp(-gap))


@compile_subroutine
def _interpolate_word(word_score: float, word_node: int, letter_score: float, word_weight: float) -> float:
    """Return the change in a word's log-probability from interpolating `letter_score` with `word_score`.

    `word_node` is the word n-gram's state after the word, which is 0 if the word is out of vocabulary.
    """
    log_letter_weight = math.log1p(-word_weight)
    if word_node == 0 or word_weight == 0:
        return log_letter_weight
    return _add_log_probs(math.log(word_weight) + word_score - letter_score, log_letter_weight)


def run_beam_search(
    log_probs: FloatArray,
    top_labels: NDArray[np.int64],
    automata: tuple[Automaton, Automaton, Automaton, Automaton],
    fusion: tuple[float, float, float],
    space_id: int,
    beam_width: int,
    beam_threshold: float,
) -> IntArray:
    """Return the labels of the best prefix, given `log_probs` of shape `(frames, labels)`.

    `top_labels`, `(frames, k)`, holds the labels to try at each frame, best first. `automata` is the letter n-gram,
    the lexicon, the word n-gram and the hotwords. `fusion` holds the fields of `FusionWeights`. Labels and hypotheses
    that score more than `beam_threshold` below the best are pruned.
    """
    beam = np.zeros(beam_width, HYPOTHESIS_DTYPE)
    candidates = np.empty(beam_width * (top_labels.shape[1] + 1), HYPOTHESIS_DTYPE)
    ranking = np.empty(beam_width + 1, RANKING_DTYPE)
    hash_table = np.empty(4 << beam_width.bit_length(), np.int32)
    backpointers = np.empty((len(log_probs) * beam_width + 1, 2), np.int32)
    labels = np.empty(len(log_probs), np.int32)
    buffers: tuple[NDArray[Any], ...] = (beam, candidates, ranking, hash_table, backpointers, labels)
    return labels[_search_prefixes(log_probs, top_labels, *automata, *fusion, space_id, beam_threshold, *buffers) :]


@compile_kernel
def _search_prefixes(
    log_probs: FloatArray,
    top_labels: NDArray[np.int64],
    letters: Automaton,
    lexicon: Automaton,
    words: Automaton,
    hotwords: Automaton,
    lm_weight: float,
    length_bonus: float,
    word_weight: float,
    space_id: int,
    beam_threshold: float,
    beam: NDArray[Any],
    candidates: NDArray[Any],
    ranking: NDArray[Any],
    hash_table: IntArray,
    backpointers: IntArray,
    labels: IntArray,
) -> int:
    """Write the best prefix to the end of `labels`, and return the index at which it starts."""
    beam_width, slot_mask = len(beam), len(hash_table) - 1
    initial = beam[0]
    initial.letter_node = advance_state(letters, 0, BOS_ID)[1]
    initial.word_node = advance_state(words, 0, BOS_ID)[1]
    initial.hotword_node = advance_state(hotwords, 0, space_id)[1]
    initial.nonblank_score = LOG_ZERO
    beam_size, node_count = 1, 1
    for frame in range(len(log_probs)):
        # The first `beam_size` candidates keep their prefix. `hash_table` indexes them, with linear probing.
        for slot in range(len(hash_table)):
            hash_table[slot] = -1
        best_score = LOG_ZERO
        for index in range(beam_size):
            candidates[index] = beam[index]
            candidate = candidates[index]
            blank_score = candidate.acoustic_score + log_probs[frame, 0]
            nonblank_score = candidate.nonblank_score + log_probs[frame, candidate.last_label]
            candidate.blank_score, candidate.nonblank_score = blank_score, nonblank_score
            score = (nonblank_score if nonblank_score > blank_score else blank_score) + candidate.text_score
            if score > best_score:
                best_score = score
            slot = candidate.prefix_hash & slot_mask
            while hash_table[slot] >= 0:
                slot = (slot + 1) & slot_mask
            hash_table[slot] = index

        # The other candidates extend a prefix by one label.
        candidate_count = beam_size
        min_log_prob = log_probs[frame, top_labels[frame, 0]] - beam_threshold
        for rank in range(top_labels.shape[1]):
            label = top_labels[frame, rank]
            log_prob, symbol = log_probs[frame, label], label + FIRST_TOKEN_ID - 1
            if log_prob < min_log_prob:
                break
            if label == 0:
                continue
            for index in range(beam_size):
                parent = beam[index]
                prefix_score = parent.blank_score if label == parent.last_label else parent.acoustic_score
                nonblank_score = log_prob + prefix_score
                if nonblank_score + parent.text_score + length_bonus < best_score - beam_threshold:
                    continue
                prefix_hash = parent.prefix_hash * HASH_MULTIPLIER + label
                slot = prefix_hash & slot_mask
                while hash_table[slot] >= 0 and candidates[hash_table[slot]].prefix_hash != prefix_hash:
                    slot = (slot + 1) & slot_mask
                if hash_table[slot] >= 0:
                    candidate = candidates[hash_table[slot]]
                    candidate.nonblank_score = _add_log_probs(candidate.nonblank_score, nonblank_score)
                    continue

                candidate = candidates[candidate_count]
                candidate_count += 1
                lm_score, candidate.letter_node = advance_state(letters, parent.letter_node, symbol)
                candidate.partial_word_score = parent.partial_word_score + lm_score
                candidate.lexicon_node, candidate.word_node = -1, parent.word_node
                lexicon_node = parent.lexicon_node
                if symbol == space_id:
                    word_score, word_node = 0.0, 0
                    if lexicon_node > 0:
                        word_symbol = lexicon_node + FIRST_TOKEN_ID - 1
                        word_score, word_node = advance_state(words, parent.word_node, word_symbol)
                    lm_score += _interpolate_word(word_score, word_node, candidate.partial_word_score, word_weight)
                    candidate.partial_word_score, candidate.lexicon_node, candidate.word_node = 0.0, 0, word_node
                elif lexicon_node >= 0:
                    child = advance_state(lexicon, lexicon_node, symbol)[1]
                    if lexicon.children[lexicon_node] <= child < lexicon.children[lexicon_node + 1]:
                        candidate.lexicon_node = child
                hotword_score, candidate.hotword_node = advance_state(hotwords, parent.hotword_node, symbol)
                candidate.prefix_hash, candidate.prefix_node = prefix_hash, parent.prefix_node
                candidate.last_label = label
                candidate.blank_score, candidate.nonblank_score = LOG_ZERO, nonblank_score
                candidate.text_score = parent.text_score + lm_weight * lm_score + length_bonus + hotword_score
                score = nonblank_score + candidate.text_score
                if score > best_score:
                    best_score = score

        # A stable insertion sort of the best `beam_width`. Candidates arrive nearly sorted, so few of them move.
        first_extension, beam_size = beam_size, 0
        for index in range(candidate_count):
            candidate = candidates[index]
            candidate.acoustic_score = _add_log_probs(candidate.blank_score, candidate.nonblank_score)
            score = candidate.acoustic_score + candidate.text_score
            if score < best_score - beam_threshold:
                continue
            rank = beam_size
            while rank > 0 and ranking[rank - 1].score < score:
                ranking[rank] = ranking[rank - 1]
                rank -= 1
            ranking[rank].score, ranking[rank].candidate_index = score, index
            if beam_size < beam_width:
                beam_size += 1
        for rank in range(beam_size):
            index = ranking[rank].candidate_index
            candidate = candidates[index]
            if index >= first_extension:
                backpointers[node_count, 0], backpointers[node_count, 1] = candidate.prefix_node, candidate.last_label
                candidate.prefix_node = node_count
                node_count += 1
            beam[rank] = candidate

    # End the last word and the sentence.
    node, best_score = 0, -np.inf
    for index in range(beam_size):
        final = beam[index]
        lm_score = advance_state(letters, final.letter_node, EOS_ID)[0]
        if lm_score < MIN_EOS_LOG_PROB:
            lm_score = MIN_EOS_LOG_PROB
        word_score, word_node = 0.0, 0
        if final.lexicon_node > 0:
            word_score, word_node = advance_state(words, final.word_node, final.lexicon_node + FIRST_TOKEN_ID - 1)
        lm_score += _interpolate_word(word_score, word_node, final.partial_word_score + lm_score, word_weight)
        hotword_score, hotword_node = advance_state(hotwords, final.hotword_node, space_id)
        score = lm_weight * lm_score + hotword_score + advance_state(hotwords, hotword_node, EOS_ID)[0]
        score += final.acoustic_score + final.text_score
        if score > best_score:
            node, best_score = final.prefix_node, score
    start = len(labels)
    while node:
        start -= 1
        node, labels[start] = backpointers[node, 0], backpointers[node, 1]
    return start


def find_oov_frames(path: IntArray, lexicon: Automaton, words: Automaton, space_id: int) -> NDArray[np.bool_]:
    """Return a mask of the frames of a CTC `path` that lie in a word missing from the word n-gram."""
    mask = np.zeros(len(path), np.bool_)
    _mark_oov_frames(path, lexicon, words, space_id, mask)
    return mask


@compile_kernel
def _mark_oov_frames(
    path: IntArray, lexicon: Automaton, words: Automaton, space_id: int, mask: NDArray[np.bool_]
) -> None:
    word_start, node = 0, 0
    for frame in range(len(path) + 1):
        symbol = path[frame] + FIRST_TOKEN_ID - 1 if frame < len(path) else space_id
        if symbol == space_id:
            if node <= 0 or advance_state(words, 0, node + FIRST_TOKEN_ID - 1)[1] == 0:
                for word_frame in range(word_start, frame):
                    mask[word_frame] = True
            word_start, node = frame + 1, 0
        elif path[frame] != 0 and node >= 0 and (frame == 0 or path[frame] != path[frame - 1]):
            child = advance_state(lexicon, node, symbol)[1]
            node = child if lexicon.children[node] <= child < lexicon.children[node + 1] else -1


def compute_ngram_costs(
    path: IntArray, automata: tuple[Automaton, Automaton, Automaton], word_weight: float, space_id: int
) -> FloatArray:
    """Return the negative log-probability that beam search gives each label of a CTC `path`, at its first frame.

    `automata` is the letter n-gram, the lexicon and the word n-gram. A word's last letter has the word n-gram's share.
    """
    costs = np.zeros(len(path), np.float32)
    _fill_ngram_costs(path, *automata, word_weight, space_id, costs)
    return costs


@compile_kernel
def _fill_ngram_costs(
    path: IntArray,
    letters: Automaton,
    lexicon: Automaton,
    words: Automaton,
    word_weight: float,
    space_id: int,
    costs: FloatArray,
) -> None:
    letter_node, word_node = advance_state(letters, 0, BOS_ID)[1], advance_state(words, 0, BOS_ID)[1]
    lexicon_node, last_letter_frame, letter_score = 0, -1, 0.0
    for frame in range(len(path) + 1):
        symbol = space_id
        if frame < len(path):
            if path[frame] == 0 or (frame > 0 and path[frame] == path[frame - 1]):
                continue
            symbol = path[frame] + FIRST_TOKEN_ID - 1
            score, letter_node = advance_state(letters, letter_node, symbol)
            costs[frame], letter_score = -score, letter_score + score
        if symbol != space_id:
            last_letter_frame = frame
            if lexicon_node >= 0:
                child = advance_state(lexicon, lexicon_node, symbol)[1]
                is_child = lexicon.children[lexicon_node] <= child < lexicon.children[lexicon_node + 1]
                lexicon_node = child if is_child else -1
        elif last_letter_frame >= 0:
            word_score, next_word_node = 0.0, 0
            if lexicon_node > 0:
                word_score, next_word_node = advance_state(words, word_node, lexicon_node + FIRST_TOKEN_ID - 1)
            costs[last_letter_frame] -= _interpolate_word(word_score, next_word_node, letter_score, word_weight)
            word_node, lexicon_node, last_letter_frame, letter_score = next_word_node, 0, -1, 0.0


class Jumps(NamedTuple):
    """Transitions that consume no frame: from each of the ascending `states` to the next, at the cost in `costs`."""

    states: IntArray
    costs: FloatArray


NO_JUMPS = Jumps(np.zeros(0, np.int32), np.zeros(0, np.float32))
# In the trellis, other moves are the number of states advanced.
JUMP_MOVE = 3


def find_viterbi_path(
    log_probs: FloatArray,
    state_labels: IntArray,
    can_skip: NDArray[np.bool_],
    must_finish: bool,
    jumps: Jumps = NO_JUMPS,
) -> IntArray:
    """Return each frame's state on the best path from state 0, or an empty array if there is no path.

    State `s` emits with score `log_probs[frame, state_labels[s]]`. A path stays in its state, advances by one, or
    advances by two into a state where `can_skip` is set. With `must_finish` it ends in one of the last two states.
    Between two frames, it may also take any number of consecutive `jumps`.
    """
    frame_count, state_count = len(log_probs), len(state_labels)
    scores, moves = np.full(state_count, LOG_ZERO), np.zeros((frame_count, state_count), np.uint8)
    scores[0] = 0
    _fill_trellis(log_probs, state_labels, can_skip, *jumps, scores, moves)
    first_final = max(state_count - 2, 0) if must_finish else 0
    state = first_final + int(scores[first_final:].argmax())
    # The last state wins a tie.
    if scores[state] == scores[-1]:
        state = state_count - 1
    path = np.empty(frame_count if scores[state] > LOG_ZERO / 2 else 0, np.int32)
    _backtrack(moves, jumps.states, state, path)
    return path


@compile_kernel
def _fill_trellis(
    log_probs: FloatArray,
    state_labels: IntArray,
    can_skip: NDArray[np.bool_],
    jump_states: IntArray,
    jump_costs: FloatArray,
    scores: NDArray[np.float64],
    moves: NDArray[np.uint8],
) -> None:
    """Advance `scores` through all frames, and record in `moves` how many states each best transition advanced."""
    last_state = len(state_labels) - 1
    for frame in range(len(log_probs)):
        last_reachable = last_state if len(jump_costs) else 2 * frame + 2
        for state in range(last_reachable if last_reachable < last_state else last_state, -1, -1):
            best_score, move = scores[state], 0
            if state > 0 and scores[state - 1] > best_score:
                best_score, move = scores[state - 1], 1
            if state > 1 and can_skip[state] and scores[state - 2] > best_score:
                best_score, move = scores[state - 2], 2
            scores[state], moves[frame, state] = best_score + log_probs[frame, state_labels[state]], move
        for jump in range(len(jump_costs)):
            target, jump_score = jump_states[jump + 1], scores[jump_states[jump]] - jump_costs[jump]
            if jump_score > scores[target]:
                scores[target], moves[frame, target] = jump_score, JUMP_MOVE


@compile_kernel
def _backtrack(moves: NDArray[np.uint8], jump_states: IntArray, state: int, path: IntArray) -> None:
    jump = len(jump_states) - 1
    for frame in range(len(path) - 1, -1, -1):
        while moves[frame, state] == JUMP_MOVE:
            while jump_states[jump] >= state:
                jump -= 1
            state = jump_states[jump]
        path[frame] = state
        state -= moves[frame, state]


def build_ctc_states(labels: NDArray[Any]) -> tuple[IntArray, NDArray[np.bool_]]:
    """Return `viterbi`'s `state_labels` and `can_skip` for a transcript: `labels` with a blank around each."""
    state_count = 2 * len(labels) + 1
    state_labels, can_skip = np.zeros(state_count, np.int32), np.zeros(state_count, np.bool_)
    state_labels[1::2], can_skip[3::2] = labels, labels[1:] != labels[:-1]
    return state_labels, can_skip
