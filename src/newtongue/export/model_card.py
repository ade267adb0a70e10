"""The model card of an exported model."""

import json

from newtongue.backbones.hub import HUB_NAME_PATTERN
from newtongue.storage import BackboneState, ModelState
from newtongue.version import __version__

LICENSES_BY_PREFIX = {
    "openai/whisper": "Apache-2.0",
    "facebook/wav2vec2": "Apache-2.0",
    "facebook/w2v-bert": "MIT",
    "facebook/hubert": "Apache-2.0",
    "facebook/mms": "CC BY-NC 4.0, which forbids commercial use",
    "utter-project/mHuBERT": "CC BY-NC-SA 4.0, which forbids commercial use",
}

TEACHING_NOTE = (
    "`newtongue add THIS_DIRECTORY LANG=DATA --more` trains a language further on your own recordings. The directory "
    "then keeps those recordings in `private/`, so share only a new `newtongue export` of it."
)


def render_model_card(state: ModelState, has_ngram: bool = False, is_onnx: bool = False) -> str:
    """Return the text of `README.md`, with front matter for the Hugging Face Hub."""
    front_matter = ["library_name: newtongue", "pipeline_tag: automatic-speech-recognition"]
    if hub_names := [backbone.name for backbone in state.backbones if HUB_NAME_PATTERN.fullmatch(backbone.name)]:
        front_matter.append(f"base_model: {hub_names[0] if len(hub_names) == 1 else json.dumps(hub_names)}")
    table = ["| language | method | minutes of training audio | validation CER, greedy (%) |", "|---|---|---|---|"]
    table += [
        f"| {label} | {language.method} | {language.seconds / 60:.0f} | {100 * language.validation_cer:.1f} |"
        for label, language in state.languages.items()
    ]
    contents = (
        "It contains no recordings. It includes n-grams, from which the training text can be recovered."
        if has_ngram
        else "It contains no recordings or transcripts."
    )
    command = "python transcribe.py talk.wav LANGUAGE" if is_onnx else "newtongue transcribe THIS_DIRECTORY talk.wav"
    paragraphs = [
        "\n".join(["---", *front_matter, "---"]),
        f"# A speech recognizer for {', '.join(state.languages) or 'no language yet'}",
        f"Trained with newtongue {__version__}. {contents}",
        f"```sh\n{command}\n```",
        "\n".join(table),
        "The validation clips were held out from the training data, and may have the same speakers.",
        *([] if is_onnx else [TEACHING_NOTE]),
        *(_describe_backbone(backbone, is_onnx) for backbone in state.backbones),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _describe_backbone(backbone: BackboneState, is_onnx: bool) -> str:
    is_on_hub = bool(HUB_NAME_PATTERN.fullmatch(backbone.name))
    name = f"`{backbone.name}`" if is_on_hub else "an unpublished checkpoint"
    license_name = next(
        (text for prefix, text in LICENSES_BY_PREFIX.items() if backbone.name.startswith(prefix)),
        "stated by its publisher",
    )
    inclusion = "It is not included" if is_on_hub else f"It is included in `backbones/{backbone.number}`"
    if is_onnx:
        inclusion = "Its encoder is included in the graph"
    return (
        f"The backbone of {', '.join(backbone.labels) or 'the experts'} is {name} at revision `{backbone.revision}`. "
        f"{inclusion}, and its license, which also applies to this model, is {license_name}."
    )
