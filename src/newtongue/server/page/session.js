// The open recording. `session.lines` is the server's lines with this tab's unconfirmed edits, sorted by time.
// Events: "open", "lines", "peaks" and "select".
import { fetchJson, sendRequest } from "./api.js";
import { emit, subscribe } from "./events.js";
import { enqueueEdits, knownRevisions, listEntries } from "./outbox.js";
import { findRecording } from "./project.js";

export const session = { key: null, duration: 0, lines: [], selectedId: null, peaks: new Uint8Array(), audioUrl: "" };

let storedLines = new Map();
let requestedKey = null;
let isSynchronizing = false;

export const findLine = (id) => session.lines.find((line) => line.id === id);
export const getSelectedLine = () => findLine(session.selectedId);
export const getSelectedIndex = () => session.lines.findIndex((line) => line.id === session.selectedId);

// `options.focus` moves the keyboard focus to the line's text, and `options.range` selects characters in it.
export function selectLine(id, options = {}) {
  session.selectedId = id ?? null;
  emit("select", options);
}

// `changes` maps line identifiers to their new content, or to null for a deletion.
export function writeLines(changes) {
  const edits = [...changes].map(([id, line]) => ({ id, line, storedVersion: storedLines.get(id)?.version ?? null }));
  enqueueEdits(session.key, edits);
}

function rebuildLines() {
  const lines = new Map(storedLines);
  for (const { key, id, line } of listEntries()) {
    if (key !== session.key) continue;
    if (line) lines.set(id, line);
    else lines.delete(id);
  }
  session.lines = [...lines.values()].sort((left, right) => left.start - right.start || left.end - right.end);
  emit("lines");
  if (!getSelectedLine() && session.lines.length && session.selectedId === null) selectLine(session.lines[0].id);
}

function applyResponse({ key, since, revision, line_ids: ids, lines }) {
  const knownRevision = knownRevisions.get(key) ?? -1;
  if (key !== session.key || revision <= knownRevision || since > knownRevision) return;
  for (const line of lines) storedLines.set(line.id, line);
  storedLines = new Map(ids.map((id) => [id, storedLines.get(id)]));
  knownRevisions.set(key, revision);
  rebuildLines();
}

const fetchPeaks = async (key) => new Uint8Array(await (await sendRequest(`recordings/${key}/peaks`)).arrayBuffer());

// Opens the recording `key`, or with null, closes the open one.
export async function openRecording(key) {
  requestedKey = key;
  if (key === session.key) return;
  const [response, peaks] = key ? await Promise.all([fetchJson(`recordings/${key}`), fetchPeaks(key)]) : [];
  if (requestedKey !== key) return;
  emit("close");
  storedLines = new Map(response?.lines.map((line) => [line.id, line]));
  knownRevisions.clear();
  knownRevisions.set(key, response?.revision);
  const duration = findRecording(key)?.duration ?? 0;
  Object.assign(session, { key, duration, peaks, audioUrl: response?.audio_url, selectedId: undefined });
  rebuildLines();
  session.selectedId = null;
  history.replaceState(null, "", key ? `#${key}` : location.pathname);
  emit("open");
}

// Fetches what the model or another tab has changed. With `isForced`, also the audio URL, which depends on the token.
export async function synchronizeRecording(isForced = false) {
  const { key } = session;
  const recording = findRecording(key);
  if (!recording || (isSynchronizing && !isForced)) return;
  isSynchronizing = true;
  try {
    const since = knownRevisions.get(key);
    if (isForced || recording.revision > since) {
      const response = await fetchJson(`recordings/${key}?since=${since}`, "GET", undefined, { hasTimeout: true });
      if (key === session.key) session.audioUrl = response.audio_url;
      applyResponse({ key, since, ...response });
    }
    if (recording.has_peaks && !session.peaks?.length) {
      const peaks = await fetchPeaks(key);
      if (key === session.key) session.peaks = peaks;
      emit("peaks");
    }
  } catch {
    // The next poll repeats the request.
  } finally {
    isSynchronizing = false;
  }
}

subscribe(["poll"], () => synchronizeRecording());
subscribe(["response"], applyResponse);
subscribe(["outbox"], rebuildLines);
