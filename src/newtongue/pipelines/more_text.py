"""`add LANG --more --text FILE` without audio: a larger n-gram for unchanged weights."""

import logging
import time
from collections.abc import Callable, Sequence

from torch import Tensor

from newtongue.errors import DataError, TrainingError
from newtongue.pipelines.context import RunContext
from newtongue.pipelines.finalization import Artifacts, FinalizationResult, commit_update, save_replay_sets
from newtongue.pipelines.job import Job, ModelUpdate, TrainingResult
from newtongue.results import Addition, LanguageResult
from newtongue.text.arpa import is_arpa
from newtongue.text.language_model import SymbolTable
from newtongue.training.data.dataset import LanguageDataset
from newtongue.training.postprocess.language_model import (
    MAX_TUNING_FRAMES,
    FusionScorer,
    NamedText,
    build_language_models,
    tune_fusion,
)
from newtongue.training.tasks.ctc import iter_logits

logger = logging.getLogger(__name__)

# The fractions of the remaining time for encoding validation clips, and then for trying weights.
ENCODING_FRACTION, TUNING_FRACTION = 0.6, 0.4
# This many clips are scored, if the model keeps them, however short the time limit is.
MIN_VALIDATION_CLIPS = 10


def add_text(
    run: RunContext, dataset: LanguageDataset, stored_texts: Sequence[NamedText], texts: Sequence[NamedText]
) -> Addition:
    """Commit an n-gram of `stored_texts` and `texts`, or raise `TrainingError` if it would raise the CER."""
    job = TextJob(run, dataset, [dataset.archived_text, *stored_texts, *texts])
    language, config = dataset.language, job.model.languages[dataset.language]
    symbols = SymbolTable(config.letters, config.orthography)
    for name, text in texts:
        if not is_arpa(text) and not any(any(symbols.encode_line(line)) for line in text.splitlines()):
            raise DataError(f"{name}: no word of this file can be written with the letters of {language}")
    models = build_language_models(dataset, config, job.texts[language])
    previous_models = build_language_models(dataset, config, [dataset.archived_text, *stored_texts])
    logits = job.compute_validation_logits()
    references = [example.text for example in dataset.validation]
    previous = FusionScorer(previous_models, config, logits, references)
    greedy = previous.score_greedy()
    before = previous.score_search(config.fusion) if config.fusion else greedy
    tuned = tune_fusion(models, config, logits, references, job.create_deadline(TUNING_FRACTION))
    after = tuned[1] if tuned else greedy
    if after.cer > before.cer + run.hyperparameters.cer_tolerance:
        raise TrainingError(
            f"{language}: with this text the validation CER would rise from {before.cer:.1%} to {after.cer:.1%}, so "
            f"the model is unchanged; check that it is {language}, in the spelling of the transcripts, or pass its "
            "words to `transcribe --favour`"
        )
    if not tuned:
        logger.warning("%s: the text is stored, but the n-gram stays off, as greedy decoding does as well", language)
    artifacts = Artifacts({language: models}, {}, save_replay_sets(job))
    finalization = FinalizationResult(ModelUpdate("add", [], {}), {language: tuned} if tuned else {}, {}, {})
    commit_update(job, artifacts, finalization)
    result = LanguageResult(
        method=config.method,
        backbone=job.model.backbone.checkpoint.name,
        layer=config.layer,
        cer=greedy.cer,
        wer=greedy.wer,
        utterances=0,
        seconds=0.0,
        validation_utterances=len(references),
        unheard_speakers=False,
        unused=0,
        skipped=(),
        removed={},
        beam=tuned[1] if tuned else None,
        beam_before=before if config.fusion else None,
    )
    return Addition({language: result}, {}, False, run.budget.elapsed_seconds, {})


class TextJob(Job):
    """A job with no stages, so that the replay set and the n-gram are stored by the code that stores any other's."""

    name = "text"

    def __init__(self, run: RunContext, dataset: LanguageDataset, texts: Sequence[NamedText]) -> None:
        super().__init__(run, run.base.model, {dataset.language: dataset})
        self.language, self.texts = dataset.language, {dataset.language: texts}
        self.stages, self.layer = [], self.model.languages[dataset.language].layer

    def add_modules(self, layer: int) -> list[str]:
        return []

    def accept(self, result: TrainingResult) -> None:
        return None

    def compute_validation_logits(self) -> list[Tensor]:
        """Return the logits of as many validation clips as the time limit allows, which become `validation`."""
        loader, dataset = self.run.loader, self.datasets[self.language]
        examples = loader.take_frames(dataset.held_out, MAX_TUNING_FRAMES)
        logger.info("%s: tuning the n-gram on up to %d validation clips", self.language, len(examples))
        extractor = loader.create_model_extractor(self.model, [self.language])
        has_time, logits = self.create_deadline(ENCODING_FRACTION), []
        for clip_logits in iter_logits(self.model, examples, loader, extractor):
            logits.append(clip_logits)
            if not has_time() and len(logits) >= MIN_VALIDATION_CLIPS:
                break
        dataset.validation = examples[: len(logits)]
        return logits

    def create_deadline(self, fraction: float) -> Callable[[], bool]:
        """Return a test of whether `fraction` of the remaining time is still unspent."""
        deadline = time.monotonic() + fraction * self.run.budget.remaining_seconds
        return lambda: time.monotonic() < deadline
