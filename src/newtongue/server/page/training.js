// The training dialog: what `check` finds in the data, then the job's progress and result.
import { fetchJson, sendRequest } from "./api.js";
import { createButton, createElement, formatCount, formatDuration, formatPercent, getElement, setText } from "./dom.js";
import { subscribe } from "./events.js";
import { drawLearningCurve } from "./learning-curve.js";
import { openDialog, showHint } from "./notices.js";
import { requireSavedEdits } from "./outbox.js";
import { getLanguage, project, refreshProject } from "./project.js";
import { getSelectedLine, openRecording, selectLine } from "./session.js";

const dialog = getElement("training-dialog");
const minutesInput = getElement("minutes");

let dialogLanguage = "";
let renderedStatus = "";

const getTrainingLanguage = () => getLanguage() || getSelectedLine()?.language || Object.keys(project.languages)[0];
const createParagraph = (...content) => createElement("p", {}, ...content);

function createProblemItem({ key, id, origin, message }) {
  const showLine = async () => {
    dialog.close();
    await openRecording(key);
    selectLine(id, { focus: true });
  };
  const link = key ? [createButton(origin, showLine, { className: "link" }), " "] : [];
  return createElement("li", {}, ...link, describeOptions(message));
}

// The remedies of `check` name options of the command, which are fields on this page.
const describeOptions = (message) =>
  message
    .replaceAll("--letters", "“Letters”")
    .replaceAll("--keep-case", "“Keep capitals”")
    .replaceAll("--time", "time");

function renderReport(report) {
  const removed = Object.entries(report.removed).map(([text, count]) => `${text} (${count})`);
  const content = [
    createParagraph(
      createElement("b", {}, `${formatCount(report.line_count, "line")}, ${formatDuration(report.seconds)}`),
      " that you wrote, corrected or checked.",
    ),
    report.draft_count && createParagraph(`Left out as machine drafts: ${formatCount(report.draft_count, "line")}.`),
    report.overlap_count &&
      createParagraph(`Left out for overlapping speech: ${formatCount(report.overlap_count, "line")}.`),
    createParagraph("Letters: ", createElement("bdi", {}, report.alphabet.toSorted().join(" "))),
    removed.length && createParagraph("Not learned: ", createElement("bdi", {}, removed.join("  "))),
    createParagraph(
      report.problem_count ? `${formatCount(report.problem_count, "problem")}:` : "No problems were found.",
    ),
    report.problem_count && createElement("ul", { className: "problems" }, ...report.problems.map(createProblemItem)),
  ];
  getElement("check-report").replaceChildren(...content.filter(Boolean));
}

async function openTraining() {
  dialogLanguage = project.training.state === "running" ? project.training.language : getTrainingLanguage();
  setText(getElement("training-title"), `Train ${dialogLanguage}`);
  getElement("check-report").replaceChildren("Checking the lines…");
  renderedStatus = "";
  renderTraining();
  openDialog("training-dialog");
  try {
    await requireSavedEdits();
    renderReport(await fetchJson(`languages/${encodeURIComponent(dialogLanguage)}/check`));
  } catch (error) {
    getElement("check-report").replaceChildren(error.message);
  }
}

function describeResult({
  cer,
  wer,
  cer_before: cerBefore,
  greedy_cers: greedyCers,
  validation_count: count,
  skipped,
}) {
  if (cer === null) return ["The model was saved just before the job was canceled."];
  const before = cerBefore === null ? "" : ` (${formatPercent(cerBefore)} before)`;
  const content = [
    createParagraph(
      createElement("b", {}, `${formatPercent(cer)} of characters wrong${before}`),
      `, and ${formatPercent(wer)} of words.`,
    ),
    createParagraph(`Measured on ${formatCount(count, "held-out line")}, with the decoder that writes your drafts.`),
  ];
  if (cerBefore === null && greedyCers[0] !== null) {
    const [from, to] = greedyCers.map(formatPercent);
    content.push(createParagraph(`Without the language model: ${from} before, ${to} after.`));
  }
  if (skipped.length) {
    const items = skipped.map((message) => createElement("li", {}, message));
    content.push(
      createParagraph(`Skipped ${formatCount(skipped.length, "line")}:`),
      createElement("ul", { className: "problems" }, ...items),
    );
  }
  return content;
}

function renderSidebar() {
  const { state, fraction } = project.training;
  const label = state === "running" ? project.training.language : getTrainingLanguage();
  const language = project.languages[label];
  getElement("training-summary").hidden = !project.is_trainable || !language;
  if (!language) return;
  const score = language.cer === null ? "" : ` · ${formatPercent(language.cer)} CER`;
  setText(getElement("usable-audio"), `${formatDuration(language.usable_seconds)} to train on${score}`);
  const hasFailed = state === "failed" && project.training.language === label;
  const idleLabel = hasFailed ? "Training failed…" : `Train ${label}…`;
  setText(
    getElement("open-training"),
    state === "running" ? `Training ${label}, ${Math.floor(100 * fraction)}%` : idleLabel,
  );
}

function renderTraining() {
  renderSidebar();
  const isTrained = project.languages[dialogLanguage]?.is_trained;
  const signature = JSON.stringify([project.training, project.can_undo, isTrained]);
  if (signature === renderedStatus) return;
  renderedStatus = signature;
  const status = project.training.language === dialogLanguage ? project.training : { state: "idle", curve: [] };
  const { state } = status;
  const visibility = {
    "training-controls": state !== "running",
    "training-progress": state === "running",
    "cancel-training": state === "running",
    "restart-training": state === "blocked",
    "undo-training": state === "done" && project.can_undo,
    redraft: state !== "running" && isTrained,
    curve: status.curve.length > 0,
  };
  for (const [id, isVisible] of Object.entries(visibility)) getElement(id).hidden = !isVisible;
  getElement("training-progress").value = status.fraction ?? 0;
  if (status.curve.length) drawLearningCurve(getElement("curve").querySelector("svg"), status.curve);
  const messages = { canceled: "Canceled. The model is unchanged.", undone: "The model is as it was before training." };
  const output = getElement("training-status");
  output.replaceChildren(
    ...(state === "done" ? describeResult(status) : [messages[state] ?? describeOptions(status.message ?? "")]),
  );
  output.classList.toggle("error", state === "failed" || state === "blocked");
}

async function sendCommand(path, body) {
  dialog.querySelector(".dialog-error").replaceChildren();
  await sendRequest(path, "POST", body);
  await refreshProject();
}

async function startTraining(restart) {
  if (!minutesInput.reportValidity()) return;
  await requireSavedEdits();
  await sendCommand("training", { language: dialogLanguage, minutes: minutesInput.valueAsNumber, restart });
}

getElement("open-training").onclick = openTraining;
getElement("train").onclick = () => startTraining(false);
getElement("restart-training").onclick = () => startTraining(true);
getElement("cancel-training").onclick = () => sendCommand("training/cancel");
getElement("undo-training").onclick = () => sendCommand("training/undo");
getElement("redraft").onclick = async () => {
  await requireSavedEdits();
  const { count } = await fetchJson(`languages/${encodeURIComponent(dialogLanguage)}/drafts`, "POST");
  dialog.close();
  showHint(`Drafting ${formatCount(count, "line")} again. Edited and checked lines stay as they are.`);
  await refreshProject();
};

subscribe(["poll", "project", "open"], renderTraining);
