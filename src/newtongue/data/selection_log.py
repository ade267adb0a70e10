"""The messages that say which tiers, recordings and channels were chosen in annotation files."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from newtongue.data.manifest import Utterance
from newtongue.data.readers.annotations import fold_name

logger = logging.getLogger(__name__)

# More files than this with the same tiers, each with the recording of its own name, share one message.
MAX_LISTED_FILES = 10


def log_selections(utterances: Iterable[Utterance]) -> None:
    """Log the tiers of each annotation file, with their recordings and line counts."""
    line_counts: dict[Path, Counter[tuple[str, Path, int | None]]] = defaultdict(Counter)
    for utterance in utterances:
        if (tier := utterance.location.tier) is not None:
            line_counts[utterance.location.path][tier, utterance.audio.path, utterance.audio.channel] += 1
    groups: dict[str | Path, list[Path]] = defaultdict(list)
    for path, counts in line_counts.items():
        is_regular = all(fold_name(audio.stem) == fold_name(path.name.partition(".")[0]) for _, audio, _ in counts)
        tiers = ", ".join(sorted(f"{tier!r}{_format_channel(channel)}" for tier, _, channel in counts))
        groups[tiers if is_regular else path].append(path)
    for key, paths in groups.items():
        if len(paths) > MAX_LISTED_FILES:
            message = "%s and %d other files: using tier %s, each with the recording of the same name"
            logger.info(message, paths[0], len(paths) - 1, key)
            continue
        for path in paths:
            for (tier, audio, channel), count in line_counts[path].items():
                source = f"{os.path.normpath(audio)}{_format_channel(channel)}"
                logger.info("%s: using tier %r with %s (%d line%s)", path, tier, source, count, "s" * (count > 1))


def _format_channel(channel: int | None) -> str:
    return "" if channel is None else f" on channel {channel}"
