// The fields of the selected line: its interval, speaker and language.
import { formatTime, getElement, parseTime, setOptions } from "./dom.js";
import { subscribe } from "./events.js";
import { updateLine } from "./history.js";
import { setEdge } from "./operations.js";
import { project } from "./project.js";
import { findLine, getSelectedLine, session } from "./session.js";

const NUDGE_SECONDS = 0.05;

const speakerInput = getElement("line-speaker");
const languageSelect = getElement("line-language");

// A field's `change` event fires on blur, by when a click may have selected another line.
let speakerLineId = null;

function renderTools(forcedInput = null) {
  const line = getSelectedLine();
  for (const control of document.querySelectorAll("[data-needs-line]")) control.disabled = !line;
  const values = {
    "line-start": line ? formatTime(line.start, 2) : "",
    "line-end": line ? formatTime(line.end, 2) : "",
    "line-speaker": line?.speaker ?? "",
  };
  for (const [id, value] of Object.entries(values)) {
    const input = getElement(id);
    if ((input !== document.activeElement || input === forcedInput) && input.value !== value) input.value = value;
  }
  const labels = new Set([...Object.keys(project.languages), line?.language ?? ""]);
  setOptions(
    languageSelect,
    [...labels].map((label) => [label, label || "none"]),
    line?.language ?? "",
  );
}

for (const edge of ["start", "end"]) {
  const input = getElement(`line-${edge}`);
  input.onchange = () => {
    if (!Number.isNaN(parseTime(input.value))) setEdge(edge, parseTime(input.value));
    renderTools(input);
  };
  input.onkeydown = (event) => {
    const step = { ArrowUp: NUDGE_SECONDS, ArrowDown: -NUDGE_SECONDS }[event.key];
    if (!step || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    setEdge(edge, getSelectedLine()[edge] + step);
    renderTools(input);
  };
}

speakerInput.onfocus = () => {
  speakerLineId = session.selectedId;
  const speakers = new Set(session.lines.map(({ speaker }) => speaker).filter(Boolean));
  getElement("speakers").replaceChildren(...[...speakers].map((speaker) => new Option(speaker)));
};
speakerInput.onchange = () => {
  const line = findLine(speakerLineId);
  if (line) updateLine(line, { speaker: speakerInput.value.trim() });
};
languageSelect.onchange = () => updateLine(getSelectedLine(), { language: languageSelect.value });

subscribe(["lines", "select", "project"], () => renderTools());
