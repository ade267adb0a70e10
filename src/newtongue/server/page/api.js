// Requests to the server.

const TOKEN_PREFIX = "#token=";
const TIMEOUT_MS = 30_000;
// Browsers reject a larger body in a request that outlives the page.
const MAX_KEEPALIVE_LENGTH = 15_000;

// Unlike a cookie, localStorage is not shared with the host's other ports. The token is sent only in a header.
export const setToken = (token) => localStorage.setItem("token", token);

// Moves the token from the URL to storage, and removes it from the address bar and the tab's history.
export function takeTokenFromUrl() {
  if (!location.hash.startsWith(TOKEN_PREFIX)) return;
  setToken(decodeURIComponent(location.hash.slice(TOKEN_PREFIX.length)));
  history.replaceState(null, "", location.pathname);
}

// Resolves to a successful response. Otherwise throws an Error with the server's message and the HTTP `status`.
export async function sendRequest(path, method = "GET", body = undefined, options = {}) {
  const headers = { Authorization: `Bearer ${localStorage.getItem("token") ?? ""}` };
  const payload = body instanceof Blob ? body : JSON.stringify(body);
  const keepalive = options.keepalive && payload.length < MAX_KEEPALIVE_LENGTH;
  const signal = options.hasTimeout ? AbortSignal.timeout(TIMEOUT_MS) : undefined;
  const response = await fetch(`api/${path}`, { method, headers, body: payload, keepalive, signal }).catch(() => {
    throw new Error("The server is not responding. Is newtongue serve still running?");
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(error?.message ?? response.statusText), { status: response.status });
}

export const fetchJson = async (...request) => (await sendRequest(...request)).json();
