// The Recognise view: photos in, answers out, and one click to correct each.
import { call } from "./api.js";
import { Found, colour } from "./boxes.js";
import { Camera, hasLiveCamera } from "./camera.js";
import { askClass } from "./dialogs.js";
import { edit } from "./edits.js";
import { PickButton, isPhoto, isVisible, useDropAndPaste } from "./files.js";
import { HeatMap, PartVerdict } from "./inspection.js";
import { Data, EditButton, Thumbnail } from "./parts.js";
import { addScenes } from "./scenes.js";
import { canEdit, classLink, link, showFailure, state, update } from "./store.js";
import { html, percent, plural, useState } from "./ui.js";

const AT_ONCE = 2;
const NO_PHOTOS = "There were no photos in that. Save the picture as a file, and choose it.";
const NO_CLASSES = "There are no classes to compare it with yet.";

function change(card, changes) {
  Object.assign(card, changes);
  update({});
}

async function answer(card) {
  change(card, { error: null });
  if (!state.status.classes) return change(card, { error: NO_CLASSES });
  try {
    const files = [card.file];
    if (card.isScene) {
      return change(card, { found: (await call("POST", "detect", { files })).results[0] });
    }
    const request = { query: { top: 3, neighbours: 4, heat: true }, files };
    change(card, { answer: (await call("POST", "predict", request)).results[0] });
  } catch (error) {
    change(card, { error: error.message, isFinal: error.isFinal });
  }
}

function recognise(found) {
  const wanted = found
    .filter(isVisible)
    .filter(({ file, folders }) => !folders.length || isPhoto(file));
  const isScene = Boolean(state.status.finder) && !state.namesWhole;
  const waiting = wanted.map(({ file }) => ({ file, isScene, url: URL.createObjectURL(file) }));
  if (!waiting.length) return showFailure(NO_PHOTOS);
  update({ cards: [...waiting, ...state.cards], notice: null });
  for (let lane = 0; lane < AT_ONCE; lane++) answerAll(waiting);
}

async function answerAll(waiting) {
  while (waiting.length) {
    const card = waiting.shift();
    if (state.cards.includes(card)) await answer(card);
  }
}

function clear() {
  state.cards.forEach((card) => URL.revokeObjectURL(card.url));
  update({ cards: [] });
}

async function teach(card, label) {
  label ??= await askClass("Which class is this?");
  if (!label) return;
  const news = ({ added }) =>
    added ? `Added the photo to ${label}.` : `${label} has this photo already.`;
  const request = { query: { label }, files: [card.file] };
  function noted(taught) {
    change(card, { taught });
    if (card.answer?.heat) answer(card); // Its alarm has gone, or is back.
  }
  if (await edit("POST", "photos", request, news, () => noted(null))) noted(label);
}

export function Recognise() {
  const [filming, setFilming] = useState(false);
  useDropAndPaste(recognise);
  const camera = hasLiveCamera
    ? html`<button onClick=${() => setFilming(true)}>Use the camera</button>`
    : html`<${PickButton} capture="environment" onFiles=${recognise}>Use the camera<//>`;
  return html`
    <h1 class="unseen">Recognise</h1>
    ${
      !state.status.classes &&
      html`<div class="banner">
        <p>
          This index has no classes yet.
          ${canEdit() ? "Start with about five photos of each thing." : "Add some through a server that allows edits."}
        </p>
        ${canEdit() && html`<a class="button primary" href=${link({ view: "gallery" })}>Add classes</a>`}
        ${canEdit() && html`<a class="button" href=${link({ view: "scenes" })}>Box objects in scenes</a>`}
      </div>`
    }
    <section class=${state.cards.length ? "inlet" : "inlet tall"}>
      ${
        filming
          ? html`<${Camera}
              onPhoto=${(file) => recognise([{ file, folders: [] }])}
              onClose=${() => setFilming(false)}
            />`
          : html`<p>
                Drop or paste photos here to have them
                ${state.status.inspects ? "inspected" : "named"}.
              </p>
              ${state.status.finder && html`<${Finding} />`}
              <div class="row">
                <${PickButton} class="primary" onFiles=${recognise}>Choose photos<//>
                ${camera}
                ${state.cards.length > 0 && html`<button class="quiet" onClick=${clear}>Clear</button>`}
              </div>`
      }
    </section>
    <div class="cards">
      ${state.cards.map((card) => html`<${viewOf(card)} key=${card.url} card=${card} />`)}
    </div>
  `;
}

const viewOf = ({ found, answer }) => (found ? SceneCard : answer?.heat ? PartCard : Card);

function Finding() {
  const changed = ({ target }) => update({ namesWhole: !target.checked });
  return html`<label class="option">
    <input type="checkbox" checked=${!state.namesWhole} onChange=${changed} />Find and count objects
  </label>`;
}

