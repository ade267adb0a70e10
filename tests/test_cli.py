import io
import json
import logging
import os
import re
import shutil
import subprocess
import sys
from dataclasses import asdict

import pytest

from newtongue import DataError, Model
from newtongue.cli import common, demo
from newtongue.cli.formatting import format_table
from newtongue.cli.main import create_parser
from newtongue.cli.progress import show_progress
from newtongue.config import AdaptOptions, AddOptions, ServeOptions
from newtongue.errors import TimeLimitError, TrainingError
from newtongue.progress import (
    AudioEncoded,
    FinalizationStarted,
    PlanCreated,
    StageEstimate,
    StepCompleted,
    ValidationCompleted,
)

TIMES = {"elapsed_seconds": 10.0, "remaining_seconds": 125.0}
PLAN = PlanCreated(
    is_revision=False,
    audio_seconds=600,
    encode_speed=40,
    stages=(StageEstimate("head", 300, 100),),
    finalize_seconds=10,
    **TIMES,
)
HIDE_CURSOR, SHOW_CURSOR, ERASE_LINE = "\x1b[?25l", "\x1b[?25h", "\x1b[2K"


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def attach_terminal(monkeypatch):
    """Return a function that replaces stderr. The test calls it, because pytest resets stderr after the fixtures."""
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")

    def replace_stderr():
        monkeypatch.setattr(sys, "stderr", terminal := FakeTerminal())
        return terminal

    return replace_stderr


def test_commands_end_to_end(run, backbone, tone_corpora, tmp_path):
    model, test_table = tmp_path / "model", tone_corpora / "three" / "test.tsv"
    add_output = run(
        "add", model, f"to={tone_corpora}/three/train.tsv", "--backbone", backbone, "--steps", 90, "--json"
    )
    assert json.loads(add_output.out)["languages"]["to"]["cer"] < 0.2
    assert "validation CER" in add_output.err

    scores = json.loads(run("evaluate", model, f"to={test_table}", "--greedy", "--json").out)["languages"]["to"]
    assert scores["utterances"] == 8 and scores["cer"] < 0.1
    assert f"{scores['cer']:.1%}" in run("evaluate", model, test_table, "--greedy").out

    records = [json.loads(line) for line in run("transcribe", model, test_table, "--format", "jsonl").out.splitlines()]
    assert run("transcribe", model, test_table).out.splitlines() == [
        f"{record['audio']}\t{record['text']}" for record in records
    ]
    assert run("transcribe", model, records[0]["audio"]).out == records[0]["text"] + "\n"

    info = json.loads(run("info", model, "--json").out)
    assert info["backbone"] == backbone and list(info["languages"]) == ["to"]
    assert info["parameters"]["frozen"] > 0 == info["parameters"]["shared"]
    assert f"{info['parameters']['per_language']['to']:,}" in run("info", model).out
    run("remove", model, "to")
    assert "knows no language" in run("transcribe", model, test_table, status=2).err
    assert "now knows to" in run("undo", model).err


