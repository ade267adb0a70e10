import inspect
from annotationlib import Format
from dataclasses import fields

import numpy as np
import pytest
import soundfile
import torch

from newtongue import DataError, Model
from newtongue.cli.main import create_parser
from newtongue.config import AdaptOptions, AddOptions, ServeOptions
from newtongue.filesystem import expand_path

PUBLIC_METHODS = [name for name, _ in inspect.getmembers(Model, inspect.isroutine) if not name.startswith("_")]
# A value of the right type for each required parameter. The others take a string.
VALID_ARGUMENTS = {"corpora": {}, "count": 1}


@pytest.fixture(scope="module")
def model(trained_model_dir):
    return Model.open(trained_model_dir)


@pytest.mark.parametrize("method_name", PUBLIC_METHODS)
def test_each_parameter_of_each_method_rejects_a_wrong_type_by_name(model, method_name):
    method = getattr(model, method_name)
    signature = inspect.signature(method, annotation_format=Format.FORWARDREF)
    parameters = [item for item in signature.parameters.values() if item.kind != item.VAR_KEYWORD]
    required = {item.name: VALID_ARGUMENTS.get(item.name, "one") for item in parameters if item.default is item.empty}
    for parameter in parameters:
        with pytest.raises(DataError, match=f"^{parameter.name} must be .*; got object"):
            method(**required | {parameter.name: object()})
    with pytest.raises(DataError, match="'unknown_option'"):
        method(**required, unknown_option=1)


@pytest.mark.parametrize("options_class", [AddOptions, AdaptOptions, ServeOptions])
def test_each_option_rejects_a_wrong_type_by_name(options_class):
    for field in fields(options_class):
        with pytest.raises(DataError, match=f"^{field.name} must be"):
            options_class(**{field.name: object()})


@pytest.mark.parametrize(
    ("method_name", "arguments", "options", "message"),
    [
        ("add", ["one=a.tsv"], {"steps": "10"}, "steps must be an integer or None; got str '10'"),
        ("add", ["one=a.tsv"], {"steps": 1.5}, "steps must be an integer"),
        ("add", ["one=a.tsv"], {"steps": True}, "steps must be an integer"),
        ("add", ["one=a.tsv"], {"replace": "no"}, "replace must be True or False"),
        ("add", ["one=a.tsv"], {"tier": ["tx", 1]}, "tier must be .*; got int 1 in a list"),
        ("add", [{"one": None}], {}, "data must be .*; got None in a dict"),
        ("add", [{1: "a.tsv"}], {}, "data must be .*; got int 1 in a dict"),
        ("add", [], {}, "missing a required argument: 'data'"),
        ("transcribe", [["a.wav", "b.wav"]], {}, "audio must be the path of one recording"),
        ("transcribe", [[[0.0], [0.0, 0.0]]], {}, "audio must be"),
        ("transcribe", ["a.wav"], {"favour": [None]}, "favour must be"),
        ("align", ["a.wav", [(0, "1", "text")]], {}, "text must be .*; got str '1' in a list"),
        ("transcribe_all", [[None]], {}, "audio must be"),
    ],
)
def test_type_errors_are_data_errors_and_type_errors(model, method_name, arguments, options, message):
    with pytest.raises(DataError, match=message) as error:
        getattr(model, method_name)(*arguments, **options)
    assert isinstance(error.value, TypeError)


def test_numpy_scalars_and_iterators_are_converted():
    options = AddOptions(steps=np.int64(3), time=np.float32(2), more=np.False_, tier=iter(["tx"]))
    assert repr(options) == repr(AddOptions(steps=3, time=2.0, more=False, tier=["tx"]))


def test_lists_and_tensors_transcribe_like_arrays(model, tone_corpora):
    waveform, _ = soundfile.read(tone_corpora / "one" / "test0.wav", dtype="float32")
    expected = model.transcribe(waveform).text
    inputs = [waveform.tolist(), torch.tensor(waveform, requires_grad=True), torch.tensor(waveform).bfloat16()]
    assert expected
    assert [model.transcribe(audio).text for audio in inputs] == [expected] * 3


def test_a_name_that_starts_with_a_tilde_is_not_a_home_directory():
    assert str(expand_path("~$draft.wav")) == "~$draft.wav"


def test_path_options_expand_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    arguments = create_parser().parse_args(["transcribe", "model", "a.wav", "--output=~/out", "--favour=~/words.txt"])
    assert (arguments.output, arguments.favour) == (tmp_path / "out", tmp_path / "words.txt")
    assert create_parser().parse_args(["demo", "~/demo"]).directory == tmp_path / "demo"
