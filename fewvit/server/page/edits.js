// Making an edit, and telling the user how it went.
import { callEdit, refreshStatus } from "./api.js";
import { state, update } from "./store.js";

const afterUndoing = new Map(); // What the page must put back, by the id of the edit.

// `news` words the server's reply. Return that reply, or false if the edit was not made.
export async function edit(method, path, request, news, afterUndo) {
  if (state.editing) return false;
  update({ editing: true, notice: { text: "Saving…", busy: true } });
  try {
    const reply = await callEdit(method, path, request);
    await refreshStatus();
    const { undo, warnings } = reply;
    if (undo) afterUndoing.set(undo.id, afterUndo);
    update({ editing: false, notice: { text: news(reply), warnings, undo } });
    return reply;
  } catch (error) {
    await refreshStatus();
    update({ editing: false, notice: { text: error.message, failed: true } });
    return false;
  }
}

export async function undo({ id }) {
  const news = ({ undone }) => `Took back: ${undone}.`;
  if (await edit("POST", "undo", { json: { edit: id } }, news)) afterUndoing.get(id)?.();
}
