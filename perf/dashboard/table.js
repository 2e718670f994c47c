// Tables that sort, filter, and fit the window.
"use strict";

// In a narrow window, a longer cell has a line to itself.
const PROSE_LETTERS = 24;

/** A cell that sorts by `value` and shows `content`. Any other cell sorts by its text. */
const cell = (value, content) => ({ sortsBy: value, content });

/** A title that starts with ">" marks a column of numbers. The address holds the sort, under the table's `name`. */
function table(name, markedTitles, rows) {
  const titles = markedTitles.map((title) => title.replace(/^>/, ""));
  const classOf = (column) => (markedTitles[column].startsWith(">") ? "number" : null);
  const lines = rows.map((row) => {
    const cells = row.map((item, column) =>
      h("td", { class: classOf(column), "data-title": titles[column] }, item?.content ?? item),
    );
    const keys = row.map((item, column) => (classOf(column) ? item?.sortsBy : cells[column].textContent));
    for (const each of cells) each.classList.toggle("prose", each.textContent.length > PROSE_LETTERS);
    return { element: h("tr", {}, cells), keys };
  });
  const body = h("tbody", {}, ...lines.map((line) => line.element));
  const key = `sort.${name}`;
  const heads = titles.map((title, column) => {
    function click() {
      remember({ [key]: heads[column].getAttribute("aria-sort") === "ascending" ? `-${title}` : title });
      sort();
    }
    return h("th", { class: classOf(column) }, h("button", { click }, title));
  });
  function sort() {
    const wanted = state().get(key) ?? "";
    const [column, sign] = [titles.indexOf(wanted.replace(/^-/, "")), wanted.startsWith("-") ? -1 : 1];
    if (column < 0) return;
    heads.forEach((head) => head.removeAttribute("aria-sort"));
    heads[column].setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const order = (a, b) => (a == null) - (b == null) || sign * (a < b ? -1 : a > b ? 1 : 0);
    body.append(...lines.toSorted((a, b) => order(a.keys[column], b.keys[column])).map((line) => line.element));
  }
  sort();
  return h("table", {}, h("thead", {}, h("tr", {}, heads)), body);
}

/** A search box and its count. It hides the rows whose text, outside the numbers, lacks one of its words. */
function filterFor(filtered, placeholder) {
  const rows = [...filtered.tBodies[0].rows];
  const textOf = (row) => [...row.querySelectorAll("td:not(.number)")].map((each) => each.textContent).join(" ");
  const status = h("span", { class: "count", role: "status" });
  function filter() {
    const words = (state().get("filter") ?? "").toLowerCase().split(/\s+/).filter(Boolean);
    for (const row of rows) row.hidden = !words.every((word) => textOf(row).toLowerCase().includes(word));
    status.textContent = words.length ? `${rows.filter((row) => !row.hidden).length} of ${rows.length} rows` : "";
  }
  function input(event) {
    remember({ filter: event.target.value || null });
    filter();
    fitTables();
  }
  filter();
  const value = state().get("filter");
  return [h("input", { id: "filter", type: "search", placeholder, "aria-label": "Filter", value, input }), status];
}

/** A number that is cut off reads as another, so a table that is too wide shows each row as a block. */
function fitTables() {
  const tables = [...document.querySelectorAll("table")];
  const sideways = (parent) => 2 * parseFloat(getComputedStyle(parent).paddingLeft);
  tables.forEach((each) => each.classList.remove("stacked"));
  tables
    .filter((each) => each.offsetWidth > each.parentElement.clientWidth - sideways(each.parentElement) + 1)
    .forEach((each) => each.classList.add("stacked"));
}
