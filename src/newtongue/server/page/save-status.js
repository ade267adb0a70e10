// Shows whether every edit is saved, and asks what to do with those that the server rejected.
import { createElement, formatCount, formatTime, getElement, setText } from "./dom.js";
import { subscribe } from "./events.js";
import { hideNotice, showNotice } from "./notices.js";
import { discardGroup, listEntries, outbox, overwriteConflicts } from "./outbox.js";
import { findRecording } from "./project.js";

// By group, the rejection that its notice describes.
const shownRejections = new Map();

const describeLine = (label, line) =>
  createElement("p", {}, `${label}: `, line ? createElement("bdi", {}, line.text || "(empty)") : "(deleted)");

function showRejection(group, entries) {
  const { key, rejection } = entries[0];
  const name = findRecording(key)?.name ?? "a deleted recording";
  const ownLines = entries.map(({ line }) => describeLine("This tab", line));
  if (!rejection.conflicts) {
    const actions = { "Discard the change": () => discardGroup(group) };
    showNotice(group, [`Not saved in ${name}: ${rejection.message}`, ...ownLines], { isError: true, actions });
    return;
  }
  const storedLines = Object.values(rejection.conflicts);
  const start = [...storedLines, ...entries.map(({ line }) => line)].find(Boolean).start;
  const content = [
    `The line at ${formatTime(start)} in ${name} was also changed elsewhere.`,
    ...storedLines.map((line) => describeLine("Saved", line)),
    ...ownLines,
  ];
  const actions = { "Keep mine": () => overwriteConflicts(group), "Use the saved one": () => discardGroup(group) };
  showNotice(group, content, { isError: true, actions });
}

function renderStatus() {
  const entries = listEntries();
  const rejected = Map.groupBy(
    entries.filter(({ rejection }) => rejection),
    ({ group }) => group,
  );
  for (const group of shownRejections.keys()) {
    if (entries.some((entry) => entry.group === group)) continue;
    hideNotice(group);
    shownRejections.delete(group);
  }
  for (const [group, groupEntries] of rejected) {
    if (shownRejections.get(group) !== groupEntries[0].rejection) showRejection(group, groupEntries);
    shownRejections.set(group, groupEntries[0].rejection);
  }
  const hasFailed = entries.length > 0 && Boolean(outbox.error || rejected.size);
  const status = getElement("save-status");
  setText(
    status,
    hasFailed ? `${formatCount(entries.length, "change")} not saved` : entries.length ? "Saving…" : "Saved",
  );
  status.title = (hasFailed && outbox.error?.message) || "";
  status.classList.toggle("error", hasFailed);
  if (outbox.error?.status >= 500) showNotice("save", `Not saved: ${outbox.error.message}`, { isError: true });
  else if (!entries.length) hideNotice("save");
}

subscribe(["outbox"], renderStatus);
