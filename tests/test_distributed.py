"""Dividing work among two ranks under `torchrun` on gloo, among threads, and into micro-batches."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import torch
from distributed_worker import compute_gradients
from factories import read_model_files
from training_utils import compute_test_cer, read_state, use_threads

from newtongue import Model
from newtongue.backends import map_parallel
from newtongue.data import read_utterances
from newtongue.training import step
from newtongue.training.tasks.ctc import CtcTask

WORKER_PATH = Path(__file__).with_name("distributed_worker.py")


def run_two_ranks(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launcher, f"--master-port={port}", *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=240, env=environment)


def assert_gradients_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=2e-3)


def test_two_ranks_match_one_even_if_a_rank_lacks_a_language_or_an_expert(backbone, tone_corpora, tmp_path):
    process = run_two_ranks(WORKER_PATH, "save_gradients", backbone, tone_corpora, tmp_path)
    assert process.returncode == 0, process.stderr
    expected = compute_gradients(backbone, tone_corpora, tmp_path)
    assert len(expected) == 5
    assert [gradients["two"] is None for gradients in expected[:3]] == [False, True, False]
    assert_gradients_close(torch.load(tmp_path / "gradients.pt"), expected)


def test_run_resumes_from_the_last_checkpoint_after_a_rank_is_killed(backbone, tone_corpora, tmp_path):
    data = f"one={tone_corpora}/one/train.tsv"
    command = ["add", tmp_path / "model", data, "--backbone", backbone, "--steps", 90, "--json"]
    killed = run_two_ranks(WORKER_PATH, "run_command", 50, *command)
    assert killed.returncode != 0
    assert "SIGKILL" in killed.stderr
    assert not read_model_files(tmp_path / "model")
    # A run that started from step 0 would be killed again.
    resumed = run_two_ranks(WORKER_PATH, "run_command", 50, *command)
    assert resumed.returncode == 0, resumed.stderr
    assert "resuming" in resumed.stderr
    assert json.loads(resumed.stdout)["languages"]["one"]["cer"] < 0.1
    assert compute_test_cer(Model.open(tmp_path / "model"), tone_corpora) < 0.1


def test_every_rank_receives_the_leaders_result_and_error(backbone, tone_corpora, model_dir):
    process = run_two_ranks(WORKER_PATH, "save_outcomes", backbone, tone_corpora, model_dir)
    assert process.returncode == 0, process.stderr
    leader_outcomes, follower_outcomes = ((model_dir.parent / f"rank{rank}.txt").read_text() for rank in range(2))
    assert follower_outcomes == leader_outcomes
    assert "Adaptation(" in leader_outcomes
    assert "already has one" in leader_outcomes
    assert list(read_state(model_dir).experts) == ["(experts 1)"]


def test_ranks_shard_a_directory_and_skip_existing_outputs_and_invalid_files(trained_model_dir, tone_corpora, tmp_path):
    audio_dir, output_dir = tmp_path / "audio", tmp_path / "output"
    audio_dir.mkdir()
    output_dir.mkdir()
    utterances = read_utterances(tone_corpora / "one" / "test.tsv")
    paths = [Path(shutil.copy(utterance.audio.path, audio_dir)) for utterance in utterances]
    (audio_dir / "a-bad.wav").write_text("no")
    (output_dir / "test3.txt").write_text("corrected")
    process = run_two_ranks("-m", "newtongue", "transcribe", trained_model_dir, audio_dir, "--output", output_dir)
    assert process.returncode != 0
    for fragment in ("a-bad.wav: cannot be decoded", "wrote 3 files", "wrote 4 files"):
        assert fragment in process.stderr
    model = Model.open(trained_model_dir)
    expected = {path.stem: model.transcribe(path).text for path in paths} | {"test3": "corrected"}
    assert {path.stem: path.read_text().strip() for path in output_dir.glob("*.txt")} == expected


def test_out_of_memory_batch_is_split_into_micro_batches(backbone, tone_corpora, tmp_path, monkeypatch, caplog):
    compute_loss = CtcTask.compute_loss

    def compute_loss_of_one_example(task, examples, *arguments):
        if len(examples) > 1:
            raise torch.OutOfMemoryError
        return compute_loss(task, examples, *arguments)

    with use_threads(1):
        expected = compute_gradients(backbone, tone_corpora, tmp_path, balance_loss_weight=0)
        monkeypatch.setattr(CtcTask, "compute_loss", compute_loss_of_one_example)
        assert_gradients_close(compute_gradients(backbone, tone_corpora, tmp_path, balance_loss_weight=0), expected)
    assert "now 4 micro-batches" in caplog.text


def test_thread_shards_match_the_whole_batch(backbone, tone_corpora, tmp_path, monkeypatch, two_threads):
    shard_counts = []

    def record_shard_count(function, shards):
        shard_counts.append(len(shards))
        return map_parallel(function, shards)

    monkeypatch.setattr(step, "map_parallel", record_shard_count)
    with use_threads(1):
        expected = compute_gradients(backbone, tone_corpora, tmp_path, balance_loss_weight=0)
    compute_gradients(backbone, tone_corpora, tmp_path, balance_loss_weight=1)
    assert not shard_counts, "the balance loss needs the whole batch"
    assert_gradients_close(compute_gradients(backbone, tone_corpora, tmp_path, balance_loss_weight=0), expected)
    assert shard_counts == [2, 2, 2], "three of the five batches have more than one example"
