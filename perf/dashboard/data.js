// The history, and the questions that the views ask of it.
"use strict";

const DATA = JSON.parse(document.getElementById("data").textContent);

const BACKENDS = {
  tfuse: { title: "tfuse", color: "#1d5fd1", symbol: "circle" },
  "tfuse-library": { title: "tfuse, library products", form: true },
  "tfuse-generated": { title: "tfuse, generated products", form: true },
  "tfuse-auto": { title: "tfuse, auto products", form: true },
  "tfuse-tuned": { title: "tfuse max-autotune", color: "#12a0a8", symbol: "circle-open" },
  inductor: { title: "Inductor", color: "#e08a1e", symbol: "diamond" },
  "inductor-tuned": { title: "Inductor max-autotune", color: "#a8438f", symbol: "square" },
  eager: { title: "Eager", color: "#8a94a3", symbol: "triangle-up" },
  copy: { title: "Copy", color: "#1b2330", symbol: "x" },
};
const PEERS = ["inductor", "inductor-tuned", "eager"];
const VERDICTS = [
  "broke",
  "slower",
  "larger",
  "faster",
  "smaller",
  "fixed",
  "still broken",
  "same",
  "new",
  "not measured",
];
const FIGURES = DATA.figures.map((figure) => ({ ...figure, unit: figure.unit.replace("us", "µs") }));
const figureByName = (name) => FIGURES.find((figure) => figure.name === name);
const GPU = figureByName("gpu");

for (const run of DATA.runs) {
  // A name alone can repeat on another device or torch.
  run.id = `${run.name} on ${run.environment}`;
  run.workloads = new Map();
  for (const result of run.results) {
    if (!run.workloads.has(result.workload)) {
      const { workload: name, family, suite, sweep } = result;
      run.workloads.set(name, { name, family, suite, sweep, results: new Map() });
    }
    result.run = run;
    run.workloads.get(result.workload).results.set(result.backend, result);
  }
}

const runById = (id) => DATA.runs.find((run) => run.id === id);
const seriesOf = (run) => DATA.runs.filter((other) => other.environment === run.environment);
const comparableTo = (run) => DATA.runs.filter((other) => other.device === run.device);
const earlier = (run) => seriesOf(run).slice(0, seriesOf(run).indexOf(run)).reverse();
const own = (run, name, backend = "tfuse") => run.workloads.get(name)?.results.get(backend);
const shiftsOf = (run) => DATA.shifts.filter((shift) => DATA.runs[shift.first].environment === run.environment);

const ASIDE = ["model", "control", "host", "shape", "decoder", ...DATA.apart];
const hasProducts = (workload) => ["products", "attention"].includes(workload.suite);

/** The workloads that have a copy beside them and count towards the headline: no models, sweep, products or cliffs. */
const judged = (run) =>
  [...run.workloads.values()].filter((each) => !each.sweep && !hasProducts(each) && !ASIDE.includes(each.family));

/** Peers do not change with tfuse, so a run that skipped one borrows it from another run of its series. */
function lookUp(run, name, backend) {
  const found = own(run, name, backend);
  if (found || backend === "tfuse" || BACKENDS[backend].form) return found;
  const suite = run.workloads.get(name)?.suite;
  const nearest = [...earlier(run), ...seriesOf(run)];
  return nearest.map((other) => own(other, name, backend)).find((result) => result && result.suite === suite);
}

/** tfuse's result in the latest earlier run that has one. */
const previous = (run, name) =>
  earlier(run)
    .map((other) => own(other, name))
    .find(Boolean);

/** Models and sweeps are measured less often. This finds the latest run, up to `run`, with such workloads. */
function latestWith(run, wanted) {
  const among = (each) => [...each.workloads.values()].filter(wanted);
  const found = [run, ...earlier(run)].find((each) => among(each).length);
  return [found, found ? among(found) : []];
}

const bandOf = (result, figure) => result?.bands[figure.name];
const valueOf = (result, figure) => bandOf(result, figure)?.median;

/** NaN unless both have the figure. */
const ratio = (over, under, figure = GPU) => valueOf(over, figure) / valueOf(under, figure);
const overFloor = (run, name, backend) => lookUp(run, name, backend)?.median / lookUp(run, name, "copy")?.floor;

function geometricMean(ratios) {
  const known = ratios.filter((value) => value > 0 && value < Infinity);
  return Math.exp(known.reduce((sum, value) => sum + Math.log(value), 0) / known.length);
}

/** The rule of `perf.analysis.verdict`, on the bands that came with the data. */
function verdict(before, after, figure = GPU) {
  if (!after) return "not measured";
  if (after.status !== "ok") return before && before.status !== "ok" ? "still broken" : "broke";
  if (before && before.status !== "ok") return "fixed";
  const [old, now] = [bandOf(before, figure), bandOf(after, figure)];
  if (!old || !now) return now ? "new" : "not measured";
  return now.low > old.high ? figure.rise : now.high < old.low ? figure.fall : "same";
}

function difference(name, before, after, figure = GPU) {
  return { name, figure, before, after, verdict: verdict(before, after, figure), ratio: ratio(after, before, figure) };
}

/** In GPU time, and in each other figure that both have. */
const differences = (name, before, after) =>
  FIGURES.filter((figure) => figure === GPU || (bandOf(before, figure) && bandOf(after, figure))).map((figure) =>
    difference(name, before, after, figure),
  );

const isRegression = (each) => ["broke", "slower", "larger"].includes(each.verdict);
const workloadsAmong = (changes) => new Set(changes.map((each) => each.name)).size;
const worstFirst = (a, b) => VERDICTS.indexOf(a.verdict) - VERDICTS.indexOf(b.verdict) || b.ratio - a.ratio || 0;

function fastestPeer(run, name) {
  const timed = PEERS.map((peer) => lookUp(run, name, peer)).filter((result) => result?.median);
  return timed.sort((a, b) => a.median - b.median)[0];
}

const sourceOf = (segment) => DATA.sources[segment.source];
const sameKernels = (a, b) =>
  String(a.segments.map((each) => each.source)) === String(b.segments.map((each) => each.source));
const runOptions = (runs) => runs.map((run) => [run.id, `${run.name} ${run.subject}`.trim()]).reverse();
