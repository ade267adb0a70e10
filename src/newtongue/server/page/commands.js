// The editor's commands, with their shortcuts. Buttons name one in `data-command`, and the help dialog lists them.
import { createElement, getElement } from "./dom.js";
import { getSelectedTextarea, getWordAtCaret } from "./editor.js";
import { redoEdit, undoEdit } from "./history.js";
import { checkAndAdvance, goToDoubtfulWord, moveSelection, moveToRecording } from "./navigation.js";
import { openDialog } from "./notices.js";
import { addLine, deleteLine, mergeLines, setEdge, splitLine, toggleChecked, transcribeLine } from "./operations.js";
import { flushEdits } from "./outbox.js";
import { focusPalette, typeLetter } from "./palette.js";
import { changeSpeed, playLine, playWord, stopAudio, toggleLoop, togglePlayback } from "./player.js";
import { setDrawerOpen } from "./recordings.js";
import { session } from "./session.js";
import { zoomBy } from "./timeline.js";

function focusField(id) {
  getElement(id).focus();
  getElement(id).select();
}

function stopAndReturn() {
  stopAudio();
  setDrawerOpen(false);
  if (document.activeElement.closest("#workbench, header") && !document.querySelector(":popover-open")) {
    getSelectedTextarea()?.focus();
  }
}

// `[shortcut, description, handler]` by name. Alt is avoided, because it types letters on many keyboards.
const COMMANDS = {
  check: ["Enter", "Check the line, and play the next", checkAndAdvance],
  playLine: ["Shift+Enter", "Play the line", () => playLine()],
  play: ["Ctrl+Space", "Play or pause", togglePlayback],
  playWord: ["Ctrl+Shift+Space", "Play the word at the caret", () => getWordAtCaret() && playWord(getWordAtCaret())],
  stop: ["Escape", "Stop, and return to the text", stopAndReturn],
  loop: ["Ctrl+L", "Loop", toggleLoop],
  slower: ["Ctrl+,", "Slower", () => changeSpeed(-1)],
  faster: ["Ctrl+.", "Faster", () => changeSpeed(1)],
  previous: ["↑", "Previous line", () => moveSelection(-1)],
  next: ["↓", "Next line", () => moveSelection(1)],
  previousRecording: ["Ctrl+Shift+↑", "Previous recording", () => moveToRecording(-1)],
  nextRecording: ["Ctrl+Shift+↓", "Next recording", () => moveToRecording(1)],
  doubtful: ["Ctrl+D", "Next doubtful word", () => goToDoubtfulWord(1)],
  previousDoubtful: ["Ctrl+Shift+D", "Previous doubtful word", () => goToDoubtfulWord(-1)],
  find: ["Ctrl+F", "Find text", () => focusField("find")],
  time: ["Ctrl+G", "Go to a time", () => focusField("time")],
  zoomIn: ["Ctrl+↑", "Zoom in", () => zoomBy(2)],
  zoomOut: ["Ctrl+↓", "Zoom out", () => zoomBy(0.5)],
  toggleChecked: ["Ctrl+K", "Check or uncheck the line", toggleChecked],
  split: ["Ctrl+Enter", "Split at the caret or playhead", splitLine],
  merge: ["Ctrl+J", "Merge with the next line", mergeLines],
  add: ["Ctrl+I", "Add a line at the playhead", () => addLine()],
  delete: ["Ctrl+Shift+X", "Delete the line", deleteLine],
  setStart: ["Ctrl+[", "Start the line at the playhead", () => setEdge("start")],
  setEnd: ["Ctrl+]", "End the line at the playhead", () => setEdge("end")],
  speaker: ["Ctrl+U", "Set the speaker", () => focusField("line-speaker")],
  transcribe: ["Ctrl+E", "Transcribe the line again", transcribeLine],
  palette: ["Ctrl+P", "Go to the palette", focusPalette],
  undo: ["Ctrl+Z", "Undo", undoEdit],
  redo: ["Ctrl+Shift+Z", "Redo", redoEdit],
  save: ["Ctrl+S", "Save now; saving is automatic", flushEdits],
  help: ["F1", "Show the shortcuts", () => openDialog("help-dialog")],
};
const NAME_BY_SHORTCUT = new Map([
  ...Object.entries(COMMANDS).map(([name, [shortcut]]) => [shortcut, name]),
  ["Ctrl+Y", "redo"],
]);
const KEY_NAMES = { " ": "Space", ArrowUp: "↑", ArrowDown: "↓" };
const CODE_NAMES = { BracketLeft: "[", BracketRight: "]", Comma: ",", Period: "." };

function describeShortcut({ key, code, ctrlKey, metaKey, shiftKey }) {
  // On a layout whose key types no ASCII character, the key's position counts.
  const isAscii = /^[ -~]+$/.test(key) && key !== "Dead";
  const name = isAscii ? (KEY_NAMES[key] ?? key) : (CODE_NAMES[code] ?? code.replace("Key", ""));
  return `${ctrlKey || metaKey ? "Ctrl+" : ""}${shiftKey ? "Shift+" : ""}${name.length === 1 ? name.toUpperCase() : name}`;
}

// Whether a shortcut has its usual meaning in the focused element instead.
function isNative(name, target) {
  if (name === "undo" || name === "redo") return target.matches("input:not([type=checkbox])");
  if (!["check", "playLine", "previous", "next"].includes(name)) return false;
  if (!target.matches("#lines textarea")) return !target.matches("body, #line-viewport");
  const isOneRow = target.scrollHeight < 2 * Number.parseFloat(getComputedStyle(target).lineHeight);
  if (name === "previous") return !isOneRow && target.selectionStart > 0;
  return name === "next" && !isOneRow && target.selectionEnd < target.value.length;
}

addEventListener("keydown", (event) => {
  // An input method uses these keys to select characters, and AltGr is reported as Ctrl+Alt.
  if (!event.key || event.isComposing || event.altKey || !session.key) return;
  if (event.key === "Escape") stopAudio();
  if (event.defaultPrevented || document.querySelector("dialog[open]")) return;
  const digit = (event.ctrlKey || event.metaKey) && event.code.match(/^Digit([1-9])$/)?.[1];
  const name = NAME_BY_SHORTCUT.get(describeShortcut(event));
  if (!digit && (!name || isNative(name, event.target))) return;
  if (name !== "stop" || event.target.id === "find") event.preventDefault();
  if (digit) typeLetter(digit - 1, event.shiftKey);
  else COMMANDS[name][2]();
});

for (const button of document.querySelectorAll("[data-command]")) {
  const [shortcut, description, handler] = COMMANDS[button.dataset.command];
  button.title = `${description} (${shortcut})`;
  button.onclick = () => handler();
  // The caret stays in the text, except during playback, which the selection then follows.
  if (button.dataset.command !== "play") button.onmousedown = (event) => event.preventDefault();
}

getElement("shortcuts").append(
  ...[...Object.values(COMMANDS), ["Ctrl+1…9", "Type a letter of the palette"]].map(([shortcut, description]) =>
    createElement(
      "div",
      {},
      createElement("dt", {}, description),
      createElement("dd", {}, createElement("kbd", {}, shortcut)),
    ),
  ),
);
