"""Server-sent events, and cross-origin access to the transcription API."""

import json
import shutil
import threading

import openai
import pytest
from factories import generate_sentences, join_tones
from server_utils import start_server, wait_until
from test_server import TRANSCRIPTIONS_PATH, create_upload

from newtongue import AudioError, DataError, Model, Segment
from newtongue.server.middleware import normalize_origin

ORIGIN = "https://app.example"
SEGMENT = Segment(0, 1, "abc", "one", ())


def create_stream(http, **options):
    client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", max_retries=0)
    return client.audio.transcriptions.create(**{"model": "newtongue", "stream": True} | create_upload() | options)


def test_openai_client_receives_deltas_that_join_to_the_whole_text(long_form_model_dir, tmp_path):
    model_dir = shutil.copytree(long_form_model_dir, tmp_path / "model")
    join_tones(path := tmp_path / "talk.wav", generate_sentences("abcde", 10, 0), "abcde")
    expected = Model.open(model_dir).transcribe(path)
    with start_server(model_dir) as http:
        *deltas, done = create_stream(http, file=path)
        for options, message in [
            ({"language": "xx"}, "does not know"),
            ({"file": ("my.wav", b"no")}, "my.wav: cannot"),
            ({"response_format": "srt"}, "json or text"),
        ]:
            with pytest.raises(openai.BadRequestError, match=message):
                create_stream(http, **options)
        assert [event.text for event in create_stream(http, file=("empty.wav", b""))] == [""]
    assert len(deltas) == len(expected.segments) > 1
    assert {delta.type for delta in deltas} == {"transcript.text.delta"}
    assert done.type == "transcript.text.done"
    assert "".join(delta.delta for delta in deltas) == done.text == expected.text


def test_delta_is_sent_at_once_and_a_later_error_is_raised(model_dir, monkeypatch):
    model, received = Model.open(model_dir), threading.Event()

    def generate_segments(recording, _):
        yield SEGMENT
        assert received.wait(30)
        raise AudioError(f"{recording}: damaged")

    monkeypatch.setattr(model, "transcribe_segments", generate_segments)
    with start_server(model) as http:
        events = create_stream(http)
        assert next(events).delta == "abc"
        received.set()
        with pytest.raises(openai.APIError, match=r"^a\.wav: damaged"):
            next(events)


def test_stream_shares_the_server_and_a_disconnect_ends_it(model_dir, monkeypatch):
    model, paths, closed = Model.open(model_dir), [], threading.Event()

    def generate_segments(recording, _):
        paths.append(recording.path)
        try:
            while not closed.wait(0.01):
                yield SEGMENT
        finally:
            closed.set()

    monkeypatch.setattr(model, "transcribe_segments", generate_segments)
    with start_server(model) as http:
        with http.stream("POST", TRANSCRIPTIONS_PATH, files=create_upload(), data={"stream": "true"}) as response:
            lines = response.iter_lines()
            assert response.headers["content-type"].startswith("text/event-stream")
            assert json.loads(next(lines).removeprefix("data: "))["segment"]["end"] == SEGMENT.end
            assert http.post(TRANSCRIPTIONS_PATH, files=create_upload()).status_code == 200
            assert paths[0].exists()
        assert closed.wait(30)
        wait_until(lambda: not paths[0].exists())


def test_allowed_origin_reaches_only_the_api(model_dir):
    headers = {"origin": ORIGIN, "sec-fetch-site": "cross-site"}
    preflight = headers | {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    with start_server(model_dir, token="a long secret", allow_origin=["http://localhost:5173", f"{ORIGIN}/"]) as http:
        response = http.post(TRANSCRIPTIONS_PATH, files=create_upload(), headers=headers)
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, ORIGIN)
        for path in ("/", "/api/state", "/api/training"):
            for response in (http.get(path, headers=headers), http.options(path, headers=preflight)):
                assert (response.status_code, response.headers.get("access-control-allow-origin")) == (403, None)
        assert http.get("/v1/%2E%2E/api/state", headers=headers).status_code == 404
        for origin in ("null", f"{ORIGIN}.test", f"{ORIGIN}:8443", "http://app.example"):
            response = http.get("/v1/models", headers={"origin": origin})
            assert (response.status_code, response.headers.get("access-control-allow-origin")) == (403, None)
        assert http.get("/v1/models", headers=headers | {"host": "app.example"}).status_code == 403
        del http.headers["authorization"]
        assert http.options(TRANSCRIPTIONS_PATH, headers=preflight).status_code == 200
        response = http.get("/v1/models", headers=headers)
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (401, ORIGIN)


def test_origins_are_normalized_as_browsers_send_them():
    origins = ["HTTPS://App.Example:443/", "http://[::1]:5173", "tauri://localhost"]
    assert list(map(normalize_origin, origins)) == [ORIGIN, *origins[1:]]


@pytest.mark.parametrize("origin", ["*", "null", "app.example", "https://*.example", f"{ORIGIN}/page", ""])
def test_invalid_origin_is_rejected(origin):
    with pytest.raises(DataError, match="is not an origin"):
        normalize_origin(origin)
