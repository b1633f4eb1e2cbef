// The Scenes view: photos with boxes on them, and the finder that learns from those.
import { useLoaded } from "./api.js";
import { confirm } from "./dialogs.js";
import { Editor } from "./editor.js";
import { edit } from "./edits.js";
import { PickButton, isPhoto, isVisible, useDropAndPaste } from "./files.js";
import { EditButton, Empty, Loaded, Pager, Thumbnail, Warnings, pageNumber } from "./parts.js";
import { canEdit, link, place, showFailure, state } from "./store.js";
import { Running, useJob } from "./tuning.js";
import { fileName, html, percent, plural } from "./ui.js";

const PAGE = 24;

const sceneLink = (scene) => link({ view: "scenes", scene, page: place().page });

// Each photo is a request of its own, since a few may fill one. Return the last one's id.
export async function addScenes(found) {
  const photos = found.filter(isVisible).filter(({ file }) => isPhoto(file));
  if (!photos.length) return showFailure("There were no photos in that.");
  let reply;
  for (const [number, { file }] of photos.entries()) {
    const news = () => `Added ${plural(number + 1, "scene")}.`;
    if (!(reply = await edit("POST", "scenes", { files: [file] }, news))) return;
  }
  return reply.ids[0];
}

export function Scenes() {
  const { scene } = place();
  return scene ? html`<${One} key=${scene} id=${Number(scene)} />` : html`<${All} />`;
}

const usePage = () => useLoaded("scenes", { limit: PAGE, offset: PAGE * pageNumber() });

function All() {
  const page = usePage();
  useDropAndPaste((found) => canEdit() && addScenes(found));
  const add = canEdit() && html`<${PickButton} class="primary" onFiles=${addScenes}>Add scenes<//>`;
  if (!state.status.scenes) {
    return html`<${Empty} title="No scenes yet">
      <p>
        A scene is a photo with several objects in it. Draw boxes on about ten, and the index learns
        to find and count such objects.
      </p>
      ${add}
    <//>`;
  }
  const tile = ({ id, path, boxes, empty }) =>
    html`<a class="tile" key=${id} href=${sceneLink(id)}>
      <${Thumbnail} path=${`scenes/${id}/picture`} /><strong>${fileName(path)}</strong>
      <small
        >${empty ? "No objects" : boxes.length ? plural(boxes.length, "box") : "Not boxed yet"}</small
      >
    </a>`;
  return html`<div class="toolbar">
      <h1 class="grow">Scenes <small>${state.status.scenes.toLocaleString("en")}</small></h1>
      ${add}
    </div>
    <section class="card" aria-label="The finder"><${Learning} /></section>
    <${Loaded} from=${page}>
      ${({ scenes, total }) =>
        html`<div class="tiles">${scenes.map(tile)}</div>
          <${Pager} total=${total} size=${PAGE} />`}
    <//>`;
}

function Learning() {
  const last = useJob();
  if (last.isRunning) return html`<${Running} job=${last} />`;
  const { finder } = state.status;
  const { error, warnings = [] } = last.finder ? last : {};
  const begin = () => last.begin({ finder: true });
  return html`<p role="status">${verdictOn(finder)}</p>
    ${error && html`<p class="warning" role="alert">Learning failed, and changed nothing. ${error}</p>`}
    <${Warnings} warnings=${[...new Set([finder?.advice, ...warnings])].filter(Boolean)} />
    ${canEdit() && html`<button onClick=${begin}>${finder ? "Learn again" : "Learn to find"}</button>`}`;
}

function verdictOn(finder) {
  if (!finder)
    return "Once the objects in some scenes have boxes, learn to find them. It takes a few minutes.";
  const learned = `The finder has learned from ${plural(finder.boxes, "box")} in ${plural(finder.scenes, "scene")}.`;
  if (!finder.held_out) return learned;
  return `${learned} On scenes that it had not seen, its average precision was ${percent(finder.average_precision)}, and its counts were off by ${percent(finder.count_error)}.`;
}

function One({ id }) {
  const loaded = useLoaded(`scenes/${id}`);
  const next = usePage().data?.scenes.find((each) => each.id > id);
  async function drop() {
    if (!(await confirm("Drop this scene?", "Drop", html`<p>Its boxes go with it.</p>`))) return;
    if (await edit("DELETE", `photos/${id}`, {}, () => "Dropped the scene.")) {
      location.hash = sceneLink();
    }
  }
  return html`<a class="back" href=${sceneLink()}>All scenes</a>
    <${Loaded} from=${loaded}>
      ${(scene) =>
        html`<div class="toolbar">
            <h1 class="grow">${fileName(scene.path)}</h1>
            ${canEdit() && html`<${EditButton} class="danger" onClick=${drop}>Drop scene<//>`}
            ${next && html`<a class="button" href=${sceneLink(next.id)}>Next scene</a>`}
          </div>
          <${Editor} scene=${scene} />`}
    <//>`;
}
