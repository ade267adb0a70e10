"""The page in a browser. Every test runs under a token."""

import os
import re
import shutil
import sys

import numpy as np
import pytest
import soundfile
from corpus_files import write_elan
from factories import generate_sentences, join_tones
from playwright.sync_api import expect, sync_playwright
from server_utils import import_files, read_lines, start_server, wait_until

from newtongue import Model
from newtongue.server import jobs
from newtongue.storage.document_schema import Document, Line
from newtongue.transcript import Word

TEXTS = ["abc de bad", "café ab", "de cab", "سلام <b>دنیا"]
# The tiny model trains in seconds with a step limit, whereas a time limit would depend on the machine's load.
WORKER_SCRIPT = """
from newtongue.server import training_worker
run_job = training_worker.run_job
def run_short_job(send_message, request):
    request.options.update(time=None, steps=90)
    run_job(send_message, request)
training_worker.run_job = run_short_job
training_worker.main()
"""
# Returns the text of each visible element whose contrast with its background is below WCAG AA's 4.5:1.
CONTRAST_SCRIPT = r"""() => {
  const getLuminance = (color) => color.match(/[\d.]+/g).slice(0, 3).map((value) => value / 255)
    .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4))
    .reduce((total, value, index) => total + value * [0.2126, 0.7152, 0.0722][index], 0.05);
  const getBackground = (element) => {
    const color = getComputedStyle(element).backgroundColor;
    return color === "rgba(0, 0, 0, 0)" ? getBackground(element.parentElement) : color;
  };
  return [...document.querySelectorAll("body *:not(.mirror, :disabled)")].filter((element) => {
    const hasText = [...element.childNodes].some((node) => node.data?.trim()) || element.value;
    const textElement = element.closest(".text")?.querySelector("textarea") ?? element;
    const [low, high] = [getComputedStyle(textElement).color, getBackground(element)].map(getLuminance).sort();
    return hasText && element.checkVisibility() && high / low < 4.5;
  }).map((element) => element.outerHTML);
}"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := os.getenv("NEWTONGUE_CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on PATH, or in NEWTONGUE_CHROMIUM")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        flags = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def page(browser):
    """A tab with empty storage. Script errors, policy violations and requests to other hosts fail the test."""
    errors = []
    with browser.new_context() as context:
        context.on("dialog", lambda dialog: dialog.accept())
        context.on("weberror", lambda error: error.error.name != "Error" and errors.append(error.error.stack))
        context.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
        context.on("request", lambda request: "//127.0.0.1:" in request.url or errors.append(request.url))
        yield context.new_page()
    assert not errors


def add_drafts(http, directory, texts=TEXTS, spacing_seconds=2):
    """Store a recording with a draft of 1.5 s for each of `texts`, in which `de` is doubtful. Return its key."""
    duration = spacing_seconds * len(texts)
    soundfile.write(path := directory / "talk.wav", np.resize(np.int16([0, 999, -999]), duration * 8000), 8000)
    lines = []
    for start, text in zip(range(0, duration, spacing_seconds), texts, strict=True):
        words = tuple(
            Word(word, start + index / 2 + 0.05, start + index / 2 + 0.45, 0.2 if word == "de" else 0.9)
            for index, word in enumerate(text.split())
        )
        lines.append(Line(start=start, end=start + 1.5, text=text, draft=text, language="one", words=words))
    document = Document(name="<i>talk.wav", audio_filename="talk.wav", duration=duration, lines=tuple(lines))
    return http.documents.add_document(document, path)


@pytest.fixture
def http(model_dir):
    with start_server(model_dir) as client:
        yield client


@pytest.fixture
def key(page, http, tmp_path):
    """The key of a recording with the drafts `TEXTS`, which is open with the focus in its first line."""
    key = add_drafts(http, tmp_path)
    page.goto(http.page_url)
    expect(locate_text(page, 0)).to_be_focused()
    return key


def locate_text(page, index):
    return page.locator("#lines textarea").nth(index)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def read_saved_fields(page, http, key, *names):
    expect(page.locator("#save-status")).to_have_text("Saved")
    return [tuple(line[name] for name in names) if len(names) > 1 else line[names[0]] for line in read_lines(http, key)]


def get_selected_text(page):
    return page.evaluate("(({value, selectionStart: a, selectionEnd: b}) => value.slice(a, b))(document.activeElement)")


def test_token_leaves_the_url_and_is_asked_for_if_missing(page, http):
    page.goto(str(http.base_url))
    page.fill("#token", "wrong")
    page.press("#token", "Enter")
    expect(page.locator("#login-dialog")).to_contain_text("did not accept")
    page.goto(http.page_url)
    expect(page.locator("#login-dialog")).to_be_hidden()
    expect(page.locator("#welcome")).to_be_visible()
    assert "token" not in page.url
    assert not page.context.cookies()


def test_correcting_from_the_keyboard(page, http, key):
    player = page.locator("#player")
    expect(page.locator("#name")).to_have_text("<i>talk.wav")
    press_keys(page, "Control+d")
    assert get_selected_text(page) == "de"
    page.keyboard.type("ed ")
    expect(page.locator("#save-status")).to_have_text("Saved")
    expect(locate_text(page, 0)).to_have_value("abc ed  bad")
    press_keys(page, "Control+l", "Control+.", "Enter")
    expect(locate_text(page, 1)).to_be_focused()
    expect(player).to_have_js_property("paused", False)
    expect(player).to_have_js_property("playbackRate", 1.25)
    page.focus("#loop")
    press_keys(page, "Escape")
    expect(player).to_have_js_property("paused", True)

    press_keys(page, "End", "Control+p", "ArrowRight", "Enter")
    expect(locate_text(page, 1)).to_have_value("café abb")
    press_keys(page, "Control+z")
    expect(locate_text(page, 1)).to_have_value("café ab")
    locate_text(page, 2).dblclick(position={"x": 14, "y": 20})
    page.click("#add-letters")
    page.keyboard.type("ŋ\n")
    page.get_by_role("button", name="ŋ").click()
    press_keys(page, "Tab", "Space")
    expect(locate_text(page, 3)).to_have_css("direction", "rtl")
    expected = [("abc ed bad", True), ("café ab", False), ("ŋ cab", True), (TEXTS[3], False)]
    assert read_saved_fields(page, http, key, "text", "checked") == expected

    press_keys(page, "Control+f")
    page.keyboard.type("CAFE")
    press_keys(page, "Escape")
    assert get_selected_text(page) == "café"
    page.click("#download")
    with page.expect_download() as download:
        page.click("[data-format=txt]")
    assert download.value.path().read_text(encoding="utf-8").splitlines() == [text for text, _ in expected]


def test_lines_are_split_merged_moved_added_and_deleted(page, http, key):
    press_keys(page, "Home", *["ArrowRight"] * 4, "Control+Enter")
    assert read_saved_fields(page, http, key, "text", "start", "end")[:2] == [("abc", 0, 0.5), ("de bad", 0.5, 1.5)]
    press_keys(page, "Control+j")
    expect(locate_text(page, 1)).to_have_value("de bad café ab")
    press_keys(page, "ArrowDown", "Control+Shift+x")
    assert read_saved_fields(page, http, key, "draft") == ["abc", "de bad café ab", TEXTS[3]]
    press_keys(page, *["Control+z"] * 3)
    assert read_saved_fields(page, http, key, "text") == TEXTS

    box = page.locator("#waveform").bounding_box()
    for start_seconds, end_seconds, y in ((7.5, 7, 60), (7.3, 7.8, 60), (2.5, 2.75, 8)):
        page.mouse.move(box["x"] + box["width"] * start_seconds / 8, box["y"] + y)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] * end_seconds / 8, box["y"] + y, steps=2)
        page.mouse.up()
    expected = np.array([(0, 1.5), (2.25, 3.75), (4, 5.5), (6, 7), (7.3, 7.8)])
    assert np.array(read_saved_fields(page, http, key, "start", "end")) == pytest.approx(expected, abs=0.02)

    http.patch("/api/languages/two", json={})
    press_keys(page, "Control+u")
    page.keyboard.type("Ana\n")
    page.select_option("#line-language", "two")
    assert read_saved_fields(page, http, key, "speaker", "language")[:2] == [("", "one"), ("Ana", "two")]


def test_long_recording_renders_few_rows_and_keeps_its_position(page, http, tmp_path):
    add_drafts(http, tmp_path, [f"line {index}" for index in range(600)])
    page.goto(http.page_url)
    expect(locate_text(page, 0)).to_be_focused()
    press_keys(page, "Control+g")
    page.keyboard.type("15:01\n")
    page.reload()
    expect(page.locator("textarea:focus")).to_have_value("line 450")
    expect(page.locator("textarea:focus")).to_be_in_viewport()
    expect(page.locator("#time")).to_have_value("15:01.0")
    assert page.locator("#lines li").count() < 50
    page.click("#overview")
    expect(page.locator(".selected textarea")).to_have_value(re.compile("line (299|300|301)"))


def test_edits_survive_a_failed_save_a_reload_and_a_restart(page, model_dir, tmp_path):
    with start_server(model_dir) as http:
        key = add_drafts(http, tmp_path)
        page.goto(http.page_url)
        page.route("**/edits*", lambda route: route.abort() if "first" in route.request.post_data else route.fallback())
        locate_text(page, 0).fill("first")
        locate_text(page, 1).fill("second")
        expect(page.locator("#save-status")).to_contain_text("not saved")
        page.reload()
        expect(locate_text(page, 0)).to_have_value("first")
    page.unroute_all()
    locate_text(page, 2).fill("third")
    expect(page.locator("#notices")).to_contain_text("not responding")
    with start_server(model_dir, port=http.base_url.port) as http:
        expect(page.locator("#login-dialog")).to_be_visible()
        page.context.new_page().goto(http.page_url)
        expect(page.locator("#login-dialog")).to_be_hidden()
        assert read_saved_fields(page, http, key, "text") == ["first", "second", "third", TEXTS[3]]
        page.click("#play")
        expect(page.locator("#time")).to_have_value(re.compile(r"0:0[5-8]"))


def test_two_tabs_see_each_other_and_never_overwrite_silently(page, http, key):
    other_page = page.context.new_page()
    other_page.goto(str(http.base_url))
    locate_text(other_page, 1).fill("shared")
    expect(locate_text(page, 1)).to_have_value("shared")
    for choice, expected in (("Use the saved one", "theirs"), ("Keep mine", "mine")):
        page.route("**/edits*", lambda route: route.abort())
        locate_text(page, 0).fill("mine")
        locate_text(other_page, 0).fill("")
        locate_text(other_page, 0).fill("theirs")
        expect(other_page.locator("#save-status")).to_have_text("Saved")
        page.unroute_all()
        page.get_by_role("button", name=choice).click()
        assert read_saved_fields(page, http, key, "text")[0] == expected
        expect(locate_text(page, 0)).to_have_value(expected)


def test_import_asks_for_the_tier_and_does_not_interrupt_typing(page, http, key, tmp_path):
    join_tones(audio_path := tmp_path / "story-talk.wav", ["abc"], "abcde")
    write_elan(
        tmp_path / "story.eaf", [(0, 0.5, "cd")], {"first": str.upper, "second": str}, media_name=audio_path.name
    )
    (tmp_path / "notes.pdf").write_bytes(b"%PDF")
    import_files(http, audio_path)
    page.set_input_files("#files", [tmp_path / "notes.pdf", tmp_path / "story.eaf", audio_path])
    expect(page.locator(".notice.error")).to_contain_text("notes.pdf")
    page.get_by_label("second").check()
    page.get_by_role("button", name="Import").click()
    locate_text(page, 0).focus()
    expect(page.locator("nav bdi")).to_have_text(["<i>talk.wav", "story-talk.wav", "story-talk.wav (2)"])
    expect(page.locator("#notices")).to_contain_text("Added 1 recording")
    expect(locate_text(page, 0)).to_be_focused()
    page.get_by_role("button", name="Open").click()
    expect(locate_text(page, 0)).to_have_value("cd")
    page.click("#delete-recording")
    expect(page.locator("nav li")).to_have_count(2)


def test_takes_survive_a_failed_upload_and_a_reload(page, http):
    page.add_init_script("""const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
        window.streams = [];
        navigator.mediaDevices.getUserMedia = async (options) => streams[streams.push(await open(options)) - 1];""")
    page.goto(http.page_url)
    page.dblclick("#record")
    page.wait_for_function("() => streams.length")
    page.evaluate("document.querySelector('#record.recording')?.click()")
    page.wait_for_function("() => streams.every((stream) => !stream.active)")
    assert page.evaluate("streams.length") == 1

    page.route("**/takes/*", lambda route: route.abort())
    page.click("#read-sentences")
    page.fill("#pasted-sentences", "ab cd\n\nde ab\nba")
    page.click("#add-sentences")
    for sentence in ("ab cd", "de ab"):
        expect(page.locator("#sentence")).to_have_text(sentence)
        page.click("#record-sentence")
        expect(page.locator("#record-sentence")).to_have_text(re.compile(r"0:0[2-9]"))
        if sentence == "ab cd":
            page.click("#record-sentence")
            expect(page.locator("#sentences-dialog")).to_contain_text("not responding")
    page.reload()
    page.unroute_all()
    expect(page.locator("nav details li")).to_have_count(2)
    documents = [document for _, document in http.documents.iter_documents() if document.collection]
    assert sorted((item.lines[0].text, item.duration > 1) for item in documents) == [("ab cd", True), ("de ab", True)]
    wait_until(lambda: http.documents.read_languages()["one"].sentences == ("ba",))


def test_from_an_empty_directory_to_drafts(page, backbone, tone_corpora, tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "WORKER_COMMAND", (sys.executable, "-c", WORKER_SCRIPT))
    sentences, corpus = generate_sentences("abcde", 3, 5), tone_corpora / "one"
    join_tones(tmp_path / "talk.wav", sentences, "abcde", pause=2)
    with start_server(tmp_path / "new", backbone=backbone) as http:
        page.goto(http.page_url)
        expect(page.locator("#welcome-language")).to_be_visible()
        page.set_input_files("#files", tmp_path / "talk.wav")
        page.get_by_label("Name or code").fill("my tones")
        press_keys(page, "Enter")
        expect(page.locator("#lines li[data-status=empty]")).to_have_count(3)
        locate_text(page, 0).fill(f"{sentences[0]} 7")
        page.set_input_files("#files", [corpus / "train.tsv", *corpus.glob("train*.wav")])
        expect(page.locator("nav summary")).to_have_text("train.tsv (40)")
        page.click("#open-training")
        page.locator(".problems li", has_text="digit").get_by_role("button").click()
        page.locator("textarea:focus").fill(sentences[0])
        press_keys(page, "Enter")

        page.click("#open-training")
        expect(page.locator("#check-report")).to_contain_text("41 lines")
        page.click("#train")
        page.click("#cancel-training")
        expect(page.locator("#training-status")).to_contain_text("Canceled")
        page.click("#train")
        expect(page.locator("#training-progress")).to_be_visible()
        page.route("**/state*", lambda route: route.abort(), times=1)
        expect(page.locator("#training-status")).to_contain_text("of characters wrong", timeout=300_000)
        expect(page.locator("#curve polyline")).to_be_attached()
        page.click("#redraft")
        expect(page.locator("#lines li[data-status=draft]")).to_have_count(2)
        expect(locate_text(page, 0)).to_have_value(sentences[0])
        draft = locate_text(page, 1).input_value()
        locate_text(page, 1).fill("e")
        press_keys(page, "Control+e")
        expect(locate_text(page, 1)).to_have_value(draft)

        assert Model.open(tmp_path / "new").languages == ["my-tones"]
        page.click("#open-training")
        page.click("#undo-training")
        expect(page.locator("#training-status")).to_contain_text("as it was")
        assert Model.open(tmp_path / "new").languages == []


@pytest.mark.parametrize("color_scheme", ["light", "dark"])
def test_contrast_and_phone_width(page, key, color_scheme):
    page.emulate_media(color_scheme=color_scheme)
    press_keys(page, "Control+k")
    assert page.evaluate(CONTRAST_SCRIPT) == []
    page.set_viewport_size({"width": 360, "height": 700})
    page.click("#menu")
    page.click("#open-training")
    expect(page.locator("#check-report")).to_contain_text("1 line")
    assert page.evaluate(CONTRAST_SCRIPT) == []
    assert page.evaluate("document.documentElement.scrollWidth") == 360
