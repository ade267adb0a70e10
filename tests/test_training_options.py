import math

import pytest
from training_utils import create_fixed_plan

from newtongue import DataError
from newtongue.config import METHODS, AdaptOptions, AddOptions
from newtongue.modules.config import ExpertConfig
from newtongue.training.methods import METHOD_CLASSES
from newtongue.training.methods.lamer import create_expert_config

STORED_EXPERTS = ExpertConfig((3, 3), rank=4, top=1)


@pytest.mark.parametrize(("time", "seconds"), [("90", 90), ("3m", 180), ("1h30m", 5400), ("1,5 MIN", 90), (2.5, 2.5)])
def test_time_is_parsed_as_seconds(time, seconds):
    assert AddOptions(time=time).seconds == seconds


@pytest.mark.parametrize(
    "options", [{"time": "soon"}, {"time": "0s"}, {"time": "1h30"}, {"time": math.nan}, {"steps": 0}]
)
def test_invalid_add_options_are_rejected(options):
    with pytest.raises(DataError):
        AddOptions(**options)


@pytest.mark.parametrize("options", [{"experts": "two"}, {"experts": 0}, {"rank": 999}, {"units": 0}, {"balance": -1}])
def test_invalid_adapt_options_are_rejected(options):
    with pytest.raises(DataError):
        AdaptOptions(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freeze": True}, "need --method puma"),
        ({"guard": False}, "need --method puma or lamer"),
        ({"rank": 12}, "need --method lamer"),
        ({"method": "puma", "freeze": True}, "already has a PUMA language"),
    ],
)
def test_add_rejects_options_that_the_method_does_not_support(train_model, tmp_path, options, message):
    with pytest.raises(DataError, match=message):
        train_model(tmp_path / "model", "one", **options)
    assert not (tmp_path / "model").exists()


def test_every_method_name_has_a_class():
    assert tuple(METHOD_CLASSES) == METHODS


@pytest.mark.parametrize("options", [{"rank": 12}, {"top": 2}, {"experts": "2,4,6,8"}])
def test_an_option_at_its_default_value_conflicts_with_other_stored_experts(options):
    with pytest.raises(DataError, match="fixed --experts 3,3, --rank 4 and --top 1"):
        create_expert_config(AdaptOptions(**options), 2, STORED_EXPERTS)


@pytest.mark.parametrize("options", [{}, {"rank": 4}, {"top": 1}, {"experts": 3}])
def test_omitted_options_take_the_values_of_the_stored_experts(options):
    assert create_expert_config(AdaptOptions(**options), 2, STORED_EXPERTS) == STORED_EXPERTS


def test_a_plan_with_the_wrong_stage_count_is_rejected(train_model, tmp_path):
    with pytest.raises(DataError, match="plan has 3 stages, and this run has 1: head"):
        train_model(tmp_path / "model", "one", method="head", plan=create_fixed_plan(1, 1, 1))
