"""Whole runs with a time limit, on a simulated clock."""

from types import SimpleNamespace

import pytest

from newtongue.pipelines import runner
from newtongue.progress import AudioEncoded, StepCompleted
from newtongue.training import budget
from newtongue.training.planner import DeviceProfile
from newtongue.training.stage import MIN_SCRATCH_STEPS

DEVICE = DeviceProfile(encode_frame_seconds=5e-3, head_frame_seconds=0, update_seconds=0.4, search_frame_seconds=1e-6)
LIMIT_SECONDS = 80


class SimulatedDevice:
    """A progress callback that advances its clock by the cost of each event. Steps slow down from the 20th."""

    def __init__(self, slowdown):
        self.slowdown = slowdown
        self.seconds = self.audio_seconds = self.step_count = 0

    def __call__(self, event):
        if isinstance(event, AudioEncoded):
            self.seconds += 50 * (event.audio_seconds - self.audio_seconds) * DEVICE.encode_frame_seconds
            self.audio_seconds = event.audio_seconds
        elif isinstance(event, StepCompleted):
            self.step_count += 1
            self.seconds += DEVICE.update_seconds * (self.slowdown if event.step >= 20 else 1)


@pytest.mark.parametrize("slowdown", [1, 2])
def test_run_uses_its_time_without_overrunning(train_model, tmp_path, monkeypatch, slowdown):
    device = SimulatedDevice(slowdown)
    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: device.seconds))
    monkeypatch.setattr(runner, "measure_device", lambda *_: DEVICE)
    _, addition = train_model(tmp_path, "one", steps=None, time=LIMIT_SECONDS, started=0, progress=device)
    assert 0.9 * LIMIT_SECONDS < addition.seconds <= 1.02 * LIMIT_SECONDS
    assert device.step_count >= MIN_SCRATCH_STEPS
    assert addition.languages["one"].method == "head"
    assert addition.languages["one"].cer < 0.2
