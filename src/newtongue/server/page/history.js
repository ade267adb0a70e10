// Undo and redo for the open recording. The browser's own history would not survive a row's leaving the viewport.
import { subscribe } from "./events.js";
import { isReplaceable, normalizeText } from "./lines.js";
import { showHint } from "./notices.js";
import { findLine, selectLine, writeLines } from "./session.js";

const MAX_STEP_COUNT = 500;
// Keystrokes in one line that are less than this apart form one step.
const TYPING_PAUSE_MS = 800;

let undoSteps = [];
let redoSteps = [];

// `changes` maps line identifiers to their new content, or to null for a deletion.
export function editLines(changes, { isTyping = false } = {}) {
  const [id] = changes.keys();
  const last = undoSteps.at(-1);
  const time = performance.now();
  if (isTyping && last?.isTyping && last.after.has(id) && time - last.time < TYPING_PAUSE_MS) {
    Object.assign(last, { after: changes, time });
  } else {
    const before = new Map([...changes.keys()].map((lineId) => [lineId, findLine(lineId) ?? null]));
    undoSteps = [...undoSteps.slice(-MAX_STEP_COUNT), { before, after: changes, isTyping, time }];
  }
  redoSteps = [];
  writeLines(changes);
}

export const updateLine = (line, fields, options) => editLines(new Map([[line.id, { ...line, ...fields }]]), options);

// A new draft by the model is no obstacle to undoing, but another person's text is.
function isUnchanged(id, expected) {
  const line = findLine(id);
  if (!line || !expected) return !line && !expected;
  return isReplaceable(line) || normalizeText(line.text) === normalizeText(expected.text);
}

function revertStep(source, target, verb) {
  const step = source.pop();
  if (!step) return showHint(`There is nothing to ${verb}.`);
  if (![...step.after].every(([id, line]) => isUnchanged(id, line))) {
    return showHint(`The line has since been changed elsewhere, so there is nothing to ${verb} in it.`);
  }
  target.push({ before: step.after, after: step.before });
  writeLines(step.before);
  const line = [...step.before.values()].find(Boolean);
  if (line) selectLine(line.id, { focus: true });
}

export const undoEdit = () => revertStep(undoSteps, redoSteps, "undo");
export const redoEdit = () => revertStep(redoSteps, undoSteps, "redo");

subscribe(["open"], () => {
  [undoSteps, redoSteps] = [[], []];
});
