import shutil

import pytest
from factories import generate_sentences, join_tones, load_backbone, save_backbone, write_tones
from hypothesis import settings
from training_utils import TINY_HYPERPARAMETERS, TINY_ULP_CONFIG, open_model, use_threads

from newtongue import Model
from newtongue.cli.main import main
from newtongue.training.methods.puma import ULP_CONFIGS

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def use_tiny_hyperparameters():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Model, "hyperparameters", TINY_HYPERPARAMETERS)
        yield


@pytest.fixture(scope="module")
def tiny_ulp():
    """Replace PUMA's default ULP, whose steps cost several times as much as the rest of a tiny model's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ULP_CONFIGS, "small", TINY_ULP_CONFIG)
        yield


@pytest.fixture
def two_threads():
    """Run batches and the shards of a step concurrently, regardless of `OMP_NUM_THREADS`."""
    with use_threads(2):
        yield


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """The path of a tiny random Whisper checkpoint."""
    checkpoint_dir = tmp_path_factory.mktemp("whisper")
    save_backbone("whisper", checkpoint_dir)
    return str(checkpoint_dir)


@pytest.fixture(params=["base", "whisper"])
def encoder(request, tmp_path):
    save_backbone(request.param, tmp_path)
    return load_backbone(tmp_path)


@pytest.fixture(scope="session")
def tone_corpora(tmp_path_factory):
    """Three languages that map the same tones to different letters, so the output must depend on the language."""
    root = tmp_path_factory.mktemp("tones")
    for language, letters in {"one": "abcde", "two": "edcxy", "three": "ɓaẹxq"}.items():
        write_tones(root / language / "train.tsv", letters, 40)
        write_tones(root / language / "test.tsv", letters, 8)
    return root


@pytest.fixture(scope="session")
def train_model(backbone, tone_corpora):
    """A function that adds languages of `tone_corpora` to a model, and returns the `Model` and the `Addition`."""

    def train_model(model_dir, *languages, hyperparameters=None, **options):
        model = open_model(model_dir, **hyperparameters or {})
        data = {language: tone_corpora / language / "train.tsv" for language in languages}
        return model, model.add(data, **{"backbone": backbone, "steps": 90} | options)

    return train_model


@pytest.fixture(scope="session")
def adapt_model(backbone, tone_corpora):
    """A function that adapts a model, by default to the audio of `two`, and returns the `Model` and `Adaptation`."""

    def adapt_model(model_dir, audio=tone_corpora / "two", hyperparameters=None, **options):
        model = open_model(model_dir, **hyperparameters or {})
        defaults = {"backbone": backbone, "teacher": backbone, "steps": 40, "units": 8}
        return model, model.adapt(audio, **defaults | options)

    return adapt_model


@pytest.fixture(scope="session")
def trained_model_dir(tmp_path_factory, train_model):
    """A model with the language `one`. Tests that modify a model use `model_dir`, which is a copy."""
    model_dir = tmp_path_factory.mktemp("trained") / "model"
    train_model(model_dir, "one")
    return model_dir


@pytest.fixture
def model_dir(trained_model_dir, tmp_path):
    return shutil.copytree(trained_model_dir, tmp_path / "model")


@pytest.fixture(scope="session")
def position_free_backbone(tmp_path_factory):
    """A backbone with zero position embeddings. Random ones would make long clips unlike the training clips."""
    checkpoint_dir = tmp_path_factory.mktemp("position_free")
    reference_model = save_backbone("whisper", checkpoint_dir)
    reference_model.model.encoder.embed_positions.weight.data.zero_()
    reference_model.save_pretrained(checkpoint_dir)
    return str(checkpoint_dir)


@pytest.fixture(scope="session")
def long_form_model_dir(tmp_path_factory, position_free_backbone):
    """A model with the language `one`, trained on clips with pauses around them, as in a long recording."""
    root, sentences = tmp_path_factory.mktemp("long_form"), generate_sentences("abcde", 60, "patient")
    spans = join_tones(root / "all.wav", sentences, "abcde", pause=1)
    rows = (
        f"all.wav\t{max(0, start - index % 3 / 3)}\t{end + index % 4 / 4}\t{sentences[index]}\n"
        for index, (start, end) in enumerate(spans)
    )
    (root / "all.tsv").write_text("path\tstart\tend\ttext\n" + "".join(rows))
    Model.open(root / "model").add({"one": root / "all.tsv"}, backbone=position_free_backbone, steps=200)
    return root / "model"


@pytest.fixture
def run(capsys):
    """A function that runs a command in this process, asserts its exit `status`, and returns the captured output."""

    def run_command(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        return capsys.readouterr()

    return run_command
