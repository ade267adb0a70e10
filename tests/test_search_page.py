"""Search through the page and its route."""

import shutil

import pytest
from factories import join_tones
from playwright.sync_api import expect
from server_utils import import_files, start_server, wait_until
from test_page import browser, page  # noqa: F401


@pytest.fixture
def http(long_form_model_dir, tmp_path):
    """A server with one recording. `spans` has the times of its sentences."""
    spans = join_tones(tmp_path / "talk.wav", ["abc de", "de cab", "bad ce"], "abcde", pause=2)
    with start_server(shutil.copytree(long_form_model_dir, tmp_path / "model")) as client:
        import_files(client, tmp_path / "talk.wav")
        client.spans = spans
        yield client


def test_deleted_recording_leaves_no_trace_in_the_index(http, tmp_path):
    def post_query():
        return http.post("/api/search", json={"query": "bad"}).raise_for_status().json()

    wait_until(lambda: not post_query()["pending_seconds"])
    (hit,), (index_path,) = post_query()["hits"], (tmp_path / "model").rglob("*.sqlite")
    assert hit["key"].encode() in index_path.read_bytes()
    http.delete(f"/api/recordings/{hit['key']}").raise_for_status()
    assert hit["key"].encode() not in index_path.read_bytes()
    assert post_query()["hits"] == []


def test_hit_plays_and_opens_at_its_time(http, page):  # noqa: F811
    page.goto(http.page_url)
    page.get_by_role("button", name="Search the audio").click()
    page.get_by_label("Word or phrase").fill("слово")
    page.keyboard.press("Enter")
    expect(page.locator("#search-dialog .dialog-error")).to_contain_text("has no")
    page.get_by_label("Word or phrase").fill("Bad")
    page.keyboard.press("Enter")
    expect(page.locator("#search-status")).to_have_text("1 hit")
    with page.expect_request(lambda request: "/audio?" in request.url):
        page.get_by_role("button", name="Play talk.wav").click()
    page.get_by_role("button", name="Open talk.wav").click()
    expect(page.locator("#lines .selected textarea")).to_have_value("bad ce")
    minutes, seconds = page.locator("#time").input_value().split(":")
    assert 60 * int(minutes) + float(seconds) == pytest.approx(http.spans[2][0], abs=0.4)
