"""`add LANG --replace` without data: a language's corpus, from what the model keeps of it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from newtongue.config import AddOptions
from newtongue.data import DataSources, PathSource, parse_labeled_sources
from newtongue.data.sources import LABEL_PATTERN
from newtongue.errors import DataError, ModelError
from newtongue.filesystem import expand_path
from newtongue.progress import format_duration
from newtongue.storage import ModelStore
from newtongue.storage.replay import read_replay_set
from newtongue.text.normalizer import Orthography
from newtongue.training.data.dataset import LanguageDataset
from newtongue.training.data.split import count_validation_examples, split_examples
from newtongue.training.postprocess.language_model import NamedText

logger = logging.getLogger(__name__)

# `erase` can take most of a validation set that is one or two speakers. Below this fraction of the usual size, the
# clips are split again.
MIN_VALIDATION_SCALE = 0.25


@dataclass(frozen=True)
class KeptCorpus:
    """`version` changes with the stored data, for the fingerprint of a checkpoint."""

    dataset: LanguageDataset
    orthography: Orthography
    texts: list[NamedText]
    version: str


def find_retrained_labels(store: ModelStore, data: DataSources, options: AddOptions) -> list[str]:
    """Return the labels if `data` names only languages of the model, and `[]` if it names data.

    `hau` is a label unless a file or directory has that name. `hau=` and `{"hau": []}` always are.
    """
    known, adds_text = store.read_state().languages, options.more and bool(options.text)

    def is_label(source: PathSource) -> bool:
        if not isinstance(source, str) or expand_path(source).exists():
            return False
        return (label := source.removesuffix("=")) in known or (adds_text and bool(LABEL_PATTERN.fullmatch(label)))

    pairs = parse_labeled_sources(data)
    if isinstance(data, Mapping):
        labels = [label for label in data if label not in dict(pairs)]
        pairs = [pair for pair in pairs if pair[0] not in labels]
    else:
        labels = [str(source).removesuffix("=") for label, source in pairs if not label and is_label(source)]
        pairs = [(label, source) for label, source in pairs if label or not is_label(source)]
    if labels and pairs:
        raise DataError(f"{labels[0]} has no data; give data for every language, or retrain it in a separate command")
    if labels and options.more and not adds_text:
        raise DataError(f"{labels[0]}: --more needs new recordings as {labels[0]}=DATA, or new text as --text FILE")
    if labels and not options.replace and not adds_text:
        raise DataError(
            f"{labels[0]}: give its data as {labels[0]}=DATA, or add --replace to retrain it on its kept clips"
        )
    return list(dict.fromkeys(labels))


def load_kept_corpus(store: ModelStore, language: str, options: AddOptions) -> KeptCorpus:
    """Return the stored splits, texts and spelling rule, with any more `--letters`. The caller must hold the lock."""
    state = store.read_state()
    if language not in state.languages:
        raise ModelError(f"the model does not have {language} yet; give its data as {language}=DATA")
    orthography = state.languages[language].orthography
    if (options.keep_case and not orthography.keep_case) or (options.keep_markup and not orthography.keep_markup):
        raise DataError(
            f"{language}: the kept transcripts are already normalized, so --keep-case and --keep-markup need "
            f"the original data; give it as {language}=DATA"
        )
    orthography = replace(orthography, letters=tuple(dict.fromkeys([*orthography.letters, *options.declared_letters])))
    replay_set = read_replay_set(store.get_replay_directory(state, language))
    dataset = LanguageDataset.from_replay_set(language, replay_set, orthography)
    examples = dataset.split.train + dataset.split.validation
    if not examples:
        raise ModelError(f"{language}: private/ has none of its recordings; give its data as {language}=DATA")
    dataset.utterance_count = len(examples)
    if inheritance := dataset.inheritance:
        message = "%s: --replace discards what was learned from %s of recordings that the model does not keep"
        logger.warning(message, language, format_duration(inheritance.seconds))
        # The alphabet is numbered anew, so the inherited n-gram's symbols would be other letters.
        dataset.inheritance = None
    if len(dataset.split.validation) < MIN_VALIDATION_SCALE * count_validation_examples(len(examples)):
        logger.info("%s: too few validation clips remain, so the kept clips are split again", language)
        dataset.split = split_examples(examples)
        used = {*dataset.split.train, *dataset.split.validation}
        dataset.archived_records += (example.record for example in examples if example not in used and example.record)
    logger.info("%s: retraining on the %d clips that the model keeps", language, len(examples))
    if archived_count := len(dataset.archived_records):
        message = "%s: %d more clips give only their transcripts, to the n-gram; to train on them, give the data again"
        logger.warning(message, language, archived_count)
    return KeptCorpus(dataset, orthography, [dataset.archived_text, *replay_set.read_texts()], state.samples[language])
