// Enrolling many files, a few to a request, with progress.
import { call, callEdit, refreshStatus } from "./api.js";
import { askClass, askColumn, confirm } from "./dialogs.js";
import { isPhoto, isVisible } from "./files.js";
import { Warnings } from "./parts.js";
import { showFailure, state, update } from "./store.js";
import { html, plural } from "./ui.js";

const AT_ONCE = 16;
const PART_BYTES = 4000; // What multipart adds to a file, at most.
const NAMED = 5;
const CLASSES_LISTED = 500;
const MAY_BE_READ = /^[^.]*$|\.([ct]sv|txt|xls[xm]|(nd)?jsonl?|manifest|xml|ya?ml|names|labels)$/i;
const NO_PHOTOS = "There were no photos in that. Choose image files, or a folder that has some.";

addEventListener("beforeunload", (event) => state.upload && event.preventDefault());

// The server reads folders, zips and label files. Bare photos go to one class.
export async function enrol(found, label) {
  if (state.upload) return showFailure("Wait for the upload that is running.");
  const visible = found.filter(isVisible);
  const photos = visible.map(({ file }) => file).filter(isPhoto);
  const areBare = photos.length === visible.length && found.every((each) => !each.folders.length);
  if (!label && !areBare) return upload([], (...how) => sendFolder(found, ...how));
  if (!photos.length) return showFailure(NO_PHOTOS);
  label ??= await askClass(`Add ${plural(photos.length, "photo")} to which class?`);
  const others = visible.filter(({ file }) => !isPhoto(file)).map(({ file }) => file.name);
  if (label) upload([label], (...how) => sendPhotos(label, photos, ...how), leftOut(others));
}

// Folders say nothing here, so their photos go as they are.
export function addUnlabelled(found) {
  if (state.upload) return showFailure("Wait for the upload that is running.");
  const photos = found.filter(isVisible).map(({ file }) => file);
  if (!photos.some(isPhoto)) return showFailure(NO_PHOTOS);
  upload([], (...how) => sendPhotos(null, photos.filter(isPhoto), ...how));
}

function leftOut(names) {
  const more = names.length > NAMED ? [`${names.length - NAMED} more`] : [];
  const listed = [...names.slice(0, NAMED), ...more].join(", ");
  return names.length ? [`Leaving out files which are not photos: ${listed}.`] : [];
}

// Whatever `send` adds is enrolled at the end, as one edit. It gives false to call that off.
async function upload(labels, send, warnings = []) {
  const progress = { stage: "Adding photos", done: 0, total: 0 };
  update({ upload: progress, notice: null });
  let key, notice;
  try {
    ({ upload: key } = await call("POST", "uploads", { json: { labels } }));
    if (await send(key, progress, warnings)) notice = await finish(key, progress, warnings);
    else await call("DELETE", `uploads/${key}`);
  } catch (error) {
    if (key) call("DELETE", `uploads/${key}`).catch(() => {});
    notice = { text: `Nothing was added. ${error.message}`, failed: true };
  }
  await refreshStatus();
  update({ upload: null, notice });
}

async function finish(key, progress, warnings) {
  const { added, undo, warnings: last = [] } = await callEdit("POST", `uploads/${key}`);
  warnings.push(...last);
  let text = `Added ${plural(added, "photo")}.`;
  if (progress.done < progress.total)
    text += " Add the same files again to go on: none is enrolled twice.";
  else if (added < progress.total && !warnings.length) text += " The rest were there already.";
  return { text, warnings, undo, failed: !added && warnings.length > 0 };
}

function advance(progress, change) {
  update({ upload: Object.assign(progress, change) });
}

function* requestsOf(all, most) {
  const { body_bytes, images } = state.status.limits;
  let [files, bytes] = [[], 0];
  for (const file of all) {
    bytes += file.size + PART_BYTES;
    if (files.length && (bytes > body_bytes || files.length === Math.min(most, images))) {
      yield files;
      [files, bytes] = [[], file.size + PART_BYTES];
    }
    files.push(file);
  }
  yield files;
}

