// Synchronous events between modules.

const target = new EventTarget();

export const emit = (name, detail) => target.dispatchEvent(new CustomEvent(name, { detail }));

export function subscribe(names, listener) {
  for (const name of names) target.addEventListener(name, ({ detail }) => listener(detail));
}
