// The list of recordings, and the open recording's header with its download and deletion.
import { fetchJson, sendRequest } from "./api.js";
import {
  createButton,
  createElement,
  formatCount,
  formatDuration,
  formatTime,
  getElement,
  saveFile,
  setText,
} from "./dom.js";
import { subscribe } from "./events.js";
import { showHint } from "./notices.js";
import { flushEdits, requireSavedEdits } from "./outbox.js";
import { findRecording, project, refreshProject } from "./project.js";
import { openRecording, selectLine, session } from "./session.js";

// Elements are updated in place, so that the list keeps its focus and its expanded collections.
const items = new Map();
const collections = new Map();

export function setDrawerOpen(isOpen) {
  document.body.classList.toggle("drawer-open", isOpen);
  getElement("menu").ariaExpanded = String(isOpen);
}

// Returns each recording's name by key, numbered from 2 where it repeats.
function createTitles() {
  const counts = new Map();
  const titles = project.recordings.map(({ key, name }) => {
    counts.set(name, (counts.get(name) ?? 0) + 1);
    return [key, counts.get(name) > 1 ? `${name} (${counts.get(name)})` : name];
  });
  return new Map(titles);
}

function describeProgress(recording) {
  if (recording.segmented_until !== null) {
    return `processing, ${Math.floor((100 * recording.segmented_until) / recording.duration)}%`;
  }
  return `${recording.checked_count}/${recording.line_count} checked`;
}

function getCollectionList(name) {
  if (!name) return getElement("recordings");
  if (!collections.has(name)) {
    const details = createElement("details", {}, createElement("summary", { dir: "auto" }), createElement("ul"));
    getElement("recordings").append(createElement("li", {}, details));
    collections.set(name, details);
  }
  return collections.get(name).lastElementChild;
}

function createItem({ key, collection }) {
  const button = createButton(createElement("bdi"), async () => {
    setDrawerOpen(false);
    await openRecording(key);
    selectLine(session.selectedId, { focus: matchMedia("(pointer: fine)").matches });
  });
  button.append(createElement("small"));
  getCollectionList(collection).append(createElement("li", {}, button));
  return button;
}

function renderList() {
  const titles = createTitles();
  for (const [key, button] of items) {
    if (titles.has(key)) continue;
    button.parentElement.remove();
    items.delete(key);
  }
  for (const recording of project.recordings) {
    if (!items.has(recording.key)) items.set(recording.key, createItem(recording));
    const button = items.get(recording.key);
    setText(button.firstChild, (recording.collection && recording.first_text) || titles.get(recording.key));
    setText(button.lastChild, `${formatTime(recording.duration)} · ${describeProgress(recording)}`);
    if (button.ariaCurrent !== String(recording.key === session.key))
      button.ariaCurrent = recording.key === session.key;
  }
  for (const [name, details] of collections) {
    const count = details.lastElementChild.childElementCount;
    setText(details.firstElementChild, `${name} (${count})`);
    details.parentElement.hidden = !count;
  }
  setText(getElement("name"), titles.get(session.key) ?? "");
}

function renderHeader() {
  const recording = findRecording(session.key);
  document.body.classList.toggle("has-recording", Boolean(recording));
  if (!recording) return;
  const sumSeconds = (lines) => lines.reduce((total, line) => total + line.end - line.start, 0);
  const checkedSeconds = sumSeconds(session.lines.filter((line) => line.checked));
  const parts = [
    formatCount(session.lines.length, "line"),
    `${formatDuration(checkedSeconds)} of ${formatDuration(sumSeconds(session.lines))} checked`,
  ];
  if (recording.segmented_until !== null) parts.push(describeProgress(recording));
  else if (recording.task_count > 1) parts.push(`${recording.task_count} being updated`);
  setText(getElement("summary"), parts.join(" · "));
  setText(getElement("warning"), recording.warning);
  const emptyMessage =
    recording.segmented_until === null ? "No speech was found. Drag on the waveform to add a line." : "Finding speech…";
  setText(getElement("no-lines"), session.lines.length ? "" : emptyMessage);
}

getElement("formats").onclick = async ({ target }) => {
  if (!target.dataset.format) return;
  const { key } = session;
  getElement("formats").hidePopover();
  await requireSavedEdits();
  const { filename, text } = await fetchJson(`recordings/${key}/download?format=${target.dataset.format}`);
  saveFile(new Blob([text], { type: "application/octet-stream" }), filename);
  if (findRecording(key)?.segmented_until !== null) showHint("The file ends where processing has reached.");
};

getElement("delete-recording").onclick = async () => {
  if (!confirm(`Delete ${getElement("name").textContent} and its corrections from the server?`)) return;
  await flushEdits();
  await sendRequest(`recordings/${session.key}`, "DELETE");
  await refreshProject();
};

getElement("menu").onclick = () => setDrawerOpen(!document.body.classList.contains("drawer-open"));
getElement("scrim").onclick = () => setDrawerOpen(false);

subscribe(["project", "open"], renderList);
subscribe(["project", "open", "lines"], renderHeader);
subscribe(["open"], () => {
  const details = items.get(session.key)?.closest("details");
  if (details) details.open = true;
  document.title = session.key ? `${getElement("name").textContent} · newtongue` : "newtongue";
});
