"""The guard: a change to shared weights is kept only if no earlier language regresses."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from newtongue.models.multilingual import MultilingualCtcModel
from newtongue.results import RegressionCheck
from newtongue.training.data.dataset import LanguageDataset
from newtongue.training.data.loader import FeatureLoader
from newtongue.training.tasks import Scores
from newtongue.training.tasks.ctc import validate_ctc


@dataclass(frozen=True)
class RegressionGuard:
    """Each earlier language's validation CER before this run, and its best ever.

    Comparing with the best keeps small regressions from accumulating over many runs. An infinite `tolerance` only
    reports. `rejected_languages` count as regressions whatever their CER: their change harms identification.
    """

    initial_cers: Mapping[str, float] = field(default_factory=dict)
    best_cers: Mapping[str, float] = field(default_factory=dict)
    tolerance: float = 0.0
    rejected_languages: Sequence[str] = ()

    @property
    def is_enforced(self) -> bool:
        return math.isfinite(self.tolerance)

    @classmethod
    def measure(
        cls,
        model: MultilingualCtcModel,
        datasets: Mapping[str, LanguageDataset],
        loader: FeatureLoader,
        tolerance: float,
    ) -> RegressionGuard:
        extractor = loader.create_model_extractor(model, datasets)
        initial_cers, best_cers = {}, {}
        for language, dataset in datasets.items():
            initial_cers[language] = cer = validate_ctc(model, dataset.validation, loader, extractor).cer
            # The stored best was measured on the whole validation set, and says nothing about a part of it.
            best_cers[language] = min(cer, model.languages[language].best_cer) if dataset.is_fully_validated else cer
        return cls(initial_cers, best_cers, tolerance)

    def find_regressions(self, scores: Scores) -> list[str]:
        """Return the languages whose CER in `scores` exceeds their best by more than `tolerance`, or are rejected."""
        regressions = (
            language
            for language, best_cer in self.best_cers.items()
            if language in scores and scores[language].cer > best_cer + self.tolerance + 1e-9
        )
        return list(dict.fromkeys((*regressions, *self.rejected_languages)))

    def summarize(self, scores: Scores) -> dict[str, RegressionCheck]:
        """A language that is missing from `scores` is unchanged."""
        final_cers = {**self.initial_cers, **{language: score.cer for language, score in scores.items()}}
        return {
            language: RegressionCheck(best_cer, self.initial_cers[language], final_cers[language])
            for language, best_cer in self.best_cers.items()
        }
