// The frame around the views: the token, the tabs, undo and notices.
import { hasToken, refreshStatus, setToken } from "./api.js";
import { Dialog } from "./dialogs.js";
import { undo } from "./edits.js";
import { Gallery } from "./gallery.js";
import { Health } from "./health.js";
import { Inbox } from "./inbox.js";
import { EditButton, Warnings } from "./parts.js";
import { Recognise } from "./recognise.js";
import { Scenes } from "./scenes.js";
import { canEdit, link, onChange, place, state, update } from "./store.js";
import { html, render, useEffect, useRef } from "./ui.js";
import { UploadProgress } from "./upload.js";

const POLL_MS = 3000;
const NOTICE_MS = 12000;
const VIEWS = new Map([
  ["recognise", { title: "Recognise", View: Recognise }],
  ["gallery", { title: "Gallery", View: Gallery }],
  ["scenes", { title: "Scenes", View: Scenes }],
  ["inbox", { title: "Inbox", View: Inbox }],
  ["health", { title: "Health", View: Health }],
]);

function App() {
  if (state.locked) return html`<${Unlock} />`;
  if (state.status) return html`<${Frame} />`;
  return html`<main><${Trouble} /></main>`;
}

function Frame() {
  const { view, label, page, scene } = place();
  const current = VIEWS.get(view) ?? VIEWS.get("recognise");
  const { name, inbox, last_edit } = state.status;
  const main = useRef();
  useEffect(() => {
    document.title = `${current.title} · ${name}`;
    scrollTo(0, 0);
    if (document.activeElement === document.body) main.current.focus({ preventScroll: true });
  }, [view, label, page, scene]);
  const tab = ([key, each]) =>
    html`<a href=${link({ view: key })} aria-current=${each === current && "page"}>
      ${each.title} ${key === "inbox" && inbox > 0 && html`<span class="badge">${inbox}</span>`}
    </a>`;
  return html`
    <header>
      <span class="brand"><img src="static/icon.svg" alt="fewvit" /><span>${name}</span></span>
      <nav class="tabs" aria-label="Views">${[...VIEWS].map(tab)}</nav>
      ${!canEdit() && html`<span class="muted">Read-only</span>`}
      ${
        canEdit() &&
        last_edit &&
        html`<${EditButton}
          class="quiet undo"
          title=${last_edit.summary}
          onClick=${() => undo(last_edit)}
        >
          Undo: ${last_edit.summary}
        <//>`
      }
    </header>
    <main ref=${main} tabindex="-1"><${Trouble} /><${current.View} /></main>
    <div class="notices" role="status">
      ${state.upload && html`<${UploadProgress} progress=${state.upload} />`}
      ${state.notice && html`<${Notice} notice=${state.notice} />`}
    </div>
    ${state.dialog && html`<${Dialog} key=${state.dialog.resolve} ...${state.dialog} />`}
  `;
}

function Trouble() {
  return (
    state.trouble &&
    html`<div class="banner failed" role="alert">
      <p>${state.trouble}</p>
      <button onClick=${refreshStatus}>Try again</button>
    </div>`
  );
}

// Good news goes by itself. Anything else waits to be read.
function Notice({ notice }) {
  const close = () => update({ notice: null });
  useEffect(() => {
    if (notice.busy || notice.failed || notice.warnings?.length) return;
    const timer = setTimeout(close, NOTICE_MS);
    return () => clearTimeout(timer);
  }, [notice]);
  return html`<div class=${notice.failed ? "notice failed" : "notice"}>
    <div class="grow">
      <p class=${notice.busy && "waiting"}>${notice.text}</p>
      <${Warnings} warnings=${notice.warnings} />
    </div>
    ${notice.undo && html`<${EditButton} onClick=${() => undo(notice.undo)}>Undo<//>`}
    ${!notice.busy && html`<button class="quiet" onClick=${close}>Close</button>`}
  </div>`;
}

function Unlock() {
  function submit(event) {
    event.preventDefault();
    setToken(event.target.token.value.trim());
    refreshStatus();
  }
  return html`<main>
    <form class="card unlock" onSubmit=${submit}>
      <h1>This server needs its token</h1>
      <p class="muted">Ask whoever started it. This tab remembers the token until you close it.</p>
      <label class="field"
        >Token<input name="token" type="password" pattern="[ -~]+" required autofocus
      /></label>
      ${hasToken() && html`<p class="warning" role="alert">That token is wrong, or only gets answers. Check it, and try again.</p>`}
      <button class="primary">Open</button>
    </form>
  </main>`;
}

// Or the browser would leave the page, to show the dropped file.
for (const name of ["dragover", "drop"]) addEventListener(name, (event) => event.preventDefault());

// An edit can finish between two clicks, and the second would then make another.
const isButton = ({ target }) => target.closest?.("button");
function ignore(event) {
  event.preventDefault();
  event.stopPropagation();
}
addEventListener("click", (event) => isButton(event) && event.detail > 1 && ignore(event), true);
addEventListener(
  "keydown",
  (event) => event.key === "Enter" && event.repeat && ignore(event),
  true,
);

const root = document.getElementById("app");
await refreshStatus();
root.replaceChildren();
onChange(() => render(html`<${App} />`, root));
update({});
setInterval(() => document.hidden || state.locked || refreshStatus(), POLL_MS);
