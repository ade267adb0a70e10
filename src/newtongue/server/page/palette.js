// Buttons for the letters of the selected line's language. They are one tab stop, with the arrow keys inside it.
import { createButton, getElement } from "./dom.js";
import { insertText } from "./editor.js";
import { subscribe } from "./events.js";
import { openLanguageDialog } from "./languages.js";
import { getLanguage, project } from "./project.js";
import { getSelectedLine } from "./session.js";

const SHORTCUT_COUNT = 9;

const toolbar = getElement("palette");
let letters = [];

const getPaletteLanguage = () => getSelectedLine()?.language || getLanguage();

export const focusPalette = () => (toolbar.querySelector("[tabindex='0']") ?? getElement("add-letters")).focus();

export function typeLetter(index, isUpperCase) {
  if (index < letters.length) insertText(isUpperCase ? letters[index].toUpperCase() : letters[index]);
}

function renderPalette() {
  const { letters: declared = [], alphabet = [] } = project.languages[getPaletteLanguage()] ?? {};
  // Every keyboard has ASCII, so those letters are listed only if there are no others.
  const special = [...declared, ...alphabet.filter((letter) => !/^[ -~]$/.test(letter))];
  const latest = [...new Set(special.length ? special : alphabet)];
  if (latest.join(" ") === letters.join(" ")) return;
  letters = latest;
  const buttons = letters.map((letter, index) =>
    createButton(/^\p{M}/u.test(letter) ? `◌${letter}` : letter, (event) => typeLetter(index, event.shiftKey), {
      tabIndex: index ? -1 : 0,
      title: index < SHORTCUT_COUNT ? `Ctrl+${index + 1}` : "",
      onmousedown: (event) => event.preventDefault(),
    }),
  );
  toolbar.replaceChildren(...buttons);
}

toolbar.onkeydown = (event) => {
  const { target } = event;
  const next = {
    ArrowRight: target.nextElementSibling ?? toolbar.firstElementChild,
    ArrowLeft: target.previousElementSibling ?? toolbar.lastElementChild,
    Home: toolbar.firstElementChild,
    End: toolbar.lastElementChild,
  }[event.key];
  if (!next) return;
  event.preventDefault();
  target.tabIndex = -1;
  next.tabIndex = 0;
  next.focus();
};

getElement("add-letters").onclick = () => openLanguageDialog(getPaletteLanguage());

subscribe(["lines", "select", "project"], renderPalette);
