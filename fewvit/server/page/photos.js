// A page of enrolled photos, of which many can be selected, and then moved or dropped.
import { useLoaded } from "./api.js";
import { askClass, showPhoto } from "./dialogs.js";
import { edit } from "./edits.js";
import { EditButton, Empty, Loaded, Pager, Thumbnail, pageNumber } from "./parts.js";
import { canEdit, classLink, place } from "./store.js";
import { fileName, html, plural, useRef, useState, wrapping } from "./ui.js";

const PAGE_SIZE = 60;

export function movePhotos(ids, label) {
  const news = ({ moved }) => `Moved ${plural(moved, "photo")} to ${label}.`;
  return edit("POST", "photos/move", { json: { ids, label } }, news);
}

export function dropPhotos(ids) {
  const news = ({ dropped }) => `Dropped ${plural(dropped, "photo")}.`;
  return edit("POST", "photos/drop", { json: { ids } }, news);
}

export function Photos({ label }) {
  const query = {
    label,
    search: place().search,
    limit: PAGE_SIZE,
    offset: PAGE_SIZE * pageNumber(),
  };
  const page = useLoaded("photos", query);
  return html`<${Loaded} from=${page}>
    ${({ photos, total }) => html`
      ${
        total
          ? html`<${Selection}
              key=${JSON.stringify(query)}
              photos=${photos}
              withLabels=${!label}
            />`
          : html`<${Empty} title="No photo matches"><p>Try a shorter search.</p><//>`
      }
      ${!page.stale && html`<${Pager} total=${total} size=${PAGE_SIZE} />`}
    `}
  <//>`;
}

// Only photos in view count as selected, so that an edit never reaches one that is out of sight.
function Selection({ photos, withLabels }) {
  const [ticked, setTicked] = useState([]);
  const lastTicked = useRef();
  const all = photos.map((photo) => JSON.stringify(photo)); // A new index may reuse an id.
  const ids = photos.filter((_, number) => ticked.includes(all[number])).map(({ id }) => id);

  function tick(number, { shiftKey, target }) {
    const from = shiftKey ? (lastTicked.current ?? number) : number;
    const range = all.slice(Math.min(from, number), Math.max(from, number) + 1);
    setTicked(
      target.checked ? [...ticked, ...range] : ticked.filter((key) => !range.includes(key)),
    );
    lastTicked.current = number;
  }
  async function move() {
    const label = await askClass(`Move ${plural(ids.length, "photo")} to which class?`);
    if (label && (await movePhotos(ids, label))) setTicked([]);
  }
  const drop = async () => (await dropPhotos(ids)) && setTicked([]);

  const hasAll = ids.length === all.length;
  return html`
    ${
      canEdit() &&
      html`<div class="selection row">
        <button onClick=${() => setTicked(hasAll ? [] : all)}>
          ${hasAll ? "Select none" : "Select all"}
        </button>
        <span class="muted grow" role="status"
          >${ids.length ? `${ids.length} selected` : "Select photos to move or drop them."}</span
        >
        ${ids.length > 0 && html`<${EditButton} onClick=${move}>Move…<//><${EditButton} class="danger" onClick=${drop}>Drop<//>`}
      </div>`
    }
    <ul class="tiles" aria-label="Photos">
      ${photos.map(
        ({ id, path, label }, number) =>
          html`<li class="tile" key=${id}>
            <${Tickable}
              id=${id}
              path=${path}
              checked=${ids.includes(id)}
              onClick=${(event) => tick(number, event)}
            />
            ${withLabels && html`<a href=${classLink(label)}><strong>${wrapping(label)}</strong></a>`}
            <${PhotoName} id=${id} path=${path} />
          </li>`,
      )}
    </ul>
  `;
}

export function Tickable({ id, path, ...box }) {
  return html`<label class="tickable">
    ${canEdit() && html`<input type="checkbox" aria-label=${`Select ${fileName(path)}`} ...${box} />`}
    <${Thumbnail} id=${id} />
  </label>`;
}

export function PhotoName({ id, path }) {
  return html`<button
    class="caption"
    title=${`Enlarge ${path}`}
    onClick=${() => showPhoto(path, id)}
  >
    ${fileName(path)}
  </button>`;
}
