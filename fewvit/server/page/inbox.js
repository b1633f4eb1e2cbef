// The Inbox view: collected photos in groups of look-alikes, to label or discard a group at a time.
import { useLoaded } from "./api.js";
import { askClass } from "./dialogs.js";
import { edit } from "./edits.js";
import { EditButton, Empty, Loaded, Pager, pageNumber } from "./parts.js";
import { PhotoName, Tickable } from "./photos.js";
import { canEdit, classLink, state } from "./store.js";
import { html, percent, plural, useState } from "./ui.js";
import { LearnFromInbox } from "./unlabelled.js";

const PAGE_SIZE = 12;

export function Inbox() {
  const { inbox, inbox_limit, collect } = state.status;
  if (!inbox) {
    return html`<${Empty} title="The inbox is empty">
      ${
        collect
          ? html`<p>
              Photos that get an unknown or doubtful answer gather here. Recognise some, and come
              back.
            </p>`
          : html`<p>
              This server keeps no photo that it is shown. Whoever runs it can have it collect the
              unknown and doubtful ones here.
            </p>`
      }
    <//>`;
  }
  return html`<h1>Inbox <small>${plural(inbox, "photo")}</small></h1>
    <p class="muted">
      Look-alikes stand together, with the most useful to label first. Untick any that do not
      belong.
    </p>
    ${canEdit() && html`<p><${LearnFromInbox} /> <small>It needs no labels.</small></p>`}
    ${inbox >= inbox_limit && html`<p class="banner">The inbox is full, and collects nothing until you label or discard some.</p>`}
    <${Groups} />`;
}

// New photos wait for a click, since regrouping would move the buttons under the user's hand.
function Groups() {
  const inbox = useLoaded("inbox");
  const [unticked, setUnticked] = useState([]); // It outlasts a regrouping.
  const first = PAGE_SIZE * pageNumber();
  return html`<${Loaded} from=${inbox} waiting="Grouping the photos…">
    ${({ groups }) => {
      const arrived = state.status.inbox - groups.flatMap((group) => group.ids).length;
      return html`
        <div class=${inbox.stale ? "cards stale" : "cards"} aria-busy=${inbox.stale}>
          ${groups.slice(first, first + PAGE_SIZE).map((group) => html`<${Group} key=${group.ids.join()} ...${{ ...group, unticked, setUnticked }} />`)}
        </div>
        <${Pager} total=${groups.length} size=${PAGE_SIZE} />
        ${
          arrived > 0 &&
          !inbox.stale &&
          html`<div class="banner arrivals">
            <p>${plural(arrived, "new photo")} came in.</p>
            <button onClick=${inbox.reload}>Group again</button>
          </div>`
        }
      `;
    }}
  <//>`;
}

function Group({ ids: all, paths, seen, suggestion, confidence, unticked, setUnticked }) {
  const ids = all.filter((id) => !unticked.includes(id));
  const toggle = (id) =>
    setUnticked(ids.includes(id) ? [...unticked, id] : unticked.filter((each) => each !== id));

  // The photos that were left out come back ticked, in whatever group they fall into next.
  async function send(path, json, news) {
    if (await edit("POST", path, { json }, news))
      setUnticked(unticked.filter((id) => !all.includes(id)));
  }
  async function accept(label) {
    label ??= await askClass(`Add ${plural(ids.length, "photo")} to which class?`);
    const news = ({ added }) => `Added ${plural(added, "photo")} to ${label}.`;
    if (label) send("inbox/accept", { ids, label }, news);
  }
  function discard() {
    const news = ({ dropped }) => `Discarded ${plural(dropped, "photo")}.`;
    send("inbox/discard", { ids }, news);
  }

  const disabled = !ids.length;
  return html`<article class="card">
    <h2>
      ${
        suggestion === null
          ? state.status.inspects
            ? "Unlike the good parts"
            : "Likely a new class"
          : html`Probably
              <a href=${classLink(suggestion)}>${suggestion}</a>
              ${state.status.classes > 1 && html`<small>${percent(confidence)} likely</small>`}`
      }
    </h2>
    <ul class="tiles small">
      ${all.map(
        (id, number) =>
          html`<li class="tile" key=${id}>
            <${Tickable}
              id=${id}
              path=${paths[number]}
              checked=${ids.includes(id)}
              onChange=${() => toggle(id)}
            />
            <${PhotoName} id=${id} path=${paths[number]} />
            ${seen[number] > 1 && html`<small>Seen ${seen[number]}×</small>`}
          </li>`,
      )}
    </ul>
    ${
      canEdit() &&
      html`<div class="row">
        ${suggestion !== null && html`<${EditButton} class="primary" disabled=${disabled} onClick=${() => accept(suggestion)}>Add ${ids.length} to ${suggestion}<//>`}
        <${EditButton}
          class=${suggestion === null && "primary"}
          disabled=${disabled}
          onClick=${() => accept()}
        >
          ${suggestion === null ? `Label ${ids.length}…` : "Another class…"}
        <//>
        <${EditButton} class="danger" disabled=${disabled} onClick=${discard}
          >Discard ${ids.length}<//
        >
      </div>`
    }
  </article>`;
}
