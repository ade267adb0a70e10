// The entry point: the token, the connection's state, and the choice of the recording to show.
import { setToken, takeTokenFromUrl } from "./api.js";
import "./commands.js";
import { getElement, setText } from "./dom.js";
import { subscribe } from "./events.js";
import "./line-tools.js";
import { hideNotice, openDialog, showError, showNotice } from "./notices.js";
import { findRecording, pollProject, project, refreshProject } from "./project.js";
import "./save-status.js";
import "./search.js";
import "./sentences.js";
import { openRecording, selectLine, session, synchronizeRecording } from "./session.js";
import "./training.js";

const loginDialog = getElement("login-dialog");

let connectionError = null;
let hasOpened = false;

function showConnection(error) {
  if (error?.status === 401 && !loginDialog.open) openDialog("login-dialog");
  if (error && error.message !== connectionError?.message && error.status !== 401) {
    const message = `${error.message} Changes are kept in this browser, and are saved when it is back.`;
    showNotice("connection", message, { isPersistent: true });
  }
  if (!error && connectionError) {
    loginDialog.close();
    hideNotice("connection");
    synchronizeRecording(true);
  }
  connectionError = error;
}

async function showRecording() {
  if (hasOpened && (!session.key || findRecording(session.key))) return;
  const isFirst = !hasOpened;
  const keys = [location.hash.slice(1), localStorage.getItem("recording"), project.recordings.at(-1)?.key];
  hasOpened = true;
  await openRecording(keys.find(findRecording) ?? null);
  if (isFirst) selectLine(session.selectedId, { focus: matchMedia("(pointer: fine)").matches, keepsView: true });
}

subscribe(["project"], () => {
  setText(getElement("model-name"), project.name);
  if (project.errors.length) showNotice("damaged", project.errors.join(" "), { isError: true });
  showRecording().finally(() => document.body.classList.add("is-loaded"));
});
subscribe(["open"], () => localStorage.setItem("recording", session.key));

getElement("login-form").onsubmit = async (event) => {
  event.preventDefault();
  const input = getElement("token");
  const [, encodedToken] = input.value.trim().split("#token=");
  setToken(encodedToken ? decodeURIComponent(encodedToken) : input.value.trim());
  input.value = "";
  await refreshProject().catch(() => Promise.reject(new Error("The server did not accept that token.")));
  showConnection(null);
};

for (const button of document.querySelectorAll("[data-close]")) button.onclick = () => button.closest("dialog").close();

addEventListener("unhandledrejection", ({ reason }) => showError(reason));
addEventListener("hashchange", () => {
  takeTokenFromUrl();
  if (findRecording(location.hash.slice(1))) openRecording(location.hash.slice(1));
});

takeTokenFromUrl();
pollProject(showConnection);
