// The overview of the whole recording and the zoomed waveform: their viewport, and pointer input.
import { clamp, getElement } from "./dom.js";
import { subscribe } from "./events.js";
import { updateLine } from "./history.js";
import { addLine, getFreeInterval, moveEdge } from "./operations.js";
import { getPlayhead, isPlayingContinuously, playAudio, playWord, seekTo } from "./player.js";
import { findLine, getSelectedLine, selectLine, session } from "./session.js";
import { drawOverview, drawWaveform, RULER_HEIGHT, WORD_STRIP_HEIGHT } from "./waveform.js";

const MIN_VIEW_SECONDS = 1;
const MAX_VIEW_SECONDS = 1800;
const DRAWN_FIELDS = ["start", "end", "checked", "words"];
const EDGE_PIXELS = 7;
const DRAG_THRESHOLD_PIXELS = 4;

const overview = getElement("overview");
const canvas = getElement("waveform");

let viewStart = 0;
let viewSeconds = innerWidth < 700 ? 6 : 12;
// The pointer's gesture. Its `interval` is drawn in place of the line's, or as a new line.
let drag = null;
let isDrawScheduled = false;

export const getViewSeconds = () => viewSeconds;
const getVisibleSeconds = () => Math.min(viewSeconds, session.duration);
const getSecondsPerPixel = () => getVisibleSeconds() / canvas.clientWidth;
const getPointerTime = (event) => viewStart + event.offsetX * getSecondsPerPixel();

function scheduleDraw() {
  if (isDrawScheduled) return;
  isDrawScheduled = true;
  requestAnimationFrame(() => {
    isDrawScheduled = false;
    if (!session.key) return;
    const view = { start: viewStart, end: viewStart + getVisibleSeconds() };
    drawOverview(overview, view);
    drawWaveform(canvas, view, drag?.interval && { id: drag.line?.id, ...drag.interval });
  });
}

function scrollTo(start) {
  viewStart = clamp(start, 0, session.duration - getVisibleSeconds());
  scheduleDraw();
}

function revealInterval(start, end) {
  const seconds = getVisibleSeconds();
  if (start >= viewStart && end <= viewStart + seconds) scheduleDraw();
  else scrollTo(start - Math.max(0.05 * seconds, Math.min(0.25 * seconds, (seconds - (end - start)) / 2)));
}

export function setViewSeconds(seconds, anchor = getPlayhead()) {
  const fraction = clamp((anchor - viewStart) / getVisibleSeconds() || 0, 0, 1);
  viewSeconds = clamp(seconds, MIN_VIEW_SECONDS, MAX_VIEW_SECONDS);
  scrollTo(anchor - fraction * getVisibleSeconds());
}

export const zoomBy = (factor, anchor) => setViewSeconds(getVisibleSeconds() / factor, anchor);

// Returns the line under the pointer, and what a drag would do: move its "start", its "end" or the "line", or "add".
function hitTest(event) {
  const time = getPointerTime(event);
  const tolerance = EDGE_PIXELS * getSecondsPerPixel() * (event.pointerType === "touch" ? 2 : 1);
  const candidates = [getSelectedLine(), ...session.lines].filter(Boolean);
  for (const line of candidates) {
    const edge = Math.abs(line.start - time) < Math.abs(line.end - time) ? "start" : "end";
    if (Math.abs(line[edge] - time) < tolerance) return { line, action: edge };
    if (line.start < time && time < line.end) return { line, action: event.offsetY < RULER_HEIGHT ? "line" : "pan" };
  }
  return { action: "add" };
}

function getDraggedInterval({ line, action, time: origin }, time) {
  if (action === "add") return { start: Math.max(0, Math.min(origin, time)), end: Math.max(origin, time) };
  if (action !== "line") return moveEdge(line, action, time);
  const { min, max } = getFreeInterval(line);
  const shift = clamp(time - origin, min - line.start, max - line.end);
  return { start: line.start + shift, end: line.end + shift };
}

