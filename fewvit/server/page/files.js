// Getting files from the user: picked, dropped or pasted. Each comes as { file, folders }.
import { showFailure, state } from "./store.js";
import { html, useEffect, useRef } from "./ui.js";

const PHOTO_NAME = /\.(jpe?g|jpe|jfif|mpo|png|gif|bmp|tiff?|webp|avif|hei[cf]|jp2|p[bgp]m)$/i;
const CLUTTER = /^(\..*|__MACOSX|__pycache__|@eaDir|(\$|#|@)recycle(\.bin)?|#snapshot)$/i;

export const isPhoto = (file) => file.type.startsWith("image/") || PHOTO_NAME.test(file.name);

export const isVisible = ({ file, folders }) =>
  ![...folders.slice(1), file.name].some((name) => CLUTTER.test(name));

const picked = (file) => ({ file, folders: file.webkitRelativePath.split("/").slice(0, -1) });

export function PickButton({ onFiles, folder, anyFile, capture, ...button }) {
  const input = useRef();
  function changed({ target }) {
    const files = [...target.files].map(picked);
    target.value = ""; // So that the same files can be picked again.
    onFiles(files);
  }
  return html`<button type="button" onClick=${() => input.current.click()} ...${button} />
    <input
      hidden
      multiple
      type="file"
      ref=${input}
      accept=${folder || anyFile ? undefined : "image/*,.heic"}
      webkitdirectory=${folder}
      capture=${capture}
      onChange=${changed}
    />`;
}

// Take whatever is dropped on the window or pasted into it, for as long as the view is open.
export function useDropAndPaste(onFiles) {
  const latest = useRef();
  latest.current = (files) => state.dialog || onFiles(files);
  useEffect(() => {
    const leaving = new AbortController();
    const on = (name, handle) => addEventListener(name, handle, { signal: leaving.signal });
    const highlight = (is) => document.body.classList.toggle("dragging", is);
    on("dragover", () => highlight(true));
    on("dragleave", () => highlight(false));
    on("drop", async ({ dataTransfer }) => {
      highlight(false);
      try {
        latest.current(await dropped(dataTransfer));
      } catch (error) {
        showFailure(`Cannot read what was dropped: ${error.message} Pick the files instead.`);
      }
    });
    on(
      "paste",
      ({ clipboardData: { files } }) => files.length && latest.current([...files].map(picked)),
    );
    return () => leaving.abort();
  }, []);
}

async function dropped({ items }) {
  const found = [...items]
    .filter((item) => item.kind === "file")
    .map((item) => {
      const entry = item.webkitGetAsEntry();
      return entry?.isDirectory ? filesIn(entry, []) : picked(item.getAsFile());
    });
  return (await Promise.all(found)).flat();
}

async function filesIn(entry, folders) {
  if (entry.isFile) return [{ file: await new Promise((...ends) => entry.file(...ends)), folders }];
  const reader = entry.createReader();
  const inside = [];
  while (true) {
    const some = await new Promise((...ends) => reader.readEntries(...ends));
    if (!some.length) return (await Promise.all(inside)).flat();
    inside.push(...some.map((child) => filesIn(child, [...folders, entry.name])));
  }
}
