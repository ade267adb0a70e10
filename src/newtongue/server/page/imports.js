// Files that are dropped or chosen. Each succeeds or fails by itself.
import { fetchJson, sendRequest } from "./api.js";
import { createElement, createId, formatCount, getElement } from "./dom.js";
import { requireLanguage } from "./languages.js";
import { hideNotice, showError, showNotice } from "./notices.js";
import { getLanguage, project, refreshProject } from "./project.js";
import { openRecording, session } from "./session.js";

const MAX_LISTED_PROBLEMS = 8;

// The server keeps the files that wait for a tier or for their audio under this identifier.
const importId = createId();
const chosenTiers = {};
let lastImport = Promise.resolve();

// Imports are serialized, so that none reads a file that another is still uploading.
function enqueueImport(files) {
  lastImport = lastImport.then(() => importFiles(files)).catch(showError);
}

// Opens a new recording only if none is open, so that it never interrupts typing.
export async function announceRecordings(keys) {
  await refreshProject();
  if (!keys.length) return;
  if (!session.key) return openRecording(keys[0]);
  if (session.key === keys[0]) return;
  const actions = {
    Open: () => {
      hideNotice("added");
      return openRecording(keys[0]);
    },
  };
  showNotice("added", `Added ${formatCount(keys.length, "recording")}.`, { actions, timeoutMs: 15_000 });
}

// Each of `files` is `{name, file}`, where `name` is the path within the drop.
async function importFiles(files) {
  if (!(await requireLanguage())) return;
  const failures = [];
  try {
    for (const [index, { name, file }] of files.entries()) {
      showNotice("upload", `Adding ${name} (${index + 1} of ${files.length})…`, { isPersistent: true });
      if (file.size > project.upload_limit_bytes) {
        failures.push(
          `${name}: larger than ${project.upload_limit_bytes / 1e6} MB; restart with a higher --upload-limit`,
        );
        continue;
      }
      await sendRequest(`uploads/imports/${importId}?${new URLSearchParams({ name })}`, "PUT", file).catch((error) =>
        failures.push(`${name}: ${error.message}`),
      );
    }
    const body = { language: getLanguage(), tiers: chosenTiers };
    const { keys, problems } = await fetchJson(`imports/${importId}`, "POST", body);
    showPendingFiles(problems.filter((problem) => problem.is_pending));
    failures.push(...problems.filter((problem) => !problem.is_pending).map(({ message }) => message));
    await announceRecordings(keys);
  } finally {
    hideNotice("upload");
    if (failures.length) showNotice(createId(), createMessageList(failures), { isError: true });
  }
}

function createMessageList(messages) {
  const paragraphs = messages.map((message) => createElement("p", {}, message));
  const rest = paragraphs.splice(MAX_LISTED_PROBLEMS);
  const summary = createElement("summary", {}, `${rest.length} more`);
  return rest.length ? [...paragraphs, createElement("details", {}, summary, ...rest)] : paragraphs;
}

function createTierChoice({ file, message, tiers }) {
  const checkboxes = Object.keys(tiers).map((value) => createElement("input", { type: "checkbox", value }));
  const labels = checkboxes.map((checkbox) =>
    createElement(
      "label",
      {},
      checkbox,
      createElement("b", {}, checkbox.value),
      createElement("bdi", {}, tiers[checkbox.value]),
    ),
  );
  const onchange = () => {
    chosenTiers[file] = checkboxes.filter(({ checked }) => checked).map(({ value }) => value);
  };
  const legend = createElement("legend", {}, labels.length ? `${message}. Choose the tiers with speech:` : message);
  return createElement("fieldset", { onchange }, legend, ...labels);
}

function showPendingFiles(problems) {
  if (!problems.length) return hideNotice("pending");
  const hasTiers = problems.some(({ tiers }) => Object.keys(tiers).length);
  const actions = {
    ...(hasTiers ? { Import: () => enqueueImport([]) } : { "Add the audio": () => getElement("files").click() }),
    Discard: async () => {
      await sendRequest(`imports/${importId}`, "DELETE");
      hideNotice("pending");
    },
  };
  showNotice("pending", problems.map(createTierChoice), { actions });
}

async function listEntryFiles(entry) {
  if (entry.name.startsWith(".")) return [];
  if (entry.isFile)
    return [{ name: entry.fullPath, file: await new Promise((...callbacks) => entry.file(...callbacks)) }];
  const reader = entry.createReader();
  const files = [];
  // `readEntries` returns a directory in batches, and then an empty one.
  for (;;) {
    const batch = await new Promise((...callbacks) => reader.readEntries(...callbacks));
    if (!batch.length) return files;
    files.push(...(await Promise.all(batch.map(listEntryFiles))).flat());
  }
}

async function listDroppedFiles({ items }) {
  const lists = [...items]
    .filter(({ kind }) => kind === "file")
    .map((item) => {
      const [entry, file] = [item.webkitGetAsEntry(), item.getAsFile()];
      return entry?.isDirectory ? listEntryFiles(entry) : [{ name: file.name, file }];
    });
  return (await Promise.all(lists)).flat();
}

for (const id of ["add-files", "welcome-files"]) getElement(id).onclick = () => getElement("files").click();

getElement("files").onchange = ({ target }) => {
  enqueueImport([...target.files].map((file) => ({ name: file.name, file })));
  target.value = "";
};

for (const name of ["dragover", "dragleave", "drop"]) {
  addEventListener(name, async (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dropping", name === "dragover");
    if (name === "drop") enqueueImport(await listDroppedFiles(event.dataTransfer));
  });
}
