import hashlib
import json
import shutil
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from factories import limit_file_size, load_backbone, save_backbone
from huggingface_hub import close_session, constants, snapshot_download

from newtongue import Model, ModelError, WriteError

COMMIT = "a" * 40
NAME = "team/model"


class HubRequestHandler(BaseHTTPRequestHandler):
    """A mock hub that serves `server.directory` for every repository, or else `server.error_code`."""

    def do_GET(self):
        self.server.request_count += 1
        if self.server.error_code:
            return self.send_body(b"", HTTPStatus.UNAUTHORIZED, self.server.error_code)
        directory = self.server.directory
        files = {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
        if "/tree/" in self.path:
            entries = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            return self.send_body(json.dumps(entries).encode())
        if self.path.startswith("/api/"):
            return self.send_body(json.dumps({"id": NAME, "sha": COMMIT}).encode())
        if (filename := self.path.split("/", 5)[-1]) not in files:
            return self.send_body(b"", HTTPStatus.NOT_FOUND, "EntryNotFound")
        return self.send_body(files[filename])

    do_HEAD = do_GET

    def send_body(self, body, status=HTTPStatus.OK, error_code=""):
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error_code)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The mock hub's server, with `huggingface_hub` pointed at it and at an empty cache."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler)
    server.directory, server.error_code, server.request_count = tmp_path / "repository", "", 0
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_ETAG_TIMEOUT": 60,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    close_session()
    yield server
    close_session()
    server.shutdown()
    server.server_close()


@pytest.fixture
def checkpoint_hub(hub):
    """A hub with a wav2vec 2.0 checkpoint in both weight formats, which lacks the optional files."""
    model = save_backbone("base", hub.directory)
    torch.save(model.state_dict(), hub.directory / "pytorch_model.bin")
    return hub


def test_exported_model_opens_by_hub_name_online_and_offline(hub, run, trained_model_dir, tone_corpora, tmp_path):
    Model.open(trained_model_dir).export(hub.directory, ngram=True)
    audio = tone_corpora / "one" / "test0.wav"
    # The hub's HTTP client overflows on this value unless it is clamped.
    constants.HF_HUB_ETAG_TIMEOUT = 1_500_000_000
    assert run("transcribe", NAME, audio).out == Model.open(trained_model_dir).transcribe(audio).text + "\n"
    hub.request_count = 0
    assert "is a hub model" in run("add", NAME, f"two={tone_corpora}/two/train.tsv", status=2).err
    run("export", NAME, "copy")
    assert Model.open("copy").languages == ["one"]
    assert not (tmp_path / "team").exists()
    assert hub.request_count == 0


def test_exported_model_opens_from_a_snapshot_with_no_request(hub, trained_model_dir):
    Model.open(trained_model_dir).export(hub.directory)
    snapshot_download(NAME)
    hub.request_count = 0
    assert Model.open(NAME).languages == ["one"]
    assert hub.request_count == 0


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"allow_patterns": ["*.json", "*.safetensors"]},
        {"allow_patterns": ["*.json", "*.bin"]},
        {"revision": COMMIT},
        {"local_dir": "local"},
    ],
)
def test_a_downloaded_snapshot_loads_with_no_request(checkpoint_hub, options):
    snapshot_download(NAME, **options)
    checkpoint_hub.request_count = 0
    assert load_backbone(options.get("local_dir", NAME)).num_layers == 3
    assert checkpoint_hub.request_count == 0


def test_a_snapshot_with_no_file_listing_loads_offline(checkpoint_hub, tmp_path):
    snapshot_download(NAME)
    shutil.rmtree(tmp_path / "cache" / "models--team--model" / "trees")
    constants.HF_HUB_OFFLINE = True
    assert load_backbone(NAME).num_layers == 3


def test_a_needed_file_that_a_snapshot_omits_is_reported_offline(checkpoint_hub):
    (checkpoint_hub.directory / "preprocessor_config.json").write_text('{"do_normalize": false}')
    snapshot_download(NAME, allow_patterns=["config.json", "model.safetensors"])
    constants.HF_HUB_OFFLINE = True
    with pytest.raises(ModelError, match=f"preprocessor_config.json .* `hf download {NAME} --revision {COMMIT}`"):
        load_backbone(NAME)


@pytest.mark.parametrize(("error_code", "message"), [("GatedRepo", "is gated"), ("RepoNotFound", "check the name")])
def test_a_gated_or_private_repository_says_to_log_in(hub, run, tone_corpora, error_code, message):
    hub.error_code = error_code
    output = run("add", "model", f"one={tone_corpora}/one/train.tsv", "--backbone", NAME, status=2).err
    assert message in output
    assert "hf auth login" in output


def test_a_download_to_a_full_disk_names_the_cache(checkpoint_hub):
    with limit_file_size(20_000), pytest.raises(WriteError) as error:
        load_backbone(NAME)
    assert error.value.filename == constants.HF_HUB_CACHE
