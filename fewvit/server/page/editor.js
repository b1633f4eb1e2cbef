// One scene's boxes: drawing, moving, resizing, labelling and deleting them. Each is one edit.
import { call, useLoaded } from "./api.js";
import { Board, colour, overlap, placed, shifted } from "./boxes.js";
import { askClass } from "./dialogs.js";
import { edit } from "./edits.js";
import { EditButton, usePicture } from "./parts.js";
import { canEdit, showFailure, state } from "./store.js";
import { html, plural, useEffect, useLayoutEffect, useRef, useState } from "./ui.js";

const WHOLE = [0, 1, 2, 3];
const CORNERS = { nw: [0, 1], ne: [2, 1], sw: [0, 3], se: [2, 3] };
const ARROWS = { ArrowLeft: [-1, 0], ArrowUp: [0, -1], ArrowRight: [1, 0], ArrowDown: [0, 1] };
const STEPS = 100; // Of an arrow key, across the picture.
const SHORTEST_DRAG = 5; // Pixels of the screen.
const PAUSE_MS = 800; // After the last arrow key, the box is saved.
const ZOOMS = [1, 2, 4, 8];

// A box is known by its edges, since it gets a new id when they change.
const keyOf = ({ box }) => box.join();
const isSound = ([left, top, right, bottom]) => left < right && top < bottom;

let saving = Promise.resolve();

// What the user did shows at once, and is saved in turn. A change has what to `add` and `drop`.
function useBoxes(scene) {
  const [pending, setPending] = useState([]);
  const [saved, setSaved] = useState(scene);
  useEffect(() => setSaved(scene), [scene]);
  const path = `scenes/${scene.id}`;

  function change({ add = [], drop = [] }, news) {
    const own = { add, gone: new Set(drop.map(keyOf)) };
    setPending((others) => [...others, own]);
    async function save() {
      while (state.editing) await new Promise((resolve) => setTimeout(resolve, 50));
      const { boxes } = await call("GET", path);
      const json = {
        add: add.map(({ box, label }) => ({ box, label })),
        drop: boxes.filter((each) => own.gone.has(keyOf(each))).map(({ id }) => id),
      };
      await edit("PATCH", path, { json }, () => news);
      setSaved(await call("GET", path));
    }
    saving = saving
      .then(save)
      .catch((error) => showFailure(error.message))
      .then(() => setPending((all) => all.filter((each) => each !== own)));
  }

  const boxes = new Map(saved.boxes.map((each) => [keyOf(each), each]));
  for (const { add, gone } of pending) {
    gone.forEach((key) => boxes.delete(key));
    add.forEach((each) => boxes.set(keyOf(each), each));
  }
  return [[...boxes.values()], change, pending.length > 0];
}

export function Editor({ scene }) {
  const frame = useRef();
  const { url, sides, missing } = usePicture(frame, `scenes/${scene.id}/picture`, 4096);
  return html`<div class="editor" ref=${frame}>
    ${url && html`<${Boxes} scene=${scene} url=${url} sides=${sides} />`}
    ${missing && html`<p class="warning">${missing}</p>`}
    ${!url && !missing && html`<p class="waiting">Loading…</p>`}
  </div>`;
}

