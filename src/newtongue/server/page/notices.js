// Messages above the editor. A notice replaces any other with the same `id`.
import { createButton, createElement, getElement } from "./dom.js";

const TRANSIENT_MS = 4000;

const notices = new Map();

// `actions` maps button labels to handlers. Errors and notices with actions stay, unless they have a `timeoutMs`.
export function showNotice(id, content, { isError = false, isPersistent = false, actions = {}, timeoutMs } = {}) {
  const buttons = Object.entries(actions).map(([label, handler]) => createButton(label, handler));
  if (isError && !buttons.length) buttons.push(createButton("Dismiss", () => hideNotice(id)));
  const element = createElement(
    "div",
    { className: isError ? "notice error" : "notice", role: isError ? "alert" : "status" },
    createElement("div", { className: "message" }, ...[content].flat()),
    ...buttons,
  );
  const previous = notices.get(id);
  if (previous) previous.replaceWith(element);
  else getElement("notices").append(element);
  notices.set(id, element);
  if (!timeoutMs && (isPersistent || buttons.length)) return;
  setTimeout(() => notices.get(id) === element && hideNotice(id), timeoutMs ?? TRANSIENT_MS);
}

export function hideNotice(id) {
  notices.get(id)?.remove();
  notices.delete(id);
}

export const showHint = (message) => showNotice("hint", message);

// A modal dialog covers the notices, so an error goes into the open one.
export function showError(error) {
  const output = document.querySelector("dialog[open] .dialog-error");
  if (output) output.textContent = error.message;
  else showNotice("error", error.message, { isError: true });
}

export function openDialog(id) {
  const dialog = getElement(id);
  dialog.querySelector(".dialog-error")?.replaceChildren();
  if (!dialog.open) dialog.showModal();
}
