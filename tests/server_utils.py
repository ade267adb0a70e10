"""A running server, and requests that the page would send to it."""

import secrets
import socket
import threading
import time
from contextlib import contextmanager

import httpx
import uvicorn

from newtongue import Model
from newtongue.config import ServeOptions
from newtongue.server.app import create_app


@contextmanager
def start_server(model, port=0, **options):
    """Yield a client of a running server, which listens on loopback regardless of the `host` option.

    The client sends the page's token, and has the attributes `page_url`, `documents` and `jobs`.
    """
    app = create_app(model if isinstance(model, Model) else Model.open(model), ServeOptions(**options))
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", port)) as listener:
        url, token = f"http://127.0.0.1:{listener.getsockname()[1]}", app.state.page_token
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            headers = {"authorization": f"Bearer {token}"}
            with httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False, verify=False) as client:
                client.page_url = f"{url}/#token={token}"
                client.documents, client.jobs = app.state.project.documents, app.state.jobs
                yield client
        finally:
            server.should_exit = True
            thread.join()


def wait_until(predicate, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        assert time.monotonic() < deadline, f"the condition was not met within {timeout_seconds} s"
        time.sleep(0.05)


def wait_for_drafts(http):
    def is_complete(key, document):
        has_tasks = any(line.task for line in document.lines)
        return document.segmented_until is None and not has_tasks and http.documents.has_peaks(key)

    wait_until(lambda: all(is_complete(*item) for item in http.documents.iter_documents()))


def import_files(http, *paths, language="one", tiers=None):
    """Upload `paths`, wait for their drafts, and return the import's result."""
    for path in paths:
        http.put(
            "/api/uploads/imports/0000abcd", params={"name": path.name}, content=path.read_bytes()
        ).raise_for_status()
    response = http.post("/api/imports/0000abcd", json={"language": language, "tiers": tiers or {}})
    wait_for_drafts(http)
    return response.raise_for_status().json()


def read_lines(http, key):
    return http.get(f"/api/recordings/{key}").json()["lines"]


def create_edit(line, **fields):
    return {"id": line["id"], "version": secrets.token_hex(4), "bases": [line["version"]], "line": line | fields}


def send_edits(http, key, *edits):
    return http.post(f"/api/recordings/{key}/edits", json=edits)


def download_file(http, key, format, directory):
    """Save a download in `directory` under the name that the server suggests, and return its path."""
    download = http.get(f"/api/recordings/{key}/download", params={"format": format}).raise_for_status().json()
    (path := directory / download["filename"]).write_text(download["text"], encoding="utf-8")
    return path
