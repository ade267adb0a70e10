// The server's state: languages, recordings and training. It is polled, and a failed request is simply repeated.
// Events: "project" after a change, and "poll" after every successful request.
import { fetchJson, sendRequest } from "./api.js";
import { emit } from "./events.js";

const IDLE_POLL_MS = 1000;
const BUSY_POLL_MS = 300;

export const project = { version: "", languages: {}, recordings: [], training: { state: "idle" }, errors: [] };

let lastRequest = Promise.resolve();

export const findRecording = (key) => project.recordings.find((recording) => recording.key === key);

export const isBusy = (recording) => recording.segmented_until !== null || recording.task_count > 0;

// Returns the language of new recordings and of training. It is empty if the model is to identify it.
export function getLanguage() {
  const stored = localStorage.getItem(`language:${project.id}`);
  const labels = Object.keys(project.languages);
  if (labels.includes(stored)) return stored;
  return canIdentify() ? "" : (labels[0] ?? "");
}

export const canIdentify = () =>
  project.is_trainable && Object.values(project.languages).filter((language) => language.is_trained).length > 1;

export function setLanguage(label) {
  localStorage.setItem(`language:${project.id}`, label);
  emit("project");
}

export async function updateLanguage(label, changes) {
  await sendRequest(`languages/${encodeURIComponent(label)}`, "PATCH", changes);
  await refreshProject();
}

// Requests are serialized, so that an earlier state cannot replace a later one.
export function refreshProject() {
  const request = lastRequest.then(async () => {
    const path = `state?version=${encodeURIComponent(project.version)}`;
    const state = await fetchJson(path, "GET", undefined, { hasTimeout: true });
    Object.assign(project, state);
    if (state.recordings) emit("project");
    emit("poll");
  });
  lastRequest = request.catch(() => {});
  return request;
}

// Calls `onResult` with the error of each request, or with null.
export async function pollProject(onResult) {
  onResult(
    await refreshProject().then(
      () => null,
      (error) => error,
    ),
  );
  const isActive = project.training.state === "running" || project.recordings.some(isBusy);
  setTimeout(pollProject, isActive ? BUSY_POLL_MS : IDLE_POLL_MS, onResult);
}
