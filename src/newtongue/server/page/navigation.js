// Moving between lines: by order, by time, by text and by confidence. The position is stored per recording.
import { formatCount, getElement, parseTime, setText } from "./dom.js";
import { getSelectedTextarea } from "./editor.js";
import { subscribe } from "./events.js";
import { updateLine } from "./history.js";
import { foldText, isDoubtful, locateWords } from "./lines.js";
import { showHint } from "./notices.js";
import { flushEdits } from "./outbox.js";
import { getPlayhead, playLine, playWord, seekTo, stopAudio } from "./player.js";
import { findRecording, project } from "./project.js";
import { findLine, getSelectedIndex, getSelectedLine, openRecording, selectLine, session } from "./session.js";
import { getViewSeconds, setViewSeconds } from "./timeline.js";

const findInput = getElement("find");
const timeInput = getElement("time");

function goToLine(line, options = { focus: true, range: [0, 0] }) {
  stopAudio();
  selectLine(line.id, options);
  seekTo(line.start);
}

export function moveSelection(step) {
  const line = session.lines[getSelectedIndex() + step];
  if (line) goToLine(line);
  return line;
}

export async function moveToRecording(step) {
  const recording = project.recordings[project.recordings.indexOf(findRecording(session.key)) + step];
  if (!recording) return;
  await openRecording(recording.key);
  selectLine(session.selectedId, { focus: true });
}

// Marks the line as checked and plays the next, which may be in the next clip of the same collection.
export async function checkAndAdvance() {
  const line = getSelectedLine();
  if (!line) return;
  if (line.text.trim() && !line.checked) updateLine(line, { checked: true });
  flushEdits();
  if (moveSelection(1)) return playLine();
  const recording = findRecording(session.key);
  const next = project.recordings[project.recordings.indexOf(recording) + 1];
  if (!recording.collection || next?.collection !== recording.collection) return showHint("That was the last line.");
  await moveToRecording(1);
  return playLine();
}

// Returns the first of `listMatches(line, text)` after or before the selection in the text, wrapping around.
function findNextMatch(listMatches, step, includesCurrent = false) {
  const { lines } = session;
  const textarea = getSelectedTextarea();
  const startIndex = Math.max(0, getSelectedIndex());
  const { selectionStart = 0, selectionEnd = 0 } = textarea ?? {};
  const minOffset = includesCurrent ? selectionStart : selectionEnd;
  for (let distance = 0; lines.length && distance <= lines.length; distance++) {
    const line = lines.at((startIndex + step * distance) % lines.length);
    let matches = listMatches(line, line.id === session.selectedId ? textarea.value : line.text);
    if (!distance) matches = matches.filter(({ offset }) => (step > 0 ? offset >= minOffset : offset < selectionStart));
    if (matches.length) return { line, match: matches.at(step > 0 ? 0 : -1) };
  }
}

export function goToDoubtfulWord(step) {
  const listMatches = (line, text) => locateWords(line.words, text).filter((word) => isDoubtful(line, word));
  const { line, match } = findNextMatch(listMatches, step) ?? {};
  if (!line) return showHint("No unchecked line has a doubtful word.");
  selectLine(line.id, { focus: true, range: [match.offset, match.stop] });
  return playWord(match);
}

const foldedTexts = new WeakMap();

function findText(step, isIncremental) {
  const query = foldText(findInput.value.trim()).folded;
  const listMatches = (line, text) => {
    if (foldedTexts.get(line)?.text !== text) foldedTexts.set(line, { text, ...foldText(text) });
    const { folded, offsets } = foldedTexts.get(line);
    const matches = [];
    for (let index = folded.indexOf(query); index >= 0; index = folded.indexOf(query, index + query.length)) {
      matches.push({ offset: offsets[index], stop: offsets[index + query.length] });
    }
    return matches;
  };
  const count = query ? session.lines.filter((line) => listMatches(line, line.text).length).length : 0;
  setText(getElement("find-count"), query ? formatCount(count, "line") : "");
  const { line, match } = (count && findNextMatch(listMatches, step, isIncremental)) || {};
  if (line) goToLine(line, { range: [match.offset, match.stop] });
}

findInput.oninput = () => findText(1, true);
findInput.onkeydown = (event) => {
  if (event.key === "Enter" && !event.isComposing) findText(event.shiftKey ? -1 : 1, false);
};

export function goToTime(seconds, options = { focus: true }) {
  const line = session.lines.find(({ end }) => end > seconds) ?? session.lines.at(-1);
  selectLine(line?.id, options);
  seekTo(seconds);
}

timeInput.onfocus = () => timeInput.select();
timeInput.onkeydown = (event) => {
  if (event.key !== "Enter") return;
  event.preventDefault();
  const seconds = parseTime(timeInput.value);
  if (Number.isNaN(seconds)) showHint("Type a time such as 75, 1:15 or 1:02:30.");
  else goToTime(seconds);
};

// A tab's own position takes precedence over that of other tabs.
function savePosition() {
  if (!session.key || !session.selectedId) return;
  const position = JSON.stringify({ id: session.selectedId, time: getPlayhead(), viewSeconds: getViewSeconds() });
  for (const storage of [sessionStorage, localStorage]) storage.setItem(`position:${session.key}`, position);
}

function restorePosition() {
  const name = `position:${session.key}`;
  const { id, time = 0, viewSeconds } = JSON.parse(sessionStorage.getItem(name) ?? localStorage.getItem(name) ?? "{}");
  if (viewSeconds) setViewSeconds(viewSeconds);
  goToTime(time, {});
  if (findLine(id)) selectLine(id);
}

subscribe(["close"], savePosition);
subscribe(["open"], restorePosition);
addEventListener("pagehide", savePosition);
document.addEventListener("visibilitychange", savePosition);
