"""Keyword spotting on the rows of `keyword_frames`: a Viterbi search that may start and end at any frame."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from newtongue.inference.keyword_frames import (
    BLANK_LABEL,
    COST_UNITS_PER_NAT,
    KEPT_LABEL_COUNT,
    NGRAM_COST,
    NGRAM_COST_OFFSET,
    PATH_COST,
    PATH_LABEL,
    SPACE_LABEL,
)
from newtongue.inference.search_kernels import compile_kernel, compile_subroutine
from newtongue.text.ngram import IntArray

# Pseudo-labels of a pattern: any letter, and a blank or a space.
ANY_LETTER, BLANK_OR_SPACE = -1, -2
# A label outside a row costs this much more than the row's last label.
MISSING_LABEL_PENALTY = COST_UNITS_PER_NAT
# Per frame, so that `ANY_LETTER` does not absorb several letters for free.
ANY_LETTER_PENALTY = COST_UNITS_PER_NAT // 2
# A Viterbi cell has the cost in its high bits and the start frame in its low bits, so one comparison selects both.
COST_SHIFT = 32
FRAME_MASK, UNREACHABLE = 2**COST_SHIFT - 1, 2**60
# Slots hold the current frame's cost of each label of the pattern. The blank's and the space's are their labels.
ANY_LETTER_SLOT, BLANK_OR_SPACE_SLOT, UNUSED_SLOT, FIRST_LETTER_SLOT = 2, 3, 4, 5

CANDIDATE_DTYPE = np.dtype(
    [
        # The index of the recording, and the first and last frame of the match, or after measurement of its letters.
        ("recording", np.int64),
        ("start", np.int64),
        ("end", np.int64),
        # The costs of the pattern and of the transcript over those frames, in the units of the rows.
        ("cost", np.int64),
        ("path_cost", np.int64),
        ("ngram_cost", np.int64),
        ("is_in_transcript", np.int64),
    ]
)


class Pattern(NamedTuple):
    """`states` alternates the labels of a query with the blank or `BLANK_OR_SPACE` that may separate them.

    A space at either end requires a word boundary there. `max_cost` is in the units of the rows.
    """

    states: IntArray
    max_cost: int


def find_candidates(frames: NDArray[Any], offsets: NDArray[np.int64], pattern: Pattern) -> NDArray[Any]:
    """Return the best of each group of overlapping matches. Recording `i` is `frames[offsets[i] : offsets[i + 1]]`."""
    states = pattern.states
    letters = np.unique(states[states > SPACE_LABEL])
    label_slots = np.full(2 ** (8 * frames.itemsize), UNUSED_SLOT, np.uint32)
    label_slots[[BLANK_LABEL, SPACE_LABEL]] = BLANK_LABEL, SPACE_LABEL
    label_slots[letters] = FIRST_LETTER_SLOT + np.arange(len(letters))
    state_slots = label_slots[states]
    state_slots[states == ANY_LETTER], state_slots[states == BLANK_OR_SPACE] = ANY_LETTER_SLOT, BLANK_OR_SPACE_SLOT
    # A path may skip the blank between two different labels.
    skip_costs = np.full(len(states), UNREACHABLE, np.int64)
    skip_costs[2::2][(states[2::2] != states[:-2:2]) | (states[2::2] == ANY_LETTER)] = 0
    # Consecutive words share a space, whereas consecutive frames of one letter are one match.
    min_distance = (2, 1, -1)[int(states[0] == SPACE_LABEL) + int(states[-1] == SPACE_LABEL)]
    slot_costs, cells = np.empty(FIRST_LETTER_SLOT + len(letters), np.int64), np.empty(len(states), np.int64)
    # Pages that the kernel does not write are never allocated.
    candidates = np.empty(len(frames), CANDIDATE_DTYPE)
    arguments = (label_slots, state_slots, skip_costs, pattern.max_cost, min_distance, slot_costs, cells)
    candidates = candidates[: _scan_frames(frames, offsets, *arguments, candidates)].copy()
    _measure_candidates(frames, offsets, states, candidates)
    return candidates


@compile_kernel
def _scan_frames(
    frames: NDArray[Any],
    offsets: NDArray[np.int64],
    label_slots: NDArray[np.uint32],
    state_slots: NDArray[np.uint32],
    skip_costs: NDArray[np.int64],
    max_cost: int,
    min_distance: int,
    slot_costs: NDArray[np.int64],
    cells: NDArray[np.int64],
    candidates: NDArray[Any],
) -> int:
    """Write the matches to `candidates`, and return their count."""
    state_count, count, limit = len(cells), 0, max_cost << COST_SHIFT
    has_pseudo_labels = False
    for state in range(state_count):
        has_pseudo_labels |= ANY_LETTER_SLOT <= state_slots[state] <= BLANK_OR_SPACE_SLOT
    for recording in range(len(offsets) - 1):
        first_index = count
        for state in range(state_count):
            cells[state] = UNREACHABLE
        active_count = 1
        for frame in range(offsets[recording], offsets[recording + 1]):
            row = frames[np.uint64(frame)]
            missing_cost = row[2 * KEPT_LABEL_COUNT - 1] + MISSING_LABEL_PENALTY
            # Only the states within two of one that is below the limit are computed. The others are above it.
            stop = _select_lower(active_count + 2, state_count)
            for slot in range(len(slot_costs)):
                slot_costs[slot] = missing_cost
            # In descending order of cost, so that a label that repeats gets its lowest.
            for rank in range(KEPT_LABEL_COUNT - 1, -1, -1):
                slot_costs[label_slots[row[rank]]] = row[KEPT_LABEL_COUNT + rank]
            if has_pseudo_labels:
                for rank in range(KEPT_LABEL_COUNT - 1, -1, -1):
                    if row[rank] > SPACE_LABEL:
                        slot_costs[ANY_LETTER_SLOT] = row[KEPT_LABEL_COUNT + rank] + ANY_LETTER_PENALTY
                slot_costs[BLANK_OR_SPACE_SLOT] = _select_lower(slot_costs[BLANK_LABEL], slot_costs[SPACE_LABEL])

            # The previous frame's cells of the two states before the current one.
            previous, before_previous, active_count = cells[0], UNREACHABLE, 1
            cell = (slot_costs[state_slots[0]] << COST_SHIFT) + frame
            cells[0] = cell
            for state in range(1, stop):
                index = np.uint64(state)
                current = cells[index]
                cell = _select_lower(_select_lower(current, previous), before_previous + skip_costs[index])
                cell += slot_costs[state_slots[index]] << COST_SHIFT
                cells[index], previous, before_previous = cell, current, previous
                active_count = state + 1 if cell < limit else active_count
            cells[state_count - 1] = UNREACHABLE
            if stop < state_count or cell >= limit:
                continue
            cost, start = cell >> COST_SHIFT, cell & FRAME_MASK
            if count == first_index or start >= candidates[count - 1].end + min_distance:
                count += 1
            elif cost >= candidates[count - 1].cost:
                # A match of one letter extends over all of that letter's frames.
                if state_count == 1 and frames[frame, 0] == frames[frame - 1, 0]:
                    candidates[count - 1].end = frame
                continue
            candidate = candidates[count - 1]
            candidate.recording, candidate.start, candidate.end, candidate.cost = recording, start, frame, cost
    return count


@compile_subroutine
def _select_lower(first: int, second: int) -> int:
    return first if first < second else second


@compile_kernel
def _measure_candidates(
    frames: NDArray[Any], offsets: NDArray[np.int64], states: IntArray, candidates: NDArray[Any]
) -> None:
    """Fill in the transcript's costs, and narrow each candidate to its letters."""
    for index in range(len(candidates)):
        candidate = candidates[index]
        start, end = candidate.start, candidate.end
        # A recording starts and ends with a boundary row, so these loops stay inside it.
        while frames[start, PATH_LABEL] > SPACE_LABEL and frames[start - 1, PATH_LABEL] == frames[start, PATH_LABEL]:
            start -= 1
        while frames[end, PATH_LABEL] > SPACE_LABEL and frames[end + 1, PATH_LABEL] == frames[end, PATH_LABEL]:
            end += 1
        path_cost = ngram_cost = 0
        first_letter = last_letter = -1
        for frame in range(start, end + 1):
            label = frames[frame, PATH_LABEL]
            path_cost += frames[frame, PATH_COST]
            if frame > start or label != SPACE_LABEL:
                ngram_cost += frames[frame, NGRAM_COST] - NGRAM_COST_OFFSET
            if label > SPACE_LABEL:
                last_letter = frame
                if first_letter < 0:
                    first_letter = frame
        candidate.path_cost, candidate.ngram_cost, candidate.is_in_transcript = path_cost, ngram_cost, 0
        if first_letter >= 0:
            candidate.start, candidate.end = first_letter, last_letter
            candidate.is_in_transcript = _matches_path(frames, first_letter, offsets[candidate.recording + 1], states)


@compile_subroutine
def _matches_path(frames: NDArray[Any], start: int, stop: int, states: IntArray) -> bool:
    """Return whether the transcript spells the pattern, with its first letter at the frame `start`."""
    state, previous = 0, -1
    if states[0] == SPACE_LABEL:
        start -= 1
        while frames[start, PATH_LABEL] == BLANK_LABEL:
            start -= 1
    for frame in range(start, stop):
        label = frames[frame, PATH_LABEL]
        is_new, previous = label != previous and label != BLANK_LABEL, label
        if not is_new or (label == SPACE_LABEL and state > 0 and _follows_gap(states, state)):
            continue
        if label != states[state] and (states[state] != ANY_LETTER or label == SPACE_LABEL):
            return False
        if (state := state + 2) > len(states):
            return True
    return False


@compile_subroutine
def _follows_gap(states: IntArray, state: int) -> bool:
    return states[state - 1] == BLANK_OR_SPACE or states[state - 2] == SPACE_LABEL
