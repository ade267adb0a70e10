// DOM helpers, and the formatting of numbers for display.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export const createButton = (label, onclick, properties = {}) =>
  createElement("button", { type: "button", onclick, ...properties }, label);

// Assigning equal text would make a screen reader repeat a live region.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Replaces the options only if they differ, so that an open menu stays open.
export function setOptions(select, entries, value) {
  const signature = JSON.stringify(entries);
  if (select.dataset.signature !== signature) {
    select.replaceChildren(...entries.map(([optionValue, label]) => new Option(label, optionValue)));
    select.dataset.signature = signature;
  }
  if (select.value !== value) select.value = value;
}

export function saveFile(blob, filename) {
  const href = URL.createObjectURL(blob);
  createElement("a", { href, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export const createId = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(6)), (byte) => byte.toString(16).padStart(2, "0")).join("");

export const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

// Returns `m:ss` or `h:mm:ss`, with `digitCount` decimals.
export function formatTime(seconds, digitCount = 0) {
  const rounded = Number(seconds.toFixed(digitCount));
  const [hours, minutes] = [Math.floor(rounded / 3600), Math.floor(rounded / 60) % 60];
  const remainder = (rounded % 60).toFixed(digitCount).padStart(digitCount ? digitCount + 3 : 2, "0");
  return hours ? `${hours}:${String(minutes).padStart(2, "0")}:${remainder}` : `${minutes}:${remainder}`;
}

// Returns the seconds in `[[hours:]minutes:]seconds`, or NaN.
export function parseTime(text) {
  if (!/^(\d+:){0,2}\d+([.,]\d*)?$/.test(text.trim())) return Number.NaN;
  const parts = text.replace(",", ".").split(":");
  return parts.reduce((total, part) => 60 * total + Number(part), 0);
}

export const formatDuration = (seconds) =>
  seconds < 60 ? `${Math.round(seconds)} s` : `${(seconds / 60).toFixed(1)} min`;

export const formatPercent = (rate) => `${(100 * rate).toFixed(1)}%`;

export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
