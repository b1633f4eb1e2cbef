// Starting a tuning, and following it or the learning of a finder.
import { call, refreshStatus } from "./api.js";
import { confirm } from "./dialogs.js";
import { Warnings } from "./parts.js";
import { canEdit, showFailure } from "./store.js";
import { html, percent, plural, useEffect, useState } from "./ui.js";

const POLL_MS = 1000;

const failed = (error) => showFailure(error.message);

// The server runs one such job at a time.
export function useJob() {
  const [job, setJob] = useState({});
  const isRunning = job.state === "running";
  useEffect(() => {
    const poll = () => call("GET", "tuning").then(setJob, refreshStatus);
    const timer = setInterval(poll, POLL_MS);
    poll();
    return () => clearInterval(timer);
  }, []);
  useEffect(() => void refreshStatus(), [isRunning]);
  const begin = (json) => call("POST", "tuning", { json }).then(setJob, failed);
  const stop = () => call("DELETE", "tuning").then(setJob, failed);
  return { ...job, isRunning, begin, stop };
}

export function Running({ job }) {
  const clock = new Date(1000 * job.seconds).toISOString().slice(11, 19).replace(/^00:/, "");
  return html`<label>
      ${job.stage} <small>${clock} so far</small>
      ${job.share === null ? html`<progress key="unknown" />` : html`<progress value=${job.share} />`}
    </label>
    <p class="muted">You can go on working, or close this page. No edit is lost.</p>
    <${Warnings} warnings=${job.warnings} />
    ${canEdit() && html`<button onClick=${job.stop}>Stop ${job.finder ? "learning" : "tuning"}</button>`}`;
}

export function Tuning({ tuning, backbone }) {
  const last = useJob();
  const job = last.finder ? {} : last;
  async function start() {
    const json = { minutes: 5, accurate: false };
    const found = await call("GET", "tuning/check").catch(failed);
    if (!found) return;
    const options = html`<${Options}
      warnings=${found.warnings}
      chosen=${json}
      offerAccurate=${!backbone.includes("siglip")}
    />`;
    if (await confirm("Tune on these photos?", "Start tuning", options)) last.begin(json);
  }

  if (last.isRunning) return html`<${Running} job=${last} />`;
  return html`
    <p role="status">${job.state === "done" && "Tuning has finished. "}${verdictOn(tuning)}</p>
    ${job.state === "stopped" && html`<p class="muted">It was stopped, and changed nothing. Start it again to go on.</p>`}
    ${job.error && html`<p class="warning" role="alert">Tuning failed, and changed nothing. ${job.error}</p>`}
    <${Warnings} warnings=${job.warnings} />
    ${canEdit() && html`<button class="primary" onClick=${start}>Tune…</button>`}
  `;
}

function verdictOn(found) {
  if (!found)
    return "Tuning learns what tells your classes apart. It takes minutes, and is kept only if it helps.";
  if (found.before === null)
    return "There were too few photos to show that it helps. Add more, and tune again.";
  if (!found.photos)
    return "The last tuning did not help, so it was left out. More time or more photos may change that.";
  const since = found.added_since ? ` ${plural(found.added_since, "photo")} added since.` : "";
  return `The last tuning is in use. The estimate was ${percent(found.before)} before it, and ${percent(found.after)} after.${since}`;
}

// The fields write into `chosen`.
function Options({ chosen, offerAccurate, warnings }) {
  return html`<p>Answers and edits go on meanwhile, and earlier edits can still be undone.</p>
    <${Warnings} warnings=${warnings} />
    <label class="field">
      Minutes to learn for
      <input
        type="number"
        required
        min="0.01"
        max="1440"
        step="any"
        defaultValue=${chosen.minutes}
        onInput=${({ target }) => (chosen.minutes = target.valueAsNumber)}
      />
    </label>
    ${
      offerAccurate &&
      html`<label class="option">
        <input type="checkbox" onChange=${({ target }) => (chosen.accurate = target.checked)} />
        <span
          >Change to the more accurate model too. It downloads 0.8 GB once, and answers more
          slowly.</span
        >
      </label>`
    }`;
}
