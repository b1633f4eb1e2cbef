// Enrolling many files, a few to a request, with progress.
import { call, callEdit, refreshStatus } from "./api.js";
import { askClass, confirm } from "./dialogs.js";
import { isPhoto } from "./files.js";
import { Warnings } from "./parts.js";
import { showFailure, state, update } from "./store.js";
import { html, plural } from "./ui.js";

const AT_ONCE = 16;
const PART_BYTES = 2000; // What multipart adds to a file, at most.
const NAMED = 5;
const UNKNOWN_FOLDER = "_unknown";
const ESCAPE =
  /^%[C-F][0-9A-F](%[89AB][0-9A-F])+|^%[0-7][0-9A-F]|%2[0E]$|%([01][0-9A-F]|2[25AF]|3[ACEF]|5C|7[CF])/g;
const NO_PHOTOS = "There were no photos in that. Choose image files, or a folder that has some.";

addEventListener("beforeunload", (event) => state.upload && event.preventDefault());

// Without a `label`, folders name the classes as on the command line, or else the user does.
export async function enrol(found, label) {
  const photos = found.filter(({ file }) => isPhoto(file));
  const others = found.filter(({ file }) => !isPhoto(file));
  if (state.upload) return showFailure("Wait for the upload that is running.");
  if (!photos.length) return showFailure(NO_PHOTOS);
  const warnings = leftOut(others, "which are not photos");
  if (photos.every(({ folders }) => !folders.length)) {
    label ??= await askClass(`Add ${plural(photos.length, "photo")} to which class?`);
    return label && upload(new Map([[label, photos.map(({ file }) => file)]]), warnings);
  }
  const unknown = label ? [] : photos.filter(({ folders }) => folders.includes(UNKNOWN_FOLDER));
  const { classes, loose } = byClass(
    photos.filter((photo) => !unknown.includes(photo)),
    label,
  );
  warnings.push(...leftOut(unknown, `in ${UNKNOWN_FOLDER}, which is no class`));
  warnings.push(...leftOut(loose, "which lie beside the class folders"));
  const lines = [...classes].map(
    ([name, { length }]) => html`<li>${name} <small>${plural(length, "photo")}</small></li>`,
  );
  const plan = html`<ul class="plan">
      ${lines}
    </ul>
    <${Warnings} warnings=${warnings} />`;
  if (await confirm(`Add to ${plural(classes.size, "class")}?`, "Add", plan)) upload(classes, []);
}

function byClass(photos, fixedLabel) {
  const parents = new Set(
    photos.filter(({ folders }) => folders.length > 1).map(({ folders }) => folders[0]),
  );
  const classes = new Map();
  const loose = [];
  for (const photo of photos) {
    const label =
      fixedLabel ??
      photo.folders
        .slice(parents.has(photo.folders[0]) ? 1 : 0)
        .map(unescaped)
        .join("/");
    if (label && !classes.has(label)) classes.set(label, []);
    if (label) classes.get(label).push(photo.file);
    else loose.push(photo);
  }
  return { classes: new Map([...classes].sort(([a], [b]) => a.localeCompare(b))), loose };
}

// Folders that fewvit wrote escape what a name cannot hold. Any other % stays as it is.
function unescaped(name) {
  try {
    return name.replaceAll(ESCAPE, decodeURIComponent);
  } catch {
    return name;
  }
}

function leftOut(found, why) {
  const names = found.slice(0, NAMED).map(({ file }) => file.name);
  const listed = [...names, ...(found.length > NAMED ? [`${found.length - NAMED} more`] : [])];
  return found.length ? [`Leaving out files ${why}: ${listed.join(", ")}.`] : [];
}

function* requestsOf(classes) {
  const { body_bytes, images } = state.status.limits;
  for (const [label, all] of classes) {
    let files = [];
    let bytes = 0;
    for (const file of all.sort((a, b) => a.name.localeCompare(b.name))) {
      bytes += file.size + PART_BYTES;
      if (files.length && (bytes > body_bytes || files.length === Math.min(AT_ONCE, images))) {
        yield { label, files };
        [files, bytes] = [[], file.size + PART_BYTES];
      }
      files.push(file);
    }
    yield { label, files };
  }
}

// The photos go up a few at a time, and are enrolled together at the end, as one edit.
async function upload(classes, warnings) {
  const progress = { done: 0, total: [...classes.values()].flat().length };
  update({ upload: progress, notice: null });
  let key, notice;
  try {
    ({ upload: key } = await call("POST", "uploads", { json: { labels: [...classes.keys()] } }));
    for (const request of requestsOf(classes)) {
      if (progress.stopped) break;
      warnings.push(...(await sendSome(key, request)));
      progress.done += request.files.length;
      update({});
    }
    const { added, undo, warnings: last = [] } = await callEdit("POST", `uploads/${key}`);
    warnings.push(...last);
    let text = `Added ${plural(added, "photo")}.`;
    if (progress.done < progress.total)
      text += " Add the same files again to go on: none is enrolled twice.";
    else if (added < progress.total && !warnings.length) text += " The rest were there already.";
    notice = { text, warnings, undo, failed: !added && warnings.length > 0 };
  } catch (error) {
    if (key) call("DELETE", `uploads/${key}`).catch(() => {});
    notice = { text: `The upload stopped. ${error.message}`, failed: true };
  }
  await refreshStatus();
  update({ upload: null, notice });
}

// Return the warnings. Files that cannot be used do not stop the others.
async function sendSome(upload, { label, files }) {
  try {
    const { warnings = [] } = await call("POST", "photos", { query: { label, upload }, files });
    return warnings.map((text) => `${label}: ${text}`);
  } catch (error) {
    if (!error.isFinal) throw error;
    return [`${label}, ${plural(files.length, "photo")} from ${files[0].name}: ${error.message}`];
  }
}

export function UploadProgress({ progress }) {
  const stop = () => update({ upload: Object.assign(progress, { stopped: true }) });
  return html`<div class="notice">
    <label class="grow">
      Adding photos: ${progress.done} of ${progress.total}
      <progress max=${progress.total} value=${progress.done} />
    </label>
    <button onClick=${stop} disabled=${progress.stopped}>Stop</button>
  </div>`;
}
