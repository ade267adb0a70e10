// Tells unsent work that belongs to an open tab from work that a closed or reloaded tab left in browser storage.
import { createId } from "./dom.js";

export const tabId = createId();

// Web Locks exist only on localhost and over HTTPS.
export const canListTabs = Boolean(navigator.locks);
navigator.locks?.request(tabId, () => new Promise(() => {}));

export async function listOpenTabs() {
  const { held = [] } = (await navigator.locks?.query()) ?? {};
  return new Set([tabId, ...held.map(({ name }) => name)]);
}