function Boxes({ scene, url, sides }) {
  const [boxes, change, isSaving] = useBoxes(scene);
  const [proposals, setProposals] = useState([]);
  const [chosenKey, choose] = useState();
  const [moving, setMoving] = useState(); // { from, box }: the edges so far of a box or a new one.
  const [zoom, setZoom] = useState(1);
  const [panning, setPanning] = useState(false);
  const [label, setLabel] = useState(""); // For new boxes.
  const view = useRef();
  const timer = useRef();
  const open = proposals.filter(({ box }) => boxes.every((own) => overlap(own.box, box) < 0.5));
  const all = [...boxes, ...open];
  const chosen = all.find((each) => keyOf(each) === chosenKey);
  const mayEdit = canEdit() && !panning;

  useLayoutEffect(() => {
    if (!state.dialog) view.current.querySelector(".chosen")?.focus({ preventScroll: true });
  }, [chosenKey, Boolean(chosen)]);
  useEffect(() => {
    const warn = (event) => event.preventDefault();
    if (isSaving) addEventListener("beforeunload", warn);
    return () => removeEventListener("beforeunload", warn);
  }, [isSaving]);

  const dismiss = (...gone) => setProposals((all) => all.filter((each) => !gone.includes(each)));
  function put(from, to, news) {
    clearTimeout(timer.current);
    setMoving();
    dismiss(from);
    choose(keyOf(to));
    change({ add: [to], drop: from ? [from] : [] }, news);
  }
  async function settle({ from, box }) {
    const isNew = isSound(box) && box.join() !== from?.box.join();
    const name = isNew && (from?.label || label.trim() || (await askClass("What is in this box?")));
    if (name)
      put(from, { box, label: name }, from ? "Changed the box." : `Added a box of ${name}.`);
    else setMoving();
  }
  const asShown = (each) =>
    moving?.from && keyOf(moving.from) === keyOf(each) ? moving.box : each.box;
  async function relabel(from) {
    clearTimeout(timer.current);
    const box = asShown(from);
    const name = await askClass("What is in this box?");
    if (name) put(from, { box, label: name }, `Labelled the box ${name}.`);
    else settle({ from, box });
  }
  function remove(each) {
    clearTimeout(timer.current);
    setMoving();
    if (open.includes(each)) dismiss(each);
    else change({ drop: [each] }, "Deleted the box.");
    view.current.focus({ preventScroll: true });
  }
  function accept(some) {
    change({ add: some }, `Accepted ${plural(some.length, "proposal")}.`);
    dismiss(...some);
  }
  function addInView() {
    const [seen, whole] = [view.current, view.current.firstElementChild].map((e) =>
      e.getBoundingClientRect(),
    );
    const middle = [
      (Math.min(seen.right, whole.right) + seen.left) / 2 - whole.left,
      (Math.min(seen.bottom, whole.bottom) + seen.top) / 2 - whole.top,
    ].map((length) => (length * sides[0]) / whole.width);
    const side = Math.ceil(Math.min(...sides) / 5 / zoom);
    const offset = middle.map((at) => at - side / 2 + (boxes.length % 5) * (side / 10));
    const box = shifted([0, 0, side, side], WHOLE, offset, sides);
    setMoving({ box });
    settle({ box });
  }

  function drag(event, from, edges) {
    if (!mayEdit || event.button || !event.isPrimary) return;
    event.stopPropagation();
    const { left, top, width } = view.current.firstElementChild.getBoundingClientRect();
    const scale = sides[0] / width;
    const point = [event.clientX - left, event.clientY - top].map((at) => Math.round(at * scale));
    const start = from ? asShown(from) : [...point, ...point];
    let box;
    function follow({ clientX, clientY, isPrimary }) {
      const by = [clientX - event.clientX, clientY - event.clientY];
      if (!isPrimary || (!box && Math.hypot(...by) < SHORTEST_DRAG)) return;
      box = shifted(
        start,
        edges,
        by.map((length) => length * scale),
        sides,
      );
      clearTimeout(timer.current);
      setMoving({ from, box });
    }
    const over = new AbortController();
    const on = (name, handle) => addEventListener(name, handle, { signal: over.signal });
    on("pointermove", follow);
    on("pointerup", () => (over.abort(), box && settle({ from, box })));
    on("pointercancel", () => (over.abort(), setMoving()));
    choose(from && keyOf(from));
  }

  function pressed(event, each) {
    const arrow = ARROWS[event.key];
    const action = {
      Enter: open.includes(each) ? () => accept([each]) : relabel,
      Delete: remove,
      Backspace: remove,
    }[event.key];
    if (!canEdit() || !(arrow || action)) return;
    event.preventDefault();
    if (action) return action(each);
    const step = Math.max(1, Math.max(...sides) / STEPS / zoom);
    const by = arrow.map((sign) => sign * step);
    const box = shifted(asShown(each), event.shiftKey ? CORNERS.se : WHOLE, by, sides);
    if (moving?.from && keyOf(moving.from) === keyOf(each)) clearTimeout(timer.current);
    setMoving({ from: each, box });
    timer.current = setTimeout(() => settle({ from: each, box }), PAUSE_MS);
  }

  function shown(each) {
    const kinds = ["box", each === chosen && "chosen", open.includes(each) && "proposed"];
    const handle = ([corner, edges]) =>
      html`<span class="handle ${corner}" onPointerDown=${(event) => drag(event, each, edges)} />`;
    return html`<div
      key=${keyOf(each)}
      class=${kinds.filter(Boolean).join(" ")}
      style=${{ ...placed(asShown(each), sides), ...colour(each.label) }}
      role="button"
      tabindex="0"
      aria-label=${`${open.includes(each) ? "Proposed " : ""}${each.label} at ${each.box.join(", ")}`}
      onFocus=${() => choose(keyOf(each))}
      onKeyDown=${(event) => pressed(event, each)}
      onPointerDown=${(event) => drag(event, each, WHOLE)}
    >
      <span class="tag">${each.label}</span>
      ${each === chosen && mayEdit && Object.entries(CORNERS).map(handle)}
    </div>`;
  }

  const area = ({ box: [left, top, right, bottom] }) => (right - left) * (bottom - top);
  const nextZoom = ZOOMS[(ZOOMS.indexOf(zoom) + 1) % ZOOMS.length];
  return html`
    <div class="toolbar">
      ${
        canEdit() &&
        html`<${LabelField} value=${label} set=${setLabel} />
          <button onClick=${addInView}>Add a box</button>
          <button disabled=${!chosen} onClick=${() => relabel(chosen)}>Label…</button>
          <button disabled=${!chosen} class="danger" onClick=${() => remove(chosen)}>Delete</button>
          <${Proposing} scene=${scene} open=${open} onFound=${setProposals} accept=${accept} />`
      }
      <button onClick=${() => (setZoom(nextZoom), setPanning(false))}>Zoom ×${zoom}</button>
      ${zoom > 1 && html`<button aria-pressed=${panning} onClick=${() => setPanning(!panning)}>Scroll by touch</button>`}
    </div>
    <div class=${mayEdit ? "view drawing" : "view"} ref=${view} tabindex="-1">
      <${Board}
        url=${url}
        sides=${sides}
        zoom=${zoom}
        count=${all.length}
        onPointerDown=${(event) => drag(event, undefined, CORNERS.se)}
      >
        ${all.toSorted((first, second) => area(second) - area(first)).map(shown)}
        ${moving && !moving.from && html`<div class="box" style=${{ ...placed(moving.box, sides), ...colour(label) }} />`}
      <//>
    </div>
    <p class="muted">
      ${plural(boxes.length, "box")}.
      ${canEdit() && "Drag to draw one around each object. On a chosen box, the arrow keys move it, and with Shift resize it. Enter labels or accepts it, and Delete removes it."}
    </p>
    ${canEdit() && !boxes.length && html`<${Emptiness} scene=${scene} />`}
  `;
}

