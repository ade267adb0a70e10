// Edits that the server has not confirmed. They are kept in localStorage, and are sent until it does.
// The edits of one operation, such as a merge, share a `group`, which the server applies whole or not at all.
// Events: "outbox" after a change, and "response" with the server's lines.
import { fetchJson } from "./api.js";
import { createId } from "./dom.js";
import { emit, subscribe } from "./events.js";
import { findRecording, project } from "./project.js";
import { canListTabs, listOpenTabs, tabId } from "./tabs.js";

const SAVE_DELAY_MS = 300;

const entries = new Map();
// By recording key, the revision that the page has. The server answers with the lines that changed after it.
export const knownRevisions = new Map();
export const outbox = { error: null, isStored: true };

let saveTimer;
let activeFlush = null;
let hasAdopted = false;

const getEntryName = ({ key, id }) => `${key}/${id}`;
const getStorageKey = (entry) => `edit:${tabId}:${getEntryName(entry)}`;

export const listEntries = () => [...entries.values()];
const listGroup = (group) => listEntries().filter((entry) => entry.group === group);

function storeEntry(entry) {
  entries.set(getEntryName(entry), entry);
  try {
    localStorage.setItem(getStorageKey(entry), JSON.stringify({ ...entry, rejection: undefined }));
  } catch {
    outbox.isStored = false;
  }
}

function removeEntry(entry) {
  entries.delete(getEntryName(entry));
  localStorage.removeItem(getStorageKey(entry));
  if (!entries.size) outbox.isStored = true;
}

// Each change is `{id, line, storedVersion}`. `line` is null for a deletion, and `storedVersion` for a new line.
export function enqueueEdits(key, changes) {
  const previousEntries = changes.map(({ id }) => entries.get(getEntryName({ key, id })));
  const groups = new Set(previousEntries.filter(Boolean).map((entry) => entry.group));
  const [group = createId()] = groups;
  for (const entry of listEntries()) {
    if (groups.has(entry.group)) storeEntry({ ...entry, group, rejection: undefined });
  }
  changes.forEach(({ id, line, storedVersion }, index) => {
    const previous = previousEntries[index];
    const bases = previous ? [...previous.bases, previous.line ? previous.version : null] : [storedVersion];
    storeEntry({ projectId: project.id, key, id, line, version: createId(), bases, group });
  });
  clearTimeout(saveTimer);
  saveTimer = setTimeout(flushEdits, SAVE_DELAY_MS);
  emit("outbox");
}

// Resolves when every edit has been confirmed or rejected, or when a request has failed.
export function flushEdits() {
  activeFlush ??= sendGroups().finally(() => {
    activeFlush = null;
  });
  return activeFlush;
}

// Throws unless the server has every edit.
export async function requireSavedEdits() {
  await flushEdits();
  if (entries.size) throw new Error("Some changes are not saved yet, so they would be missing from the result.");
}

async function sendGroups() {
  outbox.error = null;
  while (!outbox.error) {
    const entry = listEntries().find(({ rejection }) => !rejection);
    if (!entry) return;
    await sendGroup(entry.key, listGroup(entry.group));
    emit("outbox");
  }
}

async function sendGroup(key, sentEntries) {
  const since = knownRevisions.get(key) ?? Number.MAX_SAFE_INTEGER;
  const body = sentEntries.map(({ id, version, bases, line }) => ({ id, version, bases, line }));
  const listCurrent = () => sentEntries.map((entry) => entries.get(getEntryName(entry)));
  const reject = (rejection) => {
    for (const entry of listGroup(listCurrent()[0]?.group)) entry.rejection = rejection;
  };
  try {
    const options = { keepalive: true, hasTimeout: true };
    const response = await fetchJson(`recordings/${key}/edits?since=${since}`, "POST", body, options);
    if (Object.keys(response.conflicts).length) reject({ conflicts: response.conflicts });
    else {
      for (const [index, current] of listCurrent().entries()) {
        const sent = sentEntries[index];
        if (current?.version === sent.version) removeEntry(current);
        else if (current) storeEntry({ ...current, bases: current.bases.slice(sent.bases.length) });
      }
    }
    emit("response", { key, since, ...response });
  } catch (error) {
    if ([400, 404, 413].includes(error.status)) reject({ message: error.message });
    else outbox.error = error;
  }
}

// Sends a rejected group again, on top of the lines with which it conflicts.
export function overwriteConflicts(group) {
  for (const entry of listGroup(group)) {
    const stored = entry.rejection?.conflicts?.[entry.id];
    const bases = stored === undefined ? entry.bases : [stored?.version ?? null];
    storeEntry({ ...entry, bases, rejection: undefined });
  }
  emit("outbox");
  return flushEdits();
}

export function discardGroup(group) {
  listGroup(group).forEach(removeEntry);
  emit("outbox");
}

async function adoptEntries() {
  const openTabs = await listOpenTabs();
  for (const storageKey of Object.keys(localStorage)) {
    const [prefix, owner, name] = storageKey.split(":");
    if (prefix !== "edit" || openTabs.has(owner) || entries.has(name)) continue;
    const entry = JSON.parse(localStorage.getItem(storageKey));
    if (!entry || (entry.projectId !== project.id && !findRecording(entry.key))) continue;
    storeEntry(entry);
    localStorage.removeItem(storageKey);
    emit("outbox");
  }
}

subscribe(["poll"], async () => {
  if (canListTabs || !hasAdopted) await adoptEntries();
  const isFirstPoll = !hasAdopted;
  hasAdopted = true;
  if (entries.size || isFirstPoll) flushEdits();
});

addEventListener("pagehide", flushEdits);
addEventListener("beforeunload", (event) => {
  if (entries.size && (outbox.error || !outbox.isStored)) event.preventDefault();
});