def test_output_files_neither_collide_nor_overwrite_by_default(run, trained_model_dir, tone_corpora, tmp_path):
    for name in ("a.wav", "a.flac", "b.v2.wav", "day2/a.wav"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(tone_corpora / "one" / "test0.wav", tmp_path / name)
    (tmp_path / "b.v2.txt").write_text("corrected")
    assert "kept 1 files" in run("transcribe", trained_model_dir, tmp_path, "--output", tmp_path).err
    texts = {path.relative_to(tmp_path).as_posix(): path.read_text() for path in tmp_path.rglob("*.txt")}
    assert texts.pop("b.v2.txt") == "corrected"
    assert set(texts) == {"a.wav.txt", "a.flac.txt", "day2/a.txt"}
    run("transcribe", trained_model_dir, tmp_path, "--output", tmp_path, "--overwrite")
    assert (tmp_path / "b.v2.txt").read_text() == texts["day2/a.txt"]


def test_segments_of_one_recording_share_one_subtitle_file(run, trained_model_dir, tone_corpora, tmp_path):
    path = tone_corpora / "one" / "test0.wav"
    (tmp_path / "rows.csv").write_text(f"path,start,end\n{path},0.4,0.9\n{path},0,0.4\n")
    stdout = run("transcribe", trained_model_dir, tmp_path / "rows.csv", "--format", "srt").out
    run("transcribe", trained_model_dir, tmp_path / "rows.csv", "--format", "srt", "--output", tmp_path)
    assert stdout == (tmp_path / "test0.srt").read_text()
    timestamps = [line for line in stdout.splitlines() if "-->" in line]
    assert len(timestamps) == 2 and timestamps == sorted(timestamps)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("transcribe nowhere {tone_corpora}/one/test0.wav", "no such directory"),
        ("transcribe {model} nothing.wav", "no such file"),
        ("transcribe {model} {tone_corpora}/one --format vtt", "--output"),
        ("transcribe {model} {tone_corpora}/one --language two", "does not know 'two'"),
        ("transcribe {model} {tone_corpora}/one --device abacus", "no device"),
        ("evaluate {model} {tone_corpora}/one/test0.wav", "expected a table"),
        ("add {model} {tone_corpora}/two/train.tsv", "which language"),
        ("add {model} two={tone_corpora}/two/train.tsv --time later", "not a length of time"),
        ("add {model} two={tone_corpora}/two/train.tsv --layer 9", "has 3 layers"),
        ("info {tone_corpora}", "neither a newtongue model nor a checkpoint"),
        ("undo {tone_corpora}", "not a newtongue model"),
    ],
)
def test_invalid_input_prints_one_error_line(run, model_dir, tone_corpora, arguments, message):
    result = run(*(word.format(model=model_dir, tone_corpora=tone_corpora) for word in arguments.split()), status=2)
    assert not result.out and message in result.err and result.err.count("\n") == 1


def test_help_does_not_import_heavy_libraries():
    code = (
        "import sys; from newtongue.cli.main import create_parser; create_parser().format_help(); "
        "print({'torch', 'numpy', 'rich'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_piped_output_is_utf8_in_any_locale(tone_corpora):
    command = [sys.executable, "-m", "newtongue", "check", tone_corpora / "three" / "test.tsv"]
    assert "ɓ".encode() in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})


def test_demo_trains_two_languages_in_one_puma_model(tmp_path, tiny_ulp):
    model = Model.open(tmp_path / "model")
    train_tables, test_tables = demo.synthesize_corpora(tmp_path)
    demo.train_model(model, train_tables, backbone="openai/whisper-tiny", steps=400)
    samples, evaluation = demo.transcribe_samples(model, test_tables), model.evaluate(test_tables)
    assert [language.method for language in model.info().languages.values()] == ["puma", "puma"]
    assert all(score.cer < 0.3 for score in evaluation.languages.values())
    assert {sample.language for sample in samples if sample.hypothesis} == {"swa", "spa"}


def test_demo_rejects_a_directory_with_other_files(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(DataError, match="contains other files"):
        demo.synthesize_corpora(tmp_path)


def test_add_exits_without_a_leak_report(backbone, tone_corpora, tmp_path):
    code = (
        "from newtongue.api import Hyperparameters, Model; from newtongue.cli.main import main; "
        f"Model.hyperparameters = {Model.hyperparameters!r}; raise SystemExit(main())"
    )
    arguments = ["add", tmp_path / "model", f"one={tone_corpora}/one/train.tsv", "--backbone", backbone, "--steps=60"]
    process = subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, encoding="utf-8", check=True
    )
    assert "validation CER" in process.stdout and "leaked" not in process.stderr


@pytest.mark.parametrize(
    ("command", "options_class"),
    [("add model data", AddOptions), ("adapt model audio", AdaptOptions), ("serve model", ServeOptions)],
)
def test_option_defaults_match_the_dataclass(command, options_class):
    values = common.get_option_values(create_parser().parse_args(command.split()), options_class)
    assert {name: () if value == [] else value for name, value in values.items()} == asdict(options_class())


