// The choice of language, and the dialog that names one and declares its letters.
import { getElement, setOptions, setText } from "./dom.js";
import { subscribe } from "./events.js";
import { openDialog } from "./notices.js";
import { canIdentify, getLanguage, project, setLanguage, updateLanguage } from "./project.js";

const dialog = getElement("language-dialog");
const { label: labelInput, letters: lettersInput, keepCase: caseCheckbox } = getElement("language-form").elements;

// Opens the settings of the language `label`, or with an empty one, the form for a new language.
export function openLanguageDialog(label) {
  const language = project.languages[label];
  setText(getElement("language-title"), language ? `Letters of ${label}` : "Name a language");
  Object.assign(labelInput, { value: language ? label : "", readOnly: Boolean(language) });
  lettersInput.value = language?.letters.join(" ") ?? "";
  Object.assign(caseCheckbox, { checked: language?.keep_case ?? false, disabled: language?.is_trained ?? false });
  getElement("spelling-help").hidden = language?.is_trained ?? false;
  openDialog("language-dialog");
  (language ? lettersInput : labelInput).focus();
}

// Resolves to whether there is a language for new recordings, after asking for one if there is none.
export async function requireLanguage({ allowsIdentification = true } = {}) {
  const hasLanguage = () => Boolean(getLanguage()) || (allowsIdentification && canIdentify());
  if (hasLanguage()) return true;
  if (canIdentify()) throw new Error("Choose a language in the list first.");
  openLanguageDialog("");
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  return hasLanguage();
}

getElement("language-form").onsubmit = async (event) => {
  event.preventDefault();
  const label = labelInput.value.normalize("NFC").trim().replace(/\s+/g, "-");
  if (!labelInput.readOnly && label in project.languages) throw new Error(`There already is a language ${label}.`);
  const letters = lettersInput.value.replaceAll("◌", "").split(/\s+/).filter(Boolean);
  await updateLanguage(label, { letters, keep_case: caseCheckbox.checked });
  if (!labelInput.readOnly) setLanguage(label);
  dialog.close();
};

getElement("language").onchange = ({ target }) => setLanguage(target.value);
for (const id of ["new-language", "welcome-language"]) getElement(id).onclick = () => openLanguageDialog("");

subscribe(["project"], () => {
  const entries = Object.keys(project.languages).map((label) => [label, label]);
  if (canIdentify()) entries.unshift(["", "Identify automatically"]);
  setOptions(getElement("language"), entries.length ? entries : [["", "None yet"]], getLanguage());
  getElement("new-language").hidden = !project.is_trainable;
  getElement("welcome-language").hidden = entries.length > 0;
});
