"""The options that every reader receives."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from newtongue.audio import SUFFIXES
from newtongue.data.manifest import ReadError, Utterance


@dataclass(frozen=True)
class ReadOptions:
    """How to read a source.

    Attributes:
        transcribed: Whether transcripts are required. If not, an annotation file yields its whole recording.
        channel: The 1-based channel to use for every recording, or None for the source's default.
        split: `"train"`, `"dev"`, `"test"`, or empty for the whole corpus.
        tiers: Glob patterns of the annotation tiers to read, each with an optional `=RECORDING`.
            If empty, the tiers are detected.
        empty_segments: Without `transcribed`, an annotation file yields its untranscribed segments instead.
        checked: Whether a person has checked every machine draft, so that unchanged drafts count as transcripts.
        drafts: If not None, `read_languages` appends each machine draft that it leaves out.
        errors: If not None, the error of each invalid record is appended here and reading continues.
    """

    transcribed: bool = True
    channel: int | None = None
    split: str = ""
    tiers: str | Sequence[str] = ()
    empty_segments: bool = False
    errors: list[ReadError] | None = None
    checked: bool = False
    drafts: list[Utterance] | None = None

    @property
    def tier_patterns(self) -> Sequence[str]:
        return [pattern for pattern, _ in self._split_tiers()]

    @property
    def tier_recordings(self) -> dict[str, str]:
        """The file name or glob pattern of the recording, for each tier pattern that is paired with one."""
        return {pattern: recording for pattern, recording in self._split_tiers() if recording}

    def _split_tiers(self) -> list[tuple[str, str]]:
        values = [self.tiers] if isinstance(self.tiers, str) else self.tiers
        # A tier name may contain "=", so only a file name with an audio suffix counts as a recording.
        parts = [(value, *value.partition("=")[::2]) for value in values]
        return [(pattern, name) if name.lower().endswith(SUFFIXES) else (value, "") for value, pattern, name in parts]

    def collect_utterances[T](self, records: Iterable[T], parse: Callable[[T], Iterable[Utterance]]) -> list[Utterance]:
        """Return the concatenated results of `parse`. A `ReadError` is raised, or appended to `errors` if set."""
        utterances: list[Utterance] = []
        for record in records:
            try:
                utterances += parse(record)
            except ReadError as error:
                if self.errors is None:
                    raise
                self.errors.append(error)
        return utterances
