// Preact with templates in place of a build step. Whatever a template is given stays text.
import htm from "./vendor/htm.js";
import { h } from "./vendor/preact.js";

export { render } from "./vendor/preact.js";
export { useEffect, useLayoutEffect, useRef, useState } from "./vendor/hooks.js";

const build = htm.bind(h);
const unwrapped = new WeakMap();

// htm drops a line break beside a value. Here, as in HTML, it counts as a space.
export function html(parts, ...values) {
  const unwrap = (part) => part.replaceAll(/\s+/g, " ");
  if (!unwrapped.has(parts)) unwrapped.set(parts, parts.map(unwrap));
  return build(unwrapped.get(parts), ...values);
}

export const percent = (share) => `${Math.round(100 * share)}%`;
export const fileName = (path) => path.split(/[\\/]/).at(-1);

// Let a long label wrap after its slashes.
export const wrapping = (label) => label.split(/(?<=\/)/).map((part) => html`${part}<wbr />`);

export function plural(count, noun) {
  const ending = count === 1 ? "" : /[sx]$/.test(noun) ? "es" : "s";
  return `${count.toLocaleString("en")} ${noun}${ending}`;
}