function handleClick(line, time, isOnWords) {
  if (!line) return playAudio(time);
  selectLine(line.id, { focus: true, keepsView: true });
  const word = isOnWords && line.words.findLast(({ start }) => start <= time);
  return word ? playWord(word) : playAudio(time, line.end);
}

canvas.onpointerdown = (event) => {
  if (event.button) return;
  // The keyboard focus stays in the text.
  event.preventDefault();
  canvas.setPointerCapture(event.pointerId);
  drag = { ...hitTest(event), x: event.offsetX, time: getPointerTime(event) };
};

canvas.onpointermove = (event) => {
  if (!drag) {
    const cursors = { start: "ew-resize", end: "ew-resize", line: "grab", pan: "pointer", add: "crosshair" };
    canvas.style.cursor = cursors[hitTest(event).action];
    return;
  }
  drag.hasMoved ||= Math.abs(event.offsetX - drag.x) > DRAG_THRESHOLD_PIXELS;
  if (!drag.hasMoved) return;
  if (drag.action === "pan") scrollTo(drag.time - event.offsetX * getSecondsPerPixel());
  else drag.interval = getDraggedInterval(drag, getPointerTime(event));
  scheduleDraw();
};

canvas.onpointerup = (event) => {
  if (!drag) return;
  const { line, time, interval, hasMoved } = drag;
  drag = null;
  scheduleDraw();
  if (!hasMoved) handleClick(line, time, event.offsetY > canvas.clientHeight - WORD_STRIP_HEIGHT);
  else if (interval && !line) addLine(interval.start, interval.end);
  else if (interval && findLine(line.id)) {
    updateLine(findLine(line.id), interval);
    selectLine(line.id, { focus: true, keepsView: true });
  }
};

canvas.onpointercancel = () => {
  drag = null;
  scheduleDraw();
};

canvas.addEventListener(
  "wheel",
  (event) => {
    event.preventDefault();
    if (event.ctrlKey || event.metaKey) zoomBy(Math.exp(-event.deltaY / 200), getPointerTime(event));
    else scrollTo(viewStart + (event.deltaX + event.deltaY) * getSecondsPerPixel());
  },
  { passive: false },
);

function seekInOverview(event) {
  if (event.buttons !== 1) return;
  overview.setPointerCapture(event.pointerId);
  const time = clamp(event.offsetX / overview.clientWidth, 0, 1) * session.duration;
  selectLine((session.lines.find(({ end }) => end > time) ?? session.lines.at(-1))?.id);
  seekTo(time);
}
overview.onpointerdown = seekInOverview;
overview.onpointermove = seekInOverview;

let lastPlayhead = 0;
let drawnLines = [];

subscribe(["time"], () => {
  const time = getPlayhead();
  if (time !== lastPlayhead && !drag) revealInterval(time, time);
  lastPlayhead = time;
  // The selection follows continuous playback, unless that would take a line away from someone who is typing in it.
  if (isPlayingContinuously() && !document.activeElement.matches("textarea, input")) {
    const line = session.lines.findLast(({ start, end }) => start <= time && time < end);
    if (line && line.id !== session.selectedId) selectLine(line.id, { keepsView: true });
  }
  scheduleDraw();
});

subscribe(["select"], ({ keepsView }) => {
  const line = getSelectedLine();
  if (line && !keepsView) revealInterval(line.start, line.end);
  scheduleDraw();
});

subscribe(["open"], () => scrollTo(0));
// Typing changes nothing that is drawn.
subscribe(["lines"], () => {
  const isSameLine = (line, index) => DRAWN_FIELDS.every((name) => line[name] === drawnLines[index][name]);
  if (session.lines.length !== drawnLines.length || !session.lines.every(isSameLine)) scheduleDraw();
  drawnLines = session.lines;
});
subscribe(["peaks"], scheduleDraw);
new ResizeObserver(scheduleDraw).observe(canvas);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", scheduleDraw);
