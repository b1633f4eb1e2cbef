// The Gallery view: all the classes, all the photos, or one class.
import { call, useLoaded } from "./api.js";
import { askClass, askData, askName, confirm } from "./dialogs.js";
import { edit } from "./edits.js";
import { PickButton, useDropAndPaste } from "./files.js";
import { Data, EditButton, Empty, Loaded, Pager, Sample, Search, pageNumber } from "./parts.js";
import { Photos } from "./photos.js";
import { canEdit, classLink, link, place, state } from "./store.js";
import { html, plural, wrapping } from "./ui.js";
import { enrol } from "./upload.js";

const PAGE_SIZE = 48;

export function Gallery() {
  const { label, show } = place();
  useDropAndPaste((files) => canEdit() && enrol(files, label));
  if (label) return html`<${OneClass} key=${label} label=${label} />`;
  const { classes, images } = state.status;
  if (!classes) return html`<${NoClasses} />`;
  const tab = (to, text) =>
    html`<a href=${link({ view: "gallery", show: to })} aria-current=${show === to && "page"}
      >${text}</a
    >`;
  return html`
    <h1 class="unseen">Gallery</h1>
    <div class="toolbar">
      <nav class="switch" aria-label="Show">
        ${tab(undefined, plural(classes, "class"))} ${tab("photos", plural(images, "photo"))}
      </nav>
      <${Search}
        key=${show}
        label=${show ? "Search file names" : "Search classes and their data"}
      />
      ${canEdit() && html`<${UploadButtons} />`}
    </div>
    ${show ? html`<${Photos} />` : html`<${Classes} />`}
  `;
}

function UploadButtons() {
  return html`<div class="row">
    <${PickButton} class="primary" onFiles=${enrol}>Add photos<//>
    <${PickButton} folder onFiles=${enrol}>Add a folder<//>
    <${PickButton} anyFile onFiles=${enrol}>Add a zip<//>
  </div>`;
}

function NoClasses() {
  return html`<${Empty} title="No classes yet">
    ${
      canEdit()
        ? html`<p>
              A class is one thing to recognise, such as a product. Add about five photos of each. A
              folder or zip with one subfolder per class, or with a label file, adds them all at
              once.
            </p>
            <${UploadButtons} />`
        : html`<p>
            This server is read-only. Add classes through another, and they will show here.
          </p>`
    }
  <//>`;
}

function Classes() {
  const query = {
    search: place().search,
    samples: 1,
    limit: PAGE_SIZE,
    offset: PAGE_SIZE * pageNumber(),
  };
  const page = useLoaded("classes", query);
  const tile = ({ label, images, samples }) =>
    html`<li key=${label}>
      <a class="tile" href=${classLink(label)} title=${label}>
        <${Sample} samples=${samples} /><strong>${wrapping(label)}</strong>
        <small>${plural(images, "photo")}</small>
      </a>
    </li>`;
  return html`<${Loaded} from=${page}>
    ${({ classes, total }) => html`
      ${!total && html`<${Empty} title="No class matches"><p>Try a shorter search.</p><//>`}
      <ul class="tiles" aria-label="Classes">
        ${classes.map(tile)}
      </ul>
      ${!page.stale && html`<${Pager} total=${total} size=${PAGE_SIZE} />`}
    `}
  <//>`;
}

function OneClass({ label }) {
  const found = useLoaded("classes", { label });
  const gone = html`<${Empty} title="This class is gone">
    <p>It was renamed, merged or emptied. Undo brings it back, if that was the last edit.</p>
  <//>`;
  return html`<a class="back" href=${link({ view: "gallery" })}>All classes</a>
    <${Loaded} from=${found}>
      ${({ classes: [own] }) =>
        own
          ? html`
              <div class="toolbar">
                <h1 class="grow">${own.label} <small>${plural(own.images, "photo")}</small></h1>
                ${canEdit() && html`<${ClassButtons} ...${own} />`}
              </div>
              <${Data} data=${own.data} />
              <${Photos} label=${label} />
            `
          : gone}
    <//>`;
}

function ClassButtons({ label, data, images }) {
  const query = { label };
  const open = (name) => location.replace(classLink(name));
  async function rename() {
    const name = await askName(`Rename ${label}`, label);
    if (!name || name === label) return;
    const namesakes = await call("GET", "classes", { query: { label: name } }).catch(() => ({}));
    if (namesakes.total) return (await offerMerge(label, name)) && open(name);
    const request = { query, json: { label: name } };
    const news = () => `Renamed ${label} to ${name}.`;
    if (await edit("PATCH", "classes", request, news, () => open(label))) open(name);
  }
  async function merge() {
    const target = await askClass(`Merge ${label} into which class?`, {
      existingOnly: true,
      except: label,
    });
    if (target && (await mergeClasses(label, target))) open(target);
  }
  async function editData() {
    const changes = await askData(`Data of ${label}`, data);
    if (changes)
      edit("PATCH", "classes", { query, json: { data: changes } }, () => "Saved the data.");
  }
  async function remove() {
    const effect = html`<p>Its ${plural(images, "photo")} will go too. Undo brings them back.</p>`;
    if (!(await confirm(`Remove ${label}?`, "Remove", effect))) return;
    if (await edit("DELETE", "classes", { query }, () => `Removed ${label}.`)) open("");
  }
  return html`<div class="row">
    <${PickButton} class="primary" onFiles=${(files) => enrol(files, label)}>Add photos<//>
    <${EditButton} onClick=${rename}>Rename…<//>
    <${EditButton} onClick=${merge}>Merge…<//>
    <${EditButton} onClick=${editData}>Edit data…<//>
    <${EditButton} class="danger" onClick=${remove}>Remove…<//>
  </div>`;
}

export async function offerMerge(source, target) {
  const effect = html`<p>Both classes exist. Merge them only if they are the same thing.</p>`;
  const isWanted = await confirm(`Merge ${source} into ${target}?`, "Merge", effect);
  return isWanted && mergeClasses(source, target);
}

function mergeClasses(source, target) {
  const news = () => `Merged ${source} into ${target}.`;
  return edit("POST", "classes/merge", { json: { source, target } }, news);
}
