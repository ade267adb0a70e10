// Microphone takes that the server has not confirmed. They are written to IndexedDB while they are being recorded, so
// they survive a reload, and are uploaded until the server has them. Event: "takes", with any take that was stored.
import { fetchJson } from "./api.js";
import { saveFile } from "./dom.js";
import { emit, subscribe } from "./events.js";
import { hideNotice, showNotice } from "./notices.js";
import { project, refreshProject } from "./project.js";
import { listOpenTabs, tabId } from "./tabs.js";

const STORE_NAME = "chunks";

// Complete takes by identifier. Each has `id`, `name`, `language`, `sentence`, `speaker` and `chunks`.
const pendingTakes = new Map();
let isUploading = false;

const awaitRequest = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

const openRequest = indexedDB.open("takes");
openRequest.onupgradeneeded = () => openRequest.result.createObjectStore(STORE_NAME);
const database = awaitRequest(openRequest);

const accessStore = async (action) =>
  awaitRequest(action((await database).transaction(STORE_NAME, "readwrite").objectStore(STORE_NAME)));

// Keys are `[takeId, index]`. Index -1 holds the take's description.
const getChunkRange = (id) => IDBKeyRange.bound([id, -1], [id, Number.POSITIVE_INFINITY]);

export const hasPendingSentence = (sentence) => [...pendingTakes.values()].some((take) => take.sentence === sentence);

export const storeTake = ({ chunks: _, ...take }) =>
  accessStore((store) => store.put({ ...take, tabId, projectId: project.id }, [take.id, -1]));

export const storeChunk = (id, index, blob) => accessStore((store) => store.put(blob, [id, index]));

export async function deleteTake(id) {
  await accessStore((store) => store.delete(getChunkRange(id))).catch(() => {});
  pendingTakes.delete(id);
  hideNotice(id);
  emit("takes");
}

export function submitTake(take) {
  pendingTakes.set(take.id, take);
  emit("takes");
  return uploadTakes();
}

async function uploadTake(take) {
  const { id, name, language, sentence, speaker } = take;
  const blob = new Blob(take.chunks);
  try {
    const query = new URLSearchParams({ name, language, sentence, speaker });
    const { key } = await fetchJson(`uploads/takes/${id}?${query}`, "PUT", blob);
    await refreshProject();
    await deleteTake(id);
    emit("takes", { ...take, key });
  } catch (error) {
    take.isRejected = [400, 413].includes(error.status);
    if (take.error === error.message) return;
    take.error = error.message;
    const outcome = take.isRejected ? "" : " It is kept in this browser, and will be sent again.";
    const actions = { "Save as a file": () => saveFile(blob, name), Discard: () => deleteTake(id) };
    showNotice(id, `The recording ${name} is not on the server. ${error.message}${outcome}`, {
      isError: true,
      actions,
    });
    emit("takes", { error });
  }
}

async function uploadTakes() {
  if (isUploading) return;
  isUploading = true;
  for (const take of pendingTakes.values()) if (!take.isRejected) await uploadTake(take);
  isUploading = false;
}

async function adoptTakes() {
  const keys = await accessStore((store) => store.getAllKeys());
  for (const key of keys.filter(([id, index]) => index < 0 && !pendingTakes.has(id))) {
    const take = await accessStore((store) => store.get(key));
    if (take?.projectId !== project.id || (await listOpenTabs()).has(take.tabId)) continue;
    await storeTake(take);
    const [, ...chunks] = await accessStore((store) => store.getAll(getChunkRange(take.id)));
    if (chunks.length) pendingTakes.set(take.id, { ...take, chunks });
    else await deleteTake(take.id);
  }
}

subscribe(["poll"], async () => {
  // Without IndexedDB, takes are still uploaded from memory.
  await adoptTakes().catch(() => {});
  await uploadTakes();
});
