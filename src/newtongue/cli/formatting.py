"""Results as plain text or JSON."""

import dataclasses
import io
import json
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

from newtongue.results import (
    Adaptation,
    Addition,
    CheckReport,
    Erasure,
    Evaluation,
    Identification,
    Info,
    RegressionCheck,
    SearchHit,
    UtteranceError,
)
from newtongue.text.normalizer import format_letter

type Result = Adaptation | Addition | CheckReport | Erasure | Evaluation | Identification | Info | SearchHit

MAX_LISTED_ITEMS = 10
# rich wraps or truncates a table that is wider than its console.
UNLIMITED_WIDTH = 1_000_000


def print_result(result: Result, as_json: bool = False) -> None:
    print(json.dumps(dataclasses.asdict(result), ensure_ascii=False) if as_json else format_result(result), flush=True)


def format_result(result: Result) -> str:
    """Return text without escape sequences, independent of the terminal's width."""
    match result:
        case Identification():
            return f"{result.audio}\t{result.language}\t{result.probability:.2f}"
        case SearchHit(query, audio, start, _, score, context):
            minutes, tenths = divmod(int(10 * start), 600)
            return f"{query}\t{audio}\t{minutes // 60}:{minutes % 60:02}:{tenths / 10:04.1f}\t{score:.2f}\t{context}"
        case Adaptation():
            paragraphs = _format_adaptation(result)
        case Addition():
            paragraphs = _format_addition(result)
        case CheckReport():
            paragraphs = _format_check_report(result)
        case Erasure():
            paragraphs = _format_erasure(result)
        case Evaluation():
            paragraphs = _format_evaluation(result)
        case Info():
            paragraphs = _format_info(result)
    return "\n\n".join(paragraphs)


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Align columns by display width, which is 0 for a combining mark and 2 for a Han character."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for row in (header, *rows):
        # Unlike `str`, `Text` is not parsed for markup or emoji codes.
        table.add_row(*(Text(str(cell)) for cell in row))
    buffer = io.StringIO()
    Console(file=buffer, width=UNLIMITED_WIDTH, force_terminal=False, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _format_addition(addition: Addition) -> Iterator[str]:
    yield format_table(
        ("language", "method", "layer", "clips", "left out", "validation CER", "WER", "CER with n-gram"),
        (
            (
                language,
                result.method,
                result.layer,
                result.utterances,
                len(result.skipped) + result.unused,
                *map(_format_rate, (result.cer, result.wer, result.beam.cer if result.beam else None)),
            )
            for language, result in addition.languages.items()
        ),
    )
    for language, result in addition.languages.items():
        if result.cer_before is not None:
            yield f"Before, {language} had a validation CER of {result.cer_before:.1%}."
        if result.beam_before:
            yield f"Before, {language} had a CER with n-gram of {result.beam_before.cer:.1%}."
    if addition.guard:
        yield _format_regression_checks(addition.guard)
    if len(addition.identified) > 1:
        yield _format_identification_rates(addition.identified)
    if addition.frozen:
        yield "Added with the shared weights frozen: earlier languages are unchanged."


def _format_adaptation(adaptation: Adaptation) -> Iterator[str]:
    yield (
        f"Adapted layers 1 to {adaptation.layer} on {adaptation.audio_seconds / 60:.1f} minutes of speech, replaying "
        f"{adaptation.replayed_seconds / 60:.1f}. Error rate on the teacher's units: {adaptation.unit_error:.1%}."
    )
    if adaptation.guard:
        yield _format_regression_checks(adaptation.guard)
    if len(adaptation.identified) > 1:
        yield _format_identification_rates(adaptation.identified)
    if adaptation.stayed:
        yield f"These languages keep their previous encoder and are unchanged: {', '.join(adaptation.stayed)}."


def _format_evaluation(evaluation: Evaluation) -> Iterator[str]:
    yield format_table(
        ("language", "CER", "95% interval", "without tones", "WER", "95% interval", "utterances"),
        (
            (
                language,
                _format_rate(score.cer),
                _format_interval(score.cer_interval),
                _format_rate(score.cer_without_tones),
                _format_rate(score.wer),
                _format_interval(score.wer_interval),
                score.utterances,
            )
            for language, score in evaluation.languages.items()
        ),
    )
    for language, language_score in evaluation.languages.items():
        if language_score.excluded:
            yield f"{language}: left out {language_score.excluded:,} clips that the model trained or validated on."
        if len(language_score.speakers) > 1:
            speakers = sorted(language_score.speakers.items(), key=lambda item: -item[1].cer)
            rows = (
                (speaker[:24], _format_rate(score.cer), _format_rate(score.wer), score.utterances)
                for speaker, score in speakers[:MAX_LISTED_ITEMS]
            )
            table = format_table((f"{language} speaker", "CER", "WER", "utterances"), rows)
            yield table + _format_omitted_count(len(speakers))
        if language_score.worst:
            yield _format_utterance_errors(f"Highest CER in {language}", language_score.worst)


def _format_erasure(erasure: Erasure) -> Iterator[str]:
    counts = {f"clips of {language}, with their transcripts": count for language, count in erasure.clips.items()} | {
        "untranscribed clips": erasure.untranscribed_clips,
        "recordings on the page": erasure.page_recordings,
        "lines on the page": erasure.page_lines,
        "undo state": int(erasure.undo_state),
        "interrupted runs": erasure.interrupted_runs,
        "files of cached audio and features": erasure.cached_files,
        "recordings in the search index": erasure.indexed_recordings,
    }
    rows = [(name, f"{count:,}") for name, count in counts.items() if count]
    yield format_table(("would erase" if erasure.dry_run else "erased", "count"), rows) if rows else "Nothing to erase."
    if erasure.ngrams and not erasure.dry_run:
        yield f"Rebuilt the n-grams of {', '.join(erasure.ngrams)} without those transcripts."
    if erasure.not_found:
        yield f"Nothing in the model matches: {', '.join(erasure.not_found)}"
    if erasure.unidentified_clips:
        yield (
            f"{erasure.unidentified_clips:,} other clips remain that have no speaker's name, or no source, to compare "
            "with. Give --recording with the audio files themselves to search the kept audio."
        )
    if erasure.clips:
        yield (
            "The weights were trained on the erased clips, and still reflect them. To train again without them:\n"
            f"  newtongue add MODEL {' '.join(erasure.clips)} --replace\n"
            "  newtongue erase MODEL   # deletes the old weights, which are kept for `undo`"
        )
    if erasure.untranscribed_clips:
        yield "The experts that `adapt` trained still reflect the erased audio. Only a new model is free of it."
    if erasure.clips or erasure.untranscribed_clips or erasure.page_lines:
        yield "Your own files, and any exports and copies of the model, are unchanged."


def _format_check_report(report: CheckReport) -> Iterator[str]:
    yield f"utterances: {report.utterances:,}\nhours: {report.seconds / 3600:.2f} ({report.seconds / 60:.1f} minutes)"
    if report.speakers:
        durations = [f"{speaker[:16]} {seconds / 60:.1f} min" for speaker, seconds in report.speakers.items()]
        listing = ", ".join(durations[:MAX_LISTED_ITEMS]) + _format_omitted_count(len(durations))
        yield f"{len(durations)} speaker{'s' * (len(durations) > 1)}: {listing}"
    else:
        yield "No speakers are named."
    yield f"{len(report.alphabet)} letters:\n{_format_letter_counts(report.alphabet)}"
    if report.markup:
        counts = [f"{mark[:40]} ×{count}" for mark, count in report.markup.items()]
        listing = "  ".join(counts[:MAX_LISTED_ITEMS]) + _format_omitted_count(len(counts))
        yield f"Markup, so removed (--keep-markup keeps it):\n{listing}"
    if report.removed:
        yield f"Not letters, so removed (--letters keeps any):\n{_format_letter_counts(report.removed)}"
    if report.unheard:
        yield f"{report.unheard:,} clips were not checked for silence and clipping; --thorough checks them all."
    for kind in dict.fromkeys(problem.kind for problem in report.problems):
        lines = [f"\n  {problem.origin}: {problem.message}" for problem in report.problems if problem.kind == kind]
        yield f"{kind} ({len(lines)}):{''.join(lines[:MAX_LISTED_ITEMS])}{_format_omitted_count(len(lines))}"
    if not report.problems:
        yield "No problems were found."
    if report.suspects:
        yield _format_utterance_errors("Transcripts that differ most from the model's output", report.suspects)


def _format_info(info: Info) -> Iterator[str]:
    counts = info.parameters
    labels_by_backbone: dict[str, list[str]] = {info.backbone: []}
    for language, details in info.languages.items():
        labels_by_backbone.setdefault(details.backbone or info.backbone, []).append(language)
    summary = ""
    for name, labels in labels_by_backbone.items():
        users = f" ({', '.join(labels) or 'no language'})" if len(labels_by_backbone) > 1 else ""
        summary += f"backbone: {name or 'none'}{users}\n"
    summary += f"parameters: {counts.frozen:,} frozen, {counts.shared:,} shared"
    if counts.experts:
        summary += f"; {counts.experts:,} in experts, of which a frame uses {counts.active_experts:,}"
    yield summary
    yield format_table(
        ("language", "method", "layer", "letters", "audio", "validation CER", "parameters"),
        (
            (
                language,
                details.method,
                details.layer,
                len(details.alphabet) or "-",
                "-" if details.seconds is None else f"{details.seconds / 60:.1f} min",
                _format_rate(details.validation_cer),
                f"{counts.per_language.get(language, 0):,}",
            )
            for language, details in info.languages.items()
        ),
    )


def _format_regression_checks(checks: Mapping[str, RegressionCheck]) -> str:
    rows = ((language, *map(_format_rate, (cer.best, cer.before, cer.after))) for language, cer in checks.items())
    return format_table(("earlier language", "best CER", "before", "after"), rows)


def _format_identification_rates(rates: Mapping[str, tuple[float | None, float]]) -> str:
    rows = ((language, *map(_format_rate, pair)) for language, pair in rates.items())
    return format_table(("language", "identified before", "after"), rows)


def _format_utterance_errors(title: str, errors: Sequence[UtteranceError]) -> str:
    lines = "".join(f"\n  {error.origin} ({error.cer:.0%})\n    {error.differences[:400]}" for error in errors)
    return f"{title}, with [reference→hypothesis]:{lines}"


def _format_letter_counts(counts: Mapping[str, int]) -> str:
    # The no-break space keeps a letter and its count on one line.
    return textwrap.fill("  ".join(f"{format_letter(letter)}\u00a0{count}" for letter, count in counts.items()), 100)


def _format_omitted_count(item_count: int) -> str:
    return f"\n  and {item_count - MAX_LISTED_ITEMS} more, which --json lists" if item_count > MAX_LISTED_ITEMS else ""


def _format_rate(rate: float | None) -> str:
    return "-" if rate is None else f"{rate:.1%}"


def _format_interval(interval: tuple[float, float]) -> str:
    return f"{100 * interval[0]:.1f}–{interval[1]:.1%}"