// Files that cannot be used do not stop the others. With no label, they join the unlabelled ones.
async function sendPhotos(label, photos, upload, progress, warnings) {
  advance(progress, { total: photos.length });
  const inOrder = photos.toSorted((a, b) => a.name.localeCompare(b.name));
  for (const files of requestsOf(inOrder, AT_ONCE)) {
    if (progress.stopped) break;
    try {
      const route = label === null ? "unlabelled" : "photos";
      const reply = await call("POST", route, { query: { label, upload }, files });
      warnings.push(...(reply.warnings ?? []));
    } catch (error) {
      if (!error.isFinal) throw error;
      warnings.push(`${plural(files.length, "photo")} from ${files[0].name}: ${error.message}`);
    }
    advance(progress, { done: progress.done + files.length });
  }
  return true;
}

async function sendFolder(found, upload, progress, warnings) {
  const parts = found.flatMap(partsOf);
  advance(progress, { stage: "Sending files", total: parts.length });
  for (const files of requestsOf(parts, Infinity)) {
    if (progress.stopped) return false;
    await call("POST", `uploads/${upload}/files`, { files, field: "files" });
    advance(progress, { done: progress.done + files.length });
  }
  advance(progress, { stage: "Reading the files", total: 0 });
  const plan = await planOf(upload);
  if (!plan || progress.stopped || !(await approve(plan))) return false;
  advance(progress, { stage: "Adding photos", done: 0, total: plan.photos });
  while (progress.done < plan.photos && !progress.stopped) {
    const reply = await call("POST", `uploads/${upload}/next`, { json: { skip_bad: true } });
    warnings.push(...(reply.warnings ?? []));
    advance(progress, { done: plan.photos - reply.left });
  }
  return true;
}

// A zip may be larger than one request. Of a file that no reader opens, only the name is sent.
function partsOf({ file, folders }) {
  const name = encodeURIComponent([...folders, file.name].join("/").toWellFormed());
  const isZip = !folders.length && /\.zip$/i.test(file.name);
  if (!isVisible({ file, folders })) return isPhoto(file) ? [new File([], name)] : [];
  if (!(isZip || isPhoto(file) || MAY_BE_READ.test(file.name))) return [new File([], name)];
  const size = state.status.limits.body_bytes / 2;
  return Array.from(
    { length: Math.ceil(file.size / size) || 1 },
    (_, part) => new File([file.slice(part * size, (part + 1) * size)], name),
  );
}

async function planOf(upload, label_column = null) {
  try {
    return await call("POST", `uploads/${upload}/plan`, { json: { label_column } });
  } catch (error) {
    if (!error.message.includes("the label column")) throw error;
    const chosen = await askColumn("The labels cannot be read", error.message);
    return chosen && planOf(upload, chosen);
  }
}

function approve({ layout, classes, has_bad, warnings }) {
  const sizes = Object.entries(classes);
  const lines = sizes
    .slice(0, CLASSES_LISTED)
    .map(([name, size]) => html`<li>${name} <small>${plural(size, "photo")}</small></li>`);
  const plan = html`<p>Read as ${layout}.</p>
    <ul class="plan">
      ${lines}
    </ul>
    <div class="plan"><${Warnings} warnings=${warnings} /></div>`;
  const verb = has_bad ? "Add without the bad files" : "Add";
  return confirm(`Add to ${plural(sizes.length, "class")}?`, verb, plan);
}

export function UploadProgress({ progress }) {
  const stop = () => advance(progress, { stopped: true });
  return html`<div class="notice">
    <label class="grow">
      ${progress.stage}${progress.total ? `: ${progress.done} of ${progress.total}` : ""}
      <progress max=${progress.total || 1} value=${progress.total && progress.done} />
    </label>
    <button onClick=${stop} disabled=${progress.stopped}>Stop</button>
  </div>`;
}
