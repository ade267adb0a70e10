// The dialog in which pasted sentences are recorded one by one. The server keeps those that remain.
import { sendRequest } from "./api.js";
import { formatCount, getElement, setText } from "./dom.js";
import { subscribe } from "./events.js";
import { requireLanguage } from "./languages.js";
import { openDialog, showError } from "./notices.js";
import { getLanguage, project, updateLanguage } from "./project.js";
import { renderRecordButton, stopRecording, toggleRecording } from "./recorder.js";
import { openRecording, session } from "./session.js";
import { hasPendingSentence } from "./takes.js";

const dialog = getElement("sentences-dialog");
const recordButton = getElement("record-sentence");

let lastTake = null;
// A sentence that is to be recorded again comes first.
let repeatedSentence = null;

const listSentences = () =>
  (project.languages[getLanguage()]?.sentences ?? []).filter((sentence) => !hasPendingSentence(sentence));

const getSentence = () => listSentences().find((sentence) => sentence === repeatedSentence) ?? listSentences()[0];

function renderDialog() {
  const sentence = getSentence();
  getElement("prompt").hidden = !sentence;
  getElement("repeat-sentence").hidden = !lastTake;
  if (!sentence) getElement("paste").open = true;
  setText(getElement("sentence"), sentence ?? "");
  setText(getElement("sentence-count"), `${formatCount(listSentences().length, "sentence")} left`);
  renderRecordButton(recordButton);
  getElement("skip-sentence").disabled = recordButton.classList.contains("recording");
}

async function openSentences() {
  if (!(await requireLanguage({ allowsIdentification: false }))) return;
  stopRecording();
  getElement("paste").open = false;
  renderDialog();
  openDialog("sentences-dialog");
  (getSentence() ? recordButton : getElement("pasted-sentences")).focus();
}

getElement("add-sentences").onclick = async () => {
  const textarea = getElement("pasted-sentences");
  await updateLanguage(getLanguage(), { added_sentences: textarea.value.split("\n") });
  textarea.value = "";
  getElement("paste").open = !getSentence();
  recordButton.focus();
};

getElement("skip-sentence").onclick = () => updateLanguage(getLanguage(), { removed_sentences: [getSentence()] });

getElement("repeat-sentence").onclick = async () => {
  const { key, language, sentence } = lastTake;
  [lastTake, repeatedSentence] = [null, sentence];
  await sendRequest(`recordings/${key}`, "DELETE");
  await updateLanguage(language, { added_sentences: [sentence] });
  recordButton.focus();
};

recordButton.onclick = () =>
  toggleRecording({ sentence: getSentence(), speaker: getElement("sentence-speaker").value });
for (const id of ["read-sentences", "welcome-sentences"]) getElement(id).onclick = openSentences;

dialog.addEventListener("close", () => {
  stopRecording();
  if (lastTake && !session.key) openRecording(lastTake.key);
});

subscribe(["project", "recorder"], renderDialog);
subscribe(["takes"], (take) => {
  if (take?.sentence) {
    lastTake = take;
    dialog.querySelector(".dialog-error").replaceChildren();
  }
  if (take?.error && dialog.open) showError(take.error);
  renderDialog();
});
