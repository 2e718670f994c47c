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

const tabs = (view) =>
  [...VIEWS]
    .filter(([, { title }]) => title)
    .map(([name, { title }]) => {
      const current = name === (view === "workload" ? "workloads" : view);
      return link(title, { view: name }, { id: `tab-${name}`, "aria-current": current && "page" });
    });

/** What the address asks for and the page does not have. Other figures must not stand in for it. */
function lacking(run) {
  const asked = Object.fromEntries(state());
  const base = runById(asked.base);
  const faults = [
    asked.view && !VIEWS.has(asked.view) && ["view", `There is no view called ${asked.view}.`],
    asked.figure && !figureByName(asked.figure) && ["figure", `There is no figure called ${asked.figure}.`],
    ...["run", "base"].map((key) => asked[key] && !runById(asked[key]) && [key, `It has no run ${asked[key]}.`]),
    base && base.device !== run.device && ["base", `${base.id} is from another device than ${run.name}.`],
  ].filter(Boolean);
  const without = Object.fromEntries(faults.map(([key]) => [key, null]));
  const reasons = faults.map(([, reason]) => h("div", {}, reason));
  return faults.length > 0 && warning("This page cannot show that link", reasons, link("Show what it has", without));
}

function olderRunNotice(run) {
  const later = seriesOf(run).slice(seriesOf(run).indexOf(run) + 1);
  if (!later.length) return null;
  const onward = link(`Go to the latest, ${later.at(-1).name}`, { run: null, base: null, ...machineOf(later.at(-1)) });
  const text = `This is an older run: ${run.name}, ${count(later.length, "run")} before the latest. `;
  return h("section", { class: "warning", id: "older" }, text, onward);
}

/** With no run in the address, the page shows its very latest. */
const machineOf = (run) => (run === DATA.runs.at(-1) ? {} : { run: run.id });

function content(view, run) {
  if (!run) return [panel("No runs yet", "Record one on a GPU:", commandBlock(`${DATA.command} run`))];
  const fault = lacking(run);
  return fault ? [fault] : [view !== "history" && olderRunNotice(run), ...VIEWS.get(view).build(run)];
}

/** Gives the focus back to the control that had it before the page was drawn again, or else to the new view. */
function refocus(old) {
  if (!old.isConnected)
    (document.getElementById(old.id) ?? document.querySelector("main")).focus({ preventScroll: true });
}

let shown = { view: null, drawn: Promise.resolve() };

/** Resolves once the charts are drawn. */
function render() {
  if (shownHash === location.hash) return shown.drawn;
  shownHash = location.hash;
  const view = VIEWS.has(state().get("view")) ? state().get("view") : "overview";
  const run = runById(state().get("run")) ?? DATA.runs.at(-1);
  const problems = DATA.problems.map((problem) => h("div", {}, problem));
  const parts = [problems.length > 0 && warning("Left out of this page", problems), ...content(view, run)];
  const [main, focused] = [document.querySelector("main"), document.activeElement];
  const stale = [...main.querySelectorAll(".chart")];
  shown.drawn.then(() => stale.forEach((element) => Plotly.purge(element)));
  document.querySelector("nav").replaceChildren(...tabs(view));
  refill(document.getElementById("pickers"), run ? pickers(run) : []);
  refill(main, parts.filter(Boolean));
  fitTables();
  refocus(focused);
  if (view !== shown.view) scrollTo(0, 0);
  shown = { view, drawn: drawCharts() };
  return shown.drawn;
}

addEventListener("hashchange", render);
addEventListener("resize", fitTables);
addEventListener("toggle", fitTables, { capture: true });
render();
