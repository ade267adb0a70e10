// The list of lines. A line's text is a textarea over a copy of itself, which marks doubtful words and sets the height.
import { createElement, formatTime, getElement, setText } from "./dom.js";
import { subscribe } from "./events.js";
import { redoEdit, undoEdit, updateLine } from "./history.js";
import { getStatus, isDoubtful, locateWords, normalizeText } from "./lines.js";
import { cueLine, playLine, playWord } from "./player.js";
import { findLine, getSelectedLine, selectLine, session } from "./session.js";
import { VirtualList } from "./virtual-list.js";

const STATUS_LABELS = { checked: "Checked", edited: "Edited", draft: "Draft", empty: "Empty" };

const list = new VirtualList(getElement("line-viewport"), getElement("lines"), createRow);

export const getSelectedTextarea = () => list.getRow(session.selectedId)?.textarea;

// Returns the word of the selected line that has the caret, or the nearest one before it.
export function getWordAtCaret() {
  const textarea = getSelectedTextarea();
  const words = textarea ? locateWords(getSelectedLine().words, textarea.value) : [];
  return words.findLast(({ offset }) => offset <= textarea.selectionStart) ?? words[0];
}

// Types `text` at the caret of the selected line, as one undo step.
export function insertText(text) {
  const textarea = getSelectedTextarea();
  if (!textarea) return;
  textarea.focus();
  textarea.setRangeText(text, textarea.selectionStart, textarea.selectionEnd, "end");
  textarea.dispatchEvent(new InputEvent("input"));
}

function* createMarkedText(line, text) {
  let cursor = 0;
  for (const word of locateWords(line.words, text).filter((candidate) => isDoubtful(line, candidate))) {
    yield text.slice(cursor, word.offset);
    yield createElement("mark", {}, word.word);
    cursor = word.stop;
  }
  // The space gives an empty line its height.
  yield `${text.slice(cursor)} `;
}

// Sets the value, with the caret at the end of what changed, or at the start of a first text.
function replaceValue(textarea, text) {
  const previous = textarea.value;
  let suffixLength = 0;
  const maxLength = Math.min(previous.length, text.length);
  while (suffixLength < maxLength && previous.at(-1 - suffixLength) === text.at(-1 - suffixLength)) suffixLength++;
  textarea.value = text;
  const caret = previous ? text.length - suffixLength : 0;
  textarea.setSelectionRange(caret, caret);
}

function createRow(id) {
  const element = getElement("line-template").content.firstElementChild.cloneNode(true);
  const [timeButton, textarea, checkbox, mirror, details, status] = [
    "button",
    "textarea",
    "input",
    ".mirror",
    ".details",
    ".status",
  ].map((selector) => element.querySelector(selector));
  let renderedLine;

  element.addEventListener("focusin", () => {
    if (session.selectedId === id) return;
    selectLine(id, { keepsScroll: true });
    cueLine(findLine(id));
  });
  timeButton.onclick = () => {
    selectLine(id, { focus: true, keepsScroll: true });
    playLine();
  };
  checkbox.onchange = () => updateLine(findLine(id), { checked: checkbox.checked });
  textarea.ondblclick = () => getWordAtCaret() && playWord(getWordAtCaret());
  textarea.onbeforeinput = (event) => {
    const revert = { historyUndo: undoEdit, historyRedo: redoEdit }[event.inputType];
    if (!revert) return;
    event.preventDefault();
    revert();
  };
  textarea.oninput = ({ inputType }) => {
    const line = findLine(id);
    const isTyping = /^(insertText|insertCompositionText|deleteContent)/.test(inputType);
    updateLine(line, { text: textarea.value, draft: line.draft ?? line.text }, { isTyping });
  };

  function update(line) {
    element.classList.toggle("selected", id === session.selectedId);
    if (line === renderedLine) return;
    renderedLine = line;
    // The server trims the text, and must not remove a space that has just been typed.
    if (normalizeText(textarea.value) !== normalizeText(line.text)) replaceValue(textarea, line.text);
    mirror.replaceChildren(...createMarkedText(line, textarea.value));
    const time = formatTime(line.start, 1);
    setText(timeButton, time);
    setText(details, line.speaker);
    setText(status, line.task === "draft" ? "Drafting…" : STATUS_LABELS[getStatus(line)]);
    element.dataset.status = getStatus(line);
    timeButton.ariaLabel = `Play ${time}`;
    textarea.ariaLabel = `Text at ${time}`;
    checkbox.ariaLabel = `Checked, at ${time}`;
    checkbox.checked = line.checked;
  }

  return { element, textarea, update };
}

subscribe(["lines"], () => list.setItems(session.lines, session.selectedId));

subscribe(["select"], ({ focus, range, keepsScroll }) => {
  list.setItems(session.lines, session.selectedId);
  if (!keepsScroll) list.revealItem(session.selectedId);
  const textarea = getSelectedTextarea();
  if (focus) textarea?.focus({ preventScroll: true });
  if (range) textarea?.setSelectionRange(...range);
});
