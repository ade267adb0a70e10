// Playback of the open recording. Event: "time", whenever the playhead or the player's state changes.
import { clamp, formatTime, getElement, setText } from "./dom.js";
import { emit, subscribe } from "./events.js";
import { getSelectedLine, session } from "./session.js";

const WORD_MARGIN_SECONDS = 0.15;

const audio = getElement("player");
const speedSelect = getElement("speed");
const loopButton = getElement("loop");

// The interval that is being played, or null during continuous playback.
let interval = null;
let playhead = 0;
let animationFrame;

export const getPlayhead = () => playhead;
export const isPlayingContinuously = () => !audio.paused && !interval;

export function seekTo(seconds) {
  playhead = clamp(seconds, 0, session.duration);
  interval = null;
  if (!audio.paused) audio.currentTime = playhead;
  emit("time");
}

// Moves a resting playhead to the start of `line`, unless it is inside it.
export function cueLine(line) {
  if (audio.paused && (playhead < line.start || playhead > line.end)) seekTo(line.start);
}

// Plays from `start` to `end`, or without `end`, to the end of the recording.
export async function playAudio(start, end = undefined) {
  if (audio.getAttribute("src") !== session.audioUrl || audio.error) audio.src = session.audioUrl;
  playhead = clamp(start, 0, session.duration);
  interval = end === undefined ? null : { start: playhead, end };
  audio.currentTime = playhead;
  audio.playbackRate = Number(speedSelect.value);
  await audio.play().catch((error) => {
    if (error.name !== "AbortError") throw new Error("The audio could not be played. Is the server running?");
  });
}

export const playLine = (line = getSelectedLine()) => line && playAudio(line.start, line.end);
export const playWord = (word) => playAudio(word.start - WORD_MARGIN_SECONDS, word.end + WORD_MARGIN_SECONDS);
export const stopAudio = () => audio.pause();
export const togglePlayback = () => (audio.paused ? playAudio(playhead) : audio.pause());

export function toggleLoop() {
  loopButton.ariaPressed = String(loopButton.ariaPressed !== "true");
  if (loopButton.ariaPressed === "true") playLine();
}

export function changeSpeed(step) {
  speedSelect.selectedIndex = clamp(speedSelect.selectedIndex + step, 0, speedSelect.length - 1);
  audio.playbackRate = Number(speedSelect.value);
}

function trackPlayhead() {
  cancelAnimationFrame(animationFrame);
  if (!audio.paused || audio.ended) playhead = audio.currentTime;
  if (interval && (audio.ended || (!audio.paused && playhead >= interval.end))) {
    if (loopButton.ariaPressed === "true") playAudio(interval.start, interval.end);
    else {
      playhead = Math.min(interval.end, playhead);
      interval = null;
      audio.pause();
    }
  }
  if (!audio.paused) animationFrame = requestAnimationFrame(trackPlayhead);
  emit("time");
}

// A hidden tab gets `timeupdate` events, but no animation frames.
for (const name of ["play", "pause", "timeupdate"]) audio.addEventListener(name, trackPlayhead);
speedSelect.onchange = () => changeSpeed(0);

subscribe(["close"], () => {
  audio.pause();
  audio.removeAttribute("src");
  audio.load();
});

subscribe(["time"], () => {
  setText(getElement("play"), audio.paused ? "Play" : "Pause");
  const input = getElement("time");
  if (document.activeElement !== input) input.value = formatTime(playhead, 1);
});
