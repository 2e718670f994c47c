// All state is in the address after "#", so every view can be linked to, and Back returns to it as it was left.
"use strict";

const state = () => new URLSearchParams(location.hash.slice(1));

function address(changes) {
  const next = state();
  for (const [name, value] of Object.entries(changes)) {
    if (value == null) next.delete(name);
    else next.set(name, value);
  }
  return `#${next}`;
}

const linkChanges = new WeakMap();

function link(text, changes, attributes = {}) {
  const element = h("a", { href: address(changes), ...attributes }, text);
  linkChanges.set(element, changes);
  return element;
}

const workloadLink = (name, changes = {}) => link(name, { view: "workload", workload: name, ...changes });

/** The address that the page now shows. */
let shownHash = null;

/** Notes a sort or a filter that is already on the page, with no new step for Back. */
function remember(changes) {
  history.replaceState(null, "", address(changes));
  shownHash = location.hash;
  for (const element of document.querySelectorAll("a")) {
    if (linkChanges.has(element)) element.setAttribute("href", address(linkChanges.get(element)));
  }
}

/** `options` are [value, text] pairs. Choosing one sets `key` in the address and drops the keys in `resets`. */
function picker(label, key, options, chosen, resets = []) {
  const dropped = Object.fromEntries(resets.map((name) => [name, null]));
  const change = (event) => (location.hash = address({ ...dropped, [key]: event.target.value }));
  const items = options.map(([value, text]) => h("option", { value, selected: value === chosen }, text));
  return h("label", {}, `${label} `, h("select", { id: `pick-${label}`, name: key, change }, items));
}
