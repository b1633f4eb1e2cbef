// An inspected part with its heat map, and the health of an index that inspects.
import { placed } from "./boxes.js";
import { EditButton, Thumbnail } from "./parts.js";
import { PhotoName, dropPhotos } from "./photos.js";
import { canEdit, classLink } from "./store.js";
import { html, useEffect, useRef } from "./ui.js";

// Heat, and its colour with opacity. `fewvit explain` has the same scale.
const SCALE = [
  [0.85, [255, 230, 0, 0]],
  [1.0, [255, 200, 0, 110]],
  [1.3, [235, 0, 30, 160]],
];

function colourOf(heat) {
  const [[low, from], [high, to]] = heat < SCALE[1][0] ? SCALE : SCALE.slice(1);
  const share = Math.min(Math.max((heat - low) / (high - low), 0), 1);
  return from.map((level, channel) => level + share * (to[channel] - level));
}

export function HeatMap({ url, heat, size, unknown, worst_box }) {
  const canvas = useRef();
  useEffect(() => {
    const colours = new Uint8ClampedArray(heat.flat().flatMap(colourOf));
    canvas.current.getContext("2d").putImageData(new ImageData(colours, heat[0].length), 0, 0);
  }, [heat]);
  const box = { ...placed(worst_box, size), "--colour": "#fff" };
  return html`<div class="board heated" style=${{ "--aspect": size[0] / size[1], "--zoom": 1 }}>
    ${url && html`<img src=${url} alt="" />`}
    <canvas ref=${canvas} width=${heat[0].length} height=${heat.length} aria-label="Heat map" />
    ${unknown && html`<div class="box" style=${box} />`}
  </div>`;
}

export function PartVerdict({ label, unknown, sure, familiarity }) {
  const name = html`<a href=${classLink(label)}>${label}</a>`;
  if (unknown === null) {
    return html`<h2>${name}</h2>
      <p class="warning">It was not inspected. That takes at least three good photos.</p>`;
  }
  return html`${unknown ? html`<h2 class="unknown">Not like ${name}</h2>` : html`<h2>Like ${name}</h2>`}
    <p class="muted">
      Its familiarity is ${familiarity.toFixed(2)}, and below 0 is an alarm. Yellow places are at
      the limit of the good parts, and red ones are beyond it.
    </p>
    ${sure === true && html`<p class="done">Sure: it may be accepted unseen.</p>`}
    ${sure === false && !unknown && html`<p class="warning">Not sure: check it.</p>`}`;
}

export function Inspection({ inspection: { advice, odd }, calibration: { threshold, keep } }) {
  const share = keep.toLocaleString("en", { style: "percent", maximumFractionDigits: 1 });
  const item = (photo) =>
    html`<li key=${photo.id}>
      <${Thumbnail} id=${photo.id} />
      <div class="grow"><${PhotoName} ...${photo} /></div>
      ${canEdit() && html`<${EditButton} class="danger" onClick=${() => dropPhotos([photo.id])}>Drop<//>`}
    </li>`;
  return html`${
      threshold !== null &&
      html`<p>
        It should pass about ${share} of good parts. Only faulty ones can show how many faults it
        catches, so try some under Recognise.
      </p>`
    }
    ${advice.map((text) => html`<p class="warning">${text}</p>`)}
    <ul class="findings">
      ${odd.map(item)}
    </ul>`;
}
