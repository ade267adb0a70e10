// Edits of the selected line that change its interval, or add and remove lines.
import { sendRequest } from "./api.js";
import { clamp, createId } from "./dom.js";
import { getSelectedTextarea } from "./editor.js";
import { editLines, updateLine } from "./history.js";
import { getStatus, isReplaceable, isUnspaced, locateWords } from "./lines.js";
import { showHint } from "./notices.js";
import { requireSavedEdits } from "./outbox.js";
import { getPlayhead } from "./player.js";
import { findRecording, getLanguage, project, refreshProject } from "./project.js";
import { getSelectedIndex, getSelectedLine, selectLine, session } from "./session.js";

export const MIN_LINE_SECONDS = 0.1;
const NEW_LINE_SECONDS = 3;
const MAX_TEXT_LENGTH = 5000;

// Returns the interval around `line` that no other line of its speaker occupies.
export function getFreeInterval(line) {
  let [min, max] = [0, session.duration];
  for (const other of session.lines) {
    if (other.id === line.id || other.speaker !== line.speaker) continue;
    if (other.start < line.start) min = Math.max(min, Math.min(other.end, line.start));
    else max = Math.min(max, Math.max(other.start, line.end));
  }
  return { min, max };
}

// Returns the interval of `line` with its `edge`, "start" or "end", as close to `seconds` as is allowed.
export function moveEdge(line, edge, seconds) {
  const { min, max } = getFreeInterval(line);
  return edge === "start"
    ? { start: Math.max(min, Math.min(seconds, line.end - MIN_LINE_SECONDS)), end: line.end }
    : { start: line.start, end: Math.min(max, Math.max(seconds, line.start + MIN_LINE_SECONDS)) };
}

export function setEdge(edge, seconds = getPlayhead()) {
  const line = getSelectedLine();
  if (line) updateLine(line, moveEdge(line, edge, seconds));
}

export function toggleChecked() {
  const line = getSelectedLine();
  if (line) updateLine(line, { checked: !line.checked });
}

// Adds a line in the first gap at or after `start`.
export function addLine(start = getPlayhead(), end = undefined) {
  const template = getSelectedLine();
  const speaker = template?.speaker ?? "";
  let [gapStart, gapEnd] = [start, session.duration];
  for (const other of session.lines.filter((line) => line.speaker === speaker)) {
    if (other.end <= gapStart) continue;
    if (other.start - gapStart >= 2 * MIN_LINE_SECONDS) {
      gapEnd = other.start;
      break;
    }
    gapStart = other.end;
  }
  const lineEnd = Math.min(gapEnd, end ?? gapStart + NEW_LINE_SECONDS);
  if (lineEnd - gapStart < MIN_LINE_SECONDS) return showHint("There is no room for a line there.");
  const language = template?.language ?? (findRecording(session.key).language || getLanguage());
  const empty = { text: "", draft: "", checked: false, words: [], channel: template?.channel ?? null };
  const line = { ...empty, id: createId(), start: gapStart, end: lineEnd, language, speaker };
  editLines(new Map([[line.id, line]]));
  selectLine(line.id, { focus: true });
}

export function deleteLine() {
  const index = getSelectedIndex();
  if (index < 0) return;
  editLines(new Map([[session.selectedId, null]]));
  selectLine((session.lines[index] ?? session.lines.at(-1))?.id, { focus: true });
  showHint("The line was deleted. Ctrl+Z restores it.");
}

// Splits at the caret if it is inside the text, and otherwise at the playhead.
export function splitLine() {
  const line = getSelectedLine();
  if (!line) return;
  if (line.end - line.start < 2 * MIN_LINE_SECONDS) return showHint("The line is too short to split.");
  const { value: text, selectionStart: caret } = getSelectedTextarea();
  const words = locateWords(line.words, text);
  const isPlayheadInside = getPlayhead() > line.start + MIN_LINE_SECONDS && getPlayhead() < line.end - MIN_LINE_SECONDS;
  let [offset, time] = [caret, getPlayhead()];
  if (text.slice(0, caret).trim() && text.slice(caret).trim()) {
    const [before, after] = [words.findLast(({ stop }) => stop <= caret), words.find(({ stop }) => stop > caret)];
    if (before && after) time = (before.end + after.start) / 2;
    else if (!isPlayheadInside) time = line.start + ((line.end - line.start) * caret) / text.length;
  } else if (isPlayheadInside) offset = words.find((word) => word.start + word.end > 2 * time)?.offset ?? text.length;
  else return showHint("To split a line, put the caret between two words, or the playhead inside the line.");
  time = clamp(time, line.start + MIN_LINE_SECONDS, line.end - MIN_LINE_SECONDS);

  const createPart = (id, start, end, partText) => {
    // Half of an edited line is still a draft if the model wrote exactly that.
    const isDraft = isReplaceable(line) || (partText && ` ${line.draft} `.includes(` ${partText} `));
    const draft = line.draft === null ? null : isDraft ? partText : "";
    const partWords = line.words.filter((word) => word.start >= start && word.end <= end);
    return [id, { ...line, id, start, end, text: partText, draft, words: partWords }];
  };
  const id = createId();
  editLines(
    new Map([
      createPart(line.id, line.start, time, text.slice(0, offset).trim()),
      createPart(id, time, line.end, text.slice(offset).trim()),
    ]),
  );
  selectLine(id, { focus: true, range: [0, 0] });
}

// Merges the line with its speaker's next one.
export function mergeLines() {
  const line = getSelectedLine();
  if (!line) return;
  const next = session.lines.slice(getSelectedIndex() + 1).find(({ speaker }) => speaker === line.speaker);
  if (!next) return showHint("This is the speaker's last line.");
  const [left, right] = [line.text.trim(), next.text.trim()];
  const text = [left, right].filter(Boolean).join(isUnspaced(left.at(-1)) && isUnspaced(right[0]) ? "" : " ");
  if (text.length > MAX_TEXT_LENGTH) return showHint(`A line can have at most ${MAX_TEXT_LENGTH} characters.`);
  const parts = [line, next];
  const isPartlyDraft = parts.some((part) => ["draft", "empty"].includes(getStatus(part)));
  const draft = parts.every(isReplaceable) ? text : isPartlyDraft ? null : "";
  const checked = line.checked && next.checked;
  const merged = { ...line, end: Math.max(line.end, next.end), text, draft, checked };
  editLines(
    new Map([
      [line.id, { ...merged, words: [...line.words, ...next.words] }],
      [next.id, null],
    ]),
  );
  selectLine(line.id, { focus: true, range: [left.length, left.length] });
}

export async function transcribeLine() {
  const { key } = session;
  const line = getSelectedLine();
  if (!line) return;
  if (line.checked) return showHint("A checked line is never replaced. Uncheck it first.");
  if (line.language && !project.languages[line.language]?.is_trained) {
    return showHint(`The model has not been trained on ${line.language} yet.`);
  }
  // The server replaces only drafts and empty lines. Clearing the text is a step that can be undone.
  updateLine(line, { text: "", draft: "" });
  await requireSavedEdits();
  await sendRequest(`recordings/${key}/lines/${line.id}/draft`, "POST");
  await refreshProject();
}
