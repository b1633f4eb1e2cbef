// The Health view: what accuracy to expect, what holds it down, and the action that mends each.
import { useLoaded } from "./api.js";
import { PickButton } from "./files.js";
import { offerMerge } from "./gallery.js";
import { Inspection } from "./inspection.js";
import { EditButton, Empty, Loaded, Sample, Thumbnail } from "./parts.js";
import { PhotoName, dropPhotos, movePhotos } from "./photos.js";
import { canEdit, classLink, link, state } from "./store.js";
import { Tuning } from "./tuning.js";
import { html, percent, plural, useState } from "./ui.js";
import { Unlabelled } from "./unlabelled.js";
import { enrol } from "./upload.js";

const ENOUGH_PHOTOS = 5;
const LISTED = 10;

export function Health() {
  if (state.status.classes >= (state.status.inspects ? 1 : 2)) return html`<${Findings} />`;
  return html`<${Empty} title="Nothing to judge yet">
    <p>It takes two classes, with a few photos each, to say how well they are told apart.</p>
    <a class="button primary" href=${link({ view: "gallery" })}>Open the gallery</a>
  <//>`;
}

function Findings() {
  const health = useLoaded("health");
  const section = (title, content) =>
    html`<section class="card" aria-label=${title}>
      <h2>${title}</h2>
      ${content}
    </section>`;
  const withHealth = (View) =>
    html`<${Loaded} from=${health}>${(data) => html`<${View} ...${data} />`}<//>`;
  const heading = html`<h1 class="unseen">Health</h1>
    ${state.status.inspects && html`<div class="cards">${section("Inspection", withHealth(Inspection))}</div>`}`;
  if (state.status.classes < 2) return heading;
  return html`${heading}
    <div class="cards halves">
      ${section("Accuracy to expect", withHealth(Estimate))}
      ${section("Tuning", withHealth(Tuning))}
    </div>
    <div class="cards">
      ${section("Unlabelled photos", withHealth(Unlabelled))}
      ${health.data && section("Likely mislabelled photos", html`<${Suspects} />`)}
      ${section("Confused pairs", withHealth(Confused))}
      ${section("Thin classes", html`<${Thin} />`)}
    </div>`;
}

function Estimate({ estimate, advice, why_uncalibrated, calibration, why_nothing_is_sure }) {
  return html`
    ${
      estimate
        ? html`<p class="figure">${percent(estimate.accuracy)}</p>
            <p>
              of later photos named correctly. The true figure is likely between
              ${percent(estimate.interval[0])} and ${percent(estimate.interval[1])}, judging by
              ${plural(estimate.images, "photo")}.
            </p>
            <p class="muted">${advice}</p>`
        : html`<p>There is no estimate yet. ${advice}</p>`
    }
    ${why_uncalibrated && html`<p class="warning">Until then, no answer is “unknown”, and confidence is a guess.</p>`}
    ${why_nothing_is_sure && html`<p class="warning">${why_nothing_is_sure}</p>`}
    ${calibration.sure_share > 0 && html`<${Promised} ...${calibration} />`}
  `;
}

function Promised({ sure_share, max_error }) {
  const most = max_error.toLocaleString("en", { style: "percent", maximumFractionDigits: 3 });
  return html`<p>
    About ${percent(sure_share)} of answers are sure, and at most ${most} of those are wrong.
  </p>`;
}

function AddPhotos({ label }) {
  const add = (files) => enrol(files, label);
  return (
    canEdit() &&
    html`<${PickButton} aria-label=${`Add photos to ${label}`} onFiles=${add}>Add photos<//>`
  );
}

function Samples({ label }) {
  const samples = useLoaded("classes", { label, samples: 4 }).data?.classes[0]?.samples ?? [];
  return html`<div>
    <a href=${classLink(label)}><strong>${label}</strong></a>
    <div class="strip">${samples.map((id) => html`<${Thumbnail} key=${id} id=${id} />`)}</div>
    <${AddPhotos} label=${label} />
  </div>`;
}

