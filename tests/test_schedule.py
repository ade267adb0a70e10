import pytest

from newtongue.training.schedule import Schedule


def test_open_ended_schedule_decays_once_validation_stalls():
    schedule, scales = Schedule.create_open_ended(100_000), []
    while schedule.progress < 1:
        scales.append(schedule.learning_rate_scale)
        schedule.advance(0)
        if schedule.step % 100 == 0:
            schedule.record_validation(max(0.2, 1 - schedule.step / 250))
    assert schedule.step == 1000
    assert scales[0] < 0.1
    assert scales[499] == 1
    assert 0 < scales[-1] < 0.01


def test_timed_schedule_ends_at_its_deadline():
    schedule = Schedule(100_000)
    for remaining_steps in range(50, 0, -1):
        assert schedule.progress == pytest.approx(1 - remaining_steps / 50)
        schedule.advance(1 / remaining_steps)
    assert schedule.progress == pytest.approx(1)