function LabelField({ value, set }) {
  const classes = useLoaded("classes", { search: value.trim(), limit: 20 }).data?.classes ?? [];
  return html`<input
      list="classes"
      aria-label="Label of new boxes"
      placeholder="Label of new boxes"
      autocapitalize="off"
      value=${value}
      onInput=${({ target }) => set(target.value)}
    />
    <datalist id="classes">
      ${classes.map(({ label }) => html`<option value=${label} />`)}
    </datalist>`;
}

function Proposing({ scene, open, onFound, accept }) {
  const [step, setStep] = useState("idle");
  async function propose() {
    setStep("looking");
    try {
      onFound((await call("GET", `scenes/${scene.id}/proposals`)).objects);
      setStep("done");
    } catch (error) {
      showFailure(error.message);
      setStep("idle");
    }
  }
  if (open.length) {
    const all = () => accept(open);
    return html`<button class="primary" onClick=${all}>
      Accept ${plural(open.length, "proposal")}
    </button>`;
  }
  if (!state.status.finder) return null;
  if (step === "looking") return html`<span class="waiting">Looking…</span>`;
  return html`<button onClick=${propose}>Propose boxes</button>
    ${step === "done" && html`<span class="muted" role="status">Nothing more was found.</span>`}`;
}

function Emptiness({ scene: { id, empty } }) {
  const news = () => (empty ? "The scene now waits for boxes." : "Marked the scene as empty.");
  const toggle = () => edit("PATCH", `scenes/${id}`, { json: { empty: !empty } }, news);
  return html`<div class="row">
    <span
      >${empty ? "This scene shows the finder what is no object." : "Until it has boxes, this scene teaches nothing."}</span
    >
    <${EditButton} onClick=${toggle}>${empty ? "It has objects" : "It has no objects"}<//>
  </div>`;
}
