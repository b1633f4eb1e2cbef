// Boxes over a picture. An edge is in the picture's own pixels: left, top, right or bottom.
import { html } from "./ui.js";

const MOST_TAGS = 30; // More would hide the picture, so those show only when pointed at.

function hueOf(label) {
  return [...label].reduce((hue, letter) => (hue * 31 + 137 * letter.codePointAt(0)) % 360, 0);
}

export const colour = (label) => ({ "--colour": label ? `hsl(${hueOf(label)} 100% 70%)` : "#ccc" });

export function placed([left, top, right, bottom], [width, height]) {
  const share = (length, whole) => `${(100 * length) / whole}%`;
  return {
    left: share(left, width),
    top: share(top, height),
    width: share(right - left, width),
    height: share(bottom - top, height),
  };
}

export function Board({ url, sides: [width, height], count, zoom = 1, children, ...rest }) {
  const style = { "--aspect": width / height, "--zoom": zoom };
  return html`<div class=${count > MOST_TAGS ? "board crowded" : "board"} style=${style} ...${rest}>
    <img src=${url} alt="" draggable=${false} />${children}
  </div>`;
}

export function Found({ url, size, objects }) {
  return html`<${Board} url=${url} sides=${size} count=${objects.length}>
    ${objects.map(({ box, label, unknown }) => {
      const style = { ...placed(box, size), ...colour(unknown ? "" : label) };
      return html`<div class="box" style=${style}>
        <span class="tag">${unknown ? "unknown" : label}</span>
      </div>`;
    })}
  <//>`;
}

export function overlap(first, second) {
  const area = ([left, top, right, bottom]) =>
    Math.max(0, right - left) * Math.max(0, bottom - top);
  const shared = area(first.map((edge, n) => (n < 2 ? Math.max : Math.min)(edge, second[n])));
  return shared / (area(first) + area(second) - shared);
}

// Shift the chosen edges. A box that moves whole keeps its size at the border.
export function shifted(box, chosen, by, sides) {
  const within = (value, low, high) => Math.min(Math.max(value, low), high);
  const edges = box.map((edge, n) => {
    const [axis, side] = [n % 2, sides[n % 2]];
    const step =
      chosen.length === 4 ? within(by[axis], -box[axis], side - box[axis + 2]) : by[axis];
    return chosen.includes(n) ? within(Math.round(edge + step), 0, side) : edge;
  });
  return edges.map((edge, n) => (n < 2 ? Math.min : Math.max)(edge, edges[(n + 2) % 4]));
}
