// Draws the view that the address names.
"use strict";

const VIEWS = new Map([
  ["overview", { title: "Overview", build: overview }],
  ["workloads", { title: "Workloads", build: workloadsView }],
  ["history", { title: "History", build: historyView }],
  ["compare", { title: "Compare", build: compareView }],
  ["sweeps", { title: "Sweeps", build: sweepsView }],
  ["cost", { title: "Cost model", build: costView }],
  ["workload", { build: workloadView }],
]);

function pickers(run) {
  const latest = new Map(DATA.runs.map((each) => [each.environment, each.id]));
  const options = [...latest].map(([environment, id]) => [id, environment]);
  return [
    latest.size > 1 && picker("Machine", "run", options, latest.get(run.environment), ["base"]),
    picker("Run", "run", runOptions(seriesOf(run)), run.id, ["base"]),
  ].filter(Boolean);
}

let shown = { hash: null, view: null, drawn: Promise.resolve() };

/** Resolves once the charts are drawn. */
function render() {
  if (shown.hash === location.hash) return shown.drawn;
  const view = VIEWS.has(state().get("view")) ? state().get("view") : "overview";
  const run = runById(state().get("run")) ?? DATA.runs.at(-1);
  const tabs = [...VIEWS]
    .filter(([, { title }]) => title)
    .map(([name, { title }]) => {
      const current = name === (view === "workload" ? "workloads" : view);
      return h("a", { href: address({ view: name }), "aria-current": current && "page" }, title);
    });
  const problems = DATA.problems.map((problem) => h("div", {}, problem));
  const content = [
    problems.length > 0 && h("section", { class: "warning" }, h("h2", {}, "Left out of this page"), problems),
    ...(run
      ? VIEWS.get(view).build(run)
      : [panel("No runs yet", "Record one on a GPU:", h("pre", {}, `${DATA.command} run`))]),
  ];
  const main = document.querySelector("main");
  const stale = [...main.querySelectorAll(".chart")];
  shown.drawn.then(() => stale.forEach((element) => Plotly.purge(element)));
  document.querySelector("nav").replaceChildren(...tabs);
  document.getElementById("pickers").replaceChildren(...(run ? pickers(run) : []));
  main.replaceChildren(...content.filter(Boolean));
  if (view !== shown.view) scrollTo(0, 0);
  shown = { hash: location.hash, view, drawn: drawCharts() };
  return shown.drawn;
}

addEventListener("hashchange", render);
render();
