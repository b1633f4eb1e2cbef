// The pile of unlabelled photos that the index learns from.
import { edit } from "./edits.js";
import { PickButton } from "./files.js";
import { EditButton } from "./parts.js";
import { canEdit, state } from "./store.js";
import { html, plural } from "./ui.js";
import { addUnlabelled } from "./upload.js";

export function Unlabelled({ unlabelled }) {
  const news = ({ dropped }) => `Dropped ${plural(dropped, "unlabelled photo")}.`;
  const drop = () => edit("DELETE", "unlabelled", {}, news);
  return html`<p role="status">${verdictOn(unlabelled)}</p>
    ${
      canEdit() &&
      html`<div class="row">
        <${PickButton} folder onFiles=${addUnlabelled}>Learn from a folder<//>
        ${state.status.inbox > 0 && html`<${LearnFromInbox} />`}
        ${unlabelled && html`<${EditButton} class="danger" onClick=${drop}>Drop them<//>`}
      </div>`
    }`;
}

export function LearnFromInbox() {
  const news = ({ added }) => `Added ${plural(added, "unlabelled photo")} from the inbox.`;
  const learn = () => edit("POST", "inbox/learn", {}, news);
  return html`<${EditButton} onClick=${learn}>Learn from the inbox<//>`;
}

function verdictOn(pile) {
  if (!pile) return "Photos with no labels help too, most of all while the classes have few.";
  const photos = plural(pile.photos, "unlabelled photo");
  if (!pile.used) return `The pile of ${photos} is left out. ${pile.why_left_out}`;
  return `The index learns from ${pile.used.toLocaleString("en")} of ${photos}.`;
}
