// Builds the page's elements. Strings only ever become text nodes, so no name or source can become markup.
"use strict";

function h(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat(2).filter((child) => child != null && child !== false));
  return element;
}

const note = (...text) => h("p", { class: "note" }, ...text);
const panel = (title, about, ...content) => h("section", {}, h("h2", {}, title), about && note(about), ...content);
const columns = (...panels) => h("div", { class: "columns" }, ...panels);
const controls = (...inputs) => h("div", { class: "controls" }, ...inputs);
const tinted = (tone, text) => h("span", { class: tone }, text);

// All state is in the address after "#", so every view can be linked to.
const state = () => new URLSearchParams(location.hash.slice(1));

function address(changes) {
  const next = state();
  for (const [name, value] of Object.entries(changes)) {
    if (value == null) next.delete(name);
    else next.set(name, value);
  }
  return `#${next}`;
}

const link = (text, changes) => h("a", { href: address(changes) }, text);
const workloadLink = (name, changes = {}) => link(name, { view: "workload", workload: name, ...changes });

/** `options` are [value, text] pairs. Choosing one sets `key` in the address and drops the keys in `resets`. */
function picker(label, key, options, chosen, resets = []) {
  const dropped = Object.fromEntries(resets.map((name) => [name, null]));
  const change = (event) => (location.hash = address({ ...dropped, [key]: event.target.value }));
  const items = options.map(([value, text]) => h("option", { value, selected: value === chosen }, text));
  return h("label", {}, `${label} `, h("select", { name: key, change }, items));
}

/** A cell that sorts by `value` and shows `content`. Any other cell sorts by its text. */
const cell = (value, content) => ({ sortsBy: value, content });

/** A title that starts with ">" marks a column of numbers. A click on a title sorts by it. */
function table(titles, rows) {
  const classOf = (column) => (titles[column].startsWith(">") ? "number" : null);
  const lines = rows.map((row) => {
    const cells = row.map((item, column) => h("td", { class: classOf(column) }, item?.content ?? item));
    const keys = row.map((item, column) => (classOf(column) ? item?.sortsBy : cells[column].textContent));
    return { element: h("tr", {}, cells), keys };
  });
  const body = h(
    "tbody",
    {},
    lines.map((line) => line.element),
  );
  const heads = titles.map((title, column) =>
    h("th", { class: classOf(column) }, h("button", { click: () => sort(column) }, title.replace(/^>/, ""))),
  );
  function sort(column) {
    const sign = heads[column].getAttribute("aria-sort") === "ascending" ? -1 : 1;
    heads.forEach((head) => head.removeAttribute("aria-sort"));
    heads[column].setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const order = (a, b) => (a == null) - (b == null) || sign * (a < b ? -1 : a > b ? 1 : 0);
    lines.sort((a, b) => order(a.keys[column], b.keys[column]));
    body.append(...lines.map((line) => line.element));
  }
  return h("div", { class: "scroll" }, h("table", {}, h("thead", {}, h("tr", {}, heads)), body));
}

const fixed = (value, digits) =>
  value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
const micro = (us) => fixed(us, us < 1000 ? 1 : 0);
const times = (ratio) => `${fixed(ratio, 2)}×`;
const percent = (ratio) => `${ratio < 1 ? "−" : "+"}${fixed(Math.abs(ratio - 1) * 100, 1)}%`;
const count = (n, noun) => `${n} ${noun}${n === 1 ? "" : "s"}`;
const number = (value, format = String) => (Number.isFinite(value) ? cell(value, format(value)) : null);
const megabytes = (bytes) => number(bytes, (value) => fixed(value / 1e6, 1));

/** A result's time, or why it has none. One taken from another run is in italics. */
function timeCell(result, run) {
  if (!result) return null;
  if (result.status !== "ok") return cell(null, h("span", { class: "bad", title: result.message }, result.status));
  const borrowed = run && result.run !== run ? { class: "borrowed", title: `from ${result.run.name}` } : {};
  return cell(result.median, h("span", borrowed, micro(result.median)));
}

const TONES = { broke: "bad", slower: "bad", "still broken": "bad", faster: "good", fixed: "good" };
const verdictCell = (verdict) => tinted(TONES[verdict], verdict);
const ratioCell = (ratio, verdict, format) => number(ratio, (value) => tinted(TONES[verdict], format(value)));