function Confused({ estimate }) {
  if (!estimate) return html`<p class="muted">These show once there is an estimate.</p>`;
  if (!estimate.confused.length) return html`<p class="muted">No two classes were confused.</p>`;
  return html`<p class="muted">
      Add photos that show the difference. If two are the same thing, merge them.
    </p>
    <ul class="findings">
      ${estimate.confused.map(
        ({ labels, images }) =>
          html`<li class="confused" key=${JSON.stringify(labels)}>
            ${labels.map((label) => html`<${Samples} label=${label} />`)}
            <div class="row">
              <span class="muted">${plural(images, "mix-up")}</span>
              ${canEdit() && html`<${EditButton} onClick=${() => offerMerge(labels[1], labels[0])}>Merge…<//>`}
            </div>
          </li>`,
      )}
    </ul>`;
}

function Thin() {
  const [limit, setLimit] = useState(LISTED);
  const thin = useLoaded("classes", { fewer_than: ENOUGH_PHOTOS, samples: 1, limit });
  const item = ({ label, images, samples }) =>
    html`<li key=${label}>
      <${Sample} samples=${samples} />
      <p class="grow"><a href=${classLink(label)}>${label}</a> has ${plural(images, "photo")}.</p>
      <${AddPhotos} label=${label} />
    </li>`;
  return html`<${Loaded} from=${thin}>
    ${({ classes, total }) => html`
      <p class="muted">
        ${total ? `Bring each up to ${ENOUGH_PHOTOS} photos. Until then, every photo helps a lot.` : `Every class has at least ${ENOUGH_PHOTOS} photos.`}
      </p>
      <ul class="findings">
        ${classes.map(item)}
      </ul>
      <${More} hidden=${total - limit} onClick=${() => setLimit(limit + LISTED)} />
    `}
  <//>`;
}

function More({ hidden, onClick }) {
  return (
    hidden > 0 &&
    html`<button onClick=${onClick}>Show more (${hidden.toLocaleString("en")})</button>`
  );
}

// This browser remembers the photos that the user has vouched for.
function Suspects() {
  const found = useLoaded("suspects");
  const [limit, setLimit] = useState(LISTED);
  const [, redraw] = useState();
  const keyOf = ({ id, label, path }) => JSON.stringify(["right", id, label, path]);
  function vouch(photo) {
    localStorage.setItem(keyOf(photo), "yes");
    redraw(photo);
  }
  const item = (photo) =>
    html`<li key=${photo.id}>
      <${Thumbnail} id=${photo.id} />
      <div class="grow">
        <p>
          It is in <a href=${classLink(photo.label)}>${photo.label}</a>, but looks more like
          <a href=${classLink(photo.likely)}>${photo.likely}</a>.
        </p>
        <${PhotoName} ...${photo} />
      </div>
      ${
        canEdit() &&
        html`<div class="row">
          <${EditButton} onClick=${() => movePhotos([photo.id], photo.likely)}
            >Move to ${photo.likely}<//
          >
          <button onClick=${() => vouch(photo)}>It is right</button>
          <${EditButton} class="danger" onClick=${() => dropPhotos([photo.id])}>Drop<//>
        </div>`
      }
    </li>`;
  return html`<${Loaded} from=${found} waiting="Comparing each photo with the others…">
    ${({ suspects }) => {
      const open = suspects.filter((photo) => !localStorage.getItem(keyOf(photo)));
      if (!open.length) return html`<p class="muted">None stands out.</p>`;
      return html`<ul class=${found.stale ? "findings stale" : "findings"}>
          ${open.slice(0, limit).map(item)}
        </ul>
        <${More} hidden=${open.length - limit} onClick=${() => setLimit(limit + LISTED)} />`;
    }}
  <//>`;
}
