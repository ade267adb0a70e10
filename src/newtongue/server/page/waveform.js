// Drawing of the open recording's peaks, lines and playhead. Colors come from the style sheet.
import { formatTime } from "./dom.js";
import { isDoubtful } from "./lines.js";
import { getPlayhead } from "./player.js";
import { session } from "./session.js";

export const RULER_HEIGHT = 20;
export const WORD_STRIP_HEIGHT = 22;
const PEAKS_PER_SECOND = 50;
const TICK_SECONDS = [0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600];
const MIN_TICK_PIXELS = 80;

let overviewCache = {};

function prepareCanvas(canvas, { start, end }) {
  const { clientWidth: width, clientHeight: height } = canvas;
  const size = [width, height].map((length) => Math.round(length * devicePixelRatio));
  if (canvas.width !== size[0] || canvas.height !== size[1]) [canvas.width, canvas.height] = size;
  const context = canvas.getContext("2d");
  context.reset();
  context.scale(devicePixelRatio, devicePixelRatio);
  const style = getComputedStyle(canvas);
  const toPixels = (seconds) => ((seconds - start) / (end - start)) * width;
  const setColor = (name) => {
    context.fillStyle = style.getPropertyValue(`--${name}`);
  };
  const fillInterval = (interval, top, bottom, minWidth = 1) => {
    const left = toPixels(interval.start);
    context.fillRect(left, top, Math.max(minWidth, toPixels(interval.end) - left), bottom - top);
  };
  return { context, width, height, toPixels, setColor, fillInterval, fontFamily: style.fontFamily };
}

// Returns one amplitude in [0, 1] per pixel: the maximum peak, or with `isMean`, the mean.
function computeColumns({ start, end }, width, isMean = false) {
  const { peaks } = session;
  const peaksPerPixel = ((end - start) * PEAKS_PER_SECOND) / width;
  const columns = Array.from({ length: width }, (_, x) => {
    const position = start * PEAKS_PER_SECOND + x * peaksPerPixel;
    const values = peaks.subarray(position, Math.max(position + 1, position + peaksPerPixel));
    let [maximum, sum] = [0, 0];
    for (const value of values) {
      maximum = Math.max(maximum, value);
      sum += value;
    }
    return isMean ? sum / (values.length || 1) : maximum;
  });
  // Scaling to what is in view keeps quiet speech visible. The floor keeps silence flat.
  const scale = Math.max(isMean ? 1 : 30, ...columns);
  return columns.map((value) => (value / scale) ** 0.7);
}

function drawColumns(context, columns, top, bottom) {
  columns.forEach((amplitude, x) => {
    const height = Math.max(1, amplitude * (bottom - top));
    context.fillRect(x, (top + bottom - height) / 2, 1, height);
  });
}

function drawPlayhead({ setColor, fillInterval, height }) {
  setColor("playhead");
  fillInterval({ start: getPlayhead(), end: getPlayhead() }, 0, height, 2);
}

export function drawOverview(canvas, view) {
  const whole = { start: 0, end: session.duration };
  const surface = prepareCanvas(canvas, whole);
  const { context, width, height, setColor, fillInterval } = surface;
  if (overviewCache.peaks !== session.peaks || overviewCache.width !== width) {
    overviewCache = { peaks: session.peaks, width, columns: computeColumns(whole, width, true) };
  }
  setColor("selection");
  fillInterval(view, 0, height, 6);
  setColor("wave-muted");
  drawColumns(context, overviewCache.columns, 3, height - 7);
  setColor("accent");
  for (const line of session.lines) if (line.checked) fillInterval(line, height - 4, height);
  drawPlayhead(surface);
}

function drawRuler({ context, width, toPixels, setColor, fontFamily }, { start, end }) {
  const step = TICK_SECONDS.find((seconds) => (seconds / (end - start)) * width >= MIN_TICK_PIXELS) ?? 600;
  context.font = `11px ${fontFamily}`;
  setColor("muted");
  for (let index = Math.ceil(start / step); index * step < end; index++) {
    const x = toPixels(index * step);
    context.fillRect(x, 5, 1, 10);
    context.fillText(formatTime(index * step, step < 1 ? 1 : 0), x + 4, 14);
  }
}

function drawWords({ context, height, toPixels, setColor, fillInterval, fontFamily }, line) {
  context.font = `12px ${fontFamily}`;
  line.words.forEach((word, index) => {
    if (isDoubtful(line, word)) {
      setColor("doubt");
      fillInterval(word, height - WORD_STRIP_HEIGHT, height);
    }
    const x = toPixels(word.start);
    const maxWidth = toPixels(line.words[index + 1]?.start ?? line.end) - x - 2;
    if (maxWidth < 6 || context.measureText(word.word).width > 1.4 * maxWidth) return;
    setColor("text");
    context.fillText(word.word, x, height - 7, maxWidth);
  });
}

// `preview` is the interval that is being dragged, with the `id` of its line if it has one.
export function drawWaveform(canvas, view, preview) {
  const surface = prepareCanvas(canvas, view);
  const { context, width, height, setColor, fillInterval } = surface;
  const lines = session.lines
    .filter((line) => line.end > view.start && line.start < view.end)
    .map((line) => (line.id === preview?.id ? { ...line, ...preview } : line));
  if (preview && !preview.id) lines.push({ ...preview, words: [] });
  const isSelected = ({ id }) => !id || id === session.selectedId;
  for (const line of lines) {
    setColor(isSelected(line) ? "selection" : "region");
    fillInterval(line, 0, height);
  }
  setColor("wave");
  drawColumns(context, computeColumns(view, width), RULER_HEIGHT + 2, height - WORD_STRIP_HEIGHT - 2);
  for (const line of lines) {
    drawWords(surface, line);
    setColor(isSelected(line) ? "accent" : "border-strong");
    for (const time of [line.start, line.end])
      fillInterval({ start: time, end: time }, 0, height, isSelected(line) ? 2 : 0.5);
    setColor("accent");
    if (line.checked) fillInterval(line, 0, 3);
  }
  drawRuler(surface, view);
  drawPlayhead(surface);
}
