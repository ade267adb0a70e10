// Pure functions of a line.

const LOW_CONFIDENCE_THRESHOLD = 0.5;

// The server stores text in this form.
export const normalizeText = (text) => text.normalize("NFC").trim().replace(/\s+/g, " ");

// Whether a new draft would overwrite nothing that a person wrote or checked.
export const isReplaceable = (line) =>
  !line.checked && line.draft !== null && normalizeText(line.draft) === normalizeText(line.text);

export function getStatus(line) {
  if (line.checked) return "checked";
  if (!line.text.trim()) return "empty";
  return line.draft === null || isReplaceable(line) ? "draft" : "edited";
}

export const isDoubtful = (line, word) => !line.checked && word.confidence < LOW_CONFIDENCE_THRESHOLD;

// Whether `character` is of a script that has no spaces between words.
export const isUnspaced = (character = "") =>
  /[\p{sc=Han}\p{sc=Hira}\p{sc=Kana}\p{sc=Thai}\p{sc=Laoo}\p{sc=Khmr}\p{sc=Mymr}\p{sc=Tibt}]/u.test(character);

const isBoundary = (left = " ", right = " ") => /\s/.test(left + right) || isUnspaced(left + right);

// Returns the words that still occur in `text`, in order, each with its character `offset` and `stop`.
export function locateWords(words, text) {
  const located = [];
  let cursor = 0;
  let expectedOffset = 0;
  for (const word of words) {
    const { length } = word.word;
    const isWhole = (offset) =>
      isBoundary(text[offset - 1], text[offset]) && isBoundary(text[offset + length - 1], text[offset + length]);
    let offset = text.indexOf(word.word, cursor);
    while (offset >= 0 && !isWhole(offset)) offset = text.indexOf(word.word, offset + 1);
    // A distant match is a later repetition of a word that has been edited.
    if (offset >= 0 && offset <= expectedOffset + 12) {
      cursor = offset + length;
      expectedOffset = cursor;
      located.push({ ...word, offset, stop: cursor });
    } else expectedOffset += length + 1;
  }
  return located;
}

// Returns `text` without case and diacritics, and for each of its characters the offset in the original.
export function foldText(text) {
  let folded = "";
  let offset = 0;
  const offsets = [];
  for (const character of text) {
    const part = character
      .toLowerCase()
      .normalize("NFD")
      .replace(/\p{Mn}/gu, "");
    folded += part;
    offsets.push(...Array(part.length).fill(offset));
    offset += character.length;
  }
  return { folded, offsets: [...offsets, offset] };
}