def test_table_aligns_combining_marks_and_han():
    lines = format_table(("name", "n"), [("e\u0323\u0301", 1), ("汉字汉", 2)]).splitlines()
    assert lines == ["name    n", "e\u0323\u0301       1", "汉字汉  2"]


@pytest.mark.parametrize("text", ["[bold]a[/bold] [/x] :smile: 12 https://a.b", "word " * 500 + "end"])
def test_table_cells_are_printed_verbatim(text, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "20")
    assert format_table((text, "n"), [(text, 1)]) == f"{text}  n\n{text}  1"


def test_progress_bars_show_each_event_type(attach_terminal):
    terminal = attach_terminal()
    sample = {"reference": "[/b] :smile: 汉字", "hypothesis": "[red]a"}
    with show_progress(quiet=False) as progress:
        progress(PLAN)
        progress(AudioEncoded(audio_seconds=300, total_audio_seconds=600, **TIMES))
        progress(StepCompleted(stage="head", step=75, stage_fraction=0.25, **TIMES))
        progress(
            ValidationCompleted(stage="head", step=75, metric="CER", error_rates={"swa": 0.125}, **sample, **TIMES)
        )
        progress(FinalizationStarted(**TIMES))
        progress._live.refresh()
    output = re.sub(r"\x1b\[[\d;]*m", "", terminal.getvalue())
    assert f"{PLAN}\n" in output
    assert re.search(r"finalizing the model, 2m0\ds left", output)
    encoding, stage, reference, hypothesis, _ = output.rpartition(ERASE_LINE)[2].split("\n")
    assert re.fullmatch(r"encoding .* 50% 5m00s of 10m00s of audio *", encoding)
    assert re.fullmatch(r"head .* 25% step 75, CER: swa 12.5% *", stage)
    assert (reference, hypothesis) == ("  reference:  [/b] :smile: 汉字", "  hypothesis: [red]a")


@pytest.mark.parametrize(("error", "status"), [(TrainingError("diverged"), 2), (KeyboardInterrupt(), 130)])
def test_add_logs_above_the_bars_and_restores_the_terminal(run, attach_terminal, monkeypatch, tmp_path, error, status):
    def fail_add(self, data, *, progress, **options):
        progress(StepCompleted(stage="head", step=1, stage_fraction=0.5, **TIMES))
        logging.getLogger("newtongue.training").warning("skipped [b]clip[/b]")
        raise error

    monkeypatch.setattr(Model, "add", fail_add)
    terminal = attach_terminal()
    run("add", tmp_path / "model", "data", status=status)
    assert sys.stderr is terminal
    assert f"{ERASE_LINE}skipped [b]clip[/b]\n" in terminal.getvalue()
    final_output = terminal.getvalue().partition(SHOW_CURSOR)[2]
    assert final_output.startswith("newtongue: ")
    assert HIDE_CURSOR not in final_output


@pytest.mark.parametrize("condition", ["piped", "quiet", "dumb terminal", "rank 1"])
def test_progress_bars_are_disabled(attach_terminal, monkeypatch, condition):
    if condition != "piped":
        attach_terminal()
    if condition == "dumb terminal":
        monkeypatch.setenv("TERM", "dumb")
    if condition == "rank 1":
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
        monkeypatch.setenv("RANK", "1")
    with show_progress(quiet=condition == "quiet") as progress:
        assert progress is None


def test_demo_extends_a_time_limit_that_is_too_short(monkeypatch, tmp_path, caplog):
    time_limits = []

    def record_add(self, data, *, time, **options):
        time_limits.append(AddOptions(time=time).seconds)
        if time_limits[-1] < 150.2:
            raise TimeLimitError("too short", 150.2)

    monkeypatch.setattr(Model, "add", record_add)
    demo.train_model(Model.open(tmp_path / "model"), {}, **demo.TRAINING_OPTIONS)
    assert time_limits == [60, 151]
    assert "1m is too short on this machine; training for 2m31s instead" in caplog.text
