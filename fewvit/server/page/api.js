// Requests to the server. Addresses are relative, so a proxy may serve the page under a prefix.
import { state, update } from "./store.js";
import { useEffect, useState } from "./ui.js";

const BUSY_TRIES = 10;
const OFFLINE = "The server does not answer. Check that it is running, and try again.";

export function setToken(token) {
  sessionStorage.setItem("token", token);
}

export const hasToken = () => Boolean(sessionStorage.getItem("token"));

export async function send(
  method,
  path,
  { query = {}, json, files, field = "images", signal } = {},
) {
  const headers = hasToken() ? { Authorization: `Bearer ${sessionStorage.getItem("token")}` } : {};
  let body;
  if (json) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(json);
  } else if (files) {
    body = new FormData();
    for (const file of files) body.append(field, file, file.name);
  }
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  for (let tries = 1; ; tries++) {
    const response = await fetch(`v1/${path}?${given}`, { method, headers, body, signal }).catch(
      () => {
        throw new Error(OFFLINE);
      },
    );
    if (response.ok) return response;
    const onlyGetsAnswers = response.status === 403 && path === "status" && hasToken();
    if (response.status === 401 || onlyGetsAnswers) update({ locked: true });
    if (response.status !== 429 || tries === BUSY_TRIES) throw await failureOf(response);
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}

export const call = async (...request) => (await send(...request)).json();

// Return the reply, and as `undo` the edit that this very request made, if any.
export async function callEdit(...request) {
  const response = await send(...request);
  const id = response.headers.get("Fewvit-Edit");
  return { ...(await response.json()), undo: id && { id: Number(id) } };
}

async function failureOf(response) {
  const fromProxy = `The request failed with status ${response.status}. Try again.`;
  const { error = fromProxy } = await response.json().catch(() => ({}));
  return Object.assign(new Error(error), { isFinal: [400, 413].includes(response.status) });
}

export async function refreshStatus() {
  try {
    update({ status: await call("GET", "status"), trouble: null, locked: false });
  } catch (error) {
    update({ trouble: error.message });
  }
}

// Load a route, and again after any edit. The old data stays until the new has come.
export function useLoaded(path, query = {}) {
  const [loaded, setLoaded] = useState({});
  const [attempt, setAttempt] = useState(0);
  const wanted = JSON.stringify([path, query, state.status.revision, attempt]);
  useEffect(() => {
    const leaving = new AbortController();
    const finish = (result) => leaving.signal.aborted || setLoaded({ ...result, wanted });
    call("GET", path, { query, signal: leaving.signal }).then(
      (data) => finish({ data }),
      (error) => finish({ error: error.message }),
    );
    return () => leaving.abort();
  }, [wanted]);
  return { ...loaded, stale: loaded.wanted !== wanted, reload: () => setAttempt(attempt + 1) };
}
