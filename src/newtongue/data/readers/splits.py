"""The training, development and test splits that a corpus defines."""

import logging
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from newtongue.data.manifest import Utterance
from newtongue.errors import DataError

logger = logging.getLogger(__name__)

SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("dev", "devel", "development", "val", "valid", "validation", "heldout", "holdout"), "dev"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
HELD_OUT_SPLITS = ("dev", "test")
# The rows that a corpus assigns to no split, because they were rejected or never reviewed.
UNASSIGNED_SPLIT = "unassigned"
UNASSIGNED_ALIASES = (UNASSIGNED_SPLIT, "unvalidated", "invalidated", "reported", "rejected", "excluded")
NEGATIONS = ("no", "without", "minus")


def infer_split(*path_parts: str) -> str:
    """Return the last split that `path_parts` name, or an empty string: `train_dev` is the development split."""
    return next(reversed([split for part in path_parts for split in _list_named_splits(part)]), "")


def is_training_subset(*path_parts: str) -> bool:
    """Return whether a part names a held-out split that may also be listed under `train`, as `train_dev` does."""
    return any(len(splits := _list_named_splits(part)) > 1 and splits[0] == "train" for part in path_parts)


def parse_split_cell(value: str) -> str:
    """Return the split that a cell of a table's `split` column names, or an empty string."""
    return UNASSIGNED_SPLIT if value.lower() in UNASSIGNED_ALIASES else infer_split(value)


def select_split(utterances: Sequence[Utterance], split: str, source: Path) -> list[Utterance]:
    """Return the utterances of `split`, or all of them if `split` is empty or the corpus has no splits.

    `"train"` selects all audio that is not held out or unassigned. `"test"` falls back to the development split, and
    then to the utterances without a split. `"dev"` falls back only to the latter.
    """
    available = dict.fromkeys(utterance.split for utterance in utterances)
    if not split or not any(available):
        return list(utterances)
    if split == "train":
        held_out = {utterance.audio for utterance in utterances if utterance.split in HELD_OUT_SPLITS}
        selected = [item for item in utterances if item.audio not in held_out and item.split != UNASSIGNED_SPLIT]
    else:
        selected_split = next((name for name in (split, "dev", "") if name in available), None)
        selected = [utterance for utterance in utterances if utterance.split == selected_split]
    if not selected:
        raise DataError(
            f"{source}: has no {split} split, only {' and '.join(filter(None, available))}; "
            "to use another split, pass the path of its table or directory, or edit the split column"
        )
    if len(selected) < len(utterances):
        purpose = "validation" if split == "dev" else f"{split}ing"
        logger.info("%s: using %d of %d utterances for %s", source, len(selected), len(utterances), purpose)
    return selected


def _list_named_splits(name: str) -> list[str]:
    """Return the splits in the words of `name`, except a negated one as in ESPnet's `train_no_dev`."""
    words = re.findall("[a-z]+", name.lower().replace("traindev", "train_dev"))
    pairs = pairwise(["", *words])
    return [SPLIT_ALIASES[word] for previous, word in pairs if word in SPLIT_ALIASES and previous not in NEGATIONS]