function SceneCard({ card: { file, url, found } }) {
  const unknown = found.objects.filter((each) => each.unknown).length;
  const count = (name, number, label) =>
    html`<li><span class="swatch" style=${colour(label)} />${name}<strong>${number}</strong></li>`;
  async function correct() {
    const scene = await addScenes([{ file, folders: [] }]);
    if (scene) location.hash = link({ view: "scenes", scene });
  }
  return html`<article class="card scene" aria-label=${file.name}>
    <figure>
      <${Found} url=${url} ...${found} />
      <figcaption title=${file.name}>${file.name}</figcaption>
    </figure>
    <div aria-live="polite">
      <h2>${plural(found.objects.length, "object")}</h2>
      <ul class="counts">
        ${Object.entries(found.counts).map(([label, number]) =>
          count(html`<a href=${classLink(label)}>${label}</a>`, number, label),
        )}
        ${unknown > 0 && count(html`<span class="unknown">Unknown</span>`, unknown)}
      </ul>
      ${canEdit() && html`<${EditButton} onClick=${correct}>Correct it as a scene<//>`}
    </div>
  </article>`;
}

function PartCard({ card }) {
  const { file, url, answer: found } = card;
  return html`<article class="card scene" aria-label=${file.name}>
    <figure>
      <${HeatMap} url=${!card.unshowable && url} ...${found} />
      <figcaption title=${file.name}>${file.name}</figcaption>
    </figure>
    <div class="verdict" aria-live="polite">
      <${PartVerdict} ...${found} />
      <${Data} data=${found.data} />
      ${card.taught && html`<p class="done">Added to <a href=${classLink(card.taught)}>${card.taught}</a>.</p>`}
      ${
        canEdit() &&
        !card.taught &&
        html`<div class="row">
          ${found.unknown !== false && html`<${EditButton} class="primary" onClick=${() => teach(card, found.label)}>It is good<//>`}
          <${EditButton} onClick=${() => teach(card)}>Add it to a class…<//>
        </div>`
      }
    </div>
  </article>`;
}

function Card({ card }) {
  const { file, url, error } = card;
  return html`<article class="card answer" aria-label=${file.name}>
    <figure>
      <span class="thumbnail">
        ${card.unshowable ? "No preview" : html`<img src=${url} alt="" loading="lazy" onError=${() => change(card, { unshowable: true })} />`}
      </span>
      <figcaption title=${file.name}>${file.name}</figcaption>
    </figure>
    <div aria-live="polite">
      ${card.answer && html`<${Verdict} ...${card.answer} />`}
      ${!card.answer && !error && html`<p class="waiting">Looking…</p>`}
      ${
        error &&
        html`<p class="warning">${error}</p>
          ${card.isFinal ? "Choose another file." : html`<button onClick=${() => answer(card)}>Try again</button>`}`
      }
    </div>
    ${card.answer && html`<${Neighbours} photos=${card.answer.neighbours} />`}
    ${canEdit() && (card.answer || error === NO_CLASSES) && html`<${Correction} card=${card} />`}
  </article>`;
}

function Verdict({ label, confidence, unknown, sure, data, only_class, shortlist = [] }) {
  const name = html`<a href=${classLink(label)}>${label}</a>`;
  if (unknown) {
    return html`<h2 class="unknown">Unknown</h2>
      <p class="muted">
        It is unlike any class. The closest is
        ${name}${only_class ? "" : `, at ${percent(confidence)}`}.
      </p>`;
  }
  return html`<h2>${name}</h2>
    ${!only_class && html`<label class="muted"><progress value=${confidence} />${percent(confidence)} likely</label>`}
    ${sure === true && html`<p class="done">Sure: it may be accepted unseen.</p>`}
    ${sure === false && html`<p class="warning">Not sure: check it.</p>`}
    ${unknown === null && !only_class && html`<p class="muted">That figure is a guess until the classes have more photos.</p>`}
    ${shortlist.length > 1 && html`<p class="muted">Likely one of: ${shortlist.join(", ")}</p>`}
    <${Data} data=${data} />`;
}

function Neighbours({ photos }) {
  return html`<div class="neighbours">
    <h3>Nearest photos</h3>
    <div class="strip">
      ${photos.map(
        ({ id, label }) =>
          html`<a href=${classLink(label)} title=${label} aria-label=${label}>
            <${Thumbnail} id=${id} /><span class="caption">${label.split("/").at(-1)}</span>
          </a>`,
      )}
    </div>
  </div>`;
}

function Correction({ card }) {
  if (card.taught) {
    return html`<p class="correction done">
      Added to <a href=${classLink(card.taught)}>${card.taught}</a>.
    </p>`;
  }
  return html`<div class="correction row" role="group" aria-label="Add this photo to">
    <span class="muted">Add it to</span>
    ${card.answer?.top.map(({ label }) => html`<${EditButton} onClick=${() => teach(card, label)}>${label}<//>`)}
    <${EditButton} onClick=${() => teach(card)}>Another or a new class…<//>
  </div>`;
}
