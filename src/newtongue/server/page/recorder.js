// The microphone. Event: "recorder", whenever its state changes.
import { createId, formatTime, getElement, setText } from "./dom.js";
import { emit, subscribe } from "./events.js";
import { announceRecordings } from "./imports.js";
import { requireLanguage } from "./languages.js";
import { showHint } from "./notices.js";
import { stopAudio } from "./player.js";
import { getLanguage } from "./project.js";
import { deleteTake, storeChunk, storeTake, submitTake } from "./takes.js";

const CHUNK_MS = 250;
// A shorter take is the second click of a double click.
const MIN_TAKE_MS = 500;
const BITS_PER_SECOND = 128_000;
const CONSTRAINTS = { audio: { echoCancellation: false, noiseSuppression: false, autoGainControl: false } };

let recorder = null;
let isStarting = false;
let isStartCanceled = false;
let startTime = 0;

const getRecordedSeconds = () => (recorder ? (performance.now() - startTime) / 1000 : null);

export function stopRecording() {
  isStartCanceled = true;
  if (recorder?.state === "recording") recorder.stop();
}

async function openMicrophone() {
  if (!navigator.mediaDevices) throw new Error("Browsers record only on localhost or over HTTPS.");
  return navigator.mediaDevices.getUserMedia(CONSTRAINTS).catch((error) => {
    throw new Error(`The microphone is not available (${error.message}). Check the browser's permission for it.`);
  });
}

// Starts or stops a take. `details` has the `sentence` that is read and its `speaker`, if any.
export async function toggleRecording(details = {}) {
  if (recorder) return stopRecording();
  if (isStarting) return;
  [isStarting, isStartCanceled] = [true, false];
  let stream;
  const closeMicrophone = () => {
    for (const track of stream?.getTracks() ?? []) track.stop();
  };
  try {
    if (!(await requireLanguage())) return;
    stopAudio();
    stream = await openMicrophone();
    if (!isStartCanceled) startTake(stream, details, closeMicrophone);
  } finally {
    isStarting = false;
    if (!recorder) closeMicrophone();
  }
}

function startTake(stream, { sentence = "", speaker = "" }, closeMicrophone) {
  const mimeType = ["audio/webm", "audio/ogg", "audio/mp4"].find((type) => MediaRecorder.isTypeSupported(type));
  const name = `${new Date().toLocaleString("sv").replaceAll(":", ".")}.${mimeType.split("/")[1]}`;
  const take = { id: createId(), name, language: getLanguage(), sentence, speaker, chunks: [] };
  const mediaRecorder = new MediaRecorder(stream, { mimeType, audioBitsPerSecond: BITS_PER_SECOND });
  // If storage fails, the take is still in memory.
  const writes = [storeTake(take).catch(() => {})];
  mediaRecorder.ondataavailable = ({ data }) => {
    writes.push(storeChunk(take.id, take.chunks.length, data).catch(() => {}));
    take.chunks.push(data);
    emit("recorder");
  };
  mediaRecorder.onstop = async () => {
    const isTooShort = performance.now() - startTime < MIN_TAKE_MS;
    closeMicrophone();
    recorder = null;
    const submission = isTooShort ? null : submitTake(take);
    emit("recorder");
    if (submission) return;
    showHint("The take was shorter than half a second, and was not kept.");
    await Promise.all(writes);
    await deleteTake(take.id);
  };
  mediaRecorder.start(CHUNK_MS);
  [recorder, startTime] = [mediaRecorder, performance.now()];
  emit("recorder");
}

export function renderRecordButton(button) {
  const seconds = getRecordedSeconds();
  setText(button, seconds === null ? "Record" : `Stop (${formatTime(seconds)})`);
  button.classList.toggle("recording", seconds !== null);
}

const recordButtons = [getElement("record"), getElement("welcome-record")];
for (const button of recordButtons) button.onclick = () => toggleRecording();

subscribe(["recorder"], () => recordButtons.forEach(renderRecordButton));
subscribe(["takes"], (take) => take?.key && !take.sentence && announceRecordings([take.key]));
addEventListener("beforeunload", (event) => recorder && event.preventDefault());
