// What the whole page shares. The place in the page lives in the address, so Back and reload work.
export const state = {
  status: null, // From /v1/status.
  trouble: null, // Why the status cannot be had.
  locked: false, // Whether the server wants a token.
  notice: null, // How the last action went.
  dialog: null,
  upload: null,
  editing: false,
  cards: [], // The photos on the Recognise view.
  namesWhole: false, // Whether that names each photo as a whole, though there is a finder.
};

let redraw = () => {};

export function onChange(draw) {
  redraw = draw;
  addEventListener("hashchange", draw);
}

export function update(changes) {
  Object.assign(state, changes);
  redraw();
}

export const showFailure = (text) => update({ notice: { text, failed: true } });

export const canEdit = () => !state.status.read_only;

export function place() {
  return { view: "recognise", ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
}

export function link(to) {
  return `#${new URLSearchParams(Object.entries(to).filter(([, value]) => value))}`;
}

export const classLink = (label) => link({ view: "gallery", label });
