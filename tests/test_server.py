"""The transcription API, access control and limits."""

import io
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest
import soundfile
from factories import SAMPLE_RATE, generate_sentences, synthesize_tones
from server_utils import import_files, start_server

from newtongue import DataError, Model, render
from newtongue.config import ServeOptions
from newtongue.server import middleware
from newtongue.server.app import create_app

TRANSCRIPTIONS_PATH = "/v1/audio/transcriptions"


def create_upload(text="abc de"):
    soundfile.write(buffer := io.BytesIO(), synthesize_tones(text, "abcde"), SAMPLE_RATE, format="WAV")
    return {"file": ("a.wav", buffer.getvalue())}


def test_openai_client_receives_every_response_format(model_dir, tone_corpora):
    path = tone_corpora / "one" / "test0.wav"
    expected = Model.open(model_dir).transcribe(path)
    with start_server(model_dir) as http:
        client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", max_retries=0)

        def transcribe(file=path, **options):
            return client.audio.transcriptions.create(model="whisper-1", file=file, **options)

        assert transcribe().text == expected.text
        for response_format, file_format in {"text": "txt", "srt": "srt", "vtt": "vtt"}.items():
            assert transcribe(response_format=response_format, language="one") == render(expected, file_format)
        verbose = transcribe(response_format="verbose_json", timestamp_granularities=["word", "segment"])
        type(verbose).model_validate(verbose.model_dump())
        assert [(word.word, word.start, word.end) for word in verbose.words] == [
            (word.word, word.start, word.end) for word in expected.segments[0].words
        ]
        assert (verbose.language, verbose.duration) == ("one", expected.end)
        assert client.models.list().data
        for options, message in [
            ({"language": "xx"}, "does not know"),
            ({"file": ("my.wav", b"no")}, "my.wav: cannot"),
            ({"response_format": "x"}, "response_format"),
        ]:
            with pytest.raises(openai.BadRequestError, match=message):
                transcribe(**options)


def test_concurrent_responses_match_sequential_ones_despite_an_invalid_file(model_dir):
    uploads = [
        *map(create_upload, generate_sentences("abcde", 15, 0)),
        {"file": ("bad.wav", create_upload()["file"][1][:30])},
    ]
    with start_server(model_dir) as http, ThreadPoolExecutor(16) as pool:

        def transcribe(files):
            return http.post(TRANSCRIPTIONS_PATH, files=files).json()

        sequential_responses = list(map(transcribe, uploads))
        assert list(pool.map(transcribe, uploads * 3)) == sequential_responses * 3
    assert ["text" in response for response in sequential_responses] == [True] * 15 + [False]


def test_cross_origin_requests_and_foreign_hosts_are_rejected(model_dir):
    with start_server(model_dir) as http:
        foreign_headers = [
            {"origin": "https://example.org"},
            {"origin": "null"},
            {"host": "example.org"},
            {"sec-fetch-site": "same-site"},
        ]
        for headers in foreign_headers:
            assert http.post(TRANSCRIPTIONS_PATH, files=create_upload(), headers=headers).status_code == 403
            assert http.get("/api/state", headers=headers).status_code == 403
        assert (
            http.post(TRANSCRIPTIONS_PATH, files=create_upload(), headers={"origin": str(http.base_url)}).status_code
            == 200
        )
        assert "default-src 'self'" in http.get("/").headers["content-security-policy"]
        assert http.get("/api/recordings/%2E%2E/peaks").status_code == http.get("/api/recordings/0a").status_code == 404


def test_non_loopback_host_requires_a_token(model_dir):
    with pytest.raises(DataError, match="NEWTONGUE_TOKEN"):
        create_app(Model.open(model_dir), ServeOptions(host="0.0.0.0"))
    with start_server(model_dir, host="0.0.0.0", token="a long secret") as http:
        statuses = [
            http.get(path, headers={"host": "lab.example", "authorization": f"Bearer {token}"}).status_code
            for path in ("/api/state", "/v1/models")
            for token in ("wrong", "a long secret")
        ]
    assert statuses == [401, 200, 401, 200]


def test_upload_size_and_queue_limits_are_enforced(model_dir, monkeypatch):
    model, entered, release = Model.open(model_dir), threading.Event(), threading.Event()
    monkeypatch.setattr(model, "refresh", lambda: (entered.set(), release.wait(30)))
    with start_server(model, upload_limit=0.05, queue=1) as http, ThreadPoolExecutor(1) as pool:
        large_request = http.build_request("POST", TRANSCRIPTIONS_PATH, files={"file": ("a.wav", bytes(60_000))})
        chunked_request = {
            "content": iter([large_request.read()]),
            "headers": {"content-type": large_request.headers["content-type"]},
        }
        for response in (http.send(large_request), http.post(TRANSCRIPTIONS_PATH, **chunked_request)):
            assert response.status_code == 413 and "0.05 MB" in response.text
        first_response = pool.submit(http.post, TRANSCRIPTIONS_PATH, files=create_upload())
        assert entered.wait(30) and http.post(TRANSCRIPTIONS_PATH, files=create_upload()).status_code == 429
        release.set()
        assert (
            first_response.result().status_code
            == http.post(TRANSCRIPTIONS_PATH, files=create_upload()).status_code
            == 200
        )


def test_static_files_do_not_require_the_token(model_dir):
    with start_server(model_dir, token="a long secret") as http:
        del http.headers["authorization"]
        assert {http.get(path).status_code for path in ("/", "/api.js", "/editor.js", "/main.js")} == {200}
        assert {http.get(path).status_code for path in ("/api/state", "/api/training", "/v1/models")} == {401}


def test_page_routes_need_a_token_by_default_and_the_api_does_not(model_dir):
    with start_server(model_dir) as http:
        assert http.get("/api/state").status_code == 200
        del http.headers["authorization"]
        assert http.get("/api/state").status_code == 401
        assert http.get("/v1/models").status_code == 200


def test_audio_signature_grants_one_recording_only(model_dir, tone_corpora):
    with start_server(model_dir) as http:
        key, other_key = import_files(http, *(tone_corpora / "one" / f"test{index}.wav" for index in (0, 1)))["keys"]
        audio_url = http.get(f"/api/recordings/{key}").json()["audio_url"]
        assert http.headers.pop("authorization").split()[1] not in audio_url
        urls = audio_url, audio_url.replace(key, other_key), audio_url.replace("/audio", ""), audio_url.split("?")[0]
        assert [http.get(url).status_code for url in urls] == [200, 401, 401, 401]


def test_stalled_uploads_hold_no_slot_and_time_out(model_dir, monkeypatch):
    monkeypatch.setattr(middleware, "RECEIVE_TIMEOUT_SECONDS", 2)
    headers = "host: localhost\r\ncontent-type: multipart/form-data; boundary=x\r\ncontent-length: 1000"
    with start_server(model_dir, queue=2) as http, ExitStack() as stack:
        connections = [
            stack.enter_context(socket.create_connection(("127.0.0.1", http.base_url.port), 60)) for _ in range(16)
        ]
        for connection in connections:
            connection.sendall(f"POST {TRANSCRIPTIONS_PATH} HTTP/1.1\r\n{headers}\r\n\r\n--x".encode())
        assert http.post(TRANSCRIPTIONS_PATH, files=create_upload()).status_code == 200
        assert {connection.recv(12) for connection in connections} == {b"HTTP/1.1 408"}
