"""The display form of a transcript's words: with the capitals and punctuation of each segment's language."""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby, islice, pairwise

from newtongue.text.punctuation import PunctuationModel
from newtongue.transcript import Segment, Transcript


def punctuate_transcript(transcript: Transcript, get_model: Callable[[str], PunctuationModel | None]) -> Transcript:
    """Return a copy with `Segment.display_words` set for each language for which `get_model` returns a model.

    A sentence may continue in the next segment, unless the speaker or the language changes.
    """
    segments: list[Segment] = []
    for (language, _), group in groupby(transcript.segments, lambda segment: (segment.language, segment.speaker)):
        if not (model := get_model(language)):
            segments += group
            continue
        turn = list(group)
        words = [word for segment in turn for word in segment.words]
        pause_seconds = [right.start - left.end for left, right in pairwise(words)]
        forms = iter(model.restore_words([word.word for word in words], pause_seconds))
        segments += (replace(segment, display_words=tuple(islice(forms, len(segment.words)))) for segment in turn)
    return replace(transcript, segments=tuple(segments))
