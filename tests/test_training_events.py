"""The progress events of `add` and `adapt`."""

import math

import pytest
from training_utils import filter_events

from newtongue.progress import AudioEncoded, FinalizationStarted, PlanCreated, StepCompleted, ValidationCompleted

EVENT_ORDER = [PlanCreated, AudioEncoded, StepCompleted, ValidationCompleted, FinalizationStarted]


@pytest.fixture(params=["add", "more", "adapt"])
def run_training(request, model_dir, train_model, adapt_model):
    """A function that runs one of the commands for three steps, and accepts any result."""

    def run_training(progress):
        options = {
            "steps": 3,
            "progress": progress,
            "hyperparameters": {"max_cer": math.inf, "cer_tolerance": math.inf},
        }
        match request.param:
            case "add":
                train_model(model_dir, "two", **options)
            case "more":
                train_model(model_dir, "one", more=True, **options)
            case "adapt":
                adapt_model(model_dir, **options)

    return run_training


def test_callback_receives_the_events_in_order(run_training, caplog):
    caplog.set_level("INFO", "newtongue")
    events = []
    run_training(events.append)
    assert list(dict.fromkeys(map(type, events))) == EVENT_ORDER
    assert not events[0].is_revision
    assert filter_events(events, FinalizationStarted) == events[-1:]
    assert [event.step for event in filter_events(events, StepCompleted)][:3] == [1, 2, 3]
    elapsed_seconds = [event.elapsed_seconds for event in events]
    assert elapsed_seconds == sorted(elapsed_seconds)
    assert all(0 <= event.remaining_seconds < math.inf for event in events)
    assert not [record for record in caplog.records if record.name == "newtongue.progress"]


def test_events_are_logged_without_a_callback(run_training, caplog):
    caplog.set_level("INFO", "newtongue")
    run_training(None)
    # The logger limits the rate of each event type, but always logs the first event of a type.
    records = [record for record in caplog.records if record.name == "newtongue.progress"]
    logged_types = dict.fromkeys(type(record.args[0]) for record in records)
    assert [event_type for event_type in logged_types if event_type is not str] == EVENT_ORDER
    assert " left" in caplog.text


def test_log_shows_a_validation_sample(train_model, tmp_path, caplog):
    caplog.set_level("INFO", "newtongue")
    train_model(tmp_path, "one", steps=2, hyperparameters={"max_cer": math.inf})
    assert "reference:" in caplog.text
    assert "hypothesis:" in caplog.text
