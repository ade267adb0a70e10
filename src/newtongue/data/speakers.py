"""Speaker names: which denote the same person, and whose speech an interval is."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from newtongue.audio import Recording
from newtongue.data.manifest import Utterance


def get_speaker_key(name: str) -> str:
    """Return a key that is equal for names that differ only in Unicode form, width, case or spacing."""
    # Case folding keeps the Turkish `ı` apart from `I`, and `İ` apart from `i`.
    folded = unicodedata.normalize("NFKC", name).replace("İ", "i").replace("ı", "i").casefold()
    return " ".join(unicodedata.normalize("NFKC", folded).split())


def unify_speakers(utterances: Sequence[Utterance]) -> list[Utterance]:
    """Return `utterances` with each speaker's name in its most frequent spelling."""
    spellings: dict[str, str] = {}
    names = {
        name: spellings.setdefault(get_speaker_key(name), name)
        for name, _ in Counter(utterance.speaker for utterance in utterances).most_common()
    }
    return [
        utterance if (name := names[utterance.speaker]) == utterance.speaker else replace(utterance, speaker=name)
        for utterance in utterances
    ]


def list_named_recordings(utterances: Sequence[Utterance]) -> list[Recording]:
    """Return the recording of each utterance, with the speaker's name if the input file has one.

    If several tiers of a file are selected and name no speaker, the tier names are taken for the speakers.
    """
    tiers = {(utterance.location.path, utterance.location.tier) for utterance in utterances}
    tier_counts = Counter(path for path, _ in tiers)
    recordings = []
    for utterance in unify_speakers(utterances):
        tier_name = utterance.location.tier if tier_counts[utterance.location.path] > 1 else None
        name = utterance.speaker or tier_name
        recordings.append(replace(utterance.audio, speaker=name) if name else utterance.audio)
    return recordings
