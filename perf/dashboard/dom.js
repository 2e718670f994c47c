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

const note = (...text) => h("div", { class: "note" }, ...text);
const panel = (title, about, ...content) => h("section", {}, h("h2", {}, title), about && note(about), ...content);
const columns = (...panels) => h("div", { class: "columns" }, ...panels);
const controls = (...inputs) => h("div", { class: "controls" }, ...inputs);
const tinted = (tone, text) => h("span", { class: tone }, text);
const warning = (title, ...content) =>
  h("section", { class: "warning", role: "alert" }, h("h2", {}, title), ...content);

/** A command with a button that copies it. Where the browser forbids that, the button selects it. */
function commandBlock(text) {
  const block = h("pre", { id: "command" }, text);
  async function click() {
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(block);
      button.textContent = "Selected: copy it now";
    }
  }
  const button = h("button", { id: "copy", "aria-live": "polite", click }, "Copy");
  return h("div", {}, block, button);
}

/** Replaces the children. A picker that is in use stays where it is, or it would forget the letters typed so far. */
function refill(parent, children) {
  const [focused, fresh] = [document.activeElement, h("div", {}, ...children)];
  const twin = focused.matches("select") && [...fresh.querySelectorAll("select")].find(({ id }) => id === focused.id);
  const lineage = (node, root) => (node === root ? [] : [node, ...lineage(node.parentNode, root)]);
  const [olds, news] = twin && parent.contains(focused) ? [lineage(focused, parent), lineage(twin, fresh)] : [[], []];
  if (!olds.length || olds.length !== news.length) return parent.replaceChildren(...children);
  const { value } = twin;
  const values = (select) => String([...select.options].map((option) => option.value));
  if (values(focused) !== values(twin)) focused.replaceChildren(...twin.options);
  focused.value = value;
  olds.forEach((old, level) => {
    const siblings = [...news[level].parentNode.childNodes];
    const place = siblings.indexOf(news[level]);
    [...old.parentNode.childNodes].filter((node) => node !== old).forEach((node) => node.remove());
    old.before(...siblings.slice(0, place));
    old.after(...siblings.slice(place + 1));
  });
}
