// Small pieces that several views use.
import { send } from "./api.js";
import { link, place, state } from "./store.js";
import { html, useEffect, useRef, useState } from "./ui.js";

const TYPING_MS = 200;

// An <img> cannot send the token, so the picture is fetched, once its `frame` is near the screen.
export function usePicture(frame, path, size, version) {
  const [picture, setPicture] = useState({});
  useEffect(() => {
    const leaving = new AbortController();
    async function load(entries) {
      if (!entries.some((entry) => entry.isIntersecting)) return;
      watcher.disconnect();
      try {
        const response = await send("GET", path, { query: { size }, signal: leaving.signal });
        const sides = response.headers.get("Fewvit-Size")?.split("x").map(Number);
        setPicture({ path, sides, url: URL.createObjectURL(await response.blob()) });
      } catch (error) {
        if (!leaving.signal.aborted) setPicture({ path, missing: error.message });
      }
    }
    const watcher = new IntersectionObserver(load, { rootMargin: "300px" });
    watcher.observe(frame.current);
    return () => {
      watcher.disconnect();
      leaving.abort();
    };
  }, [path, version]);
  useEffect(() => () => URL.revokeObjectURL(picture.url), [picture]);
  return picture.path === path ? picture : {};
}

export function Thumbnail({ id, path = `photos/${id}/thumbnail`, alt = "", size = 256 }) {
  const frame = useRef();
  // A new index may have another photo under this id.
  const { url, missing } = usePicture(frame, path, size, state.status.revision);
  return html`<span class="thumbnail" ref=${frame}>
    ${url && html`<img src=${url} alt=${alt} />`} ${missing && "No picture"}
  </span>`;
}

// A class may have no photos, and be recognised by its name.
export function Sample({ samples: [id] }) {
  if (id === undefined) return html`<span class="thumbnail">By name</span>`;
  return html`<${Thumbnail} id=${id} />`;
}

export function Empty({ title, children }) {
  return html`<div class="empty">
    <h2>${title}</h2>
    ${children}
  </div>`;
}

// Show the result of `useLoaded`. Its child is a function of the data.
export function Loaded({ from, waiting = "Loading…", children }) {
  const show = [children].flat().find((child) => typeof child === "function");
  if (from.data) return show(from.data);
  if (from.stale) return html`<p class="waiting" role="status">${waiting}</p>`;
  return html`<div class="banner failed" role="alert">
    <p>${from.error}</p>
    <button onClick=${from.reload}>Try again</button>
  </div>`;
}

// It stays focusable while another edit is being saved, so the keyboard keeps its place.
export function EditButton({ onClick, ...rest }) {
  const click = () => state.editing || onClick();
  return html`<button type="button" aria-disabled=${state.editing} onClick=${click} ...${rest} />`;
}

export function Search({ label }) {
  const timer = useRef();
  const field = useRef();
  const { search = "" } = place();
  useEffect(() => () => clearTimeout(timer.current), []);
  useEffect(() => {
    if (document.activeElement !== field.current) field.current.value = search;
  }, [search]);
  function typed({ target }) {
    clearTimeout(timer.current);
    const go = () => location.replace(link({ ...place(), search: target.value, page: "" }));
    timer.current = setTimeout(go, TYPING_MS);
  }
  return html`<input
    type="search"
    ref=${field}
    aria-label=${label}
    placeholder=${label}
    onInput=${typed}
  />`;
}

export const pageNumber = () => Math.max(0, parseInt(place().page) || 0);

export function Pager({ total, size }) {
  const page = pageNumber();
  const last = Math.max(0, Math.ceil(total / size) - 1);
  const to = (number) => link({ ...place(), page: number });
  useEffect(() => {
    if (page > last) location.replace(to(last));
  }, [page, last]);
  if (!last) return null;
  return html`<nav class="pager" aria-label="Pages">
    <a class="button" href=${page > 0 ? to(page - 1) : undefined}>Previous</a>
    <span>Page ${page + 1} of ${(last + 1).toLocaleString("en")}</span>
    <a class="button" href=${page < last ? to(page + 1) : undefined}>Next</a>
  </nav>`;
}

export function Data({ data = {} }) {
  const pairs = Object.entries(data);
  if (!pairs.length) return null;
  return html`<dl class="data">
    ${pairs.map(
      ([key, value]) =>
        html`<div>
          <dt>${key}</dt>
          <dd>${value}</dd>
        </div>`,
    )}
  </dl>`;
}

export function Warnings({ warnings = [] }) {
  return warnings.map((text) => html`<p class="warning">${text}</p>`);
}
