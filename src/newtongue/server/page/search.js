// Search in the audio of all recordings. While the server is indexing, the request repeats and the list grows.
import { fetchJson } from "./api.js";
import { createButton, createElement, formatCount, formatDuration, formatTime, getElement, setText } from "./dom.js";
import { subscribe } from "./events.js";
import { goToTime } from "./navigation.js";
import { openDialog, showError } from "./notices.js";
import { playAudio, stopAudio } from "./player.js";
import { findRecording, project } from "./project.js";
import { setDrawerOpen } from "./recordings.js";
import { openRecording } from "./session.js";

const POLL_MS = 1000;
const MARGIN_SECONDS = 1;
const LOW_THRESHOLD = 0.1;

const dialog = getElement("search-dialog");
const queryInput = getElement("search-query");
const uncertainCheckbox = getElement("search-uncertain");
const list = getElement("search-hits");
const status = getElement("search-status");

// Incremented to discard the response and the polling of an earlier request.
let requestId = 0;
let isIncomplete = false;

async function playHit(hit) {
  await openRecording(hit.key);
  goToTime(hit.start, {});
  await playAudio(hit.start - MARGIN_SECONDS, hit.end + MARGIN_SECONDS);
}

async function openHit(hit) {
  dialog.close();
  stopAudio();
  setDrawerOpen(false);
  await openRecording(hit.key);
  goToTime(hit.start);
}

function createItem(hit) {
  const time = formatTime(hit.start, 1);
  const item = createElement(
    "li",
    {},
    createButton(`▶ ${time}`, () => playHit(hit), { ariaLabel: `Play ${hit.audio} at ${time}` }),
    createElement(
      "div",
      {},
      createElement("p", { dir: "auto" }, hit.context),
      createElement(
        "p",
        { className: "help" },
        createElement("bdi", {}, hit.audio),
        ` · score ${hit.score.toFixed(2)}`,
      ),
    ),
    createButton("Open", () => openHit(hit), { ariaLabel: `Open ${hit.audio} at ${time}` }),
  );
  item.dataset.key = hit.key;
  return item;
}

function renderResponse({ hits, hit_count: hitCount, pending_seconds: pendingSeconds, notes }) {
  // Unchanged hits keep their elements, and thus the focus.
  const signature = JSON.stringify(hits);
  if (list.dataset.signature !== signature) list.replaceChildren(...hits.map(createItem));
  list.dataset.signature = signature;
  const parts = [formatCount(hitCount, "hit") + (hitCount > hits.length ? `, the best ${hits.length} shown` : "")];
  if (pendingSeconds) parts.push(`indexing, ${formatDuration(pendingSeconds)} of audio left`);
  setText(status, [...parts, ...notes].join(" · "));
}

async function requestHits(body) {
  const id = ++requestId;
  try {
    while (id === requestId) {
      const response = await fetchJson("search", "POST", body);
      if (id !== requestId) return;
      renderResponse(response);
      isIncomplete = response.pending_seconds > 0;
      if (!isIncomplete) return;
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    }
  } catch (error) {
    if (id !== requestId) return;
    renderResponse({ hits: [], hit_count: 0, notes: [] });
    setText(status, "");
    showError(error);
  }
}

function startSearch() {
  if (!queryInput.value.trim()) return;
  dialog.querySelector(".dialog-error").replaceChildren();
  setText(status, "Searching…");
  isIncomplete = true;
  requestHits({ query: queryInput.value, threshold: uncertainCheckbox.checked ? LOW_THRESHOLD : undefined });
}

getElement("open-search").onclick = () => {
  openDialog("search-dialog");
  queryInput.select();
  if (isIncomplete) startSearch();
};
getElement("search-form").onsubmit = (event) => {
  event.preventDefault();
  startSearch();
};
uncertainCheckbox.onchange = startSearch;
dialog.onclose = () => {
  if (!dialog.open) requestId++;
};

subscribe(["project"], () => {
  const isTrained = Object.values(project.languages).some((language) => language.is_trained);
  getElement("open-search").hidden = !isTrained || !project.recordings.length;
  for (const item of [...list.children]) if (!findRecording(item.dataset.key)) item.remove();
});
