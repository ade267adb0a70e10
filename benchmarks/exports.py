"""Train an export further on a few minutes of one new speaker, and compare with training on those minutes alone.

MODEL must not have trained on SPEAKER of CORPUS/train.tsv. The models are written to WORK, and those that are already
there are only scored. They are scored on that speaker's last clips, and on the first clips of CORPUS/test.tsv.
"""

import argparse
import shutil
from pathlib import Path

from harness import format_percent, print_header, print_row

from newtongue import Model
from newtongue.backends import select_backend
from newtongue.config import Hyperparameters
from newtongue.data import read_utterances
from newtongue.inference.snapshot import ModelSnapshot
from newtongue.storage import ModelStore
from newtongue.training.data.example import Example
from newtongue.training.data.feature_cache import FeatureCache
from newtongue.training.data.loader import FeatureLoader
from newtongue.training.postprocess.language_model import FusionScorer, LanguageModelPair
from newtongue.training.tasks.ctc import iter_logits


def score_model(directory, language, test_sets, cache_directory):
    """Yield each test set's greedy CER, and its CER with the n-gram. All models share the cached features."""
    snapshot = ModelSnapshot(ModelStore(directory), select_backend("auto", "auto"))
    model, config = snapshot.get_ctc_model(language), snapshot.state.languages[language]
    loader = FeatureLoader(FeatureCache(cache_directory, Hyperparameters.max_cache_bytes), model.backbone)
    ngram = snapshot.get_language_model(language)
    models = LanguageModelPair(snapshot.create_symbol_table(language), ngram, ngram)
    for utterances in test_sets:
        examples = [Example(item.audio, tuple(config.orthography.tokenize(item.text)), language) for item in utterances]
        logits = list(iter_logits(model, examples, loader, loader.create_model_extractor(model, [language])))
        scorer = FusionScorer(models, config, logits, [example.text for example in examples])
        yield format_percent(scorer.score_greedy().cer)
        yield format_percent(scorer.score_search(config.fusion).cer) if ngram and config.fusion else "-"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "corpus", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("speaker")
    parser.add_argument("--clips", type=int, default=40)
    parser.add_argument("--test-clips", type=int, default=30)
    parser.add_argument("--steps", type=int, default=80)
    arguments = parser.parse_args()

    source, cache_directory = Model.open(arguments.model), arguments.work / "cache"
    (language,) = source.languages
    config = ModelStore(arguments.model).read_state()
    utterances = [item for item in read_utterances(arguments.corpus / "train.tsv") if item.speaker == arguments.speaker]
    clips = [(item.audio.path, item.text, item.speaker) for item in utterances[: arguments.clips]]
    test_sets = (
        utterances[arguments.clips :][-arguments.test_clips :],
        read_utterances(arguments.corpus / "test.tsv")[: arguments.test_clips],
    )
    minutes = [
        sum(item.audio.read_info().seconds for item in items) / 60
        for items in (utterances[: arguments.clips], *test_sets)
    ]
    print("Minutes of new clips, of the speaker's test clips and of test.tsv:", *(f"{count:.1f}" for count in minutes))

    def create_model(directory, has_ngram, options):
        if has_ngram is not None:
            source.export(directory, ngram=has_ngram)
        if options:
            Model.open(directory).add({language: clips}, steps=arguments.steps, cache=cache_directory, **options)

    scratch_options = {"backbone": config.backbone, "layer": config.languages[language].layer}
    print_header("model", "new speaker, greedy", "with n-gram", "other speakers, greedy", "with n-gram")
    for name, has_ngram, options in (
        ("export-ngram", True, {}),
        ("export-ngram-more", True, {"more": True}),
        ("export-more", False, {"more": True}),
        ("new-clips-alone", None, scratch_options),
    ):
        if not (directory := arguments.work / name).exists():
            try:
                create_model(directory, has_ngram, options)
            except BaseException:
                shutil.rmtree(directory, ignore_errors=True)
                raise
        print_row(name, *score_model(directory, language, test_sets, cache_directory))


if __name__ == "__main__":
    main()
