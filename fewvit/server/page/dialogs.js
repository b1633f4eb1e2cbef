// Questions to the user. Each gives a promise of the answer, or of nothing if it is cancelled.
import { useLoaded } from "./api.js";
import { Loaded, Thumbnail } from "./parts.js";
import { state, update } from "./store.js";
import { html, plural, useLayoutEffect, useRef, useState } from "./ui.js";

const MATCHES = 6;

function ask(title, Body, details) {
  return new Promise((resolve) => update({ dialog: { title, Body, details, resolve } }));
}

export const confirm = (title, verb, content) => ask(title, Confirmation, { verb, content });
export const askClass = (title, details) => ask(title, ClassChoice, details);
export const askName = (title, name) => ask(title, NameField, { name });
export const askColumn = (title, why) => ask(title, ColumnField, { why });
export const askData = (title, data) => ask(title, DataFields, { data });
export const showPhoto = (title, id) => ask(title, LargePhoto, { id });

export function Dialog({ title, Body, details, resolve }) {
  const box = useRef();
  useLayoutEffect(() => {
    const cancel = () => answer();
    box.current.showModal();
    addEventListener("hashchange", cancel);
    return () => removeEventListener("hashchange", cancel);
  }, []);
  function answer(value) {
    box.current?.close(); // This gives the focus back.
    if (state.dialog?.resolve === resolve) update({ dialog: null });
    resolve(value);
  }
  return html`<dialog ref=${box} aria-labelledby="question" onClose=${() => answer()}>
    <h2 id="question">${title}</h2>
    <${Body} answer=${answer} ...${details} />
  </dialog>`;
}

function Form({ answer, value, verb, ready = true, children }) {
  function submit(event) {
    event.preventDefault();
    answer(value);
  }
  return html`<form onSubmit=${submit}>
    ${children}
    <div class="row end">
      <button type="button" onClick=${() => answer()}>Cancel</button>
      <button class="primary" disabled=${!ready}>${verb}</button>
    </div>
  </form>`;
}

function Confirmation({ answer, verb, content }) {
  return html`<${Form} answer=${answer} value=${true} verb=${verb}>${content}<//>`;
}

function Field({ label, value, set, ...rest }) {
  const typed = ({ target }) => set(target.value);
  return html`<label class="field">
    ${label}<input
      value=${value}
      onInput=${typed}
      autocomplete="off"
      autocapitalize="off"
      ...${rest}
    />
  </label>`;
}

function NameField({ answer, name }) {
  const [text, setText] = useState(name);
  return html`<${Form} answer=${answer} value=${text.trim()} verb="Rename" ready=${text.trim()}>
    <${Field}
      label="New name"
      value=${text}
      set=${setText}
      onFocus=${({ target }) => target.select()}
    />
  <//>`;
}

function ColumnField({ answer, why }) {
  const [text, setText] = useState("");
  return html`<${Form} answer=${answer} value=${text.trim()} verb="Read again" ready=${text.trim()}>
    <p class="warning">${why}</p>
    <${Field} label="Label column" value=${text} set=${setText} />
  <//>`;
}

function ClassChoice({ answer, existingOnly, except }) {
  const [text, setText] = useState("");
  const [entered, setEntered] = useState(false);
  const list = useRef();
  const label = text.trim().normalize();
  const matches = useLoaded("classes", { search: label, limit: MATCHES });
  const exact = useLoaded("classes", { label: label || null, limit: 0 });
  const isNew = exact.data?.total === 0;
  const isReady = label && label !== except && !exact.stale && !(isNew && existingOnly);

  // Enter on part of a name goes to its matches, and does not make a class of that part.
  useLayoutEffect(() => {
    if (!entered || matches.stale || exact.stale) return;
    const first = list.current.querySelector("button");
    setEntered(false);
    if (isReady && !(isNew && first)) answer(label);
    else first?.focus();
  });
  function pressed(event) {
    if (event.key !== "Enter" || event.isComposing) return;
    event.preventDefault();
    setEntered(true);
  }

  const choice = (each) =>
    html`<button type="button" key=${each.label} onClick=${() => answer(each.label)}>
      <span>${each.label}</span> <small>${plural(each.images, "photo")}</small>
    </button>`;
  const verb = isNew && label && !existingOnly ? `Make the new class “${label}”` : "Choose";
  const prompt = existingOnly ? "Find a class" : "Find a class, or name a new one";
  return html`<${Form} answer=${answer} value=${label} verb=${verb} ready=${isReady}>
    <${Field} label=${prompt} value=${text} set=${setText} onKeyDown=${pressed} />
    <div class="choices" ref=${list}>
      <${Loaded} from=${matches}>
        ${({ classes, total }) => html`
          ${classes.filter((each) => each.label !== except).map(choice)}
          ${total > MATCHES && html`<small>Type to search the other ${total - MATCHES}.</small>`}
          ${!total && label && html`<small>No class has that in its name.</small>`}
        `}
      <//>
    </div>
  <//>`;
}

// It answers with the changes alone, in which an empty value takes a key away.
function DataFields({ answer, data }) {
  const [rows, setRows] = useState([...Object.entries(data), ["", ""]]);
  const filled = rows.map(([key, value]) => [key.trim(), value]).filter(([, value]) => value);
  const now = new Map(filled);
  const gone = Object.keys(data).filter((key) => !now.has(key));
  const changed = filled.filter(([key, value]) => data[key] !== value);
  const changes = Object.fromEntries([...gone.map((key) => [key, ""]), ...changed]);
  const isSound = now.size === filled.length && !now.has("");
  function set(number, row) {
    const others = rows.with(number, row);
    setRows(others.at(-1).join("") ? [...others, ["", ""]] : others);
  }
  return html`<${Form} answer=${answer} value=${changes} verb="Save" ready=${isSound}>
    <p class="muted">
      Text that comes with every answer, such as a price or a code. Clear a value to remove it.
    </p>
    ${rows.map(
      ([key, value], number) =>
        html`<div class="pair">
          <${Field} label="Name" value=${key} set=${(text) => set(number, [text, value])} />
          <${Field} label="Value" value=${value} set=${(text) => set(number, [key, text])} />
        </div>`,
    )}
    ${!isSound && html`<p class="warning">Give each value a name of its own.</p>`}
  <//>`;
}

function LargePhoto({ answer, id }) {
  return html`<div class="large"><${Thumbnail} id=${id} size=${768} alt="The photo" /></div>
    <div class="row end"><button onClick=${() => answer()}>Close</button></div>`;
}
